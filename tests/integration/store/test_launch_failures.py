"""Launches that fail because of their node, or because of their job."""

from collections import Counter

import pytest

from gridgate import Job, Task
from gridgate.model.states import SubjobState
from gridgate.store.commands.nodes import (
    AssignmentReport,
    AttemptResult,
    RegisterNode,
    ReplayAssignments,
    ReplayedAssignment,
    RequestReplay,
)
from gridgate.store.schema.nodes import Slot


def submit_as(simulator, owner, **task_fields):
    service = simulator.service.authenticate(simulator.service.create_token(owner))
    return service.submit([Job(tasks=[Task("x", **task_fields)])], [None])[0].id


def run_until_idle(simulator, can_launch):
    """Run assignments until there is none. Return the numbers of successful launches by job id and ordinal."""
    launch_counts = Counter()
    for _ in range(500):
        simulator.run_until_stable()
        if not any(node.assignments for node in simulator.nodes):
            return launch_counts
        for node in simulator.nodes:
            reports = []
            for assignment in node.assignments.values():
                results = []
                for index in range(assignment.count):
                    ordinal, attempt = assignment.first_ordinal + index, assignment.get_attempt(index)
                    if can_launch(node.name, assignment.job, ordinal):
                        launch_counts[assignment.job, ordinal] += 1
                        results.append(AttemptResult(SubjobState.NORMAL, attempt, 0))
                    else:
                        results.append(AttemptResult(SubjobState.ERROR, attempt, 127, not_launched=True))
                reports.append(AssignmentReport(assignment.serial, assignment.job, 0, results))
            node.assignments = {}
            node.sync(reports)
    raise AssertionError("The subjobs are requeued without end.")


def reject_launch(*_):
    return False


def accept_launch(*_):
    return True


def get_reason_codes(simulator):
    return [node.reason_code for node in simulator.service.nodes()]


def count_states(simulator, job_ids):
    simulator.check_invariants(job_ids)
    return Counter(simulator.service.show(job_id).state for job_id in job_ids)


def create_cluster(make_simulator, *core_counts):
    simulator = make_simulator()
    for core_count in core_counts:
        simulator.add_node(core_count)
    return simulator


def test_subjobs_leave_bad_nodes_and_run_once_on_the_good_one(make_simulator):
    simulator = create_cluster(make_simulator, 4, 2, 1)
    job_ids = [submit_as(simulator, "a", sweep=range(30)), *(submit_as(simulator, "a") for _ in range(5))]
    launch_counts = run_until_idle(simulator, lambda node, *_: node == "n2")
    assert count_states(simulator, job_ids) == {"Finished": 6}
    assert list(launch_counts.values()) == [1] * 35


@pytest.mark.parametrize("core_counts", [(2,), (2, 2), (1,) * 7])
def test_one_owners_mistakes_fail_those_jobs_and_drain_no_node(make_simulator, core_counts):
    simulator = create_cluster(make_simulator, *core_counts)
    job_ids = [submit_as(simulator, "a", sweep=range(20)), *(submit_as(simulator, "a") for _ in range(6))]
    job_ids.append(submit_as(simulator, "b"))
    run_until_idle(simulator, reject_launch)
    assert count_states(simulator, job_ids) == {"Failed": 8}
    assert simulator.service.show(job_ids[0]).subjobs == {"ERROR": 20}
    assert simulator.service.subjobs(job_ids[-1])[0].attempt == min(len(core_counts), 5)
    assert not any(get_reason_codes(simulator))


def test_one_subjobs_missing_file_costs_the_sweep_no_node(make_simulator):
    simulator = create_cluster(make_simulator, 1, 1, 1)
    job_id = submit_as(simulator, "a", sweep=range(300))
    run_until_idle(simulator, lambda _node, _job, ordinal: ordinal != 0)
    assert simulator.service.show(job_id).subjobs == {"ERROR": 1, "NORMAL": 299}
    assert len({subjob.node for subjob in simulator.service.subjobs(job_id, start=200)}) == 3


@pytest.mark.parametrize("constraint", [{"requested_nodes": ["n0"]}, {"min_units": 2, "max_units": 2}])
def test_job_that_fits_no_other_node_fails_instead_of_waiting(make_simulator, constraint):
    simulator = create_cluster(make_simulator, 2, 1)
    job_id = simulator.submit_job(Task("x"), single_node=True, **constraint)
    run_until_idle(simulator, lambda node, *_: node != "n0")
    assert count_states(simulator, [job_id]) == {"Failed": 1}


@pytest.fixture
def drained_simulator(make_simulator):
    """Its only node has failed the launches of two owners, who have submitted the jobs 1 to 12."""
    simulator = create_cluster(make_simulator, 1)
    for owner in "ab" * 6:
        submit_as(simulator, owner)
    run_until_idle(simulator, reject_launch)
    return simulator


def test_node_that_fails_several_owners_is_drained_until_a_launch_succeeds(drained_simulator):
    simulator, job_ids = drained_simulator, range(1, 13)
    for _ in range(3):
        assert get_reason_codes(simulator) == ["node-launches-failing"]
        assert "node-launches-failing" in simulator.service.status().problem_codes
        assert count_states(simulator, job_ids)["Failed"] == 3
        simulator.advance_clock(11)
        run_until_idle(simulator, reject_launch)
    simulator.advance_clock(11)
    run_until_idle(simulator, accept_launch)
    assert count_states(simulator, job_ids) == {"Failed": 3, "Finished": 9}

    mistyped_job_id = submit_as(simulator, "c")
    run_until_idle(simulator, reject_launch)
    assert count_states(simulator, [mistyped_job_id]) == {"Failed": 1}
    assert get_reason_codes(simulator) == [None]


def test_jobs_that_keep_a_node_drained_fail_after_ten_minutes(drained_simulator):
    drained_simulator.advance_clock(601)
    run_until_idle(drained_simulator, lambda _node, job_id, _ordinal: job_id > 4)
    assert count_states(drained_simulator, range(1, 13)) == {"Failed": 4, "Finished": 8}


def test_resume_ends_the_drain(drained_simulator):
    assert drained_simulator.service.resume("n0").state == "online"


def test_successful_launches_between_the_failures_prevent_a_drain(make_simulator):
    simulator = create_cluster(make_simulator, 1)
    job_ids = [submit_as(simulator, owner) for owner in "abc" * 4]
    run_until_idle(simulator, lambda _node, job_id, _ordinal: job_id % 3 == 0)
    assert count_states(simulator, job_ids) == {"Failed": 8, "Finished": 4}


def report_running(node, serials):
    node.sync([AssignmentReport(serial, node.assignments[serial].job, 0, open_count=1) for serial in serials])


def fail_launch(node, serial, duration):
    result = AttemptResult(SubjobState.ERROR, 1, 127, duration=duration, not_launched=True)
    node.sync([AssignmentReport(serial, node.assignments.pop(serial).job, 0, [result])])


@pytest.mark.parametrize(("duration", "expected_code"), [(5, "node-launches-failing"), (0.001, None)])
def test_running_attempt_counts_as_a_launch_only_if_it_outlasts_the_failures(make_simulator, duration, expected_code):
    simulator = create_cluster(make_simulator, 5)
    for owner in "ababc":
        submit_as(simulator, owner)
    simulator.run_until_stable()
    node = simulator.nodes[0]
    *failing_serials, running_serial = sorted(node.assignments, key=lambda serial: node.assignments[serial].job)
    for serial in failing_serials:
        fail_launch(node, serial, duration)
        # The shim reports an attempt as running after 0.25 s.
        report_running(node, node.assignments if duration > 0.25 else [running_serial])
        simulator.advance_clock(1)
    assert get_reason_codes(simulator) == [expected_code]


def test_replay_keeps_the_result_that_followed_a_failed_launch(simulator):
    job_id, node = simulator.submit_job(Task("x")), simulator.nodes[0]
    simulator.run_stage("submit")
    simulator.store.execute(RegisterNode(node.registration, last_serial=2))
    simulator.store.execute(RequestReplay())
    results = [AttemptResult(SubjobState.ERROR, 1, 127, not_launched=True), AttemptResult(SubjobState.NORMAL, 2, 0)]
    replayed = [
        ReplayedAssignment(
            serial=result.attempt,
            job=job_id,
            submitted=simulator.clock.now,
            task=0,
            first_ordinal=0,
            attempts=[result.attempt],
            slot=Slot(node.name, 1, 1),
            results=[result],
            running=False,
        )
        for result in results
    ]
    simulator.store.execute(ReplayAssignments(node.name, "worker", replayed))
    assert simulator.describe_state(job_id) == "Finished"
