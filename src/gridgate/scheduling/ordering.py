"""The order in which a pass considers jobs.

Each request queue holds lists that are already sorted. `merge_job_lists` merges them lazily with a heap (a k-way
merge), so a pass reads only the jobs that it reaches, and can drop the rest of a list once its request does not fit.

A job's rank is the tuple (-priority, tier, cost, id), and the lowest rank goes first. With `order = "submitted"`,
jobs of one priority are ranked by id. With "small-first", running jobs and jobs older than `AGING_THRESHOLD_SECONDS`
are ranked by id, and the others follow by estimated run time times cores.
"""

from collections.abc import Callable, Iterator, Sequence
from heapq import heapify, heappop, heapreplace

from gridgate.model.job import Unit
from gridgate.scheduling.eligibility import Cluster
from gridgate.scheduling.snapshot import QueueBlock, RequestQueue, ResourceRequest, SchedulerJob, Snapshot

AGING_THRESHOLD_SECONDS = 36 * 3600

_BLOCKER_TIER = 0
_SUBMISSION_TIER = 1
_COST_TIER = 2
_FALLBACK_TIER = 3

type Rank = tuple[int, int, float, int]
type SortedJobList = tuple[Sequence[SchedulerJob], Callable[[SchedulerJob], Rank]]
"""Jobs, and the key function by which they are already sorted."""


def is_blocked(job: SchedulerJob, block: QueueBlock | None) -> bool:
    """Return whether `block` prevents `job` from starting."""
    if block is None or job.allocation_state != "waiting":
        return False
    return job.priority <= block.job.priority and job.id != block.job.id


def rank_as_blocker(job: SchedulerJob) -> Rank:
    return -job.priority, _BLOCKER_TIER, 0, job.id


def rank_by_submission(job: SchedulerJob) -> Rank:
    return -job.priority, _SUBMISSION_TIER, 0, job.id


def rank_by_estimate(job: SchedulerJob) -> Rank:
    return -job.priority, _COST_TIER, job.estimate or 0, job.id


def _rank_as_fallback(job: SchedulerJob) -> Rank:
    """Rank `job` last in its priority. This takes effect only if it is in no list that is sorted by cost."""
    return -job.priority, _FALLBACK_TIER, 0, job.id


class QueueOrder:
    """The ranking that `Snapshot.order` selects."""

    def __init__(self, snapshot: Snapshot, cluster: Cluster) -> None:
        self._cluster = cluster
        self._is_small_first = snapshot.order == "small-first"
        self._aging_cutoff = snapshot.now - AGING_THRESHOLD_SECONDS

    def get_rank(self, job: SchedulerJob) -> Rank:
        if not self._is_small_first or job.allocation_state != "waiting":
            return rank_by_submission(job)
        if job.estimate is None:
            return self._rank_by_age(job)
        return min(self._rank_by_age(job), self._rank_by_core_seconds(job))

    def get_job_lists(self, queues: Sequence[RequestQueue]) -> list[SortedJobList]:
        if not self._is_small_first:
            return [(queue.by_rank, rank_by_submission) for queue in queues]
        by_age, by_core_seconds = self._rank_by_age, self._rank_by_core_seconds
        return [*((queue.by_rank, by_age), (queue.by_estimate, by_core_seconds)) for queue in queues]

    def _rank_by_age(self, job: SchedulerJob) -> Rank:
        return rank_by_submission(job) if job.submitted <= self._aging_cutoff else _rank_as_fallback(job)

    def _rank_by_core_seconds(self, job: SchedulerJob) -> Rank:
        cores = job.request.min_units
        if job.request.unit is not Unit.CORE and (eligibility := self._cluster.get_eligibility(job.request)).nodes:
            cores *= eligibility.cores_per_unit[eligibility.nodes[0]]
        return -job.priority, _COST_TIER, (job.estimate or 0) * cores, job.id


def get_backfill_job_lists(queues: Sequence[RequestQueue]) -> list[SortedJobList]:
    """Return lists that merge into shortest estimate first within a priority, then jobs without an estimate."""
    return [*((queue.by_estimate, rank_by_estimate), (queue.by_rank, _rank_as_fallback)) for queue in queues]


def merge_job_lists(
    job_lists: list[SortedJobList], skipped_requests: set[ResourceRequest], blocker: SchedulerJob | None
) -> Iterator[SchedulerJob]:
    """Yield each job once, by rank.

    Waiting jobs whose request is in `skipped_requests` are omitted, except `blocker`. The caller may add to the set
    during the iteration.
    """
    heap = [(get_rank(jobs[0]), list_index, 0) for list_index, (jobs, get_rank) in enumerate(job_lists) if jobs]
    heapify(heap)
    seen_ids = set()
    while heap:
        _, list_index, job_index = heap[0]
        jobs, get_rank = job_lists[list_index]
        job = jobs[job_index]
        is_skipped = job.allocation_state == "waiting" and job.request in skipped_requests and job is not blocker
        if not is_skipped and job.id not in seen_ids:
            seen_ids.add(job.id)
            yield job
        job_index += 1
        if job_index == len(jobs) or (job.allocation_state == "waiting" and job.request in skipped_requests):
            heappop(heap)
        else:
            heapreplace(heap, (get_rank(jobs[job_index]), list_index, job_index))
