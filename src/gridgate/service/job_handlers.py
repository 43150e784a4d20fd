"""The handlers of the operations on jobs. Their requests are already validated and authorized."""

import os
import time
from datetime import UTC, datetime

from msgspec.structs import replace

from gridgate.errors import NotFound, Refused, Unavailable
from gridgate.model import views
from gridgate.model.codec import encode
from gridgate.model.job import Job
from gridgate.model.views import JobView
from gridgate.service import operations
from gridgate.service.dispatcher import RequestContext, handles
from gridgate.service.job_views import build_job_views, find_wait_causes, to_datetime
from gridgate.service.operations import has_reached
from gridgate.service.validation import build_argument_error, validate_argument, validate_key
from gridgate.settings import Settings
from gridgate.store.commands import job_queries
from gridgate.store.commands import jobs as job_commands
from gridgate.store.commands.cluster import GetPolicy, GetStatus
from gridgate.store.connection import Store
from gridgate.store.job_reads import read_record, read_records, read_spec, wait_for_record
from gridgate.store.schema.jobs import PendingChange
lazy from gridgate.model import checks
lazy from gridgate.service import cancellation, rerun_check, subjob_views
lazy from gridgate.store import submission

_MAX_HOLD_SECONDS = 366 * 86400
_MIN_FREE_DISK_BYTES = 32 << 20


def _read_job_view(store: Store, job_id: int) -> JobView:
    return build_job_views(store, [read_record(store, job_id)])[0]


def _check_free_disk_space(settings: Settings) -> None:
    """The embedded Redis exits at its first failed write, which would leave the running jobs unmanaged."""
    if settings.embedded and settings.home.exists():
        disk = os.statvfs(settings.home)
        if disk.f_bavail * disk.f_frsize < _MIN_FREE_DISK_BYTES:
            raise Unavailable(f"The disk of {settings.home} is full, so no new job is accepted. Nothing was stored.")


@handles(operations.SubmitJobs)
def submit_jobs(context: RequestContext, request: operations.SubmitJobs) -> list[views.Receipt]:
    _check_free_disk_space(context.settings)
    return submission.submit_jobs(context.restore_guard, context.caller, request.jobs, request.get_keys())


@handles(operations.FindJob)
def find_job(context: RequestContext, request: operations.FindJob) -> views.Receipt:
    reference, owner = request.reference, context.caller.name
    if reference.isascii() and reference.isdigit():
        return views.Receipt(validate_argument("reference", int(reference), operations.JobId), created=False)
    if reference == "last":
        key = None
    elif reference.startswith("key:"):
        key = reference.removeprefix("key:")
        validate_key(key)
    else:
        raise build_argument_error("reference", reference, "it is not a job. Give an id, `last` or `key:K`")
    job_id = context.store.execute(job_queries.FindJobId(owner, key)).job_id
    if job_id is None:
        raise NotFound(f"{owner} has no job." if key is None else f"{owner} has no job with the key {key!r}.")
    return views.Receipt(job_id, created=False)


@handles(operations.ListJobs)
def list_jobs(context: RequestContext, request: operations.ListJobs) -> list[JobView]:
    command = job_queries.ListJobs(request.limit, list(request.states), request.owner, request.before)
    return build_job_views(context.store, context.store.execute(command).jobs)


@handles(operations.ListQueueFront)
def list_queue_front(context: RequestContext, request: operations.ListQueueFront) -> list[JobView]:
    return build_job_views(context.store, context.store.execute(job_queries.ListQueueHead(request.limit)).jobs)


@handles(operations.WatchJobs)
def watch_jobs(context: RequestContext, request: operations.WatchJobs) -> list[JobView]:
    store, milestone = context.store, request.until
    deadline = time.monotonic() + request.timeout
    records = read_records(store, request.job_ids)
    while time.monotonic() < deadline:
        pending_ids = [job.id for job in records if not has_reached(job.state, milestone)]
        if not pending_ids:
            break
        # The job submitted last probably ends last, after which one read of the others is enough.
        last = wait_for_record(store, pending_ids[-1], lambda job: has_reached(job.state, milestone), deadline)
        updated = {job.id: job for job in (*read_records(store, pending_ids[:-1]), last)}
        records = [updated.get(job.id, job) for job in records]
    return build_job_views(store, records)


@handles(operations.GetJob)
def get_job(context: RequestContext, request: operations.GetJob) -> JobView:
    return _read_job_view(context.store, request.job_id)


@handles(operations.GetDescription)
def get_description(context: RequestContext, request: operations.GetDescription) -> Job:
    record = read_record(context.store, request.job_id)
    job = read_spec(context.store, request.job_id)
    job.id, job.owner, job.state = record.id, record.owner, record.state
    job.hold_until = to_datetime(record.hold_until)
    if not context.caller.admin and record.owner != context.caller.name:
        job.env = {}
        for task in job.tasks:
            task.env = {}
    return job


@handles(operations.ListSubjobs)
def list_subjobs(context: RequestContext, request: operations.ListSubjobs) -> list[views.SubjobView]:
    return subjob_views.list_subjobs(context.store, request.job_id, request.state, request.start, request.limit)


@handles(operations.GetHistory)
def get_history(context: RequestContext, request: operations.GetHistory) -> list[views.Event]:
    job = read_record(context.store, request.job_id)
    events = [views.Event(datetime.fromtimestamp(job.submitted, UTC), "submitted", f"Submitted by {job.owner}.")]
    events += [
        views.Event(
            time=datetime.fromtimestamp(entry.time, UTC),
            kind=entry.kind,
            text=entry.text,
            filter=entry.filter or None,
            result=entry.result or None,
            repeats=entry.repeats,
            last_time=to_datetime(entry.last_time),
        )
        for entry in context.store.execute(job_queries.GetHistory(request.job_id)).events
    ]
    return events


@handles(operations.ReadOutput)
def read_output(context: RequestContext, request: operations.ReadOutput) -> views.OutputPage:
    return subjob_views.read_output(context.store, request.job_id, request.cursor, request.index, request.task)


@handles(operations.ExplainWait)
def explain_wait(context: RequestContext, request: operations.ExplainWait) -> list[views.Cause]:
    return find_wait_causes(context.store, [read_record(context.store, request.job_id)], exhaustive=True)[0]


@handles(operations.CancelJob)
def cancel_job(context: RequestContext, request: operations.CancelJob) -> JobView:
    if errors := cancellation.cancel_authorized_jobs(context, [request.job_id]):
        raise errors[request.job_id]
    return _read_job_view(context.store, request.job_id)


@handles(operations.CancelJobs)
def cancel_jobs(context: RequestContext, request: operations.CancelJobs) -> list[views.JobOutcome]:
    return cancellation.cancel_jobs(context, request.job_ids)


@handles(operations.HoldJob)
def hold_job(context: RequestContext, request: operations.HoldJob) -> JobView:
    end_time = None
    if request.until is not None:
        end_time = request.until.timestamp()
        if not 0 < end_time - time.time() < _MAX_HOLD_SECONDS:
            problem = "a hold must end in the future, and within a year"
            raise build_argument_error("until", request.until.isoformat(), problem)
    context.store.execute(job_commands.HoldJob(request.job_id, context.caller.name, context.caller.admin, end_time))
    return _read_job_view(context.store, request.job_id)


@handles(operations.ReleaseJob)
def release_job(context: RequestContext, request: operations.ReleaseJob) -> JobView:
    context.store.execute(job_commands.ReleaseJob(request.job_id, context.caller.name, context.caller.admin))
    return _read_job_view(context.store, request.job_id)


@handles(operations.ModifyJob)
def modify_job(context: RequestContext, request: operations.ModifyJob) -> JobView:
    store, job_id = context.store, request.job_id
    job = read_spec(store, job_id)
    changed_fields = request.changes.get_changed_fields()
    checks.check_job(replace(job, **changed_fields))
    if not store.execute(GetStatus()).control_worker_count:
        raise Unavailable(f"No control worker is alive to run the submission filters, so job {job_id} is unchanged.")

    change_id = os.urandom(8).hex()
    change = PendingChange(change_id, encode(request.changes).decode(), ", ".join(changed_fields), context.caller.admin)
    # The change may be queued behind other submissions.
    timeout = 3 * store.execute(GetPolicy()).config.submission_timeout + 5
    store.execute(job_commands.RequestChange(job_id, change))
    try:
        wait_for_record(store, job_id, lambda record: record.pending_change is None, time.monotonic() + timeout)
    finally:
        store.execute(job_commands.WithdrawChange(job_id, change_id))

    outcome = read_record(store, job_id).last_change
    if outcome is None or outcome.id != change_id:
        raise Unavailable(f"The submission filters gave no verdict in {timeout:.0f} s, so job {job_id} is unchanged.")
    if outcome.refusal:
        raise Refused(f"Job {job_id} is unchanged. {outcome.refusal}")
    return _read_job_view(store, job_id)


@handles(operations.MarkSubjobs)
def mark_subjobs(context: RequestContext, request: operations.MarkSubjobs) -> operations.Count:
    count = subjob_views.mark_subjobs(
        context.store, request.job_id, request.subjobs, request.unset, context.caller.name
    )
    return operations.Count(count)


@handles(operations.UpdateLease)
def update_lease(context: RequestContext, request: operations.UpdateLease) -> operations.Lease:
    command = job_commands.UpdateWaiterLease(request.job_id, request.waiter, request.leave)
    return operations.Lease(context.store.execute(command).held)


@handles(operations.CheckRerun)
def check_rerun(context: RequestContext, request: operations.CheckRerun) -> views.RerunCheck:
    if request.waiter is not None:
        return rerun_check.check_rerun(context, request, request.waiter)
    # The caller does not wait for the new run, so it holds the lease for this check only.
    waiter, reported = os.urandom(8).hex(), False
    try:
        check = rerun_check.check_rerun(context, replace(request, watched_run=None), waiter)
        reported = check.action == "report" and not request.dry_run
        return check
    finally:
        context.store.execute(
            job_commands.UpdateWaiterLease(request.job_id, waiter, "reported" if reported else "gone")
        )
