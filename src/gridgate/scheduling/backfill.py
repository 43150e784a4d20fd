"""Starts waiting jobs ahead of the queue order, where that delays no reservation.

Jobs are tried by priority, then shortest estimate. On a reservation's nodes, a job may use everything that is free if
its declared run time ends before the reservation starts, and otherwise only the reservation's surplus.
"""

from gridgate.scheduling.ordering import get_backfill_job_lists, is_blocked, merge_job_lists
from gridgate.scheduling.placement import JobPlacer
from gridgate.scheduling.plan_builder import PlanBuilder
from gridgate.scheduling.snapshot import RequestQueue, ResourceRequest, Snapshot

MAX_SKIPPED_JOBS = 2000
"""Bounds the search. After this many skipped jobs, each further one ends the search in its request queue."""


def backfill_waiting_jobs(snapshot: Snapshot, builder: PlanBuilder) -> None:
    block = snapshot.block
    free_cores = sum(cores for cores in builder.free.cores if cores > 0)
    queues = [queue for queue in snapshot.queues if queue.request.min_units <= free_cores]
    if block and block.due:
        queues.append(RequestQueue(block.job.request, [block.job]))
    skipped_requests: set[ResourceRequest] = set()
    # Jobs with the same request that end before the same number of reservations have the same pool, so fail alike.
    failed_searches: set[tuple[ResourceRequest, int]] = set()
    skipped_count = 0
    for job in merge_job_lists(get_backfill_job_lists(queues), skipped_requests, block.job if block else None):
        if builder.is_full():
            return
        if job.id in builder.grants or job.id in builder.pending_grants:
            continue
        later_reservations = builder.get_reservations_after(job)
        search_key = job.request, len(later_reservations)
        if is_blocked(job, block) or job.backfill_after > builder.now or search_key in failed_searches:
            skipped_count += 1
            if skipped_count > MAX_SKIPPED_JOBS:
                skipped_requests.add(job.request)
            continue
        if job.requested_units <= 0:
            continue
        placer = JobPlacer(builder.cluster, job)
        max_units = (
            placer.min_increment if snapshot.mode == "balanced" else placer.get_max_increment(job.requested_units)
        )
        if placements := placer.place(builder.get_backfill_pool(later_reservations), max_units):
            uses_reserved_node = any(placement.node in builder.reserved_nodes for placement in placements)
            builder.add_grant(placer, placements, backfill=uses_reserved_node)
        elif not (job.excluded_nodes or job.avoided_nodes):
            failed_searches.add(search_key)
            timed_count = sum(reservation.start_time is not None for reservation in builder.reservations)
            if len(later_reservations) == timed_count:
                # A shorter job with this request would get no larger pool.
                skipped_requests.add(job.request)
