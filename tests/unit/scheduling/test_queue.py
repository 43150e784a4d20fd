"""Order, growth, timed reservations, backfill and blocks."""

import pytest

from gridgate.model.job import Unit
from gridgate.scheduling.ordering import AGING_THRESHOLD_SECONDS
from gridgate.scheduling.snapshot import Node
from tests.unit.scheduling.simulated_cluster import SimulatedCluster, count_units, create_nodes, get_units_by_node


def run_and_list_grants(cluster):
    return [(grant.job, grant.backfill) for grant in cluster.run_until_stable()]


def test_jobs_get_requested_units_by_priority_then_submission():
    cluster = SimulatedCluster(create_nodes(4))
    jobs = [cluster.submit_job(1, 3), cluster.submit_job(1, 3), cluster.submit_job(1, 3, priority=2001)]
    cluster.run_until_stable()
    assert list(map(count_units, jobs)) == [1, 0, 3]


@pytest.mark.parametrize(("priority", "expected"), [(2000, 2), (2001, 1)])
def test_growth_comes_before_starts_unless_those_have_a_higher_priority(priority, expected):
    cluster = SimulatedCluster(create_nodes(2))
    other, sweep = cluster.start_job(), cluster.start_job(1, 9)
    cluster.submit_job(priority=priority)
    cluster.finish_job(other)
    cluster.run_until_stable()
    assert count_units(sweep) == expected


def test_growth_never_uses_cores_that_a_higher_priority_needs():
    cluster = SimulatedCluster(create_nodes(4))
    cluster.start_job(2, runtime=1000)
    sweep = cluster.start_job(runtime=10)
    cluster.submit_job(4, priority=3000)
    sweep.requested_units = 9
    assert not cluster.run_until_stable()


def test_cores_that_a_filter_refused_for_growth_go_to_others():
    cluster = SimulatedCluster(create_nodes(2))
    sweep = cluster.start_job()
    sweep.requested_units, sweep.grow_after = 2, cluster.now + 5
    other = cluster.submit_job(priority=0)
    assert run_and_list_grants(cluster) == [(other.id, False)]


def test_the_shortest_jobs_that_end_in_time_backfill():
    cluster = SimulatedCluster(create_nodes(4))
    cluster.start_job(2, runtime=100)
    cluster.submit_job(4)
    jobs = [cluster.submit_job(runtime=runtime) for runtime in (None, 101, 100, 50, 20, 10)]
    jobs[-1].backfill_after = cluster.now + 1
    assert run_and_list_grants(cluster) == [(jobs[4].id, True), (jobs[3].id, True)]


@pytest.mark.parametrize(("backfill", "count"), [(True, 1), (False, 0)])
def test_reservation_surplus_is_available_to_jobs_of_any_run_time(backfill, count):
    cluster = SimulatedCluster(create_nodes(6), backfill=backfill)
    cluster.start_job(3, runtime=100)
    cluster.submit_job(5)
    cluster.submit_job(), cluster.submit_job()
    assert len(cluster.run_until_stable()) == count


@pytest.mark.parametrize("runtime", [None, 10])
@pytest.mark.parametrize(("cores", "allocation_step"), [((10,), 10), ((5, 5), 1), ((10, 10, 10), 10)])
def test_small_jobs_do_not_starve_a_large_job(runtime, cores, allocation_step):
    cluster = SimulatedCluster(create_nodes(*cores))
    for _ in range(sum(cores)):
        cluster.start_job(runtime=runtime)
        cluster.now += 10 / sum(cores) - 0.001
    large_job = cluster.submit_job(10, allocation_step=allocation_step)
    for job in cluster.get_allocated_jobs():
        cluster.submit_job(runtime=runtime)
        cluster.now = job.started + 10
        cluster.finish_job(job)
        cluster.run_until_stable()
    assert large_job.allocation_state == "running"


def test_untimed_reservation_drains_only_one_node():
    cluster = SimulatedCluster(create_nodes(4, 4, 4))
    jobs = [cluster.start_job() for _ in range(12)]
    cluster.submit_job(4, allocation_step=4)
    for index in (0, 4, 5, 8):
        cluster.finish_job(jobs[index])
        cluster.submit_job()
    cluster.run_until_stable()
    assert cluster.get_usage("cores") == {"a": 4, "b": 2, "c": 4}


def test_untimed_reservation_drains_another_node_if_a_job_never_ends():
    cluster = SimulatedCluster(create_nodes(4, 4))
    endless_job, *others = [cluster.start_job() for _ in range(8)]
    large_job = cluster.submit_job(4, allocation_step=4)
    for _ in range(3):
        for job in others:
            cluster.now += 1
            cluster.finish_job(job)
            cluster.submit_job()
            cluster.run_until_stable()
        others = [job for job in cluster.get_allocated_jobs() if job not in (endless_job, large_job)]
    assert get_units_by_node(large_job) == {"b": 4}


def test_job_waiting_for_a_gpu_reserves_one_core():
    cluster = SimulatedCluster(create_nodes(8, gpus=1))
    cluster.start_job(unit=Unit.GPU)
    cluster.submit_job(unit=Unit.GPU)
    assert count_units(cluster.start_job(1, 99)) == 6


@pytest.mark.parametrize("backfill", [True, False])
def test_jobs_for_a_full_group_do_not_delay_an_idle_group(backfill):
    cluster = SimulatedCluster([Node("a", 2, groups=("full",)), Node("b", 100, groups=("idle",))], backfill=backfill)
    cluster.start_job(2, groups=("full",))
    for _ in range(1000):
        cluster.submit_job(groups=("full",))
    jobs = [cluster.submit_job(groups=("idle",)) for _ in range(100)]
    assert run_and_list_grants(cluster) == [(job.id, False) for job in jobs]


def test_each_group_has_its_own_reservation():
    cluster = SimulatedCluster([Node("a", 2, groups=("x",)), Node("b", 2, groups=("y",))])
    cluster.start_job(2, groups=("x",)), cluster.start_job(groups=("y",))
    cluster.submit_job(groups=("x",)), cluster.submit_job(2, groups=("y",)), cluster.submit_job(groups=("y",))
    assert not cluster.run_until_stable()


def test_infeasible_job_gets_no_reservation():
    cluster = SimulatedCluster([Node("a", 2), Node("b", 8, state="draining")])
    cluster.submit_job(4)
    small = cluster.submit_job()
    assert run_and_list_grants(cluster) == [(small.id, False)]


@pytest.mark.parametrize(("waited", "first"), [(AGING_THRESHOLD_SECONDS - 1, 1), (AGING_THRESHOLD_SECONDS, 0)])
def test_small_first_ranks_by_core_seconds_until_the_aging_threshold(waited, first):
    cluster = SimulatedCluster(create_nodes(4), order="small-first")
    large = cluster.submit_job(4, estimate=30)
    cluster.now += waited
    jobs = [large, cluster.submit_job(1, estimate=100)]
    assert run_and_list_grants(cluster) == [(jobs[first].id, False)]


def test_block_admits_only_higher_priorities_and_limits_growth():
    cluster = SimulatedCluster(create_nodes(8))
    sweep = cluster.start_job()
    earlier, blocker, urgent = cluster.submit_job(), cluster.submit_job(3), cluster.submit_job(priority=2001)
    cluster.set_blocker(blocker)
    sweep.requested_units = 99
    cluster.run_until_stable()
    assert [count_units(job) for job in (sweep, earlier, blocker, urgent)] == [4, 0, 0, 1]
    cluster.block.due = True
    assert run_and_list_grants(cluster) == [(blocker.id, False)]


def test_block_does_not_limit_growth_of_a_higher_priority():
    cluster = SimulatedCluster(create_nodes(4))
    cluster.set_blocker(cluster.submit_job(4))
    assert count_units(cluster.start_job(1, 9, priority=2001)) == 4


def test_a_due_blocker_evicts_only_the_reservations_that_it_needs():
    cluster = SimulatedCluster(create_nodes(6))
    reserved = [cluster.start_job(2, priority=priority) for priority in (3000, 2000, 2000)]
    for job in reserved:
        job.allocation_state = "reserved"
    blocker = cluster.submit_job(2)
    cluster.set_blocker(blocker)
    assert not cluster.create_plan().evictions
    cluster.block.due = True
    plan = cluster.create_plan()
    assert (plan.evictions, [grant.job for grant in plan.grants]) == ([reserved[2].id], [blocker.id])

    cluster.finish_job(blocker)
    cluster.set_blocker(cluster.submit_job(5), due=True)
    assert not cluster.create_plan().evictions
