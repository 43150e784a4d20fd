"""Cancels many jobs in few Redis calls. A job that cannot be canceled does not affect the others."""

from collections.abc import Sequence

from gridgate.errors import Conflict, GridgateError, NotFound
from gridgate.model.views import JobOutcome
from gridgate.service import operations
from gridgate.service.dispatcher import RequestContext, find_ownership_error
from gridgate.service.job_views import build_job_views
from gridgate.store.commands.job_queries import GetJobs
from gridgate.store.commands.jobs import CancelJobs

_MAX_IDS_PER_CALL = 250


def cancel_authorized_jobs(context: RequestContext, job_ids: Sequence[int]) -> dict[int, GridgateError]:
    """Return the error of each job that could not be canceled."""
    errors: dict[int, GridgateError] = {}
    start = 0
    while batch := list(job_ids[start : start + _MAX_IDS_PER_CALL]):
        reply = context.store.execute(CancelJobs(batch, context.caller.name))
        for failure in reply.failures:
            errors[failure.job_id] = (NotFound if failure.code == "not-found" else Conflict)(failure.text)
        start += reply.handled_count
    return errors


def cancel_jobs(context: RequestContext, job_ids: list[int]) -> list[JobOutcome]:
    """Cancel those of `job_ids` that the caller may cancel, and return the outcome for each."""
    store, errors = context.store, dict[int, GridgateError]()
    if not context.caller.admin:
        records = {record.id: record for record in store.execute(GetJobs(job_ids, skip_missing=True)).jobs}
        for job_id in job_ids:
            if job_id not in records:
                errors[job_id] = NotFound(f"There is no job {job_id}.")
            elif error := find_ownership_error(context.caller, records[job_id], operations.CancelJob.permission):
                errors[job_id] = error
    errors |= cancel_authorized_jobs(context, [job_id for job_id in job_ids if job_id not in errors])

    canceled_ids = [job_id for job_id in job_ids if job_id not in errors]
    canceled_records = store.execute(GetJobs(canceled_ids, skip_missing=True)).jobs
    views = {view.id: view for view in build_job_views(store, canceled_records)}
    outcomes = []
    for job_id in job_ids:
        if view := views.get(job_id):
            outcomes.append(JobOutcome(job_id, job=view))
        else:
            failure = errors.get(job_id) or NotFound(f"Job {job_id} has expired.")
            outcomes.append(JobOutcome(job_id, error=type(failure).__name__, detail=str(failure)))
    return outcomes
