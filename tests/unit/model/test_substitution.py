import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridgate import Job, Task
from gridgate.model.job import Dialect
from gridgate.model.substitution import create_expander, get_item_variables

ITEM = "a  'b' \"c\" $(echo no) `id` * \\"


def expand_first_subjob(command_line, dialect=Dialect.UNIX, **task):
    return create_expander(Job(dialect=dialect), Task(command_line, **task))(0)


def run_with_item(command_line, item=ITEM):
    command = expand_first_subjob(command_line, each=[item]).command
    return subprocess.check_output(["/bin/sh", "-c", command], env=get_item_variables(command, item), text=True)


@pytest.mark.parametrize(
    ("dialect", "command_line", "command"),
    [
        (Dialect.UNIX, "a {} {:04} *.txt ${X} {a,b} '{print $1}' {{}}", "a 12 0012 *.txt ${X} {a,b} '{print $1}' {}"),
        (Dialect.HPC_PACK, "a * **** ^* ^^* ^x {} ^", "a 12 0012 * ^12 ^x {} ^"),
    ],
)
def test_placeholders_expand_only_in_sweeps(dialect, command_line, command):
    assert expand_first_subjob(command_line, dialect, sweep=range(12, 20)).command == command
    assert expand_first_subjob(command_line, dialect).command == command_line


def test_item_is_unquoted_in_paths():
    assert expand_first_subjob("x", each=["a b"], stdout="{}.log").stdout == "a b.log"


@pytest.mark.parametrize("placeholder", ["<{}>", '"<{}>"', "'<{}>'", '"$(printf %s \\<{}\\>)"', "\"<\"{}'>'"])
def test_item_is_one_literal_word_within_any_quotes(placeholder):
    command_line = "printf '%s|' " + placeholder.replace("<{}>", "\\<{}\\>", placeholder == "<{}>")
    assert run_with_item(command_line) == f"<{ITEM}>|"
    assert run_with_item(shlex.join(["/bin/sh", "-c", command_line])) == f"<{ITEM}>|"


@pytest.mark.parametrize(
    "command_line",
    ['bash -euo pipefail -c "printf %s {}"', """env -i sh -c "printf %s '{}'" """, """sh -ec 'printf %s "$1"' - {}"""],
)
def test_item_is_literal_in_a_nested_shell(command_line):
    assert run_with_item(command_line) == ITEM


def test_item_that_is_the_whole_script_is_executed():
    assert run_with_item("sh -c {}", "echo a; echo b") == "a\nb\n"


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text("{}:03d*^'\"`$()\\ a", max_size=14), st.sampled_from(Dialect))
def test_any_command_line_expands_without_embedding_the_item(command_line, dialect):
    assert isinstance(expand_first_subjob(command_line, dialect, sweep=range(5), stdout=command_line).stdout, str)
    for command in (command_line, f"sh -c {command_line}"):
        assert "item!" not in expand_first_subjob(command, dialect, each=["item!"], stdout=command_line).command
