"""The `require` filter: declarative submission rules that rewrite, require or restrict a job's properties."""

from collections.abc import Callable
from fnmatch import fnmatchcase

from gridgate import Context, Filter, Job, Reject
from gridgate.model.text import format_suggestion, parse_duration, parse_priority

from .options import convert_option

_FIELD_PARSERS: frozendict[str, Callable[[str], object]] = frozendict(
    name=str, project=str, template=str, priority=parse_priority, runtime=parse_duration
)
_CUSTOM_PREFIX = "properties."


def _find_custom_key(job: Job, name: str) -> str:
    """Return the key in `job.properties` for `properties.KEY`, in the job's own letter case if it has that key."""
    key = name.removeprefix(_CUSTOM_PREFIX)
    return next((existing for existing in job.properties if existing.lower() == key.lower()), key)


def _get_property(job: Job, name: str) -> str:
    """Return the property `name` as text, which is empty if it is unset."""
    value = job.properties.get(_find_custom_key(job, name)) if name.startswith(_CUSTOM_PREFIX) else getattr(job, name)
    if value is None:
        return ""
    return f"{value:.10g}" if isinstance(value, float) else str(value).strip()


def _set_property(job: Job, name: str, text: str) -> None:
    if name.startswith(_CUSTOM_PREFIX):
        job.properties[_find_custom_key(job, name)] = text
    else:
        setattr(job, name, _FIELD_PARSERS[name](text))


def _matches_pattern(value: str, pattern: str) -> bool:
    return fnmatchcase(value.lower(), pattern.lower())


class Require(Filter):
    licenses_checked = ()

    def __init__(
        self,
        required: list[str] | None = None,
        allowed: dict[str, list[str]] | None = None,
        rewrite: dict[str, dict[str, str]] | None = None,
    ) -> None:
        self._required_names = convert_option("required", required or [], list[str])
        self._allowed_patterns = convert_option("allowed", allowed or {}, dict[str, list[str]])
        self._rewrite_rules = convert_option("rewrite", rewrite or {}, dict[str, dict[str, str]])
        for name in (*self._required_names, *self._allowed_patterns, *self._rewrite_rules):
            if name not in _FIELD_PARSERS and not name.startswith(_CUSTOM_PREFIX):
                raise ValueError(
                    f"the property {name!r} must be one of {', '.join(_FIELD_PARSERS)} or properties.NAME."
                    + format_suggestion(name, _FIELD_PARSERS)
                )
        # Parse every replacement now, so that an invalid one fails the reload and not a job.
        for name, rules in self._rewrite_rules.items():
            for replacement in rules.values():
                _set_property(Job(), name, replacement)

    def filter_submission(self, job: Job, context: Context) -> Job | None:
        changed = False
        for name, rules in self._rewrite_rules.items():
            value = _get_property(job, name)
            for pattern, replacement in rules.items():
                if _matches_pattern(value, pattern):
                    _set_property(job, name, replacement)
                    changed = True
                    break
        for name in self._required_names:
            if not _get_property(job, name):
                raise Reject(f"The job needs a value for {name}.")
        for name, patterns in self._allowed_patterns.items():
            value = _get_property(job, name)
            if value and not any(_matches_pattern(value, pattern) for pattern in patterns):
                raise Reject(f"{name} is {value!r}, and must be one of {', '.join(patterns)}.")
        return job if changed else None
