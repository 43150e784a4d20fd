"""Runs a batch of new and changed jobs through the submission filters and their templates."""

from datetime import timedelta

import msgspec
from msgspec.structs import replace

from gridgate.model.codec import encode
from gridgate.model.job import Job
from gridgate.model.states import JobState
from gridgate.model.views import Changes, Reason
from gridgate.policy.engine import PolicyEngine
from gridgate.policy.evaluation import AdmissionResult, SubmissionRequest
from gridgate.scheduling.snapshot import Order
from gridgate.store.commands.filters import Admission, FilterResult
from gridgate.store.connection import Store
from gridgate.store.job_settings import build_job_settings
from gridgate.store.schema.filters import FilterRequest
from gridgate.store.specs import stage_spec
from gridgate.store.task_records import (
    build_task_records,
    encode_task_records,
    estimate_pending_units,
    stage_task_records,
)

_FIELDS_MUTABLE_WHILE_RUNNING = (
    "name",
    "project",
    "priority",
    "runtime",
    "retries",
    "tolerated_failures",
    "fail_on_task_failure",
    "fail_dependent_tasks",
    "preemptable",
)
"""The fields of a Job from which `MutableSettings` follows."""
_HOLD_TOLERANCE = timedelta(seconds=1)
"""A filter may write the time back in whole seconds."""


def _decode_changes(request: FilterRequest) -> dict[str, object]:
    return msgspec.json.decode(request.changes or "{}", type=Changes).get_changed_fields()


def build_submission_request(request: FilterRequest, job: Job) -> SubmissionRequest:
    if not request.change_id:
        return SubmissionRequest(job, request.evaluation_id, from_admin=not request.from_non_admin)
    changes = _decode_changes(request)
    # A priority that a filter or an administrator has set must not prevent the owner's other changes.
    from_admin = request.change_by_admin or "priority" not in changes
    return SubmissionRequest(replace(job, **changes), request.evaluation_id, from_admin)


def _restrict_to_running_job(request: FilterRequest, old_job: Job, result: AdmissionResult) -> AdmissionResult:
    """Return `result` with only the edits that can take effect after the job's start, or with a refusal."""
    if fixed_fields := [field for field in _decode_changes(request) if field not in _FIELDS_MUTABLE_WHILE_RUNNING]:
        text = f"The job has started, so its {', '.join(fixed_fields)} can no longer change."
        return replace(result, refusal=Reason("invalid", text))
    job = replace(old_job, **{field: getattr(result.job, field) for field in _FIELDS_MUTABLE_WHILE_RUNNING})
    notes = list(result.notes)
    if dropped_fields := [
        field for field in job.__struct_fields__ if getattr(job, field) != getattr(result.job, field)
    ]:
        notes.append(f"The job has started, so the policy's change of its {', '.join(dropped_fields)} was dropped.")
    return replace(result, job=job, notes=notes)


def _build_admission(request: FilterRequest, old_job: Job, job: Job, order: Order, spec_index: int) -> Admission:
    task_records = build_task_records(job)
    settings = build_job_settings(
        job, task_records, from_admin=not request.from_non_admin, order=order, recent_runtimes=request.recent_runtimes
    )
    admission = Admission(settings, spec_index)
    # The parents that a changed job already had may have finished and expired.
    old_parents = set(old_job.after if request.change_id else ())
    admission.added_parents = sorted(set(job.after) - old_parents)
    admission.removed_parents = sorted(old_parents - set(job.after))
    if not request.change_id:
        admission.tasks_json = encode_task_records(task_records)
        admission.pending_units = estimate_pending_units(task_records)
    # For a change, `old_job.hold_until` is the end of the job's current hold, which needs no new one.
    current_end = old_job.hold_until if request.change_id else None
    if job.hold_until and not (current_end and abs(job.hold_until - current_end) < _HOLD_TOLERANCE):
        admission.hold_until = job.hold_until.timestamp()
    return admission


def admit_jobs(
    engine: PolicyEngine, requests: list[FilterRequest], jobs: list[Job], order: Order
) -> tuple[list[FilterResult], list[bytes]]:
    """Return the results of the first requests (at least one), and the new description of each admitted job."""
    submissions = [build_submission_request(request, job) for request, job in zip(requests, jobs, strict=True)]
    results: list[FilterResult] = []
    specs: list[bytes] = []
    for request, old_job, result in zip(requests, jobs, engine.evaluate_submissions(submissions), strict=False):
        if request.change_id and request.state != JobState.QUEUED and not result.refusal:
            result = _restrict_to_running_job(request, old_job, result)
        admission = None
        if not result.refusal:
            # The job's record holds these four fields.
            specs.append(encode(replace(result.job, id=0, owner="", state="", hold_until=None)))
            admission = _build_admission(request, old_job, result.job, order, spec_index=len(specs))
        results.append(FilterResult(result.calls, result.notes, admission, result.refusal))
    return results, specs


def stage_large_admissions(store: Store, results: list[FilterResult], specs: list[bytes]) -> list[bytes]:
    """Stage what is too large for the commit of `results`, which are changed in place. Return the commit's blobs."""
    for result in results:
        if admission := result.admission:
            admission.tasks_json, admission.staged_tasks = stage_task_records(store, admission.tasks_json)
    return [stage_spec(store, spec) for spec in specs]
