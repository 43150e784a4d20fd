"""The typed methods of the producer API, and the paging and validation that both transports share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import batched
from typing import Annotated

from msgspec import Meta

from gridgate.errors import GridgateError, Unavailable
from gridgate.model import views
from gridgate.model.job import Job
from gridgate.model.states import JobState, SubjobState
from gridgate.model.views import JobView, SubjobView
from gridgate.service import operations
from gridgate.service.declaration import Operation
from gridgate.service.operations import MAX_PAGE_SIZE, MAX_WATCH_SECONDS, JobId, LeaseOutcome, Milestone, has_reached
from gridgate.service.validation import build_argument_error, localize_time, validate_argument, validate_iterable

_Limit = Annotated[int, Meta(ge=1)]
_WatchTimeout = Annotated[float, Meta(ge=0, le=366 * 86400)]


def _read_pages[T](read_page: Callable[[T | None, int], list[T]], limit: int) -> list[T]:
    """Return up to `limit` items. `read_page` takes the last item read and a page size."""
    validate_argument("limit", limit, _Limit)
    items: list[T] = []
    while len(items) < limit:
        page_size = min(limit - len(items), MAX_PAGE_SIZE)
        page = read_page(items[-1] if items else None, page_size)
        items += page
        if len(page) < page_size:
            break
    return items


def _describe_failed_submission(error: GridgateError, job_count: int) -> str:
    message = f"Stored {len(error.receipts):,} of {job_count:,} jobs, and the next batch failed: {error}"
    if isinstance(error, Unavailable):
        message += " If only the reply was lost, that batch is stored too."
    return message


class Service(ABC):
    """One method for each operation; `operations` describes them. Every failure is a GridgateError."""

    def call[Reply](self, request: Operation[Reply]) -> Reply:
        """Validate `request`, execute it, and return its reply."""
        if not isinstance(request, Operation):
            raise build_argument_error("request", request, "expected an Operation")
        return self._execute(request.validate())

    @abstractmethod
    def _execute[Reply](self, request: Operation[Reply]) -> Reply:
        """Execute a validated request."""

    def submit(self, jobs: Sequence[Job], keys: Sequence[str | None]) -> list[views.Receipt]:
        """Validate all jobs, then store them. After a failure, the error's `receipts` lists those stored."""
        request = operations.SubmitJobs(validate_iterable("jobs", jobs), validate_iterable("keys", keys)).validate()
        try:
            return self._execute(request)
        except GridgateError as error:
            if len(request.jobs) > 1:
                error.args = (_describe_failed_submission(error, len(request.jobs)),)
            raise

    def list_jobs(
        self, states: Sequence[JobState] = (), owner: str | None = None, before: int | None = None, limit: int = 50
    ) -> list[JobView]:
        """Return up to `limit` jobs with an id below `before`, newest first."""
        state_list = validate_iterable("states", states)

        def read_page(last: JobView | None, page_size: int) -> list[JobView]:
            return self.call(operations.ListJobs(state_list, owner, last.id if last else before, page_size))

        return _read_pages(read_page, limit)

    def subjobs(
        self, job_id: int, state: SubjobState | None = None, start: int = 0, limit: int = 1000
    ) -> list[SubjobView]:
        """Return up to `limit` subjobs from the ordinal `start` on."""

        def read_page(last: SubjobView | None, page_size: int) -> list[SubjobView]:
            return self.call(operations.ListSubjobs(job_id, state, last.ordinal + 1 if last else start, page_size))

        return _read_pages(read_page, limit)

    def watch(self, job_ids: Sequence[int], until: Milestone, timeout: float) -> list[JobView]:
        """Return the jobs when all have reached the milestone `until`, or after `timeout` seconds."""
        all_ids = validate_argument("job_ids", validate_iterable("job_ids", job_ids), list[JobId])
        validate_argument("until", until, Milestone)
        deadline = time.monotonic() + validate_argument("timeout", timeout, _WatchTimeout)
        jobs: list[JobView] = []
        for start in range(0, len(all_ids), MAX_PAGE_SIZE):
            jobs += self._watch_page(all_ids[start : start + MAX_PAGE_SIZE], until, deadline)
        return jobs

    def _watch_page(self, job_ids: list[int], until: Milestone, deadline: float) -> list[JobView]:
        while True:
            remaining = max(0.0, deadline - time.monotonic())
            jobs = self._execute(operations.WatchJobs(job_ids, until, min(remaining, MAX_WATCH_SECONDS)))
            if remaining <= MAX_WATCH_SECONDS or all(has_reached(job.state, until) for job in jobs):
                return jobs

    def find(self, reference: str) -> int:
        return self.call(operations.FindJob(reference)).id

    def front_of_queue(self, limit: int = 25) -> list[JobView]:
        return self.call(operations.ListQueueFront(limit))

    def show(self, job_id: int) -> JobView:
        return self.call(operations.GetJob(job_id))

    def description(self, job_id: int) -> Job:
        return self.call(operations.GetDescription(job_id))

    def history(self, job_id: int) -> list[views.Event]:
        return self.call(operations.GetHistory(job_id))

    def output(
        self, job_id: int, cursor: int = 0, index: int | None = None, task: int | None = None
    ) -> views.OutputPage:
        return self.call(operations.ReadOutput(job_id, cursor, index, task))

    def why(self, job_id: int) -> list[views.Cause]:
        return self.call(operations.ExplainWait(job_id))

    def cancel(self, job_id: int) -> JobView:
        return self.call(operations.CancelJob(job_id))

    def cancel_many(self, job_ids: Sequence[int]) -> list[views.JobOutcome]:
        pages = batched(validate_iterable("job_ids", job_ids), MAX_PAGE_SIZE, strict=False)
        requests = [operations.CancelJobs(list(page)).validate() for page in pages]
        return [outcome for request in requests for outcome in self._execute(request)]

    def hold(self, job_id: int, until: datetime | None = None) -> JobView:
        return self.call(operations.HoldJob(job_id, localize_time("until", until)))

    def release(self, job_id: int) -> JobView:
        return self.call(operations.ReleaseJob(job_id))

    def modify(self, job_id: int, changes: views.Changes) -> JobView:
        return self.call(operations.ModifyJob(job_id, changes))

    def mark(self, job_id: int, subjobs: str, unset: bool = False) -> int:
        return self.call(operations.MarkSubjobs(job_id, subjobs, unset)).count

    def attend(self, job_id: int, waiter: str, leave: LeaseOutcome | None = None) -> bool:
        return self.call(operations.UpdateLease(job_id, waiter, leave)).held

    def check_rerun(
        self,
        job_id: int,
        waiter: str | None,
        everything: bool = False,
        dry_run: bool = False,
        watched_run: int | None = None,
    ) -> views.RerunCheck:
        return self.call(operations.CheckRerun(job_id, waiter, everything, dry_run, watched_run))

    def recover(self, job_id: int | None = None) -> int:
        return self.call(operations.ReconcileNodes() if job_id is None else operations.RecoverJob(job_id)).count

    def whoami(self) -> views.Caller:
        return self.call(operations.GetCaller())

    def status(self) -> views.Status:
        return self.call(operations.GetStatus())

    def nodes(self) -> list[views.NodeView]:
        return self.call(operations.ListNodes())

    def usage(self) -> list[views.UsageSample]:
        return self.call(operations.GetUsage())

    def drain(self, node: str) -> views.NodeView:
        return self.call(operations.DrainNode(node))

    def resume(self, node: str) -> views.NodeView:
        return self.call(operations.ResumeNode(node))

    def filters(self) -> list[views.FilterView]:
        return self.call(operations.ListFilters())

    def templates(self) -> list[views.TemplateView]:
        return self.call(operations.ListTemplates())

    def import_template(self, xml: bytes, name: str | None = None) -> views.TemplateView:
        return self.call(operations.ImportTemplate(xml, name))

    def reload(self) -> str:
        return self.call(operations.ReloadPolicy()).policy

    def create_token(self, user: str, admin: bool = False) -> str:
        return self.call(operations.CreateToken(user, admin)).token

    def tokens(self) -> list[views.TokenView]:
        return self.call(operations.ListTokens())

    def revoke_token(self, token_id: str) -> None:
        return self.call(operations.RevokeToken(token_id))
