"""Derives the fields of a job's record from its admitted description, for a submission and a `modify` alike."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache

from gridgate.model.codec import encode
from gridgate.model.job import NORMAL_PRIORITY, Job, TaskType
from gridgate.model.substitution import should_fail_dependents
from gridgate.scheduling.demand import build_demand
from gridgate.scheduling.estimates import estimate_runtime
from gridgate.scheduling.queue_scores import compute_queue_scores
from gridgate.scheduling.snapshot import Order, ResourceRequest
from gridgate.store.schema.jobs import JobSettings, TaskRecord

_REQUEST_ID_LENGTH = 16


@lru_cache(1024)
def _compute_request_id(request: ResourceRequest) -> str:
    return hashlib.sha256(encode(request)).hexdigest()[:_REQUEST_ID_LENGTH]


def build_job_settings(
    job: Job, task_records: list[TaskRecord], *, from_admin: bool, order: Order, recent_runtimes: Sequence[float]
) -> JobSettings:
    """`job` has its id and its template's defaults. `recent_runtimes` are those of its owner's last jobs."""
    demand = build_demand(job, from_admin)
    priority = NORMAL_PRIORITY if job.priority is None else job.priority
    estimate = estimate_runtime(order, job.runtime, recent_runtimes)
    rank, estimate_rank = compute_queue_scores(job.id, priority, demand.request, estimate)
    task_numbers_by_type = {record.type: record.number for record in task_records}
    return JobSettings(
        priority=priority,
        rank=str(rank),
        name=job.name,
        project=job.project,
        runtime=job.runtime,
        retries=job.retries or 0,
        tolerated_failures=job.tolerated_failures,
        fail_fast=bool(job.fail_on_task_failure),
        fail_dependents=should_fail_dependents(job),
        preemptable=job.preemptable is not False,
        template=job.template,
        request=demand.request,
        request_id=_compute_request_id(demand.request),
        max_units=demand.max_units,
        estimate=estimate,
        estimate_rank=None if estimate_rank is None else str(estimate_rank),
        until_canceled=bool(job.run_until_canceled),
        ordinal_count=task_records[-1].first_ordinal + task_records[-1].count,
        prolog_task=task_numbers_by_type.get(TaskType.NODE_PREP),
        epilog_task=task_numbers_by_type.get(TaskType.NODE_RELEASE),
        end_task=task_numbers_by_type.get(TaskType.END_STEP),
    )
