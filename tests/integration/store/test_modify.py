"""A `modify` gives a job the same settings as a submission of the resulting description."""

from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from gridgate import Task
from gridgate.model.codec import encode
from gridgate.model.verdict import VerdictCode
from gridgate.model.views import Changes
from gridgate.store.commands.jobs import RequestChange
from gridgate.store.job_reads import read_record, read_spec
from gridgate.store.schema.jobs import JobSettings, PendingChange
from tests.integration.store.simulator import build_verdict

FILTER_EDITS = [
    {"retries": 2},
    {"tolerated_failures": 3},
    {"fail_on_task_failure": True},
    {"fail_dependent_tasks": False},
    {"preemptable": False},
    {"run_until_canceled": True},
    {"exclusive": True, "runtime": 60, "max_units": 12},
    {"after": [1]},
]


def modify_job(simulator, job_id, filter_edit):
    """Change the job's name, while the submission filter applies `filter_edit`."""
    simulator.engine.edit_job = lambda job: replace(job, **filter_edit)
    change = PendingChange("change", encode(Changes(name="modified")).decode(), "name", by_admin=True)
    simulator.store.execute(RequestChange(job_id, change))
    simulator.run_stage("submit")


def read_settings(simulator, job_id):
    record = read_record(simulator.store, job_id)
    fields = {*JobSettings.__struct_fields__, "has_unfinished_parents"} - {"rank"}
    return {field: getattr(record, field) for field in fields}


@pytest.mark.parametrize("filter_edit", FILTER_EDITS, ids=str)
def test_modified_job_has_the_settings_of_a_submitted_one(simulator, filter_edit):
    simulator.submit_job(Task("parent", min_units=9))
    modified = simulator.submit_job(Task("x", min_units=9))
    simulator.run_until_stable()
    original_settings = read_settings(simulator, modified)
    modify_job(simulator, modified, filter_edit)
    submitted = simulator.submit_job(Task("x", min_units=9), name="modified")
    simulator.run_until_stable()
    assert read_settings(simulator, modified) == read_settings(simulator, submitted)
    assert read_settings(simulator, modified) != original_settings | {"name": "modified"}
    assert simulator.describe_state(modified) == simulator.describe_state(submitted)
    simulator.check_invariants([modified])


@pytest.mark.parametrize("is_running", [False, True])
def test_retries_from_a_filter_apply_after_a_modify(simulator, is_running):
    job, node = simulator.submit_job(Task("x")), simulator.nodes[0]
    simulator.run_until_stable() if is_running else simulator.run_stage("submit")
    modify_job(simulator, job, {"retries": 2})
    simulator.run_until_stable()
    while node.assignments:
        node.finish_assignment(next(iter(node.assignments)), ["ERROR"])
    assert [(subjob.state, subjob.attempt) for subjob in simulator.service.subjobs(job)] == [("ERROR", 3)]


def test_edit_that_cannot_apply_to_a_running_job_is_dropped_with_a_note(simulator):
    job = simulator.submit_job(Task("x"))
    simulator.run_until_stable()
    modify_job(simulator, job, {"exclusive": True})
    spec = read_spec(simulator.store, job)
    assert (spec.name, spec.exclusive) == ("modified", None)
    assert ["exclusive" in event.text for event in simulator.service.history(job) if event.kind == "note"] == [True]


def test_hold_from_a_filter_applies_after_a_modify(simulator):
    job = simulator.submit_job(Task("x"))
    simulator.run_stage("submit")
    modify_job(simulator, job, {"hold_until": datetime.fromtimestamp(simulator.clock.now + 100, UTC)})
    simulator.run_until_stable()
    assert simulator.describe_state(job) == "Queued held"


def test_modify_does_not_fail_a_job_whose_finished_parent_has_expired(simulator):
    parent = simulator.submit_job(Task("x"))
    child = simulator.submit_job(Task("x", min_units=9), after=[parent])
    simulator.run_until_stable()
    simulator.nodes[0].finish_assignment(1)
    simulator.advance_clock(simulator.config.retention + 1)
    simulator.run_monitor()
    assert [job.id for job in simulator.service.list_jobs()] == [child]
    modify_job(simulator, child, {})
    assert simulator.describe_state(child) == "Queued no-node-fits"


def test_cancel_during_a_modify_refuses_the_change_and_affects_no_other_job(simulator):
    job = simulator.submit_job(Task("x", min_units=9), runtime=10)
    simulator.run_until_stable()
    simulator.store.execute(RequestChange(job, PendingChange("change", '{"priority":1}', "priority")))
    simulator.service.cancel(job)
    other = simulator.submit_job(Task("x"))
    simulator.run_until_stable()
    assert "Canceled" in read_record(simulator.store, job).last_change.refusal
    assert simulator.describe_state(other) == "Running"


def test_modify_that_adds_a_missing_parent_is_refused(simulator):
    job = simulator.submit_job(Task("x", min_units=9))
    simulator.run_until_stable()
    modify_job(simulator, job, {"after": [99]})
    assert read_record(simulator.store, job).last_change.refusal == "There is no earlier job 99 to wait for."
    assert (simulator.describe_state(job), read_spec(simulator.store, job).after) == ("Queued no-node-fits", [])


def test_hold_that_a_filter_rounds_during_a_modify_is_not_a_new_hold(simulator):
    job = simulator.submit_job(Task("x"))
    simulator.run_until_stable(lambda _: build_verdict(VerdictCode.HOLD, hold_until=simulator.clock.now + 100.5))
    modify_job(simulator, job, {"hold_until": datetime.fromtimestamp(simulator.clock.now + 100, UTC)})
    assert read_record(simulator.store, job).hold is None
