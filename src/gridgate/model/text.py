"""Parses and formats the values that users type: durations, priorities, licences, sweeps, exit codes and times."""

import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from functools import lru_cache
lazy from difflib import get_close_matches

from gridgate.errors import InvalidInput
from gridgate.model.job_constants import HIGHEST_PRIORITY
from gridgate.model.limits import MAX_NUMBER

_MAX_QUOTED_LENGTH = 80
_MAX_DURATION_LENGTH = 100
_SECONDS_PER_UNIT = frozendict(ms=0.001, s=1, m=60, h=3600, d=86400, w=604800)
_DURATION_TERM = (
    r"([0-9]{1,12}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})\s*"
    r"(ms|s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|w(?:eeks?)?)\s*"
)
_PRIORITY_LEVELS = ("Lowest", "BelowNormal", "Normal", "AboveNormal", "Highest")
_PRIORITY_LEVEL_STEP = 1000
_INTEGER = r"-?[0-9]{1,10}"
_EXIT_CODE = r"[+-]?[0-9]{1,10}"
_EXIT_CODE_ENTRY = rf"({_EXIT_CODE})|({_EXIT_CODE}|min|max)\s*\.\.\s*({_EXIT_CODE}|min|max)"
_EXIT_CODE_BOUNDS = frozendict(min=-(2**31), max=2**31 - 1)
_ISO_TIME = r"[0-9]{4}-[0-9]{2}-[0-9]{2}(.[0-9]{2}:[^m]*)?$"  # Without AM or PM.
_LOCALE_TIME = (
    r"(?P<first>[0-9]{1,4})(?P<separator>[./-])\s?(?P<middle>[0-9]{1,2})(?P=separator)\s?(?P<last>[0-9]{1,4})\.?"
    r"(?:,?\s+(?P<hour>[0-9]{1,2})[:.](?P<minute>[0-9]{2})(?:[:.](?P<second>[0-9]{2}))?"
    r"\s*(?:(?P<meridiem>[ap])\.?\s?m\.?)?)?"
)


def quote_value(text: object) -> str:
    """Return `repr(text)`, truncated for use in a message."""
    quoted = repr(text)
    return quoted if len(quoted) <= _MAX_QUOTED_LENGTH else f"{quoted[: _MAX_QUOTED_LENGTH - 4]}..."


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_suggestion(word: str, candidates: Iterable[str], min_similarity: float = 0.75) -> str:
    """Return " Did you mean X?" for the candidate most similar to `word`, or "" if none is similar enough."""
    by_lowercase = {name.lower(): name for name in candidates}
    matches = get_close_matches(word[:_MAX_QUOTED_LENGTH].lower(), by_lowercase, 1, min_similarity)
    return f" Did you mean {by_lowercase[matches[0]]}?" if matches else ""


def split_list(text: str) -> list[str]:
    return [entry for part in text.split(",") if (entry := part.strip())]


def parse_duration(text: str) -> float:
    """Return the seconds for text such as `90`, `15m`, `1h30m` or `1:30:00`."""
    normalized = text.strip().lower()
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]{1,9})?", normalized):
        return float(normalized)
    if clock := re.fullmatch(r"([0-9]{1,6}):([0-5][0-9]):([0-5][0-9])", normalized):
        return float(int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3]))
    if len(normalized) < _MAX_DURATION_LENGTH and re.fullmatch(f"(?:{_DURATION_TERM})+", normalized):
        parts = re.findall(_DURATION_TERM, normalized)
        return sum(float(number) * _SECONDS_PER_UNIT[unit if unit == "ms" else unit[0]] for number, unit in parts)
    raise InvalidInput(f"{quote_value(text)} is not a duration. Write seconds, or text such as 15m, 1h30m or 1:30:00.")


def parse_priority(text: str) -> int:
    levels = {name.lower(): _PRIORITY_LEVEL_STEP * index for index, name in enumerate(_PRIORITY_LEVELS)}
    match = re.fullmatch(r"([0-9]{1,9})|([a-z]+)([+-][0-9]{1,9})?", "".join(text.lower().split()))
    if match and (match[1] or match[2] in levels):
        priority = int(match[1]) if match[1] else levels[match[2]] + int(match[3] or 0)
        if 0 <= priority <= HIGHEST_PRIORITY:
            return priority
    raise InvalidInput(
        f"{quote_value(text)} is not a priority. Write 0 to {HIGHEST_PRIORITY}, "
        f"or one of {', '.join(_PRIORITY_LEVELS)}, with an optional offset, as in Normal+300."
    )


def format_priority(priority: int) -> str:
    """Return the nearest level with an offset, such as `Normal+300`. A tie goes to the lower level."""
    level = (priority + _PRIORITY_LEVEL_STEP // 2 - 1) // _PRIORITY_LEVEL_STEP
    offset = priority - _PRIORITY_LEVEL_STEP * level
    return f"{_PRIORITY_LEVELS[level]}{offset:+}" if offset else _PRIORITY_LEVELS[level]


def parse_licenses(text: str) -> dict[str, int | None]:
    licenses: dict[str, int | None] = {}
    for entry in split_list(text):
        match = re.fullmatch(r"([^\s:]+)\s*:\s*(\*|0*[1-9][0-9]{0,8})", entry)
        if not match:
            raise InvalidInput(
                f"{quote_value(entry)} is not a licence. Write NAME:COUNT, or NAME:* for one token per unit."
            )
        if match[1] in licenses:
            raise InvalidInput(f"The licence {quote_value(match[1])} is named twice.")
        licenses[match[1]] = None if match[2] == "*" else int(match[2])
    return licenses


def format_licenses(licenses: Mapping[str, int | None]) -> str:
    return ",".join(f"{name}:{'*' if count is None else count}" for name, count in licenses.items())


def _parse_range(text: str) -> range | None:
    match = re.fullmatch(rf"({_INTEGER})(?:\s*(?:-|\.\.)\s*({_INTEGER}))?", text.strip())
    if not match:
        return None
    first, last = int(match[1]), int(match[2] or match[1])
    return range(first, last + 1) if -MAX_NUMBER <= first <= last <= MAX_NUMBER else None


def parse_sweep(text: str) -> range:
    bounds, colon, step = text.partition(":")
    index_range = _parse_range(bounds)
    # A single number is ambiguous: it could be an index or a count.
    if (
        index_range is None
        or re.fullmatch(_INTEGER, bounds.strip())
        or (colon and not re.fullmatch(r"0*[1-9][0-9]{0,8}", step.strip()))
    ):
        raise InvalidInput(
            f"{quote_value(text)} is not a sweep. Write FIRST-LAST or FIRST-LAST:STEP, ascending, as in 1-100:5."
        )
    return index_range[:: int(step or 1)]


def parse_index_list(text: str) -> list[range]:
    ranges = [_parse_range(part) for part in split_list(text)]
    if not ranges or None in ranges:
        raise InvalidInput(f"{quote_value(text)} is not a list of numbers. Write one such as 1,3,5-8.")
    return [index_range for index_range in ranges if index_range]


@lru_cache(256)
def parse_exit_codes(text: str) -> tuple[range, ...]:
    """Return the ranges of a list such as `0,3..5,100..max`. An empty list means 0."""
    ranges = []
    for entry in (text.strip() or "0").split(","):
        match = re.fullmatch(_EXIT_CODE_ENTRY, entry.strip().lower())
        if not match:
            raise InvalidInput(
                f"{quote_value(entry)} is not an exit code or a range of them. Write a list such as 0,3..5."
            )
        bounds = [_EXIT_CODE_BOUNDS.get(bound) or int(bound) for bound in match.groups() if bound]
        ranges.append(range(min(bounds), max(bounds) + 1))
    return tuple(ranges)


def _parse_locale_time(text: str) -> datetime:
    """Parse a numeric date in year-month-day, day-month-year or month-day-year order, with an optional time."""
    match = re.fullmatch(_LOCALE_TIME, text.lower())
    if not match:
        raise ValueError(text)
    first, middle, last = int(match["first"]), int(match["middle"]), int(match["last"])
    if len(match["first"]) == 4:
        year, month, day = first, middle, last
    elif len(match["last"]) != 4:
        raise ValueError(text)
    elif match["separator"] == "." or first > 12:
        year, month, day = last, middle, first
    elif middle > 12 or first == middle:
        year, month, day = last, first, middle
    else:
        raise InvalidInput(
            f"{quote_value(text)} is ambiguous: the day may come first, or the month. "
            f"Write {last}-{first:02}-{middle:02} or {last}-{middle:02}-{first:02}, and then the time."
        )
    hour = int(match["hour"] or 0)
    if match["meridiem"]:
        if not 1 <= hour <= 12:
            raise ValueError(text)
        hour = hour % 12 + (12 if match["meridiem"] == "p" else 0)
    return datetime(year, month, day, hour, int(match["minute"] or 0), int(match["second"] or 0))


def parse_time(text: str, *, naive_is_utc: bool = False) -> datetime:
    """Parse ISO 8601 or a locale's date format. A time with no zone is local, unless `naive_is_utc`."""
    normalized = " ".join(text.split())
    try:
        is_iso = re.match(_ISO_TIME, normalized, re.IGNORECASE)
        time = datetime.fromisoformat(normalized.upper()) if is_iso else _parse_locale_time(normalized)
        if time.tzinfo is None:
            return time.replace(tzinfo=UTC) if naive_is_utc else time.astimezone()
        return time
    except InvalidInput:
        raise
    except ValueError, OverflowError:
        raise InvalidInput(
            f"{quote_value(text)} is not a date and time. Write one such as 2027-03-31T18:00:00Z."
        ) from None
