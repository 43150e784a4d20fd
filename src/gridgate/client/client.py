"""The Python producer API."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from gridgate.errors import GridgateError, InvalidInput
from gridgate.model.job import Dialect, Job, Task
from gridgate.model.states import JobState, SubjobState
from gridgate.model.views import Cause, Changes, Event, JobView, OutputChunk, Receipt, RerunReport, SubjobView
from gridgate.service.interface import Service
from gridgate.service.operations import MAX_PAGE_SIZE, JobId, ReadOutput
from gridgate.service.validation import (
    MAX_INTEGER,
    build_argument_error,
    validate_argument,
    validate_iterable,
    validate_key,
)
from gridgate.settings import Settings, load_client_settings
lazy from gridgate.client.http import HttpService
lazy from gridgate.client.lease import RunLease
lazy from gridgate.client.rerun import recover_job, rerun_job
lazy from gridgate.client.waiting import ProgressCallback, retry_while_unavailable, wait_for_job, wait_for_jobs
lazy from gridgate.service.direct import DirectService

_PATH_FIELDS = ("workdir", "stdin", "stdout", "stderr")
_ADMISSION_POLL_INTERVAL = 0.5
_ADMISSION_OUTAGE_TIMEOUT = 10


def _validate_timeout(timeout: float | None) -> None:
    if timeout is not None:
        validate_argument("timeout", timeout, Annotated[float, Meta(ge=0)])


def _validate_callback(on_progress: object) -> None:
    if on_progress is not None and not callable(on_progress):
        raise build_argument_error("on_progress", on_progress, "expected a function or None")


class JobHandle:
    """A reference to a job on the cluster."""

    __slots__ = ("_service", "created", "id")

    def __init__(self, service: Service, job_id: int, created: bool = False) -> None:
        self._service = service
        self.id = job_id
        self.created = created
        """False if a job with the same key existed already."""

    def __repr__(self) -> str:
        return f"JobHandle({self.id})"

    def show(self) -> JobView:
        return self._service.show(self.id)

    def admitted(self) -> JobView:
        """Return the job after its submission verdict, or still Submitted if no control worker is alive."""
        while True:
            job = retry_while_unavailable(
                lambda: self._service.watch([self.id], "admitted", _ADMISSION_POLL_INTERVAL)[0],
                time.monotonic() + _ADMISSION_OUTAGE_TIMEOUT,
            )
            if job.state != JobState.SUBMITTED or (job.reason and job.reason.code == "no-control-worker"):
                return job

    def wait(
        self, timeout: float | None = None, *, attend: bool = False, on_progress: ProgressCallback = None
    ) -> JobView:
        """Return the job when it has ended. With `attend`, hold the run's lease meanwhile, as `gridgate run` does."""
        _validate_timeout(timeout)
        _validate_callback(on_progress)
        if not validate_argument("attend", attend, bool):
            return wait_for_job(self._service, self.id, timeout, on_progress)
        with RunLease(self._service, self.id) as lease:
            retry_while_unavailable(lambda: self._service.attend(self.id, lease.waiter))
            lease.start_renewal()
            job = wait_for_job(self._service, self.id, timeout, on_progress)
            lease.reported = True
            return job

    def subjobs(self, state: SubjobState | str | None = None) -> list[SubjobView]:
        """Return all subjobs, or those in `state`, whose name is case-insensitive."""
        if isinstance(state, str):
            state = SubjobState.__members__.get(state.upper(), state)
        return self._service.subjobs(self.id, validate_argument("state", state, SubjobState | None), limit=MAX_INTEGER)

    def output(self, index: int | None = None, task: int | None = None) -> Iterator[OutputChunk]:
        """Return the captured output, which is read a page at a time during iteration."""
        ReadOutput(self.id, index=index, task=task).validate()
        return self._iterate_output(index, task)

    def _iterate_output(self, index: int | None, task: int | None) -> Iterator[OutputChunk]:
        cursor, has_more = 0, True
        while has_more:
            page = self._service.output(self.id, cursor, index, task)
            yield from page.chunks
            cursor, has_more = page.cursor, page.more

    def history(self) -> list[Event]:
        return self._service.history(self.id)

    def why(self) -> list[Cause]:
        return self._service.why(self.id)

    def cancel(self) -> JobView:
        return self._service.cancel(self.id)

    def hold(self, until: datetime | None = None) -> JobView:
        """Hold the job until its release, or until the time `until`. A naive datetime is local time."""
        return self._service.hold(self.id, until)

    def release(self) -> JobView:
        return self._service.release(self.id)

    def modify(self, **changes: Any) -> JobView:
        """Change the job. The keyword arguments are the fields of `Changes`."""
        for name, value in changes.items():
            if name not in Changes.__struct_fields__:
                raise build_argument_error(name, value, f"`modify` takes only {', '.join(Changes.__struct_fields__)}")
        return self._service.modify(self.id, Changes(**changes))

    def mark(self, subjobs: str, unset: bool = False) -> int:
        return self._service.mark(self.id, subjobs, unset)

    def rerun(
        self, *, everything: bool = False, dry_run: bool = False, on_progress: ProgressCallback = None
    ) -> RerunReport:
        """Run the failed or marked subjobs again, and wait for the new run to end."""
        _validate_callback(on_progress)
        return rerun_job(self._service, self.id, everything, dry_run, on_progress)

    def recover(self, wait: bool = False, on_progress: ProgressCallback = None) -> int:
        """Declare the job's unresponsive nodes dead. With `wait`, first monitor the job as `rerun` does."""
        _validate_callback(on_progress)
        return recover_job(self._service, self.id, validate_argument("wait", wait, bool), on_progress)


def _convert_paths_to_text(task: Task) -> Task:
    for field in _PATH_FIELDS:
        path = getattr(task, field, "")
        if not isinstance(path, str) and isinstance(path, os.PathLike):
            task = replace(task, **{field: os.fspath(path)})
    return task


def _resolve_workdir(task: Task, current_directory: str) -> Task:
    if isinstance(task, Task) and isinstance(task.workdir, str) and not task.workdir.startswith("/"):
        workdir = os.path.join(current_directory, task.workdir) if task.workdir else current_directory
        return replace(task, workdir=workdir)
    return task


def _prepare_job(job: Job, current_directory: str, search_path: str | None) -> Job:
    """Return `job` with paths as text and parents as ids. A Unix job also inherits the caller's directory and PATH.

    Values of the wrong type pass through unchanged, so that validation can name them.
    """
    if not isinstance(job, Job) or not isinstance(job.tasks, list):
        return job
    env, after, is_unix = job.env, job.after, job.dialect == Dialect.UNIX
    try:
        tasks = [_convert_paths_to_text(task) for task in job.tasks]
        if is_unix:
            tasks = [_resolve_workdir(task, current_directory) for task in tasks]
    except TypeError:  # `replace` repeats Task's own checks, on fields that may have been assigned since.
        return job
    if is_unix and search_path and isinstance(env, dict):
        env = {"PATH": search_path, **env}
    if isinstance(after, list):
        after = [getattr(parent, "id", parent) for parent in after]
    return replace(job, tasks=tasks, env=env, after=after)


class Client:
    """A connection to a cluster. It is safe to share between threads, and to use after a fork."""

    def __init__(self, url: str | None = None, *, token: str | None = None, settings: Settings | None = None) -> None:
        """`url` is that of Redis or of the HTTP API. The default is GRIDGATE_URL, or else the settings' Redis."""
        if url is not None:
            validate_argument("url", url, str)
        if token is not None and not isinstance(token, str):
            raise build_argument_error("token", token, "expected a string")
        if settings is not None and not isinstance(settings, Settings):
            raise build_argument_error("settings", settings, "expected a Settings")
        self.settings = settings or load_client_settings()
        self._url = url or os.environ.get("GRIDGATE_URL", "")
        self._token = token or os.environ.get("GRIDGATE_TOKEN", "")
        self._uses_http = self._url.lower().startswith(("http://", "https://"))
        if self._url and not self._uses_http:
            self.settings = replace(self.settings, redis=replace(self.settings.redis, url=self._url))
        self.embedded = not self._url and self.settings.embedded

    @cached_property
    def service(self) -> Service:
        """All operations, including those for administrators."""
        return HttpService(self._url, self._token) if self._uses_http else DirectService(self.settings)

    def submit(self, job: Job, key: str | None = None) -> JobHandle:
        """Store `job`, and return its handle. The same `key` returns the same job."""
        return self.submit_many([job], [key])[0]

    def submit_many(self, jobs: Iterable[Job], keys: Sequence[str | None] | None = None) -> list[JobHandle]:
        """Validate all jobs, then store them. After a failure, the error's `handles` lists those stored."""
        current_directory, search_path = os.getcwd(), os.environ.get("PATH")
        prepared = [_prepare_job(job, current_directory, search_path) for job in validate_iterable("jobs", jobs)]
        try:
            receipts = self.service.submit(prepared, [None] * len(prepared) if keys is None else keys)
        except GridgateError as error:
            error.handles = self._create_handles(error.receipts)
            raise
        return self._create_handles(receipts)

    def _create_handles(self, receipts: Sequence[Receipt]) -> list[JobHandle]:
        return [JobHandle(self.service, receipt.id, receipt.created) for receipt in receipts]

    def get(self, id: int | str | None = None, *, key: str | None = None) -> JobHandle:
        """Return the handle of the job with this `id`, which may be `"last"`, or with this `key`."""
        if (id is None) == (key is None):
            raise InvalidInput("Give either a job's id or its key.")
        if key is not None:
            validate_key(key)
            return JobHandle(self.service, self.service.find(f"key:{key}"))
        reference = str(validate_argument("id", id, JobId | str))
        job_id = self.service.find(reference)
        if reference.isdigit():
            self.service.show(job_id)  # `find` does not check that a numeric id exists.
        return JobHandle(self.service, job_id)

    def wait(self, jobs: Iterable[JobHandle | int], timeout: float | None = None) -> list[JobView]:
        """Return the jobs, in the same order, when all have ended."""
        job_ids = [getattr(job, "id", job) for job in validate_iterable("jobs", jobs)]
        validated_ids = validate_argument("jobs", job_ids, list[JobId])
        _validate_timeout(timeout)
        deadline = None if timeout is None else time.monotonic() + timeout
        ended: list[JobView] = []
        for start in range(0, len(validated_ids), MAX_PAGE_SIZE):
            ended += wait_for_jobs(self.service, validated_ids[start : start + MAX_PAGE_SIZE], deadline)
        return ended
