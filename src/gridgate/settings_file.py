"""Reads `gridgate.toml` and the `GRIDGATE_*` overrides into settings structs, with errors that name the key."""

import os
from collections.abc import Iterator
from json import detect_encoding
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin
lazy import tomllib

import msgspec
from msgspec import Struct

from gridgate.errors import InvalidInput
from gridgate.model.text import format_suggestion, parse_duration, quote_value, split_list

_MAX_FILE_BYTES = 1 << 20


def read_settings_file(path: Path) -> bytes:
    """Return the content of `path`, which is empty if the file does not exist."""
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > _MAX_FILE_BYTES:
        raise InvalidInput(f"{path} is larger than the limit of {_MAX_FILE_BYTES >> 20} MiB.")
    return content


def _read_toml(path: Path) -> dict[str, Any]:
    if not (content := read_settings_file(path)):
        return {}
    try:
        return tomllib.loads(content.decode(detect_encoding(content)))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidInput(f"{path} is not valid TOML: {error}.") from None


def _is_section(field_type: object) -> bool:
    return isinstance(field_type, type) and get_origin(field_type) is None and issubclass(field_type, Struct)


def _parse_string(field_type: Any, text: str, name: str) -> Any:
    """Parse the string forms that msgspec does not: durations, choices in any letter case, and lists."""
    if get_origin(field_type) is Annotated and get_args(field_type)[1].description == "duration":
        return parse_duration(text)
    if get_origin(field_type) is Literal:
        return text.strip().lower()
    if get_origin(field_type) is list:
        # A filter's lists are command lines, in which a comma is not a separator.
        return [text] if name.startswith("filter.") else split_list(text)
    return text


def _convert_value(field_type: Any, value: Any, name: str, origin: str) -> Any:
    """Convert the setting `name` to `field_type`. `origin` is the file or variable that errors name."""
    if _is_section(field_type):
        return field_type(**convert_section(field_type, value, f"{name}.", origin))
    if get_origin(field_type) is dict and _is_section(get_args(field_type)[1]) and isinstance(value, dict):
        return {
            key: _convert_value(get_args(field_type)[1], entry, f"{name}.{key}", origin) for key, entry in value.items()
        }
    try:
        if isinstance(value, str):
            value = _parse_string(field_type, value, name)
        if name == "rerun.states" and isinstance(value, list):
            value = [str(state).upper() for state in value]
        return msgspec.convert(value, field_type, strict=False)
    except (msgspec.ValidationError, InvalidInput) as error:
        choices = f" Choose from {', '.join(get_args(field_type))}." if get_origin(field_type) is Literal else ""
        raise InvalidInput(f"{origin}: {name} is invalid: {str(error).rstrip('.')}.{choices}") from None


def _get_field_types(section_type: type[Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(section_type) if field.name != "home"}


def convert_section(section_type: type[Struct], table: object, prefix: str, origin: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InvalidInput(f"{origin}: {prefix[:-1]} must be a table, written [{prefix[:-1]}].")
    if not table:
        return {}
    field_types = _get_field_types(section_type)
    values = {}
    for raw_key, value in table.items():
        key = raw_key.lower().replace("-", "_")
        if key not in field_types:
            suggestion = format_suggestion(key, field_types)
            raise InvalidInput(f"{origin}: there is no setting {quote_value(prefix + raw_key)}.{suggestion}")
        if key in values:
            raise InvalidInput(f"{origin}: {prefix}{key} is set twice.")
        values[key] = _convert_value(field_types[key], value, prefix + key, origin)
    return values


def list_overrides(settings_type: type[Struct]) -> Iterator[tuple[str, str, str]]:
    """Yield the variable, section name and key of each setting in the environment."""
    for variable in os.environ:
        if variable.startswith("GRIDGATE_"):
            name, _, key = variable.removeprefix("GRIDGATE_").lower().partition("_")
            if key and name in settings_type.__struct_fields__:
                yield variable, name, key


def apply_override(settings_type: type[Struct], sections: dict[str, Any], variable: str, name: str, key: str) -> None:
    """Set `key` of `sections[name]` to the value of the environment `variable`."""
    section_type: Any = _get_field_types(settings_type).get(name)
    if _is_section(section_type):
        overrides = convert_section(section_type, {key: os.environ[variable]}, f"{name}.", variable)
        sections[name] = msgspec.structs.replace(sections.get(name) or section_type(), **overrides)


def read_sections(settings_type: type[Struct], path: Path) -> dict[str, Any]:
    """Return the sections of `settings_type` that the file at `path` or the environment sets, by name."""
    sections = convert_section(settings_type, _read_toml(path), "", str(path))
    for variable, name, key in list_overrides(settings_type):
        apply_override(settings_type, sections, variable, name, key)
    return sections
