"""Builds the views of jobs from stored records, with a reason for each job that waits."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from gridgate.model.states import ExitCode, JobState, SubjobState
from gridgate.model.text import format_count
from gridgate.model.views import Cause, JobView, Reason
from gridgate.store.commands.cluster import GetStatus
from gridgate.store.commands.job_queries import GetUnfinishedParents, ParentSummary
from gridgate.store.connection import Store
from gridgate.store.schema.jobs import JobRecord
lazy from gridgate.scheduling.explain import explain_waits
lazy from gridgate.store.snapshots import convert_to_scheduler_jobs, read_snapshot

_MAX_NAMED_PARENTS = 10

type _CausesByJob = dict[int, list[Cause]]


def to_datetime(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else datetime.fromtimestamp(timestamp, UTC)


def _get_exit_code(job: JobRecord) -> ExitCode | None:
    if job.state != JobState.FINISHED:
        return ExitCode.FAILED if job.state.ended else None
    non_normal_count = sum(count for state, count in job.subjob_counts.items() if state != SubjobState.NORMAL)
    return ExitCode.WARNINGS if non_normal_count > job.ignored_failures else ExitCode.DONE


def _count_subjobs(job: JobRecord) -> dict[SubjobState, int]:
    counts = Counter(job.subjob_counts)
    # The record counts all assigned subjobs as RUNNING, but each assignment runs only one at a time.
    waiting_count = max(0, counts[SubjobState.RUNNING] - job.active_assignments)
    counts[SubjobState.RUNNING] -= waiting_count
    counts[SubjobState.READY] += waiting_count
    return {state: counts[state] for state in SubjobState if counts[state]}


def build_job_view(job: JobRecord, causes: Sequence[Cause] = ()) -> JobView:
    return JobView(
        id=job.id,
        name=job.name,
        owner=job.owner,
        state=job.state,
        priority=job.priority,
        template=job.template,
        project=job.project,
        key=job.key,
        hold_until=to_datetime(job.hold_until),
        reason=Reason(causes[0].code, causes[0].text) if causes else job.reason,
        next_look=to_datetime(job.next_evaluation),
        cores=job.cores,
        reserved_cores=job.provisional.cores if job.provisional and job.provisional.reserved else 0,
        subjobs=_count_subjobs(job),
        uncleared=job.uncleared,
        run=job.run,
        submitted=datetime.fromtimestamp(job.submitted, UTC),
        started=to_datetime(job.started),
        ended=to_datetime(job.ended),
        exit_code=_get_exit_code(job),
    )


def _describe_parents(summary: ParentSummary) -> Cause:
    if summary.failed_id:
        state = summary.failed_state
        text = f"Waits for job {summary.failed_id}, which is {state}. Rerun that job, or cancel this one."
        return Cause("parent-failed", text, summary.failed_id)
    other_count = summary.count - len(summary.first_ids)
    others = f" and {other_count:,} more" if other_count else ""
    text = f"Waits for job {', '.join(map(str, summary.first_ids))}{others} to finish."
    return Cause("parent", text, summary.first_ids[0])


def _add_parent_details(store: Store, causes: _CausesByJob) -> None:
    """Name the unfinished parents, which the record does not hold."""
    if job_ids := [job_id for job_id, job_causes in causes.items() if job_causes and job_causes[0].code == "parent"]:
        summaries = store.execute(GetUnfinishedParents(job_ids, _MAX_NAMED_PARENTS)).summaries
        for job_id, summary in zip(job_ids, summaries, strict=True):
            if summary.first_ids:
                causes[job_id][0] = _describe_parents(summary)


def _get_recorded_causes(job: JobRecord) -> list[Cause]:
    """Return the causes that the job's own record shows."""
    if job.state == JobState.SUBMITTED:
        return [Cause("submitted", "Waits for the submission filters.")]
    if job.state.ended:
        return []
    causes = []
    if job.reason:
        causes.append(Cause(job.reason.code, job.reason.text, None, job.reason_filter, next_look=job.next_evaluation))
    if job.uncleared:
        subjobs = format_count(job.uncleared, "subjob")
        text = f"{subjobs} may still run on an unresponsive node. If it is dead: `gridgate recover {job.id}`."
        causes.append(Cause("node-silent", text))
    return causes


def _is_waiting_for_resources(job: JobRecord, exhaustive: bool) -> bool:
    if job.state == JobState.RUNNING:
        return job.requested_units > job.units and (exhaustive or not job.units)
    return job.state == JobState.QUEUED and job.provisional is None and (exhaustive or job.reason is None)


def _add_scheduling_causes(store: Store, records: list[JobRecord], causes: _CausesByJob) -> None:
    snapshot = read_snapshot(store)
    allocated_jobs = {job.id: job for job in snapshot.allocated_jobs}
    waiting_jobs = [allocated_jobs.get(job.id, job) for job in convert_to_scheduler_jobs(records)]
    for job, explanations in zip(records, explain_waits(snapshot, waiting_jobs), strict=True):
        causes[job.id] += [
            replace(cause, text=f"{cause.text[:1].upper()}{cause.text[1:]}.")
            for cause in explanations
            if cause.code != "next-pass" or not causes[job.id]
        ]


def _add_cluster_causes(store: Store, records: Sequence[JobRecord], causes: _CausesByJob) -> None:
    """Add the causes that affect all jobs: no control worker, or a Redis whose data is not yet confirmed."""
    stalled_ids = [
        job.id
        for job in records
        if job.state == JobState.RUNNING and job.units and not job.active_assignments and not causes[job.id]
    ]
    awaiting_control_ids = [
        job_id
        for job_id, job_causes in causes.items()
        if job_causes and job_causes[0].code in ("submitted", "next-pass")
    ]
    if not stalled_ids and not awaiting_control_ids:
        return
    status = store.execute(GetStatus())
    if not status.control_worker_count:
        text = "No control worker is alive. The job is stored, and waits for one."
        for job_id in awaiting_control_ids:
            causes[job_id].insert(0, Cause("no-control-worker", text))
    if status.unconfirmed_nodes or status.nodes_needing_replay:
        text = "Redis has restarted, and nodes have yet to confirm its data. See `gridgate status`."
        for job_id in stalled_ids:
            causes[job_id].append(Cause("redis-unconfirmed", text))


def find_wait_causes(store: Store, records: Sequence[JobRecord], *, exhaustive: bool = False) -> list[list[Cause]]:
    """Return why each job waits. `exhaustive` adds what it would wait for next, and why a running job does not grow."""
    causes = {job.id: _get_recorded_causes(job) for job in records}
    _add_parent_details(store, causes)
    if waiting_records := [job for job in records if _is_waiting_for_resources(job, exhaustive)]:
        _add_scheduling_causes(store, waiting_records, causes)
    _add_cluster_causes(store, records, causes)
    return [causes[job.id] for job in records]


def build_job_views(store: Store, records: Sequence[JobRecord]) -> list[JobView]:
    causes_by_record = find_wait_causes(store, records)
    return [build_job_view(job, causes) for job, causes in zip(records, causes_by_record, strict=True)]
