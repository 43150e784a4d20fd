"""Type and bounds checks of arguments. Each failure is an InvalidInput that names the parameter and its value."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from enum import EnumType
from functools import cache
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec import UNSET, Struct
from msgspec.structs import FieldInfo

from gridgate.errors import InvalidInput
from gridgate.model.job import Job, Task
from gridgate.model.text import quote_value
lazy from gridgate.model import checks

MAX_INTEGER = 2**63 - 1
_MAX_RANGE_LENGTH = 10_000_000


def build_argument_error(name: str, value: object, problem: str) -> InvalidInput:
    """Return the error for the parameter `name`. A token in `value` is masked."""
    try:
        quoted = re.sub(r"gg_[0-9a-f]{16,}", "gg_...", quote_value(value))
    except ValueError, RecursionError:
        quoted = f"(a very large {type(value).__name__})"
    return InvalidInput(f"Invalid {name} {quoted}: {problem[:1].lower()}{problem[1:].rstrip('.')}.")


@cache
def get_fields(struct_type: type[Struct]) -> tuple[FieldInfo, ...]:
    return msgspec.structs.fields(struct_type)


def _list_choices(expected_type: object) -> list[str]:
    """Return the values of the enums and literals in `expected_type`."""
    if isinstance(expected_type, EnumType):
        return list(map(str, expected_type))
    if get_origin(expected_type) is Literal:
        return list(get_args(expected_type))
    return [choice for argument in get_args(expected_type) for choice in _list_choices(argument)]


def _find_encoding_problem(value: object) -> str | None:
    """Return why JSON, a URL or Redis cannot carry `value` unchanged, or None if they can."""
    if isinstance(value, str):
        if "\0" in value:
            return "it contains a NUL character"
        if not value.isascii() and re.search(r"[\ud800-\udfff]", value):
            return "it contains a surrogate, so it is not valid UTF-8 text"
    elif isinstance(value, int):
        if abs(value) > MAX_INTEGER:
            return "the number is out of range"
    elif isinstance(value, list | tuple | set | frozenset | dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return next(filter(None, map(_find_encoding_problem, items)), None)
    return None


def validate_argument(name: str, value: object, expected_type: Any, *, from_text: bool = False) -> Any:
    """Return `value` as `expected_type`, which may carry `msgspec.Meta` bounds.

    With `from_text`, as for a query string, numbers are parsed from strings.
    """
    try:
        converted = msgspec.convert(value, expected_type, strict=not from_text, builtin_types=(bytes, datetime))
    except msgspec.ValidationError as error:
        choices = _list_choices(expected_type)
        if choices and get_origin(expected_type) is not list and not isinstance(value, list):
            raise build_argument_error(name, value, f"expected one of {', '.join(choices)}") from None
        raise build_argument_error(name, value, str(error)[:200]) from None
    except ValueError:  # msgspec cannot format a surrogate or an integer of thousands of digits.
        raise build_argument_error(name, value, _find_encoding_problem(value) or "it is out of range") from None
    if problem := _find_encoding_problem(value):
        raise build_argument_error(name, value, problem)
    return converted


def validate_struct[S: Struct](name: str, value: object, struct_type: type[S]) -> S:
    """Return a copy of `value` with each field validated. A Struct's constructor checks no types."""
    if not isinstance(value, struct_type):
        raise build_argument_error(name, value, f"expected a {struct_type.__name__}, not {type(value).__name__}")
    prefix = f"{name}." if name else ""
    arguments = {
        field.name: validate_argument(prefix + field.name, argument, field.type)
        for field in get_fields(struct_type)
        if (argument := getattr(value, field.name)) is not UNSET
    }
    return struct_type(**arguments)


def validate_iterable[T](name: str, value: Iterable[T]) -> list[T]:
    """Return the items of `value` as a list, without validating them."""
    if isinstance(value, list):
        return value
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | bytearray | Mapping):
        raise build_argument_error(name, value, f"expected a list, not {type(value).__name__}")
    if isinstance(value, range) and value[_MAX_RANGE_LENGTH:]:
        raise build_argument_error(name, value, f"expected at most {_MAX_RANGE_LENGTH:,} items")
    return list(value)


def validate_key(key: object) -> None:
    try:
        checks.check_key(key)
    except InvalidInput as error:
        raise build_argument_error("key", key, str(error)) from None


def _validate_job_fields(name: str, job: Job) -> None:
    """If `job` is invalid, raise for a field of the wrong type, which `check_job` does not name."""
    try:
        checks.check_job(job)
    except InvalidInput, AttributeError, TypeError:
        validate_struct(name, job, Job)
        for task_index, task in enumerate(job.tasks):
            validate_struct(f"{name}.tasks[{task_index}]", task, Task)


def validate_jobs(jobs: Sequence[Job], keys: Sequence[str | None]) -> None:
    """Check jobs and their keys. Valid jobs pass through `check_jobs` only, because submission is a hot path."""
    try:
        checks.check_jobs(jobs, keys)
    except InvalidInput, AttributeError, TypeError:
        for key in keys:
            if key is not None:
                validate_key(key)
        for job_index, job in enumerate(jobs):
            _validate_job_fields("job" if len(jobs) == 1 else f"jobs[{job_index}]", job)
        raise


def localize_time(name: str, value: datetime | None) -> datetime | None:
    """Return `value` with a time zone. A naive datetime is local time."""
    if not isinstance(value, datetime):
        return value
    try:
        return value.astimezone()
    except ValueError, OverflowError:
        raise build_argument_error(name, value, "the time is out of range") from None
