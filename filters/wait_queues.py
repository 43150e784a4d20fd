"""Queues of held jobs, one for each scarce resource, ordered by priority and then by job id.

A queue is split into pages, so that every stored value stays small. The keys in the filter's store are:

    line/QUEUE              the sorted [level, page number] pairs of the queue's non-empty pages
    line/QUEUE/LEVEL/PAGE   {job id: [required amount, expiry time]}
    waiter/JOB_ID           the job's `_Membership`

A level is an inverted priority, so that ascending order is queue order. The keys are not updated in one transaction:
a lost entry only delays its job until the next evaluation.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from gridgate import Context, Job

REEVALUATION_SECONDS = 300
"""How long a queued job is held before it is evaluated again, if nothing wakes it earlier."""
_ENTRY_TTL_SECONDS = 2 * REEVALUATION_SECONDS
_JOB_IDS_PER_PAGE = 64
_MAX_PRIORITY = 4000

type _Page = dict[str, list[int]]


class _Membership(Struct):
    level: int
    queues: list[str] = field(name="lines")
    evaluation_id: int = field(name="run")


class _Entry(NamedTuple):
    level: int
    job_id: int
    amount: int


def _get_level(job: Job) -> int:
    return _MAX_PRIORITY - (job.priority or 0)


class WaitQueues:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._store = context.store

    def get_amount_ahead(self, queue: str, job: Job, free_amount: int) -> int:
        """Return the amount that the jobs ahead of `job` wait for. Counting stops once it exceeds `free_amount`."""
        rank = (_get_level(job), job.id)
        amount = 0
        for entry in self._iterate_entries(queue):
            if (entry.level, entry.job_id) >= rank or amount > free_amount:
                break
            if entry.job_id != job.id:
                amount += entry.amount
        return amount

    def enqueue_job(self, job: Job, required_amounts: dict[str, int], exhausted_queues: list[str]) -> None:
        """Add `job` to `exhausted_queues`, and renew its entries in the other queues of `required_amounts`.

        Without the renewal, a job that needs two resources could starve while they become free alternately.
        """
        level = _get_level(job)
        previous = self._read_membership(job)
        if previous and previous.level != level:
            self.dequeue_job(job)
        previous_queues = previous.queues if previous else []
        queues = [queue for queue in required_amounts if queue in exhausted_queues or queue in previous_queues]
        self._store.set(f"waiter/{job.id}", _Membership(level, queues, self._context.run))
        for queue in queues:
            self._write_entry(queue, level, job.id, required_amounts[queue])

    def dequeue_job(self, job: Job) -> list[str]:
        """Remove `job` from its queues, unless a later evaluation enqueued it. Return the queues that it left."""
        membership = self._read_membership(job)
        if membership is None or membership.evaluation_id > self._context.run:
            return []
        for queue in membership.queues:
            self._write_entry(queue, membership.level, job.id, None)
        self._store.set(f"waiter/{job.id}", None)
        return membership.queues

    def wake_jobs(self, queue: str, free_amount: int, *, include_next: bool = False) -> None:
        """Wake the jobs at the head of `queue` that fit in `free_amount` and, with `include_next`, one more."""
        job_ids = []
        for entry in self._iterate_entries(queue):
            free_amount -= entry.amount
            if free_amount >= 0 or include_next:
                job_ids.append(entry.job_id)
            if free_amount < 0:
                break
        self._context.wake(*job_ids)

    def _read_membership(self, job: Job) -> _Membership | None:
        stored = self._store.get(f"waiter/{job.id}")
        return msgspec.convert(stored, _Membership) if stored else None

    def _iterate_entries(self, queue: str) -> Iterator[_Entry]:
        """Yield the unexpired entries of `queue` in order, reading each page only when it is reached."""
        for level, page_number in self._store.get(f"line/{queue}", []):
            page: _Page = self._store.get(f"line/{queue}/{level}/{page_number}", {})
            for job_id in sorted(page, key=int):
                amount, expiry_time = page[job_id]
                if expiry_time > time.time():
                    yield _Entry(level, int(job_id), amount)

    def _write_entry(self, queue: str, level: int, job_id: int, amount: int | None) -> None:
        """Set the job's entry, or delete it if `amount` is None. Expired entries on its page are deleted too."""

        def update_page(page: _Page) -> _Page | None:
            now = time.time()
            page.pop(str(job_id), None)
            page = {key: entry for key, entry in page.items() if entry[1] > now}
            if amount is not None:
                page[str(job_id)] = [amount, int(now) + _ENTRY_TTL_SECONDS]
            return page or None

        page_number = job_id // _JOB_IDS_PER_PAGE
        updated_page = self._store.update(f"line/{queue}/{level}/{page_number}", update_page, {})

        def update_index(page_ids: list[list[int]]) -> list[list[int]] | None:
            page_ids = [page_id for page_id in page_ids if page_id != [level, page_number]]
            if updated_page:
                page_ids.append([level, page_number])
            return sorted(page_ids) or None

        self._store.update(f"line/{queue}", update_index, [])
