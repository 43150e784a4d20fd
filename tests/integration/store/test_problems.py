"""The problems that `status` reports: their codes, start times and affected jobs."""

import pytest

from gridgate import Task
from gridgate.model.verdict import VerdictCode
from gridgate.store.commands.cluster import RecordControlHeartbeat
from gridgate.store.commands.problems import RecordSchedulingPass, UpdateProblem
from tests.integration.store.simulator import build_verdict


def find_problem(simulator, code):
    return next((problem for problem in simulator.service.status().problem_details if problem.code == code), None)


def describe_problem(simulator, code):
    """Return the subject, the start time, the job count and the first job ids."""
    problem = find_problem(simulator, code)
    return problem and (problem.subject, problem.since.timestamp(), problem.job_count, problem.job_ids)


def test_repeated_report_keeps_the_start_time_and_adds_jobs(simulator):
    start_time = simulator.clock.now
    simulator.store.execute(UpdateProblem("test", "a", "First.", list(range(20, 40))))
    simulator.advance_clock(10)
    simulator.store.execute(UpdateProblem("test", "a", "Second.", [7, 20]))
    assert describe_problem(simulator, "test") == ("a", start_time, 21, [7, *range(20, 29)])
    assert "Second." in simulator.service.status().problems
    simulator.check_invariants([])
    simulator.store.execute(UpdateProblem("test", "a"))
    assert not find_problem(simulator, "test")
    assert not simulator.redis.keys(f"{simulator.prefix}:problem*")


def test_problem_with_a_ttl_ends_unless_it_is_reported_again(simulator):
    simulator.store.execute(UpdateProblem("test", "", "Text.", [1], ttl_seconds=5))
    simulator.advance_clock(5)
    assert not find_problem(simulator, "test")
    simulator.store.execute(UpdateProblem("test", "", "Text.", [2], ttl_seconds=5))
    assert describe_problem(simulator, "test") == ("", simulator.clock.now, 1, [2])


def test_text_length_and_problem_count_are_bounded(simulator):
    simulator.store.execute(UpdateProblem("long", "", "€" * 1000))
    assert find_problem(simulator, "long").text == "€" * 333 + "..."
    for number in range(1, 1002):
        simulator.store.execute(UpdateProblem("test", str(number), "Text.", [number]))
    assert simulator.service.status().problem_codes.count("test") == 999
    assert find_problem(simulator, "too-many-problems").job_ids == [1000, 1001]


def test_missing_roles_affect_the_waiting_jobs(make_simulator):
    simulator = make_simulator()
    start_time = simulator.clock.now
    job_ids = [simulator.submit_job(Task("x")) for _ in range(12)]
    simulator.advance_clock(100)
    for code in ("no-control-worker", "no-nodes"):
        assert describe_problem(simulator, code) == ("", start_time, 12, job_ids[:10])


def test_unreachable_node_affects_its_jobs_since_its_last_heartbeat(simulator):
    job_ids = [simulator.submit_job(Task("x")) for _ in range(2)]
    simulator.run_until_stable()
    start_time = simulator.clock.now
    simulator.suspend_heartbeats(simulator.nodes[0])
    assert describe_problem(simulator, "node-unreachable") == ("n0", start_time, 2, job_ids)


def test_draining_every_node_is_a_problem_only_while_jobs_wait(simulator):
    simulator.service.drain("n0")
    held_id = simulator.submit_job(Task("x"))
    simulator.run_stage("submit")
    simulator.service.hold(held_id)
    assert not find_problem(simulator, "no-online-node")
    simulator.advance_clock(10)
    job_id = simulator.submit_job(Task("x"))
    simulator.run_stage("submit")
    assert describe_problem(simulator, "no-online-node") == ("", simulator.clock.now, 1, [job_id])


def advance_with_live_roles(simulator, seconds):
    """Advance the clock, with a control worker that sends heartbeats and runs the monitor, but no stage."""
    simulator.advance_clock(seconds)
    simulator.store.execute(RecordControlHeartbeat("worker", 3, [], simulator.store.library.name))
    simulator.run_monitor()


@pytest.mark.parametrize("stage", ["submit", "schedule", "activate"])
def test_stage_is_stalled_after_work_has_waited_for_it(simulator, stage):
    advance_with_live_roles(simulator, 1000)
    start_time = simulator.clock.now
    job_ids = [simulator.submit_job(Task("x")) for _ in range(2)]
    if stage != "submit":
        simulator.run_stage("submit")
    if stage == "activate":
        simulator.run_pass()
    advance_with_live_roles(simulator, 29)
    assert simulator.service.status().problem_codes == []
    advance_with_live_roles(simulator, 1)
    assert describe_problem(simulator, "stage-stalled") == (stage, start_time, 2, job_ids)
    simulator.run_until_stable()
    assert simulator.service.status().problem_codes == []


def test_stage_with_a_backlog_is_not_stalled_while_it_progresses(simulator):
    for _ in range(12):
        simulator.submit_job(Task("x", min_units=4))
    for _ in range(3):
        simulator.commit_batch(*simulator.lease_batch("submit"))
        simulator.store.execute(RecordSchedulingPass())
        advance_with_live_roles(simulator, 20)
        assert simulator.service.status().problem_codes == []


def test_leased_batch_is_stalled_only_after_several_filter_timeouts(simulator):
    simulator.submit_job(Task("x"))
    simulator.lease_batch("submit")
    advance_with_live_roles(simulator, 89)
    assert not find_problem(simulator, "stage-stalled")
    advance_with_live_roles(simulator, 1)
    assert find_problem(simulator, "stage-stalled")


def test_long_block_affects_the_jobs_of_equal_and_lower_priority(simulator):
    def block_queue(_request):
        return build_verdict(VerdictCode.BLOCK)

    start_time = simulator.clock.now
    job_ids = [simulator.submit_job(Task("x"), priority=priority) for priority in (2000, 2000, 1)]
    simulator.run_until_stable(block_queue)
    simulator.submit_job(Task("x", min_units=5), priority=3000)
    simulator.advance_clock(599)
    simulator.run_until_stable(block_queue)
    assert not find_problem(simulator, "queue-blocked")
    simulator.advance_clock(1)
    assert describe_problem(simulator, "queue-blocked") == ("f", start_time, 3, job_ids)
    simulator.service.cancel(job_ids[0])
    assert not find_problem(simulator, "queue-blocked")


def test_problem_of_a_hold_verdict_ends_when_one_of_its_jobs_gets_another_verdict(simulator):
    def hold_job(_request):
        return build_verdict(VerdictCode.HOLD, hold_until=simulator.clock.now + 10, problem="server-down")

    start_time = simulator.clock.now
    job_ids = [simulator.submit_job(Task("x", min_units=4)) for _ in range(3)]
    for _ in range(2):
        simulator.run_until_stable(hold_job)
        simulator.advance_clock(10)
    simulator.service.hold(job_ids.pop())
    assert describe_problem(simulator, "server-down") == ("f", start_time, 2, job_ids)
    simulator.run_until_stable()
    assert simulator.describe_state(job_ids[1]) == "Queued resources"
    assert not find_problem(simulator, "server-down")


def test_node_that_sends_heartbeats_but_does_not_sync_is_stalled(simulator):
    job_id = simulator.submit_job(Task("x"), template="Plain")
    simulator.run_stage("submit")
    simulator.run_pass()
    start_time = simulator.clock.now
    simulator.advance_clock(0)
    simulator.advance_clock(29)
    assert not find_problem(simulator, "node-stalled")
    simulator.advance_clock(1)
    assert describe_problem(simulator, "node-stalled") == ("n0", start_time, 1, [job_id])
    simulator.nodes[0].sync()
    assert not find_problem(simulator, "node-stalled")
