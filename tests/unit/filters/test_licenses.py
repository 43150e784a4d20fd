import subprocess
from itertools import pairwise

import pytest

from gridgate import Task
from gridgate.filters.license_server import parse_status
from gridgate.filters.licenses import Licenses
from tests.unit.filters.driver import FilterDriver, make_job
from tests.unit.filters.license_server_state import create_license_server


def test_job_books_all_of_its_licenses_or_none():
    driver = FilterDriver(Licenses({"a": 1, "b": 1}))
    jobs = [make_job(1, licenses={"b": 1}), make_job(2, licenses={"a": 1, "b": 1}), make_job(3, licenses={"A": 1})]
    assert [driver.evaluate_job(job) for job in jobs] == ["START", "HOLD", "START"]


def test_freed_tokens_are_reserved_for_the_head_of_the_wait_queue():
    driver = FilterDriver(Licenses({"s": 4}))
    small = [make_job(job_id, licenses={"s": 1}) for job_id in range(6)]
    large = make_job(9, licenses={"s": 3}, priority=3000)
    assert [driver.evaluate_job(job) for job in (*small[:5], large)] == ["START"] * 4 + ["HOLD"] * 2
    assert driver.release_job(small[0]) == []
    assert driver.evaluate_job(small[5]) == "HOLD"
    assert driver.release_job(small[1]) == []
    assert driver.release_job(small[2]) == [9]
    assert driver.evaluate_job(large) == "START"
    assert driver.release_job(small[3]) == [4]


def test_ended_job_is_removed_from_the_wait_queue():
    driver = FilterDriver(Licenses({"s": 2}))
    jobs = [make_job(job_id, licenses={"s": count}) for job_id, count in enumerate([1, 2, 1])]
    assert [driver.evaluate_job(job) for job in jobs] == ["START", "HOLD", "HOLD"]
    assert driver.release_job(jobs[1]) == [2]
    assert driver.evaluate_job(jobs[2]) == "START"


def test_a_late_or_repeated_revert_cannot_undo_a_newer_booking():
    driver = FilterDriver(Licenses({"s": 1}))
    first = make_job(1, licenses={"s": 1})
    driver.evaluate_job(first)
    driver.evaluate_job(first)
    driver.revert_job(first, evaluation_id=1)
    driver.revert_job(first, evaluation_id=1)
    assert driver.evaluate_job(make_job(2, licenses={"s": 1})) == "HOLD"
    first.licenses = {}
    driver.revert_job(first)
    assert driver.state.woken_job_ids == [2]


def test_per_unit_tokens_follow_the_allocation_size():
    driver = FilterDriver(Licenses({"s": 5}))
    sweep = make_job(1, licenses={"s": None}, tasks=[Task("x", min_units=2)])
    assert driver.evaluate_job(sweep, 8) == "START"
    assert driver.last_verdict.units == 4
    driver.release_job(sweep, remaining_units=2)
    assert driver.evaluate_job(sweep, 4) == "START"
    assert driver.evaluate_job(make_job(2, licenses={"s": 3})) == "HOLD"
    driver.revert_job(sweep)
    assert driver.evaluate_job(make_job(2, licenses={"s": 3})) == "START"


def test_request_above_the_total_is_held_without_blocking_other_jobs():
    driver = FilterDriver(Licenses({"s": 2}))
    assert driver.evaluate_job(make_job(1, licenses={"s": 3})) == "HOLD"
    assert "only 2 in all" in driver.last_verdict.reason
    assert driver.evaluate_job(make_job(2, licenses={"s": 2})) == "START"


def test_long_wait_queue_is_paged_and_keeps_its_order():
    driver = FilterDriver(Licenses({"s": 1}))
    jobs = [make_job(job_id, licenses={"s": 1}) for job_id in range(400)]
    for job in jobs:
        driver.evaluate_job(job)
    assert max(len(value or b"") for value in driver.state.values.values()) < 2000
    for current, successor in pairwise(jobs):
        assert driver.release_job(current) == [successor.id]
        assert driver.evaluate_job(successor) == "START"


@pytest.mark.parametrize(
    ("output_format", "options", "external_user"),
    [("lmstat", {}, "bob"), ("lmstat", {}, "ann"), ("plain", {"checkout_time": "0"}, "bob")],
)
def test_booked_and_external_checkouts_each_count_once(tmp_path, output_format, options, external_user):
    server = create_license_server(tmp_path, 3, external_user)

    def evaluate_without_cache(job_id):
        driver.filter = Licenses(command=[*server, "status", output_format], **options)
        return driver.evaluate_job(make_job(job_id, licenses={"solver": 1}))

    driver = FilterDriver(None)
    for job_id in (1, 2):
        assert evaluate_without_cache(job_id) == "START"
        subprocess.run([*server, "checkout", "ann"], check=True)
    assert evaluate_without_cache(3) == "HOLD"


@pytest.mark.parametrize("output_format", ["lmstat", "plain"])
def test_cached_status_does_not_overbook(tmp_path, output_format):
    driver = FilterDriver(Licenses(command=[*create_license_server(tmp_path, 2, "bob"), "status", output_format]))
    assert [driver.evaluate_job(make_job(job_id, licenses={"solver": 1})) for job_id in (1, 2)] == ["START", "HOLD"]


@pytest.mark.parametrize("command", [["false"], ["no-such-program"], ["echo", "garbage"], ["echo", "other 1 0"]])
def test_no_licensed_job_starts_while_the_server_cannot_be_read(command):
    driver = FilterDriver(Licenses(command=command))
    assert driver.evaluate_job(make_job(1, licenses={"solver": 1})) == "HOLD"
    assert "cannot be read" in driver.last_verdict.reason
    expected_code = "license-not-listed" if "other 1 0" in command else "license-server-unreadable"
    assert driver.last_verdict.problem == expected_code
    assert driver.evaluate_job(make_job(2)) == "START"


def test_lmstat_user_line_with_several_tokens_is_parsed():
    text = "Users of X:  (Total of 1 license issued;  Total of 0 licenses in use)\r\n"
    text += "Users of y:  (Total of 9 licenses issued;  Total of 4 licenses in use)\r\n"
    licenses = parse_status(text + "    ann h :0 (v2) (s/1 7), start Fri 1/1 0:01, 4 licenses\r\n")
    assert licenses["x"].total == 1
    assert licenses["y"].used == 4
    assert licenses["y"].used_by_user == {"ann": 4}
