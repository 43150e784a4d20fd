"""The client's side of `rerun` and `recover`: monitoring a job that may still be running."""

import os
import time
from contextlib import suppress

from gridgate.client.lease import RunLease
from gridgate.client.waiting import PROGRESS_INTERVAL, ProgressCallback, wait_for_job, watch_job
from gridgate.errors import Unavailable
from gridgate.model.states import ExitCode
from gridgate.model.text import format_count
from gridgate.model.views import JobView, RerunCheck, RerunReport
from gridgate.service.interface import Service

_HANDOVER_TIMEOUT = 10.0


def _wait_for_next_check(service: Service, job: JobView, interval: float, on_progress: ProgressCallback) -> bool:
    """Return False if the job ended within `interval`. The next check then does not count toward the limit."""
    deadline = time.monotonic() + interval
    if job.state.ended:
        time.sleep(interval)
        return True
    with suppress(Unavailable):
        return not watch_job(service, job.id, deadline, on_progress).state.ended
    return True


def _monitor_run(
    service: Service, job_id: int, lease: RunLease, everything: bool, dry_run: bool, on_progress: ProgressCallback
) -> tuple[RerunCheck, int]:
    """Check until the run has ended or `monitoring.count` is reached. Return the last check and the check count.

    This process's clock times the checks, so they do not depend on beat.
    """
    check = service.check_rerun(job_id, lease.waiter, everything, dry_run)
    check_count, watched_run, handover_remaining = 0, None, _HANDOVER_TIMEOUT
    while check.action in ("monitor", "watch_live") and not dry_run:
        if check.action == "watch_live":
            if check.reported:
                break
            watched_run = check.job.run
        else:
            lease.start_renewal()
        if check_count >= check.monitoring_count:
            break
        # Either the other waiter is about to report the end, or its lease is about to expire.
        is_handover = check.action == "watch_live" and check.job.state.ended and not check.job.uncleared
        if is_handover and handover_remaining > 0:
            time.sleep(PROGRESS_INTERVAL)
            handover_remaining -= PROGRESS_INTERVAL
        elif _wait_for_next_check(service, check.job, check.monitoring_interval, on_progress):
            check_count += 1
        with suppress(Unavailable):
            check = service.check_rerun(job_id, lease.waiter, everything, dry_run, watched_run)
    return check, check_count


def rerun_job(
    service: Service, job_id: int, everything: bool, dry_run: bool, on_progress: ProgressCallback
) -> RerunReport:
    """Monitor the job's current run, begin a new run if one is due, and wait for that."""
    with RunLease(service, job_id) as lease:
        check, check_count = _monitor_run(service, job_id, lease, everything, dry_run, on_progress)
        job, subjobs = check.job, format_count(check.subjobs, "subjob")
        report = RerunReport(
            exit_code=job.exit_code or ExitCode.DONE, text="", monitored=job, subjobs=check.subjobs, checks=check_count
        )
        if check.action == "watch_live" and check.reported:
            report.exit_code = ExitCode.RUN_WAS_LIVE
            report.text = (
                f"Job {job_id} was live: another command waited on it, and has reported its end. Nothing was rerun."
            )
        elif check.action in ("monitor", "watch_live"):
            report.exit_code = ExitCode.STILL_RUNNING
            report.text = f"Job {job_id} may still be running, after {format_count(check_count, 'check')}."
            report.text += " Nothing was started or stopped."
            if job.uncleared:
                report.text += f" If its unresponsive nodes are dead, run `gridgate recover {job_id}`."
        elif check.action != "rerun":
            lease.reported = not dry_run
            cause = "It finished by itself" if check.action == "report" else "No subjob is marked"
            report.text = f"Job {job_id} is {job.state}. {cause}, so nothing was rerun."
        elif dry_run:
            report.exit_code = ExitCode.DONE
            report.text = f"{subjobs} of job {job_id} would be rerun."
        else:
            lease.start_renewal()
            report.rerun = new_run = wait_for_job(service, job_id, None, on_progress)
            lease.reported = True
            report.exit_code = new_run.exit_code or ExitCode.DONE
            summary = f"Reran {subjobs}." if new_run.started else "Nothing ran."
            reason = new_run.reason.text if new_run.reason else ""
            report.text = f"{summary} Job {job_id} is {new_run.state}. {reason}".rstrip()
        return report


def recover_job(service: Service, job_id: int, monitor_first: bool, on_progress: ProgressCallback) -> int:
    """Declare the job's unresponsive nodes dead, and return the count of subjobs that this clears."""
    if monitor_first:
        check = service.check_rerun(job_id, os.urandom(8).hex(), dry_run=True)
        job, check_count = check.job, 0
        while check_count < check.monitoring_count and (not job.state.ended or job.uncleared):
            if _wait_for_next_check(service, job, check.monitoring_interval, on_progress):
                check_count += 1
            with suppress(Unavailable):
                job = service.show(job_id)
    return service.recover(job_id)
