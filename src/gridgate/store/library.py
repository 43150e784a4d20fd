"""Links the files under lua/ into one library of Redis functions, and maps its line numbers back to those files.

Redis compiles a library once and shares its code between calls. As separate scripts, the commands cost a third more.
"""

import hashlib
import os
import re
from bisect import bisect_right
from functools import cache

from gridgate.store.lua_schema import generate_lua_schema
from gridgate.store.names import Names

LUA_DIRECTORY = os.path.join(os.path.dirname(__file__), "lua")
_PACKAGES = ("lib", "commands", "migration")
_ERROR_LOCATION = r"@?user_function:(\d+)"


def get_library_name_prefix(names: Names) -> str:
    """Return the start of the name of every library for the cluster at `names`. Functions are server-wide."""
    return f"gridgate_{hashlib.sha256(f'{names.prefix}:{names.database}'.encode()).hexdigest()[:8]}_"


def _read_file(path: str) -> str:
    with open(f"{LUA_DIRECTORY}/{path}", "rb", buffering=0) as file:
        return file.read().decode()


def read_modules(names: Names, *, strict: bool) -> dict[str, str]:
    """Return the source of each Lua module by its path under lua/, with the generated `schema.lua`."""
    paths = [
        f"{package}/{file_name}"
        for package in _PACKAGES
        for file_name in sorted(os.listdir(f"{LUA_DIRECTORY}/{package}"))
        if file_name.endswith(".lua")
    ]
    return {"schema.lua": generate_lua_schema(names, strict=strict)} | {path: _read_file(path) for path in paths}


class Library:
    def __init__(self, names: Names, modules: dict[str, str]) -> None:
        """`modules` maps a path such as `lib/jobs.lua`, which Lua requires as `lib.jobs`, to its source."""
        self._modules = modules
        self._loader = _read_file("loader.lua")
        digest = hashlib.sha256("".join([self._loader, *modules, *modules.values()]).encode()).hexdigest()
        self.name = get_library_name_prefix(names) + digest[:16]
        """Includes a digest of the source, so that several releases can share a server."""

    def _list_sections(self) -> list[tuple[str, str]]:
        """Return the path and text of each part of the library. Each file's text follows one line of its part."""
        header = f"#!lua name={self.name}\nlocal LIBRARY_NAME, MODULES, require = '{self.name}', {{}}\n"
        modules = [
            (path, f"MODULES['{path.removesuffix('.lua').replace('/', '.')}'] = function()\n{source}end\n")
            for path, source in self._modules.items()
        ]
        return [("(header)", header), *modules, ("loader.lua", f"\n{self._loader}")]

    def build_source(self) -> str:
        return "".join(text for _, text in self._list_sections())

    def locate_error(self, message: str) -> str:
        """Return Redis's error `message` with each line number of the library replaced by a file and its line."""
        sections, first_lines = self._list_sections(), [1]
        for _, text in sections:
            first_lines.append(first_lines[-1] + text.count("\n"))

        def format_location(match: re.Match[str]) -> str:
            line = int(match[1])
            index = bisect_right(first_lines, line) - 1
            return f"lua/{sections[index][0]}:{line - first_lines[index]}"

        return re.sub(_ERROR_LOCATION, format_location, message)


@cache
def get_library(names: Names, *, strict: bool = False) -> Library:
    return Library(names, read_modules(names, strict=strict))
