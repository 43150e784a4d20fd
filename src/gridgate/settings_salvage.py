"""Reads the valid sections of settings that contain an error, so that commands that need only those still work."""

import re
import tomllib
from contextlib import suppress
from difflib import get_close_matches
from json import detect_encoding
from pathlib import Path
from typing import Any

from msgspec import Struct

from gridgate.errors import InvalidInput
from gridgate.settings_file import apply_override, convert_section, list_overrides, read_settings_file

_TABLE_START = re.compile(r"^(?=[ \t]*\[)", re.MULTILINE)
_TABLE_NAME = re.compile(r"""[ \t]*\[+\s*["']?([\w-]+)""")
_COMMENT = re.compile(r"(^|\s)#.*")
# Invalid text that matches this may have been meant to select the cluster, in whichever section it is.
_CLUSTER_SELECTION = re.compile(r"redis|unix:|^\W*(url|prefix)\b", re.IGNORECASE | re.MULTILINE)
# The only key of [redis] that does not select the cluster. No client reads it.
_ALLOW_VOLATILE_LINE = re.compile(r"^[ \t]*(allow|\w*volatile).*", re.IGNORECASE | re.MULTILINE)


class _Salvage:
    def __init__(self, settings_type: type[Struct], path: Path) -> None:
        self._settings_type, self._path = settings_type, path
        self._section_names = [name for name in settings_type.__struct_fields__ if name != "home"]
        self.sections: dict[str, Any] = {}
        self.errors: dict[str, str] = {}

    def _reject(self, name: str, text: str, message: str) -> None:
        """Record the error in `text` for the section that `name` resembles, and for any other that it may concern."""
        names = get_close_matches(name.lower(), self._section_names, 1)
        if _CLUSTER_SELECTION.search(_COMMENT.sub("", text)):
            names.append("redis")
        for section_name in names:
            self.errors.setdefault(section_name, message)

    def _read_table(self, text: str, file_error: str) -> None:
        """Read `text`, which is one table or the lines before the first."""
        name = match[1] if (match := _TABLE_NAME.match(text)) else ""
        try:
            if "\N{REPLACEMENT CHARACTER}" in _COMMENT.sub("", text):
                raise InvalidInput(file_error)
            table = tomllib.loads(_ALLOW_VOLATILE_LINE.sub("", text) if name == "redis" else text)
            sections = convert_section(self._settings_type, table, "", str(self._path))
        except (InvalidInput, tomllib.TOMLDecodeError, RecursionError) as error:
            self._reject(name, text, str(error) if isinstance(error, InvalidInput) else file_error)
            return
        for name, section in sections.items():
            if name not in self.sections:
                self.sections[name] = section
            elif isinstance(section, dict) and section.keys().isdisjoint(self.sections[name]):
                self.sections[name] |= section
            else:
                self.errors.setdefault(name, file_error)

    def read_file(self, file_error: str) -> None:
        try:
            content = read_settings_file(self._path)
        except InvalidInput as error:
            self.errors = dict.fromkeys(self._section_names, str(error))
            return
        text = content.decode(detect_encoding(content), errors="replace")
        # The error may be in a variable, and a valid file may spread a section over several tables.
        with suppress(InvalidInput, tomllib.TOMLDecodeError, RecursionError, UnicodeDecodeError):
            table = tomllib.loads(content.decode(detect_encoding(content)))
            self.sections = convert_section(self._settings_type, table, "", str(self._path))
            return
        for table_text in _TABLE_START.split(text):
            self._read_table(table_text, file_error)

    def read_environment(self) -> None:
        for variable, name, key in list_overrides(self._settings_type):
            try:
                apply_override(self._settings_type, self.sections, variable, name, key)
            except InvalidInput as error:
                self.errors.setdefault(name, str(error))


def salvage_sections(settings_type: type[Struct], path: Path, error: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the sections that could be read, and an error message for each that must not be used, both by name.

    `error` is the message from reading the settings as a whole, which has the right line number for a syntax error.
    """
    salvage = _Salvage(settings_type, path)
    salvage.read_file(error)
    salvage.read_environment()
    return salvage.sections, salvage.errors
