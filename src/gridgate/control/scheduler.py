"""The schedule stage. Each pass reads a snapshot, plans, and commits the plan."""

import threading
import time
from itertools import chain

from gridgate.control.stage_listener import StageListener
from gridgate.scheduling.ordering import rank_by_submission
from gridgate.scheduling.planner import create_plan
from gridgate.scheduling.snapshot import Plan, Snapshot
from gridgate.store.commands.problems import RecordSchedulingPass
from gridgate.store.commands.scheduling import CommitPlan
from gridgate.store.connection import Store
from gridgate.store.snapshots import read_snapshots

_MAX_REPORTED_JOBS = 100
_PROGRESS_INTERVAL = 5


def _is_saturated(snapshot: Snapshot, plan: Plan) -> bool:
    """Return whether, after `plan`, every core is allocated and no job can be preempted, so no pass can do more."""
    allocated_cores = sum(allocation.cores for job in snapshot.allocated_jobs for allocation in job.allocations)
    allocated_cores += sum(allocation.cores for grant in plan.grants for allocation in grant.allocations)
    if allocated_cores < sum(node.cores for node in snapshot.nodes):
        return False
    return snapshot.mode == "queued" and not any(job.can_shrink for job in snapshot.allocated_jobs)


def _is_conclusive(snapshot: Snapshot, plan: Plan) -> bool:
    """Return whether `plan` can be committed without a look at the request queues that `snapshot` lacks."""
    if snapshot.last_seen_job is None:
        return True
    if not plan.grants:
        return _is_saturated(snapshot, plan)
    last_rank = rank_by_submission(snapshot.last_seen_job)
    queued_jobs = (job for queue in snapshot.queues for job in (*queue.by_rank, *queue.by_estimate))
    later_ids = {job.id for job in chain(queued_jobs, snapshot.allocated_jobs) if rank_by_submission(job) > last_rank}
    return all(grant.job not in later_ids for grant in plan.grants)


def plan_next_pass(store: Store) -> tuple[Snapshot, Plan, int]:
    """Read as many request queues as it takes to decide. Return the snapshot, its plan and the fencing token."""
    for snapshot, fencing_token in read_snapshots(store):
        plan = create_plan(snapshot)
        if _is_conclusive(snapshot, plan):
            return snapshot, plan, fencing_token
    raise AssertionError("The last snapshot has all request queues, so its plan is conclusive.")


class Scheduler:
    def __init__(self, store: Store, stopping: threading.Event) -> None:
        self._store, self._stopping = store, stopping
        self._listener = StageListener(store, "schedule")
        # The fencing token makes concurrent passes safe. This lock only saves this worker's threads the wasted work.
        self._pass_lock = threading.Lock()
        self._next_progress_time = 0.0

    def run_until_idle(self) -> dict[int, str]:
        """Schedule until no notification arrives. Return the first ids of jobs that got grants, with empty names."""
        job_names: dict[int, str] = {}
        try:
            while True:
                job_names |= dict.fromkeys(self.run_passes()[: _MAX_REPORTED_JOBS - len(job_names)], "")
                if self._stopping.is_set() or not self._listener.wait_for_work():
                    return job_names
        finally:
            self._listener.unsubscribe()

    def run_passes(self) -> list[int]:
        """Run passes until nothing more can be granted. Return the ids of the jobs that got grants."""
        granted_ids: list[int] = []
        with self._pass_lock:
            while not self._stopping.is_set():
                snapshot, plan, fencing_token = plan_next_pass(self._store)
                if not (plan.grants or plan.preemptions or plan.evictions):
                    self._record_progress()
                    break
                reply = self._store.execute(CommitPlan(fencing_token, plan))
                if reply.outdated:
                    continue
                self._record_progress()
                granted_ids += [grant.job for grant in plan.grants]
                if not reply.more or (reply.grant_count == len(plan.grants) and _is_saturated(snapshot, plan)):
                    break
        return granted_ids

    def _record_progress(self) -> None:
        """Without these records, `gridgate status` reports the stage as stalled."""
        if time.monotonic() >= self._next_progress_time:
            self._store.execute(RecordSchedulingPass())
            self._next_progress_time = time.monotonic() + _PROGRESS_INTERVAL
