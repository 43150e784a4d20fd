"""Validates and converts the options of the built-in filters."""

from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec

from gridgate.model.text import parse_duration


def convert_option[T](name: str, value: Any, expected_type: type[T]) -> T:
    """Return `value` as `expected_type`, or raise a ValueError that names the option."""
    try:
        return msgspec.convert(value, expected_type)
    except msgspec.ValidationError as error:
        raise ValueError(f"the option `{name}` is invalid: {error}") from None


def parse_seconds(value: float | str) -> float:
    """Return the seconds in `value`, which is a number or a duration such as "5m"."""
    return parse_duration(str(value))


def load_time_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise ValueError(f"there is no time zone {name!r}. Write one such as Europe/Madrid, or UTC") from None
