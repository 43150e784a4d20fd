"""Conversion of the options of `run` and `submit` to a Job."""

import codecs
import io

import click
import pytest

from gridgate.cli.job_options import build_job, read_items
from gridgate.cli.run_commands import submit_command
from gridgate.errors import InvalidInput


def parse_job(*args):
    with submit_command.make_context("submit", list(map(str, args))) as context:
        return build_job(context.params)


def parse_items(data, null_terminated=False):
    file = io.BytesIO(data)
    file.name = "items"
    return read_items(file, null_terminated)


def test_one_argument_is_a_shell_command_line_and_several_are_an_argv():
    assert parse_job("--", "echo a; echo b").tasks[0].command_line == "echo a; echo b"
    assert parse_job("--", "echo", "a; b", "--", "--name").tasks[0].command_line == "echo 'a; b' -- --name"


def test_options_set_the_job_fields(monkeypatch):
    monkeypatch.setenv("EXPORTED", "1")
    options = "--sweep 1-9:2 --cores 2 -j 3 --runtime 15m --license a:2 --license b:* --env A=b=c --export EXPORTED"
    job = parse_job(*options.split(), "--priority", "Highest", "--max-failures", 4, "--tolerate", 1, "--", "true")
    assert (job.max_units, job.runtime, job.priority, job.tolerated_failures) == (6, 900, 4000, 1)
    assert (job.licenses, job.env) == ({"a": 2, "b": None}, {"EXPORTED": "1", "A": "b=c"})
    assert (list(job.tasks[0].sweep), job.tasks[0].min_units, job.tasks[0].max_failures) == ([1, 3, 5, 7, 9], 2, 4)


def test_options_override_only_their_own_fields_of_a_job_file(tmp_path):
    path = tmp_path / "job.xml"
    path.write_text('<Job Name="old" Project="p" Priority="Lowest"><Tasks><Task CommandLine="x"/></Tasks></Job>')
    job = parse_job(path, "--name", "new", "--gpus", 2)
    assert (job.name, job.project, job.priority, job.unit, job.tasks[0].min_units) == ("new", "p", 0, "Gpu", 2)


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        ("", "after --"),
        ("echo hello", "after --"),
        ("hostname", "put -- before"),
        ("--cores 1 --gpus 1 -- x", "not both"),
        ("--env A -- x", "NAME=VALUE"),
        ("--export NOT_SET_ANYWHERE -- x", "NOT_SET_ANYWHERE"),
        ("--runtime soon -- x", "soon"),
        ("--each /dev/null -- x", "no items"),
        ("-0 -- x", "--each"),
    ],
)
def test_invalid_arguments_raise_an_error_with_the_cause(args, expected_message):
    with pytest.raises((InvalidInput, click.UsageError), match=expected_message):
        parse_job(*args.split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("trailing_newlines", [0, 1, 2])
def test_items_are_independent_of_encoding_and_line_endings(encoding, newline, trailing_newlines):
    items = ["a b", "é\u2028x", "c"]
    assert parse_items((newline.join(items) + newline * trailing_newlines).encode(encoding)) == items


def test_nul_terminated_items_may_contain_newlines():
    assert parse_items(b"a\nb\0 \0", null_terminated=True) == ["a\nb", " "]


def test_nul_characters_require_the_null_option():
    with pytest.raises(InvalidInput, match="-0"):
        parse_items(b"one\0two\0")


@pytest.mark.parametrize("bom", [b"", codecs.BOM_UTF8])
def test_decoding_error_reports_the_item_number(bom):
    with pytest.raises(InvalidInput, match="item 2"):
        parse_items(bom + b"one\n\xe9t\xe9\n")
