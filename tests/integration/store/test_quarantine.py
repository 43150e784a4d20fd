"""A job with a damaged record fails alone, wherever it is, and whichever command meets the damage first."""

import json

import pytest

from gridgate import Job, Task
from gridgate.errors import Conflict
from gridgate.model.verdict import VerdictCode
from tests.integration.store.simulator import build_verdict, start_all

DAMAGES = {
    "truncated": lambda text: text[: len(text) // 2],
    "binary": lambda text: b"\xff\x00\xfe",
    "empty-object": lambda text: b"{}",
    "wrong-type": lambda text: json.dumps(json.loads(text) | {"submitted": "yesterday"}),
    "missing": lambda text: None,
}
STAGES = ["submitted", "queued", "held", "provisional", "blocking", "child", "running", "lost", "finished"]


def advance_job_to(simulator, stage):
    """Return the id of a job that has reached `stage`."""
    parents = [simulator.submit_job(Task("x"))] if stage == "child" else []
    job_id = simulator.submit_job(Task("x", sweep=range(2)), after=parents, runtime=500)
    verdicts = {"held": VerdictCode.HOLD, "blocking": VerdictCode.BLOCK}
    if stage in ("queued", "provisional"):
        simulator.run_stage("submit")
        if stage == "provisional":
            simulator.run_pass()
    elif stage != "submitted":
        simulator.run_until_stable((lambda _: build_verdict(verdicts[stage])) if stage in verdicts else start_all)
    if stage == "lost":
        simulator.suspend_heartbeats(simulator.nodes[0])
    if stage == "finished":
        finish_all_assignments(simulator)
    return job_id


def damage_field(simulator, key, field, damage):
    key = f"{simulator.prefix}:{key}"
    value = DAMAGES[damage](simulator.redis.hget(key, field))
    simulator.redis.hdel(key, field) if value is None else simulator.redis.hset(key, field, value)


def finish_all_assignments(simulator):
    for node in simulator.nodes:
        while node.assignments:
            node.finish_assignment(next(iter(node.assignments)))


def check_failed_alone(simulator, job_id):
    """Check that a job that needs the whole node runs, and that the damaged one is reported and leaves no trace."""
    bystander_id = simulator.submit_job(Task("x", min_units=4))
    for _ in range(2):
        simulator.advance_clock(20)
        simulator.run_until_stable()
        finish_all_assignments(simulator)
    states = {job.id: simulator.describe_state(job.id) for job in simulator.service.list_jobs()}
    simulator.run_monitor()
    assert (states[job_id], states[bystander_id]) == ("Failed quarantined", "Finished")
    problems = {problem.code: problem.job_ids for problem in simulator.service.status().problem_details}
    assert problems["damaged-record"] == [job_id]
    simulator.check_invariants([bystander_id])

    simulator.advance_clock(simulator.config.retention + 1)
    simulator.run_monitor()
    assert list(simulator.redis.scan_iter(f"{simulator.prefix}:job:*", 10_000)) == []
    assert "damaged-record" not in simulator.service.status().problem_codes


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("stage", STAGES)
def test_damaged_job_record_fails_its_job_alone(simulator, stage, damage):
    job_id = advance_job_to(simulator, stage)
    damage_field(simulator, f"job:{job_id}", "record", damage)
    check_failed_alone(simulator, job_id)


@pytest.mark.parametrize("damage", ["truncated", "empty-object"])
@pytest.mark.parametrize(
    ("stage", "key", "field"),
    [
        ("queued", "job:1", "t0"),
        ("running", "job:1", "t0"),
        ("running", "node:n0:allocations", "1"),
        ("running", "node:n0:assignments", "1"),
    ],
)
def test_other_damaged_record_fails_its_job_alone(simulator, stage, key, field, damage):
    job_id = advance_job_to(simulator, stage)
    damage_field(simulator, key, field, damage)
    check_failed_alone(simulator, job_id)


def test_quarantine_cancels_commands_releases_filters_and_keeps_results(simulator):
    job_id, node = advance_job_to(simulator, "running"), simulator.nodes[0]
    node.finish_assignment(1)
    damage_field(simulator, f"job:{job_id}", "record", "wrong-type")
    assert simulator.service.show(job_id).owner == simulator.service.whoami().name
    assert node.sync().canceled_serials == [2]
    simulator.run_stage("activate")
    assert (simulator.cleanup_calls[-1][0], simulator.cleanup_calls[-1][1].state) == ("release", "Failed")
    assert [subjob.state for subjob in simulator.service.subjobs(job_id)] == ["NORMAL", "UNKNOWN"]
    assert b"yesterday" in simulator.redis.hget(f"{simulator.prefix}:job:{job_id}", "damaged_record")
    with pytest.raises(Conflict, match="damaged"):
        simulator.service.check_rerun(job_id, "waiter")
    simulator.service.cancel(job_id)
    assert "damaged-record" not in simulator.service.status().problem_codes


@pytest.mark.parametrize("damage", ["truncated", "binary", "empty-object"])
def test_damaged_node_record_drains_that_node_alone(simulator, damage):
    running_id, node = advance_job_to(simulator, "running"), simulator.nodes[0]
    damage_field(simulator, "node-records", node.name, damage)
    assert "damaged-node-record" in simulator.service.status().problem_codes
    simulator.add_node(4)
    bystander_id = simulator.submit_job(Task("x", min_units=4))
    simulator.run_until_stable()
    finish_all_assignments(simulator)
    assert [simulator.describe_state(job_id) for job_id in (running_id, bystander_id)] == ["Finished"] * 2
    simulator.service.resume(node.name)
    assert [(each.state, each.cores) for each in simulator.service.nodes()] == [("online", 4)] * 2
    assert "damaged-node-record" not in simulator.service.status().problem_codes


def test_damaged_records_of_the_cluster_count_as_absent(make_simulator):
    simulator = make_simulator("f", order="small-first")
    simulator.add_node(4)
    server, prefix, owner = simulator.redis, simulator.prefix, simulator.service.whoami().name
    for key, field in [
        ("leased-batches:submit", "submission:default"),
        ("failing-filters", "f"),
        ("problems", "code subject"),
        ("runtimes", owner),
    ]:
        server.hset(f"{prefix}:{key}", field, "{")
    server.rpush(f"{prefix}:events", "{")
    server.zadd(f"{prefix}:cleanup-retries", {"{": 0})
    server.zadd(f"{prefix}:filter-queue:release:f", {"{": -1})
    server.zadd(f"{prefix}:filter-queues:activate", {"release:f": 0})
    assert simulator.service.status().jobs["Queued"] == 0
    job_id = simulator.submit_job(Task("x"))
    simulator.advance_clock(1)
    simulator.run_monitor()
    simulator.run_until_stable()
    finish_all_assignments(simulator)
    assert simulator.describe_state(job_id) == "Finished"


def test_acknowledgement_frees_the_key_of_a_quarantined_job(simulator):
    def submit_with_key():
        return simulator.service.submit([Job(tasks=[Task("x")])], ["nightly"])[0]

    job_id = submit_with_key().id
    damage_field(simulator, f"job:{job_id}", "record", "wrong-type")
    assert simulator.describe_state(job_id) == "Failed quarantined"
    simulator.service.cancel(job_id)
    new_receipt = submit_with_key()
    simulator.advance_clock(simulator.config.retention + 1)
    simulator.run_monitor()
    assert new_receipt.created and submit_with_key().id == new_receipt.id
