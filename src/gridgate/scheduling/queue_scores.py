"""Converts the ranks that `ordering` defines into the scores by which the store keeps its queues sorted."""

import math

from gridgate.model.job import HIGHEST_PRIORITY
from gridgate.scheduling.ordering import Rank, rank_by_estimate, rank_by_submission
from gridgate.scheduling.snapshot import ResourceRequest, SchedulerJob

_PRIORITY_STRIDE = 2**40
"""Above any job id, and small enough that every score is exact in a double: 4,000 * 2**40 < 2**53."""
_MAX_COST = _PRIORITY_STRIDE // 2


def _convert_to_score(rank: Rank) -> int:
    """Return a number that sorts ranks of one tier as the tuples do, except that costs are rounded up to integers."""
    negated_priority, _, cost, job_id = rank
    return (HIGHEST_PRIORITY + negated_priority) * _PRIORITY_STRIDE + (min(math.ceil(cost), _MAX_COST) or job_id)


def compute_queue_scores(
    job_id: int, priority: int, request: ResourceRequest, estimate: float | None
) -> tuple[int, int | None]:
    """Return the job's scores in `RequestQueue.by_rank` and, if it has an estimate, in `RequestQueue.by_estimate`."""
    job = SchedulerJob(job_id, priority, request, requested_units=0, submitted=0, estimate=estimate)
    estimate_score = None if estimate is None else _convert_to_score(rank_by_estimate(job))
    return _convert_to_score(rank_by_submission(job)), estimate_score
