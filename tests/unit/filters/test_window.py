from datetime import datetime

import pytest

from gridgate.filters.window import Window
from tests.unit.filters.driver import FilterDriver, make_job


@pytest.mark.parametrize(
    ("now", "expected_until"),
    [
        ("2027-03-24T12:00+01:00", "2027-03-24T18:00+01:00"),
        ("2027-03-25T07:59+01:00", None),
        ("2027-03-27T07:59+01:00", None),
        ("2027-03-27T08:00+01:00", "2027-03-28T12:00+02:00"),
    ],
)
def test_window_spans_midnight_and_a_daylight_saving_transition(set_time, now, expected_until):
    set_time(now)
    driver = FilterDriver(Window(["Mon - Fri 18:00-8:00", "sunday 12:00-13:00"], "Europe/Madrid"))
    assert (driver.evaluate_job(make_job(1)), driver.last_verdict.until) == (
        ("HOLD", datetime.fromisoformat(expected_until).timestamp()) if expected_until else ("START", None)
    )
