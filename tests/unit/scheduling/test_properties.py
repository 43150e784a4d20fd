"""Invariants of the planner, checked on seeded random clusters and event sequences."""

import random

import pytest

from gridgate.model.job import GroupOperator, Unit
from gridgate.scheduling.explain import explain_waits
from gridgate.scheduling.snapshot import Node
from tests.unit.scheduling.simulated_cluster import SimulatedCluster, count_units

SEEDS = range(60)


def create_random_cluster(rng, **settings):
    nodes = [
        Node(
            name,
            cores=rng.choice((2, 4, 8)),
            sockets=rng.choice((1, 2)),
            gpus=rng.choice((0, 0, 2)),
            memory=rng.choice((4000, 16_000)),
            groups=tuple(rng.sample(("x", "y"), rng.randint(0, 2))),
            state=rng.choice(["online"] * 9 + ["draining"]),
        )
        for name in "abcd"[: rng.randint(1, 4)]
    ]
    defaults = {"mode": rng.choice(("queued", "balanced")), "order": rng.choice(("submitted", "small-first"))}
    return SimulatedCluster(nodes, **defaults | settings)


def submit_random_job(cluster, rng, **overrides):
    allocation_step = rng.choice((1, 1, 1, 2, 3))
    min_units = allocation_step * rng.choice((1, 1, 1, 2, 3))
    options = {
        "requested_units": min_units + rng.choice((0, 0, 3, 100)),
        "priority": rng.choice((1000, 2000, 2000, 3000)),
        "runtime": rng.choice((None, 10, 100, 1000)),
        "can_shrink": rng.random() < 0.6,
        "allocation_step": allocation_step,
        "unit": rng.choice([Unit.CORE] * 6 + list(Unit)),
        "may_span": rng.random() < 0.3,
        "exclusive": rng.random() < 0.1,
        "single_node": rng.random() < 0.1,
        "groups": rng.choice([()] * 5 + [("x",), ("x", "y")]),
        "operator": rng.choice(list(GroupOperator)),
        "required_nodes": rng.choice([()] * 15 + [("a",)]),
        "memory_per_unit": rng.choice((0, 0, 0, 1500)),
    }
    return cluster.submit_job(min_units, **options | overrides)


def iter_random_events(cluster, rng, submit=submit_random_job, steps=40):
    """Apply random events to the cluster, yielding after each step."""
    for _ in range(steps):
        cluster.now += rng.choice((0, 1, 20))
        for job in cluster.get_allocated_jobs():
            if rng.random() < 0.1 or (job.runtime and job.started + job.runtime <= cluster.now):
                cluster.finish_job(job)
        if rng.random() < 0.6:
            submit(cluster, rng)
        if rng.random() < 0.5:
            cluster.end_preempted_subjob()
        yield


@pytest.mark.parametrize("seed", SEEDS)
def test_grants_satisfy_requests_and_never_oversubscribe_a_node(seed):
    rng = random.Random(seed)
    cluster = create_random_cluster(rng)
    nodes = {node.name: node for node in cluster.nodes}
    for _ in iter_random_events(cluster, rng):
        for grant in cluster.run_until_stable():
            job, request = cluster.jobs[grant.job], cluster.jobs[grant.job].request
            assert request.min_units <= count_units(job) <= job.requested_units
            assert count_units(job) % request.allocation_step == 0
            assert not request.single_node or len(job.allocations) == 1
            assert set(request.required_nodes) <= {allocation.node for allocation in job.allocations}
            for allocation in grant.allocations:
                assert nodes[allocation.node].state == "online"
                assert not request.groups or set(request.groups) & set(nodes[allocation.node].groups)
                assert allocation.units > 0
                assert grant.spans_nodes or allocation.units % request.allocation_step == 0
            if request.exclusive or request.unit is Unit.NODE:
                assert all(allocation.cores == nodes[allocation.node].cores for allocation in job.allocations)
        for resource in ("cores", "gpus", "memory"):
            assert all(used <= getattr(nodes[name], resource) for name, used in cluster.get_usage(resource).items())


@pytest.mark.parametrize("seed", SEEDS)
def test_preemptions_converge_and_leave_min_units_or_zero(seed):
    rng = random.Random(seed)
    cluster = create_random_cluster(rng)
    for _ in iter_random_events(cluster, rng, steps=25):
        cluster.complete_preemptions()
        assert all(
            count_units(job) == 0 or count_units(job) >= job.request.min_units for job in cluster.get_allocated_jobs()
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_a_backfill_never_delays_the_reserved_job(seed):
    rng = random.Random(seed)
    cluster = create_random_cluster(rng, mode="queued", order="submitted")

    def submit():
        submit_random_job(cluster, rng, priority=2000, runtime=rng.randint(1, 60))

    expected_starts = {}
    for _ in range(80):
        for job in cluster.get_allocated_jobs():
            if job.started + job.runtime <= cluster.now or rng.random() < 0.02:
                cluster.finish_job(job)
        submit()
        cluster.run_until_stable()
        for job in cluster.get_waiting_jobs():
            assert cluster.now < expected_starts.get(job.id, float("inf"))
            cause = cluster.explain_wait(job)[0]
            if cause.code not in ("no-nodes", "no-node-fits"):
                # Jobs ahead of it may still grow, so expected_start is binding only once they have all requested units.
                if all(
                    count_units(other) == other.requested_units
                    for other in cluster.get_allocated_jobs()
                    if other.id < job.id
                ):
                    expected_starts.setdefault(job.id, cause.expected_start)
                break
            cluster.finish_job(job)
        ends = [job.started + job.runtime for job in cluster.get_allocated_jobs()]
        cluster.now = min([cluster.now + 5, *ends])


@pytest.mark.parametrize("seed", SEEDS)
def test_block_prevents_starts_of_equal_or_lower_priority(seed):
    rng = random.Random(seed)
    cluster = create_random_cluster(rng)
    for _ in iter_random_events(cluster, rng):
        if not cluster.block and cluster.get_waiting_jobs() and rng.random() < 0.3:
            cluster.set_blocker(rng.choice(cluster.get_waiting_jobs()))
        plan = cluster.create_plan()
        if block := cluster.block:
            for job in (cluster.jobs[grant.job] for grant in plan.grants):
                assert (
                    job.allocation_state == "running"
                    or job.priority > block.job.priority
                    or (job is block.job and block.due)
                )
            block.due = rng.random() < 0.2
        cluster.apply_plan(plan)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_core_is_idle_while_an_eligible_job_waits(seed):
    rng = random.Random(seed)
    cluster = create_random_cluster(rng)

    def submit(cluster, rng):
        groups = rng.choice([(), ("x",), ("y",)])
        cluster.submit_job(1, rng.choice((1, 1, 5)), priority=rng.choice((1000, 2000)), groups=groups, can_shrink=True)

    for _ in iter_random_events(cluster, rng, submit):
        cluster.complete_preemptions()
        used_cores = cluster.get_usage("cores")
        for node in cluster.nodes:
            if node.state == "online" and used_cores[node.name] < node.cores:
                usable = [job for job in cluster.jobs.values() if set(job.request.groups) <= set(node.groups)]
                assert all(count_units(job) == job.requested_units for job in usable)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_feasible_job_runs_and_the_others_are_explained(seed):
    rng = random.Random(seed)
    cluster = create_random_cluster(rng)
    for _ in range(12):
        submit_random_job(cluster, rng)
    while True:
        cluster.run_until_stable()
        causes = explain_waits(cluster.create_snapshot(), cluster.get_waiting_jobs())
        assert all(job_causes and job_causes[0].code != "next-pass" for job_causes in causes)
        if not cluster.get_allocated_jobs():
            break
        cluster.finish_job(rng.choice(cluster.get_allocated_jobs()))
    assert all(job_causes[0].code in ("no-nodes", "no-node-fits") for job_causes in causes)
