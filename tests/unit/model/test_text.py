import contextlib
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridgate import Job, Task
from gridgate.errors import InvalidInput
from gridgate.model import text
from gridgate.model.exit_codes import create_exit_code_classifier

PARSERS = [
    *(text.parse_duration, text.parse_priority, text.parse_licenses, text.parse_sweep, text.parse_index_list),
    *(text.parse_time, text.parse_exit_codes),
]


@pytest.mark.parametrize(
    ("parse", "input_text", "expected"),
    [
        (text.parse_duration, "90", 90),
        (text.parse_duration, " 1H 30min ", 5400),
        (text.parse_duration, "1:30:00", 5400),
        (text.parse_duration, "250ms", 0.25),
        (text.parse_priority, "abovenormal-300", 2700),
        (text.parse_priority, "3", 3),
        (text.parse_licenses, "a:2, b:*", {"a": 2, "b": None}),
        (text.parse_sweep, "1-10:3", range(1, 11, 3)),
        (text.parse_sweep, "-2--1", range(-2, 0)),
        (text.parse_index_list, "1, 5-8", [range(1, 2), range(5, 9)]),
    ],
)
def test_valid_text_is_parsed(parse, input_text, expected):
    assert parse(input_text) == expected


@pytest.mark.parametrize(
    ("parse", "input_text"),
    [
        *((text.parse_duration, input_text) for input_text in ("", "1:30", "-5", "nan", "1,5h", "5 months")),
        *((text.parse_priority, input_text) for input_text in ("4001", "Highest+1", "high")),
        *((text.parse_licenses, input_text) for input_text in ("a", "a:0", "a:1,a:2")),
        *((text.parse_sweep, input_text) for input_text in ("5", "5-1", "1-5:0", "1-5:")),
        *((text.parse_exit_codes, input_text) for input_text in ("min", "1,,2", "1-3")),
        *((text.parse_time, input_text) for input_text in ("1/2/27", "2027-13-01", "13/13/2027", "7/16/2018 13:00 PM")),
    ],
)
def test_invalid_text_is_rejected(parse, input_text):
    with pytest.raises(InvalidInput):
        parse(input_text)


@pytest.mark.parametrize(
    "input_text",
    [
        *("7/16/2027 6:31:00 PM", "16/07/2027 6:31\u202fp.m.", "16.07.2027 18:31:00", "2027/7/16 18:31:00"),
        *("2027-07-16 18:31", "2027-07-16T20:31:00+02:00", "2027-07-16t18:31:00.0000000z", "2027-07-16 6:31:00 PM"),
    ],
)
def test_parse_time_accepts_iso_and_locale_formats(input_text):
    assert text.parse_time(input_text, naive_is_utc=True) == datetime(2027, 7, 16, 18, 31, tzinfo=UTC)


def test_ambiguous_date_error_shows_both_interpretations():
    with pytest.raises(InvalidInput, match=r"ambiguous.*2027-03-04 or 2027-04-03"):
        text.parse_time("3/4/2027 10:00")


def test_priority_round_trips_through_text():
    assert [text.parse_priority(text.format_priority(priority)) for priority in range(4001)] == list(range(4001))
    assert (text.format_priority(2500), text.format_priority(2700)) == ("Normal+500", "AboveNormal-300")


@pytest.mark.parametrize(
    ("task", "states"),
    [
        ({}, "NORMAL ERROR ERROR ERROR ERROR"),
        ({"valid_exit_codes": "4..8,max..137"}, "ERROR NORMAL NORMAL ERROR NORMAL"),
        ({"warning_threshold": 4, "error_threshold": 8}, "NORMAL NORMAL WARNING ERROR ERROR"),
        ({"error_threshold": 8}, "NORMAL NORMAL NORMAL ERROR ERROR"),
        ({"warning_threshold": 4}, "NORMAL NORMAL WARNING WARNING ERROR"),
    ],
)
def test_exit_codes_are_classified_by_valid_codes_and_thresholds(task, states):
    assert list(map(create_exit_code_classifier(Job(), Task("x", **task)), (0, 4, 8, 9, 137))) == states.split()


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.text("0123456789-+:.,/* TZamphinx\u0663", max_size=24) | st.text(max_size=12))
def test_parsers_raise_only_invalid_input(input_text):
    for parse in PARSERS:
        with contextlib.suppress(InvalidInput):
            assert parse(input_text) is not None
