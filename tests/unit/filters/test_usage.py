from datetime import datetime

from gridgate.filters.usage import Usage
from tests.unit.filters.driver import FilterDriver, make_job


def test_budget_counts_running_jobs_and_resets_each_period(set_time):
    driver = FilterDriver(Usage(core_hours=10, period="week", accounts={"bob": {"core_hours": 0}}))
    first = make_job(1)
    set_time("2027-01-05T00:00Z")
    assert driver.evaluate_job(first, 4) == "START"
    assert driver.evaluate_job(make_job(2, owner="bob")) == "HOLD"
    set_time("2027-01-05T03:00Z")
    assert driver.evaluate_job(make_job(3)) == "HOLD"
    assert "10 core-hours" in driver.last_verdict.reason
    for _ in range(2):
        driver.release_job(first, core_seconds=9 * 3600)
    assert driver.evaluate_job(make_job(3)) == "START"
    set_time("2027-01-10T23:30Z")
    assert driver.evaluate_job(make_job(4)) == "HOLD"
    assert driver.last_verdict.until == datetime.fromisoformat("2027-01-11T00:00Z").timestamp()
    set_time("2027-01-11T00:00Z")
    assert driver.evaluate_job(make_job(4)) == "START"


def test_project_limits_on_jobs_and_cores_are_enforced():
    driver = FilterDriver(Usage(by="project", max_jobs=2, max_cores=6))
    first, second, third = (make_job(job_id, project="p") for job_id in (1, 2, 3))
    assert driver.evaluate_job(first, 4) == "START"
    assert driver.evaluate_job(second, 4) == "START"
    assert driver.last_verdict.units == 2
    assert driver.evaluate_job(third) == "HOLD"
    assert driver.evaluate_job(make_job(4, project="q")) == "START"
    first.project = "renamed"
    assert driver.release_job(first) == [3]
    assert driver.evaluate_job(third) == "START"
