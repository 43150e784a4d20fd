"""Each Lua command agrees with its Python declaration, and the Lua sources follow the store's rules."""

import importlib
import pkgutil
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from msgspec import inspect

from gridgate.store import commands
from gridgate.store.commands.base import Command, get_signature
from gridgate.store.library import LUA_DIRECTORY, read_modules
from gridgate.store.names import Names
from gridgate.store.permissions import list_store_requests

MODULES = read_modules(Names("gridgate"), strict=False)
ERROR_CODES = {"job_not_found": "not-found", "node_not_found": "not-found", "invalid_state": "conflict"}
ERROR_CODES["admin_hold"] = "forbidden"


def list_command_types():
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}")
    return [command_type for base in Command.__subclasses__() for command_type in base.__subclasses__()]


COMMAND_TYPES = {get_signature(command_type).name: command_type for command_type in list_command_types()}


def remove_comments(source):
    return re.sub(r"--.*", "", source)


def test_each_lua_command_has_one_declaration():
    assert sorted(COMMAND_TYPES) == sorted(path.stem for path in Path(LUA_DIRECTORY, "commands").iterdir())
    assert len(COMMAND_TYPES) == len(list_command_types())


@pytest.mark.parametrize(("name", "command_type"), COMMAND_TYPES.items())
def test_header_and_code_match_the_declaration(name, command_type):
    source = MODULES[f"commands/{name}.lua"]
    header, code = source.split("\n\n")[0], remove_comments(source)
    fields = list(command_type.__struct_fields__)
    assert re.findall(r"^--   (\w+)", header.partition("-- Args:")[2], re.MULTILINE) == fields
    assert set(re.findall(r"\bargs\.(\w+)", code)) == set(fields)
    assert re.search(r"^-- Reply: (\w+)$", header, re.MULTILINE)[1] == get_signature(command_type).reply_type.__name__
    assert ("-- Blobs:" in header) == ("function(args, blobs)" in code)

    returned_codes = {ERROR_CODES[each] for each in re.findall(r"\berrors\.(\w+)\(", code) if each != "create"}
    returned_codes |= set(re.findall(r"errors\.create\('([\w-]+)'", code))
    assert set(re.findall(r"[\w-]+", header.partition("-- Errors:")[2])) == returned_codes


@pytest.mark.parametrize("command_type", COMMAND_TYPES.values())
def test_no_argument_is_encoded_as_null(command_type):
    """cjson decodes null as a truthy value, so a field that may be None must be omitted as a default."""
    for field in inspect.type_info(command_type).fields:
        if isinstance(field.type, inspect.UnionType) and field.type.includes_none:
            assert field.default is None


def test_lua_modules_have_no_circular_dependencies():
    dependencies = {
        path.removesuffix(".lua").replace("/", "."): re.findall(r"require\('([\w.]+)'\)", source)
        for path, source in MODULES.items()
    }
    assert set(TopologicalSorter(dependencies).static_order()) == dependencies.keys()


def test_every_function_that_is_called_on_a_module_exists():
    """luacheck checks local names, and this checks the fields of required modules."""
    for path, source in MODULES.items():
        code = remove_comments(source)
        for name, module in re.findall(r"local (\w+) = require\('([\w.]+)'\)", code):
            definition = MODULES[f"{module.replace('.', '/')}.lua"]
            for field in set(re.findall(rf"(?<![\w.']){name}\.(\w+)", code)):
                pattern = rf'\["{field}"\]=' if module == "schema" else rf"\b{name}\.{field}( =|\()"
                assert re.search(pattern, definition), f"{path} uses {name}.{field}, which is not defined."


def test_permission_check_covers_every_redis_command_that_lua_sends():
    pattern = r"(?:db\.read|db\.write|db\.write_buffered|redis\.p?call)\('([A-Z]+)'"
    sent_commands = set(re.findall(pattern, "".join(MODULES.values())))
    assert sent_commands - {request[0] for request in list_store_requests(Names("gridgate"))} == set()


def test_only_one_function_changes_the_state_of_a_stored_job():
    assignment = re.compile(r"^\s*(?:[\w.]+, )*\w*job\.state(?:, [\w.]+)* =[^=]", re.MULTILINE)
    paths = [path for path, source in MODULES.items() for _ in assignment.findall(source)]
    assert paths == ["lib/jobs.lua", "commands/submit_jobs.lua"]
