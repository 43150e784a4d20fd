"""The built-in filters read and write the state that release 0.1.0 stored."""

import pytest

from gridgate.filters.licenses import Licenses
from gridgate.filters.usage import Usage
from tests.unit.filters.driver import FILTER_NAME, FilterDriver, make_job

# Written by release 0.1.0 at WRITE_TIME. Job 1 started with 2 cores in evaluation 1; job 70 was held in evaluation 2.
WRITE_TIME = "2027-01-05T00:00Z"
LICENSES_STATE = {
    "state": b'{"bookings":{"1":{"1":{"solver":2}}},'
    b'"jobs":{"1":{"owner":"ann","since":1799107200.0,"elsewhere":{"solver":0}}}}',
    "waiter/70": b'{"level":2000,"lines":["solver"],"run":2}',
    "line/solver/2000/1": b'{"70":[2,1799107800]}',
    "line/solver": b"[[2000,1]]",
}
USAGE_STATE = {
    "account/p": b'{"period":1798761600.0,"used":0.0,"counted":1799107200.0,'
    b'"accrued":{"1":0.0},"bookings":{"1":{"1":{"cores":2}}}}',
    "job/1": b'"p"',
    "waiter/70": b'{"level":2000,"lines":["jobs/p"],"run":2}',
    "line/jobs/p/2000/1": b'{"70":[1,1799107800]}',
    "line/jobs/p": b"[[2000,1]]",
}

for_each_filter = pytest.mark.parametrize(
    ("filter_instance", "stored_state"),
    [(Licenses({"solver": 2}), LICENSES_STATE), (Usage(by="project", core_hours=10, max_jobs=1), USAGE_STATE)],
    ids=["licenses", "usage"],
)


def make_licensed_job(job_id):
    return make_job(job_id, project="p", licenses={"solver": 2})


def add_namespace(stored_state):
    return {(FILTER_NAME, key): value for key, value in stored_state.items()}


@for_each_filter
def test_written_state_equals_the_released_format(set_time, filter_instance, stored_state):
    set_time(WRITE_TIME)
    driver = FilterDriver(filter_instance)
    assert [driver.evaluate_job(make_licensed_job(job_id), units=2) for job_id in (1, 70)] == ["START", "HOLD"]
    assert driver.state.values == add_namespace(stored_state)


@for_each_filter
def test_released_booking_and_wait_queue_stay_effective(set_time, filter_instance, stored_state):
    set_time("2027-01-05T00:01Z")
    driver = FilterDriver(filter_instance)
    driver.state.values = add_namespace(stored_state)
    driver.last_evaluation_ids[1] = 1
    assert driver.evaluate_job(make_licensed_job(71)) == "HOLD"
    assert driver.release_job(make_licensed_job(1)) == [70]
    assert driver.evaluate_job(make_licensed_job(70)) == "START"


@pytest.mark.parametrize(("now", "expected"), [("2027-01-05T04:59Z", "START"), ("2027-01-05T05:00Z", "HOLD")])
def test_released_account_continues_to_accrue_usage(set_time, now, expected):
    set_time(now)
    driver = FilterDriver(Usage(by="project", core_hours=10))
    driver.state.values = add_namespace(USAGE_STATE)
    assert driver.evaluate_job(make_licensed_job(71)) == expected
