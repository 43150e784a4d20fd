"""Time one scheduling pass over 1,000 nodes and 100,000 queued jobs, and one over a single node.

The snapshots hold every queued job, although the store gives a pass only the head of each queue. "First" is a pass
with a cold eligibility cache; "next" is the fastest of the passes with a warm one. Both are CPU time.
"""

import argparse
import gc
import json
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import count, product

from msgspec.structs import replace

from gridgate.model.job import Unit
from gridgate.scheduling.eligibility import get_cluster
from gridgate.scheduling.explain import explain_waits
from gridgate.scheduling.planner import create_plan
from gridgate.scheduling.snapshot import Allocation, Node, RequestQueue, ResourceRequest, SchedulerJob, Snapshot

NOW = 1_000_000.0
GROUPS = ("red", "green", "blue", "gpu")
CORES_PER_NODE = 32
REPEAT_COUNT = 3


def create_nodes(node_count: int) -> list[Node]:
    return [
        Node(f"node{index:04}", CORES_PER_NODE, 2, 4 if group == "gpu" else 0, 128_000, (group,))
        for index in range(node_count)
        for group in [GROUPS[index % len(GROUPS)]]
    ]


def iter_requests() -> Iterator[ResourceRequest]:
    for size, groups, memory in product((1, 2, 4, 8, 16, 32), [(), *zip(GROUPS)], (0, 6000)):
        yield ResourceRequest(min_units=size, allocation_step=min(size, 16), groups=groups, memory_per_unit=memory)
    for size in (1, 2, 4, 16):
        yield ResourceRequest(Unit.NODE, size, size, may_span=True)
        yield ResourceRequest(Unit.GPU, size)
        yield ResourceRequest(Unit.SOCKET, size)
        yield ResourceRequest(min_units=size, exclusive=True)
        yield ResourceRequest(min_units=size * 64)


def create_queues(job_count: int, requests: list[ResourceRequest], rng: random.Random) -> list[RequestQueue]:
    jobs_by_request = defaultdict(list)
    for index in range(job_count):
        request, runtime = rng.choice(requests), rng.uniform(60, 86_400)
        priority = rng.choice((1000, 2000, 3000))
        jobs_by_request[request].append(
            SchedulerJob(10**6 + index, priority, request, request.min_units, NOW - 1, runtime, runtime)
        )
    return [
        RequestQueue(
            request,
            sorted(jobs, key=lambda job: (-job.priority, job.id)),
            sorted(jobs, key=lambda job: (-job.priority, job.estimate)),
        )
        for request, jobs in jobs_by_request.items()
    ]


def create_running_jobs(nodes: list[Node], size: int, idle_cores: int, rng: random.Random) -> list[SchedulerJob]:
    request, ids = ResourceRequest(min_units=size, allocation_step=size), count(1)
    return [
        SchedulerJob(
            next(ids),
            2000,
            request,
            size,
            NOW - 7200,
            runtime=rng.uniform(3600, 86_400),
            allocation_state="running",
            allocations=[Allocation(node.name, size, size)],
            started=NOW - rng.uniform(0, 3600),
        )
        for node in nodes
        for _ in range((node.cores - idle_cores) // size)
    ]


def iter_snapshots(node_count: int, job_count: int) -> Iterator[tuple[str, Snapshot]]:
    rng = random.Random(1)
    nodes = create_nodes(node_count)
    empty = Snapshot(NOW, nodes, create_queues(job_count, list(iter_requests()), rng))
    full = replace(empty, allocated_jobs=create_running_jobs(nodes, 4, 0, rng))
    yield "empty", empty
    yield "empty, balanced", replace(empty, mode="balanced")
    yield "empty, small-first", replace(empty, order="small-first")
    yield "full", full
    yield "full of 1-core jobs", replace(empty, allocated_jobs=create_running_jobs(nodes, 1, 0, rng))
    yield (
        "full, no run times",
        replace(full, allocated_jobs=[replace(job, runtime=None) for job in full.allocated_jobs]),
    )
    yield "gaps to backfill", replace(empty, allocated_jobs=create_running_jobs(nodes, 4, 4, rng))
    sweeps = [
        replace(job, can_shrink=True, requested_units=10**6, request=ResourceRequest())
        for job in create_running_jobs(nodes, 32, 0, rng)
    ]
    yield "full of preemptable sweeps", replace(empty, allocated_jobs=sweeps)
    yield "full of sweeps, balanced", replace(empty, allocated_jobs=sweeps, mode="balanced")
    low_priority_sweeps = [
        replace(job, priority=0, requested_units=10**6, request=ResourceRequest())
        for job in create_running_jobs(nodes, 28, 4, rng)
    ]
    yield "gaps, and sweeps that grow", replace(empty, allocated_jobs=low_priority_sweeps)
    single_node = [Node("node", 17)]
    yield (
        "one node, 17 queued",
        Snapshot(
            NOW, single_node, create_queues(17, [ResourceRequest()], rng), create_running_jobs(single_node, 1, 1, rng)
        ),
    )


def time_pass_ms(snapshot: Snapshot) -> float:
    start_time = time.process_time()
    create_plan(snapshot)
    return round((time.process_time() - start_time) * 1000, 3)


def measure_snapshot(snapshot: Snapshot) -> dict[str, float]:
    # A real snapshot does not hold 100,000 jobs, so exclude them from garbage collection.
    gc.freeze()
    get_cluster.cache_clear()
    cold_ms = time_pass_ms(snapshot)
    warm_ms = min(time_pass_ms(snapshot) for _ in range(REPEAT_COUNT))
    jobs = [job for queue in snapshot.queues for job in queue.by_rank[-6:]] + list(snapshot.allocated_jobs[:500])
    start_time = time.process_time()
    explain_waits(snapshot, jobs)
    explain_ms = round((time.process_time() - start_time) * 1000, 3)
    return {
        "first_ms": cold_ms,
        "next_ms": warm_ms,
        "explain_ms": explain_ms,
        "grants": len(create_plan(snapshot).grants),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    results = {name: measure_snapshot(snapshot) for name, snapshot in iter_snapshots(arguments.nodes, arguments.jobs)}
    if arguments.json:
        print(json.dumps(results))
        return
    print(f"{'cluster':28}{'first, ms':>12}{'next, ms':>12}{'explain, ms':>12}{'grants':>12}")
    for name, metrics in results.items():
        print(f"{name:28}" + "".join(f"{value:12}" for value in metrics.values()))


if __name__ == "__main__":
    main()
