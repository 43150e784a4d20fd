"""The effect of each activation verdict on the queue, one command at a time."""

import pytest

from gridgate import Task
from gridgate.model.verdict import VerdictCode
from gridgate.scheduling.planner import create_plan
from gridgate.store.commands.filters import WakeJobs
from gridgate.store.commands.scheduling import CommitPlan
from gridgate.store.snapshots import read_snapshots
from tests.integration.store.simulator import build_verdict

START, BLOCK, RESERVE, HOLD, FAIL = VerdictCode


def decide_by_job(codes_by_job):
    return lambda request: build_verdict(codes_by_job.get(request.job, START), reason="test")


def lease_activation_batch(simulator, **options):
    simulator.run_stage("submit")
    simulator.run_pass()
    return simulator.lease_batch("activate", **options)


def list_cleanup_calls(simulator):
    return [(kind, request.evaluation_id) for kind, request in simulator.cleanup_calls]


def test_block_stops_only_equal_and_lower_priorities(simulator):
    blocker = simulator.submit_job(Task("x"))
    equal = simulator.submit_job(Task("x"), template="Plain")
    lower = simulator.submit_job(Task("x"), priority=1)
    simulator.run_until_stable(decide_by_job({blocker: BLOCK}))
    higher = simulator.submit_job(Task("x"), priority=2001)
    simulator.run_until_stable(decide_by_job({blocker: BLOCK}))
    states = [simulator.describe_state(job) for job in (blocker, equal, lower, higher)]
    assert states == ["Queued filter-block", "Queued blocked", "Queued blocked", "Running"]
    simulator.advance_clock(simulator.config.reevaluate_interval)
    simulator.run_until_stable()
    assert [simulator.describe_state(job) for job in (blocker, equal, lower)] == ["Running"] * 3


@pytest.mark.parametrize("code", [BLOCK, RESERVE])
@pytest.mark.parametrize("operation", ["cancel", "hold"])
def test_cancel_or_hold_ends_a_block_or_reservation(simulator, code, operation):
    first, second = simulator.submit_job(Task("x", min_units=4)), simulator.submit_job(Task("x"))
    simulator.run_until_stable(decide_by_job({first: code}))
    assert simulator.describe_state(second).startswith("Queued")
    getattr(simulator.service, operation)(first)
    simulator.run_until_stable()
    assert simulator.describe_state(second) == "Running"


def test_only_the_first_blocker_is_evaluated_while_it_blocks_a_job_with_a_reservation(simulator):
    reserving = simulator.submit_job(Task("x", min_units=3), priority=1000)
    simulator.run_until_stable(decide_by_job({reserving: RESERVE}))
    blocker = simulator.submit_job(Task("{}", sweep=range(4)), min_units=1)
    simulator.run_until_stable(decide_by_job({blocker: BLOCK}))
    simulator.activation_requests.clear()
    simulator.advance_clock(simulator.config.reevaluate_interval)
    simulator.run_until_stable(decide_by_job({blocker: BLOCK}))
    assert {request.job for request in simulator.activation_requests} == {blocker}


@pytest.mark.parametrize(("mode", "expected_cores"), [("queued", 3), ("balanced", 1)])
def test_reservation_is_the_maximum_in_queued_mode_and_the_minimum_in_balanced(simulator, mode, expected_cores):
    simulator.configure(mode=mode)
    job, other = simulator.submit_job(Task("{}", sweep=range(9)), max_units=3), simulator.submit_job(Task("x"))
    simulator.run_until_stable(decide_by_job({job: RESERVE}))
    assert simulator.service.show(job).reserved_cores == expected_cores
    assert simulator.describe_state(other) == "Running"


def test_hold_releases_the_provisional_allocation_and_lasts_the_default_duration(simulator):
    held, other = simulator.submit_job(Task("x", min_units=4)), simulator.submit_job(Task("x", min_units=4))
    simulator.run_until_stable(decide_by_job({held: HOLD}))
    assert [simulator.describe_state(job) for job in (held, other)] == ["Queued filter-hold", "Running"]
    simulator.advance_clock(899)
    assert simulator.describe_state(held) == "Queued filter-hold"
    simulator.advance_clock(1)
    assert simulator.describe_state(held) == "Queued resources"


def test_wake_that_arrives_before_the_hold_verdict_is_not_lost(simulator):
    job = simulator.submit_job(Task("x"))
    leased = lease_activation_batch(simulator)
    simulator.store.execute(WakeJobs([job]))
    simulator.commit_batch(*leased, decide_by_job({job: HOLD}))
    simulator.run_until_stable()
    assert simulator.describe_state(job) == "Running"


def test_filter_cannot_wake_a_job_that_a_user_holds(simulator):
    job = simulator.submit_job(Task("x"))
    simulator.run_until_stable(decide_by_job({job: HOLD}))
    simulator.service.hold(job)
    simulator.store.execute(WakeJobs([job]))
    simulator.run_until_stable()
    assert simulator.describe_state(job) == "Queued held"


@pytest.mark.parametrize("code", [BLOCK, RESERVE, HOLD, FAIL])
def test_refused_growth_neither_blocks_nor_reserves(simulator, code):
    first = simulator.submit_job(Task("x", min_units=3))
    sweep = simulator.submit_job(Task("{}", sweep=range(99)))
    simulator.run_until_stable()
    node = simulator.nodes[0]
    node.finish_assignment(next(serial for serial, each in node.assignments.items() if each.job == first))
    other = simulator.submit_job(Task("x", min_units=3))
    simulator.run_until_stable(decide_by_job({sweep: code}))
    growth_request = simulator.activation_requests[2]
    assert (growth_request.job, growth_request.state, growth_request.resource_count) == (sweep, "Running", 4)
    assert simulator.service.show(sweep).cores == 1
    assert [simulator.describe_state(job) for job in (sweep, other)] == ["Running"] * 2


@pytest.mark.parametrize("code", [BLOCK, RESERVE])
def test_refused_backfill_neither_blocks_nor_reserves(simulator, code):
    simulator.submit_job(Task("x", min_units=2), runtime=1000)
    simulator.run_until_stable()
    simulator.submit_job(Task("x", min_units=4), runtime=1000)
    refused = simulator.submit_job(Task("x", min_units=2), runtime=10)
    accepted = simulator.submit_job(Task("x", min_units=2), runtime=20)
    simulator.run_until_stable(decide_by_job({refused: code}))
    requests = [(request.job, request.backfill) for request in simulator.activation_requests[1:]]
    assert requests == [(refused, True), (accepted, True)]
    assert simulator.service.show(refused).reserved_cores == 0
    assert simulator.describe_state(accepted) == "Running"


def test_job_waits_for_an_earlier_first_verdict_for_one_timeout(simulator):
    simulator.submit_job(Task("x"))
    unfiltered = simulator.submit_job(Task("x"), template="Plain")
    lease_activation_batch(simulator)
    simulator.advance_clock(simulator.config.activation_timeout - 1)
    assert simulator.describe_state(unfiltered) == "Queued verdicts-ahead"
    simulator.advance_clock(1)
    assert simulator.describe_state(unfiltered) == "Running"


def test_jobs_of_an_unresponsive_filter_reserve_half_the_cluster_and_cost_one_timeout(simulator):
    filtered = [simulator.submit_job(Task("x")) for _ in range(6)]
    unfiltered = [simulator.submit_job(Task("x"), template="Plain") for _ in range(2)]
    simulator.run_until_stable(lambda _: build_verdict(RESERVE, failure="timeout"))
    assert len(simulator.activation_requests) == 1
    assert sum(simulator.service.show(job).reserved_cores for job in filtered) == 2
    assert [simulator.describe_state(job) for job in unfiltered] == ["Running"] * 2
    assert any("Filter f" in problem for problem in simulator.service.status().problems)


def test_one_job_that_crashes_a_filter_does_not_starve_the_others(simulator):
    crashing, other = simulator.submit_job(Task("x")), simulator.submit_job(Task("x"))
    simulator.run_until_stable(
        lambda request: build_verdict(RESERVE, failure="crash") if request.job == crashing else build_verdict()
    )
    assert [simulator.describe_state(job) for job in (crashing, other)] == ["Queued filter-crash", "Running"]


def test_verdict_after_a_cancel_is_dropped_and_reverted(simulator):
    job = simulator.submit_job(Task("x"))
    leased = lease_activation_batch(simulator)
    simulator.service.cancel(job)
    simulator.commit_batch(*leased)
    simulator.run_until_stable()
    assert not simulator.nodes[0].assignments
    assert list_cleanup_calls(simulator) == [("revert_activation", leased[2].requests[0].evaluation_id)]


def test_verdict_under_an_expired_lease_is_dropped_and_reverted(simulator):
    job = simulator.submit_job(Task("x"))
    expired = lease_activation_batch(simulator, lease_owner="paused", lease_seconds=3)
    simulator.advance_clock(3)
    simulator.run_until_stable(decide_by_job({job: HOLD}))
    simulator.commit_batch(*expired)
    simulator.run_until_stable()
    assert simulator.describe_state(job) == "Queued filter-hold"
    assert set(list_cleanup_calls(simulator)) == {("revert_activation", expired[2].requests[0].evaluation_id)}


def test_plan_with_an_outdated_fencing_token_is_refused(simulator):
    simulator.submit_job(Task("x", min_units=4), template="Plain")
    simulator.run_stage("submit")
    snapshot, fencing_token = next(read_snapshots(simulator.store))
    simulator.run_pass()
    assert simulator.store.execute(CommitPlan(fencing_token, create_plan(snapshot))).outdated


def test_filters_get_a_release_call_when_a_job_shrinks_and_when_it_ends(simulator):
    simulator.submit_job(Task("{}", sweep=range(2)))
    simulator.run_until_stable(lambda _: build_verdict(release_filters=["f"]))
    for serial in list(simulator.nodes[0].assignments):
        simulator.nodes[0].finish_assignment(serial)
    simulator.run_until_stable()
    calls = [(kind, request.resource_count, request.state) for kind, request in simulator.cleanup_calls]
    assert calls == [("release", 1, "Running"), ("release", 0, "Finished")]
