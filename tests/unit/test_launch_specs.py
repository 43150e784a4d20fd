"""What the node tells the shim about a task."""

import pytest

from gridgate import Job, Task
from gridgate.node.cached_job import CachedJob
from gridgate.node.launch_specs import build_shim_assignment
from gridgate.store.commands.nodes import JobMetadata
from gridgate.store.schema.nodes import AssignmentRecord, Slot


@pytest.mark.parametrize(
    ("task_fields", "forbids_env"),
    [
        ({}, False),
        ({"valid_exit_codes": "0,3"}, False),
        ({"valid_exit_codes": "0..127"}, True),
        ({"warning_threshold": 0}, True),
        ({"error_threshold": 200}, True),
    ],
)
def test_env_is_forbidden_if_its_failure_would_not_count_as_an_error(task_fields, forbids_env):
    record = AssignmentRecord(
        serial=1,
        job=1,
        task=0,
        node="n",
        boot_id="boot",
        spool_id="spool",
        state="running",
        first_ordinal=0,
        count=1,
        done_count=0,
        slots=[Slot("n", 1, 1)],
    )
    job = CachedJob(Job(tasks=[Task("x", **task_fields)]))
    assignment, _ = build_shim_assignment(job, JobMetadata(id=1, submitted=0, owner="root"), record, None)
    assert (assignment.forbids_env is True) == forbids_env
