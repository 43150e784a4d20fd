"""Stores new jobs, in batches that each fit one Redis call."""

import hashlib
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from gridgate.errors import GridgateError
from gridgate.model.codec import encode
from gridgate.model.job import NORMAL_PRIORITY, Job
from gridgate.model.states import SubjobState
from gridgate.model.views import Caller, Receipt
from gridgate.store.commands.jobs import NewJob, SubmitJobs
from gridgate.store.ordinals import count_planned_subjobs
from gridgate.store.restore_guard import RestoreGuard
from gridgate.store.schema.jobs import MAX_BATCH_BYTES
from gridgate.store.specs import stage_spec

_MAX_BATCH_JOBS = 1000
_NEGLIGIBLE_COST = MAX_BATCH_BYTES // _MAX_BATCH_JOBS
_ITEM_COST = 400
"""The bytes of a spec that take Redis as long as the admission of one task or parent."""
_DIGEST_LENGTH = 32


def _compute_spec_digest(job: Job) -> str:
    """Hash the description without what may differ between two submissions of one job: PATH, and a relative hold."""
    env = {name: value for name, value in job.env.items() if name != "PATH"}
    fields = msgspec.json.decode(encode(replace(job, env=env, hold_until=None)))
    return hashlib.sha256(msgspec.json.encode(fields, order="sorted")).hexdigest()[:_DIGEST_LENGTH]


def _build_new_job(job: Job, key: str | None, spec: bytes) -> NewJob:
    cost = len(spec) + _ITEM_COST * (len(job.tasks) + len(job.task_groups) + len(job.after))
    return NewJob(
        template=job.template,
        priority=NORMAL_PRIORITY if job.priority is None else job.priority,
        subjob_counts={SubjobState.READY: count_planned_subjobs(job)},
        name=job.name,
        project=job.project,
        key=key,
        spec_digest=None if key is None else _compute_spec_digest(job),
        batch_cost=cost if cost > _NEGLIGIBLE_COST else 0,
    )


def _split_into_batches(specs: list[bytes]) -> Iterator[slice]:
    start = batch_bytes = 0
    for stop, spec in enumerate(specs, 1):
        batch_bytes += len(spec)
        if stop - start == _MAX_BATCH_JOBS or batch_bytes >= MAX_BATCH_BYTES or stop == len(specs):
            yield slice(start, stop)
            start, batch_bytes = stop, 0


def submit_jobs(guard: RestoreGuard, caller: Caller, jobs: Sequence[Job], keys: Sequence[str | None]) -> list[Receipt]:
    """Store validated jobs in atomic batches. If one fails, the error's `receipts` lists the jobs stored before it."""
    specs = [encode(job) for job in jobs]
    new_jobs = [_build_new_job(job, key, spec) for job, key, spec in zip(jobs, keys, specs, strict=True)]
    receipts: list[Receipt] = []
    for batch in _split_into_batches(specs):
        command = SubmitJobs(
            caller.name, new_jobs[batch], from_non_admin=not caller.admin, more_batches_follow=batch.stop < len(specs)
        )
        try:
            reply = guard.execute_when_confirmed(command, [stage_spec(guard.store, spec) for spec in specs[batch]])
        except GridgateError as error:
            error.receipts = receipts
            raise
        guard.record_job_id(reply.cluster_id, max(reply.ids))
        receipts += [Receipt(job_id, index not in reply.existing_indexes) for index, job_id in enumerate(reply.ids)]
    return receipts
