"""Preemption and balanced mode."""

import pytest

from gridgate.model.job import Unit
from gridgate.scheduling.snapshot import Preemption
from tests.unit.scheduling.simulated_cluster import SimulatedCluster, count_units, create_nodes


def submit_sweep(cluster, min_units=1, **options):
    job = cluster.submit_job(min_units, 10**6, can_shrink=True, **options)
    cluster.complete_preemptions()
    return job


@pytest.mark.parametrize(("needed_units", "remaining_units"), [(1, 7), (5, 3), (6, 0), (8, 0)])
def test_victim_releases_needed_units_and_keeps_min_units_or_zero(needed_units, remaining_units):
    cluster = SimulatedCluster(create_nodes(8))
    low = submit_sweep(cluster, 3)
    urgent = cluster.submit_job(needed_units, priority=3000)
    assert cluster.create_plan().preemptions == [Preemption(low.id, "a", remaining_units)]
    cluster.complete_preemptions()
    assert (count_units(low), count_units(urgent)) == (remaining_units, needed_units)
    cluster.finish_job(urgent)
    cluster.run_until_stable()
    assert count_units(low) == 8


def test_no_preemption_for_equal_priority_or_if_the_job_still_does_not_fit():
    cluster = SimulatedCluster(create_nodes(4))
    cluster.start_job(2)
    submit_sweep(cluster)
    cluster.submit_job(3, priority=3000)
    cluster.submit_job()
    assert not cluster.create_plan().preemptions


def test_victims_are_selected_by_lowest_priority_then_latest_start():
    cluster = SimulatedCluster(create_nodes(6))
    jobs = []
    for priority in (1000, 1000, 1500):
        cluster.now += 1
        jobs.append(cluster.start_job(1, 2, priority=priority, can_shrink=True))
    cluster.submit_job()
    assert cluster.create_plan().preemptions == [Preemption(jobs[1].id, "a", 1)]


def test_released_cores_are_reserved_for_the_preempting_job():
    cluster = SimulatedCluster(create_nodes(4))
    submit_sweep(cluster)
    cluster.submit_job(3, priority=3000), cluster.submit_job(runtime=1)
    cluster.run_until_stable()
    cluster.end_preempted_subjob()
    assert not cluster.run_until_stable()


def test_unneeded_preemption_is_canceled():
    cluster = SimulatedCluster(create_nodes(4))
    low = submit_sweep(cluster)
    urgent = cluster.submit_job(2, priority=3000)
    cluster.run_until_stable()
    cluster.finish_job(urgent)
    assert cluster.create_plan().preemptions == [Preemption(low.id, "a", None)]


def test_preemptions_stay_active_while_a_verdict_is_pending():
    cluster = SimulatedCluster(create_nodes(4))
    low = submit_sweep(cluster)
    urgent = cluster.submit_job(1, 99, priority=3000)
    cluster.run_until_stable()
    cluster.end_preempted_subjob()
    cluster.run_until_stable()
    urgent.allocation_state = "provisional"
    cluster.end_preempted_subjob()
    assert not (cluster.create_plan().grants or cluster.create_plan().preemptions)
    urgent.allocation_state, urgent.growth_pending, urgent.grow_after = "running", True, cluster.now + 15
    assert not (cluster.create_plan().grants or cluster.create_plan().preemptions)
    urgent.growth_pending, urgent.grow_after = False, 0
    cluster.complete_preemptions()
    assert (count_units(low), count_units(urgent)) == (0, 4)


def test_gpu_reservation_does_not_prevent_preemption_for_cores():
    cluster = SimulatedCluster(create_nodes(8, gpus=1))
    cluster.start_job(unit=Unit.GPU)
    submit_sweep(cluster, priority=1000)
    cluster.submit_job(unit=Unit.GPU, priority=3000)
    urgent = cluster.submit_job(2)
    cluster.complete_preemptions()
    assert count_units(urgent) == 2


def test_only_jobs_holding_the_lacking_resource_are_preempted():
    cluster = SimulatedCluster(create_nodes(8, gpus=2))
    gpu_job = submit_sweep(cluster, priority=1000, unit=Unit.GPU)
    submit_sweep(cluster, priority=0)
    cluster.submit_job(unit=Unit.GPU)
    assert cluster.create_plan().preemptions == [Preemption(gpu_job.id, "a", 1)]


def test_victim_that_spans_nodes_releases_whole_allocation_steps():
    cluster = SimulatedCluster(create_nodes(2, 2, 2))
    large_job = submit_sweep(cluster, 3, allocation_step=3, may_span=True)
    urgent = cluster.submit_job(2, priority=3000, requested_nodes=("c",))
    cluster.complete_preemptions()
    assert (count_units(large_job), count_units(urgent)) == (3, 2)


def test_balanced_mode_starts_jobs_with_min_units():
    cluster = SimulatedCluster(create_nodes(8), mode="balanced")
    cluster.submit_job(2, 8), cluster.submit_job(3, 8)
    assert [grant.allocations[0].units for grant in cluster.create_plan().grants] == [2, 3]


@pytest.mark.parametrize(
    ("priorities", "expected"),
    [((2000, 2999), [7, 7]), ((2000, 3000), [5, 9]), ((3000, 2000), [9, 5]), ((0, 1000, 3000), [2, 3, 9])],
)
def test_balanced_mode_doubles_the_share_for_each_band(priorities, expected):
    cluster = SimulatedCluster(create_nodes(6, 8), mode="balanced")
    jobs = [submit_sweep(cluster, priority=priority) for priority in priorities]
    assert list(map(count_units, jobs)) == expected


def test_balanced_mode_redistributes_an_unused_share():
    cluster = SimulatedCluster(create_nodes(12), mode="balanced")
    jobs = [submit_sweep(cluster), cluster.submit_job(1, 2, can_shrink=True), submit_sweep(cluster)]
    assert list(map(count_units, jobs)) == [5, 2, 5]


def test_balanced_mode_preempts_a_higher_priority_for_min_units():
    cluster = SimulatedCluster(create_nodes(4), mode="balanced")
    high = submit_sweep(cluster, priority=4000)
    low = cluster.submit_job(3, priority=0)
    cluster.complete_preemptions()
    assert (count_units(high), count_units(low)) == (1, 3)
