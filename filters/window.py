"""The `window` filter: holds jobs outside weekly time windows."""

import re
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from gridgate import Context, Filter, Job, Verdict

from .options import convert_option, load_time_zone

_DAY_NAMES = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_DAY = rf"(?:{'|'.join(_DAY_NAMES)})[a-z]*"
_TIME = r"(?:[01]?[0-9]|2[0-4]):[0-5][0-9]"
_WINDOW_PATTERN = re.compile(rf"(?P<days>{_DAY}(?:[,-]{_DAY})*)?\s*(?:(?P<start>{_TIME})-(?P<end>{_TIME}))?")
# From yesterday, whose window may extend past midnight, to beyond the same weekday of next week.
_SEARCHED_DAY_OFFSETS = range(-1, 9)


class _WeeklyWindow(NamedTuple):
    weekdays: set[int]
    start: timedelta
    end: timedelta
    """Like `start`, an offset from midnight. It exceeds one day if the window extends past midnight."""


def _parse_weekdays(text: str) -> set[int]:
    """Return the weekday numbers in a list such as "mon,fri-sun". A range may wrap around the end of the week."""
    weekdays: set[int] = set()
    for day_range in text.split(","):
        names = day_range.split("-")
        first, last = _DAY_NAMES.index(names[0][:3]), _DAY_NAMES.index(names[-1][:3])
        weekdays.update((first + offset) % 7 for offset in range((last - first) % 7 + 1))
    return weekdays


def _parse_time_of_day(text: str) -> timedelta:
    hours, minutes = text.split(":")
    return timedelta(hours=int(hours), minutes=int(minutes))


def _parse_window(text: str) -> _WeeklyWindow:
    normalized = re.sub(r"\s*([,-])\s*", r"\1", text.strip().lower())
    match = _WINDOW_PATTERN.fullmatch(normalized)
    if not match or not normalized:
        raise ValueError(f"{text!r} is not a window. Write one such as 'Mon-Fri 18:00-08:00' or 'Sat,Sun'")
    start = _parse_time_of_day(match["start"] or "0:00")
    end = _parse_time_of_day(match["end"] or "0:00")
    if end <= start:
        end += timedelta(days=1)
    return _WeeklyWindow(_parse_weekdays(match["days"] or "mon-sun"), start, end)


class Window(Filter):
    licenses_checked = ()

    def __init__(self, open: list[str] | str, zone: str) -> None:
        self._window_texts = convert_option("open", [open] if isinstance(open, str) else open, list[str])
        if not self._window_texts:
            raise ValueError("the option `open` must list at least one window")
        self._windows = [_parse_window(text) for text in self._window_texts]
        self._zone = load_time_zone(zone)

    def _iterate_intervals(self, now: float) -> Iterator[tuple[float, float]]:
        """Yield the start and end timestamps of each occurrence of a window in the days around `now`."""
        today = datetime.fromtimestamp(now, self._zone).replace(hour=0, minute=0, second=0, microsecond=0)
        for offset in _SEARCHED_DAY_OFFSETS:
            day = today + timedelta(days=offset)
            for window in self._windows:
                if day.weekday() in window.weekdays:
                    yield (day + window.start).timestamp(), (day + window.end).timestamp()

    def filter_activation(self, job: Job, context: Context) -> Verdict:
        now = time.time()
        next_start = min(start for start, end in self._iterate_intervals(now) if end > now)
        if next_start <= now:
            return Verdict.start()
        return Verdict.hold(f"Jobs start {', '.join(self._window_texts)} ({self._zone}).", next_start)
