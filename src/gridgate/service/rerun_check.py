"""One check of `rerun`: reads the job's state, and begins the new run if `recovery.rerun` decides so."""

from gridgate.model.job import TaskType
from gridgate.model.states import JobState
from gridgate.model.views import RerunCheck
from gridgate.recovery.rerun import RerunFacts, decide_rerun_action
from gridgate.service.dispatcher import RequestContext
from gridgate.service.job_views import build_job_view
from gridgate.service.operations import CheckRerun
from gridgate.store.commands.cluster import GetPolicy
from gridgate.store.commands.jobs import RecoverJob, UpdateWaiterLease
from gridgate.store.connection import Store
from gridgate.store.job_reads import read_record, read_spec_and_marks
from gridgate.store.reruns import RerunSelection


def _is_rerun_forced(store: Store) -> bool:
    return store.execute(GetPolicy()).config.forced_rerun == "always"


def check_rerun(context: RequestContext, request: CheckRerun, waiter: str) -> RerunCheck:
    store, settings, user = context.store, context.settings, context.caller.name
    job_id, saw_other_waiter = request.job_id, request.watched_run is not None

    # A waiter reports and releases its lease in one step, so a record that is read after the lease is up to date.
    if request.dry_run:
        lease_command = UpdateWaiterLease(job_id, waiter, leave="gone")
    else:
        lease_command = UpdateWaiterLease(job_id, waiter, history_text=f"{user} took the run over with rerun.")
    holds_lease = store.execute(lease_command).held
    record = read_record(store, job_id)
    if holds_lease and not request.dry_run and record.uncleared and _is_rerun_forced(store):
        store.execute(RecoverJob(job_id, "monitoring.forced_rerun", steps_only=True))
        record = read_record(store, job_id)

    facts = RerunFacts(
        state=record.state,
        may_be_running=bool(record.uncleared or record.active_assignments),
        other_waiter=not holds_lease,
        reported=record.reported,
        saw_other_waiter=saw_other_waiter,
        everything=request.everything,
    )
    check = RerunCheck(
        action="monitor",
        job=build_job_view(record),
        reported=record.reported and saw_other_waiter and record.state.ended and not facts.may_be_running,
        monitoring_count=settings.monitoring.count,
        monitoring_interval=settings.monitoring.interval,
    )
    action = decide_rerun_action(facts)
    if action in ("monitor", "watch_live"):
        check.action = "monitor" if action == "monitor" else "watch_live"
        return check

    # The remaining facts cost a read of every subjob, so they are gathered only once the run has ended.
    job, marks = read_spec_and_marks(store, job_id)
    finished = record.state == JobState.FINISHED
    selection = RerunSelection(store, record, job, marks, () if finished else settings.rerun.states, request.everything)
    facts.marked = selection.subjob_count > 0 or (selection.has_work and not finished)
    facts.has_end_step = any(task.type == TaskType.END_STEP for task in job.tasks)
    action = decide_rerun_action(facts)
    if action in ("report", "nothing_marked"):
        check.action = "report" if action == "report" else "nothing_marked"
        return check
    if action == "rerun_all" and not request.everything:
        selection = RerunSelection(store, record, job, marks, (), everything=True)
    if request.dry_run or selection.start_run(user):
        check.action, check.subjobs = "rerun", selection.subjob_count
    return check
