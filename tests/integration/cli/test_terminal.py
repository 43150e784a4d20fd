"""Escaping and JSON output."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridgate.cli import terminal


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.text(st.sampled_from("\x1b\x07\x9b\r\n\u202e[]m2J;é")))
def test_control_characters_are_escaped(text):
    assert terminal.escape_line(text).isprintable()
    assert re.sub("\x1b\\[[0-9;]*m|[\r\n]", "", terminal.escape_job_output(text)).isprintable()


@pytest.mark.parametrize("pages", [[], [[]], [[1], [], [{"a": "\x9b"}, 3]]])
def test_pages_are_printed_as_one_json_array(pages, capsys):
    terminal.print_json_pages(pages)
    output = capsys.readouterr().out
    assert output.isascii()
    assert json.loads(output) == [item for page in pages for item in page]
