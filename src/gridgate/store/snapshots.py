"""Reads the input of a scheduling pass."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from gridgate.scheduling.snapshot import Allocation, QueueBlock, RequestQueue, SchedulerJob, Snapshot
from gridgate.store.commands.scheduling import GetQueuePage, GetSnapshot, QueuePage
from gridgate.store.connection import Store
from gridgate.store.schema.jobs import JobRecord
from gridgate.store.schema.nodes import AllocationRecord


def _add_allocations(jobs_by_id: dict[int, SchedulerJob], records: list[AllocationRecord]) -> None:
    """Give each job one Allocation per node: the sum of what it has there and what it provisionally has."""
    allocations: dict[tuple[int, str], Allocation] = {}
    for record in records:
        allocation = allocations.get((record.job, record.node))
        if allocation is None:
            allocation = allocations[record.job, record.node] = Allocation(record.node, 0, 0)
            jobs_by_id[record.job].allocations.append(allocation)
        allocation.units += record.units
        allocation.cores += record.cores
        allocation.gpus += record.gpus
        allocation.memory += record.memory
        if not record.provisional:
            allocation.busy_units, allocation.target_units = record.busy_units, record.target_units


def _build_queues(page: QueuePage) -> list[RequestQueue]:
    return [RequestQueue(head.by_rank[0].request, head.by_rank, head.by_estimate) for head in page.heads]


def read_snapshots(store: Store) -> Iterator[tuple[Snapshot, int]]:
    """Yield a snapshot with the first page of request queues, and then with twice as many each time until it has all.

    With each comes the fencing token with which a plan for it may be committed.
    """
    reply = store.execute(GetSnapshot())
    jobs_by_id = {job.id: job for job in reply.allocated_jobs}
    _add_allocations(jobs_by_id, reply.allocations)
    block = None
    if reply.blocker:
        block = QueueBlock(jobs_by_id.get(reply.blocker.id, reply.blocker), reply.blocker_due)
    snapshot = Snapshot(
        now=reply.now,
        nodes=sorted(reply.nodes, key=lambda node: node.name),
        queues=[],
        allocated_jobs=reply.allocated_jobs,
        block=block,
        mode=reply.config.mode,
        order=reply.config.order,
        backfill=reply.config.backfill,
    )
    page = reply.queue_page
    queues = _build_queues(page)
    while True:
        last_seen_job = queues[-1].by_rank[0] if page.last_rank else None
        yield replace(snapshot, queues=queues, last_seen_job=last_seen_job), reply.fencing_token
        if page.last_rank is None:
            return
        target_count = 2 * len(queues)
        while page.last_rank and len(queues) < target_count:
            page = store.execute(GetQueuePage(reply.free_cores, page.last_rank))
            queues = queues + _build_queues(page)


def read_snapshot(store: Store) -> Snapshot:
    """Return a snapshot with the first page of request queues."""
    return next(read_snapshots(store))[0]


def convert_to_scheduler_jobs(records: list[JobRecord]) -> list[SchedulerJob]:
    """Return the records of admitted jobs as the scheduler reads them, without their allocations."""
    return msgspec.json.decode(msgspec.json.encode(records), type=list[SchedulerJob])
