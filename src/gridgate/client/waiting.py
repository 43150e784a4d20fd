"""Waiting for jobs to end, through outages of Redis or the HTTP API."""

import time
from collections.abc import Callable
from functools import partial

from gridgate.errors import Unavailable, WaitTimeout
from gridgate.model.views import JobView
from gridgate.service.interface import Service

type ProgressCallback = Callable[[JobView], None] | None

PROGRESS_INTERVAL = 0.25
_POLL_INTERVAL = 5
_RETRY_INTERVAL = 0.2


def _has_expired(deadline: float | None) -> bool:
    return deadline is not None and time.monotonic() >= deadline


def _limit_to_deadline(seconds: float, deadline: float | None) -> float:
    return seconds if deadline is None else max(0, min(seconds, deadline - time.monotonic()))


def retry_while_unavailable[T](request: Callable[[], T], deadline: float | None = None) -> T:
    """Return the result of `request`, retrying after Unavailable until the monotonic time `deadline`."""
    while True:
        try:
            return request()
        except Unavailable:
            if _has_expired(deadline):
                raise
            time.sleep(_RETRY_INTERVAL)


def watch_job(service: Service, job_id: int, deadline: float | None, on_progress: ProgressCallback) -> JobView:
    """Return the job when it has ended, or at `deadline`."""
    interval = PROGRESS_INTERVAL if on_progress else _POLL_INTERVAL

    def poll_job() -> JobView:
        job = service.watch([job_id], "ended", _limit_to_deadline(interval, deadline))[0]
        if on_progress:
            on_progress(job)
        return job

    while True:
        job = retry_while_unavailable(poll_job, deadline)
        if job.state.ended or _has_expired(deadline):
            return job


def wait_for_job(service: Service, job_id: int, timeout: float | None, on_progress: ProgressCallback) -> JobView:
    """Return the job when it has ended, or raise WaitTimeout."""
    job = watch_job(service, job_id, None if timeout is None else time.monotonic() + timeout, on_progress)
    if not job.state.ended:
        raise WaitTimeout(f"Job {job_id} is still {job.state} after {timeout:g} s. It was not canceled.")
    return job


def wait_for_jobs(service: Service, job_ids: list[int], deadline: float | None) -> list[JobView]:
    """Return the jobs when all have ended, or raise WaitTimeout."""
    while True:
        # One job is cheap to watch, and the job submitted last probably ends last.
        watch_job(service, job_ids[-1], deadline, None)
        timeout = _limit_to_deadline(_POLL_INTERVAL, deadline)
        jobs = retry_while_unavailable(partial(service.watch, job_ids, "ended", timeout), deadline)
        pending = next((job for job in jobs if not job.state.ended), None)
        if pending is None:
            return jobs
        if _has_expired(deadline):
            raise WaitTimeout(f"Job {pending.id} is still {pending.state} after the timeout. It was not canceled.")
