"""Reads the states of a job's subjobs, one page at a time.

Redis stores a result only when an attempt ends. A subjob that is pending or assigned gets its state from the task
records, retry ranges and assignments, which override the stored result.
"""

from collections.abc import Iterator
from typing import NamedTuple

from gridgate.model.job import Job
from gridgate.model.states import SubjobState
from gridgate.store.commands.job_queries import GetResultPage
from gridgate.store.connection import Store
from gridgate.store.ordinals import OrdinalMap, is_on_demand
from gridgate.store.schema.binary import RESULT, RESULTS_PER_PAGE, SUBJOB_STATE_CODES, SUBJOB_STATES
from gridgate.store.schema.nodes import AssignmentRecord

_UNWRITTEN_AS_NOEXEC = bytes([SUBJOB_STATE_CODES[SubjobState.NOEXEC], *range(1, 256)])
_UNWRITTEN_AS_UNKNOWN = bytes([SUBJOB_STATE_CODES[SubjobState.UNKNOWN], *range(1, 256)])


class Attempt(NamedTuple):
    """A subjob's latest attempt."""

    number: int
    exit_code: int | None = None
    node: int | str | None = None
    """A node's name, or its `NodeRecord.number`."""
    started: float | None = None
    duration: float | None = None
    assigned: bool = False


class ResultPage:
    def __init__(self, store: Store, job_id: int, job: Job, ordinal_map: OrdinalMap, page: int) -> None:
        self._job, self._ordinal_map = job, ordinal_map
        self.first_ordinal = page * RESULTS_PER_PAGE
        size = min(RESULTS_PER_PAGE, ordinal_map.size - self.first_ordinal)
        first_task = ordinal_map.locate_subjob(self.first_ordinal)[0]
        last_task = ordinal_map.locate_subjob(self.first_ordinal + size - 1)[0]
        self._task_numbers = range(first_task, last_task + 1)

        self._reply, (results,) = store.execute_with_blobs(GetResultPage(job_id, page, list(self._task_numbers)))
        self._results = results.ljust(size * RESULT.size, b"\0")
        self._assignment_by_ordinal: dict[int, AssignmentRecord] = {}
        self.task_records = {record.number: record for record in self._reply.tasks}
        """Empty for a job that has not been admitted."""

        self.stored_codes = bytearray(self._results[:: RESULT.size])
        """The state code of each ordinal as if nothing were pending or assigned, and 0 where there is no subjob."""
        translation = _UNWRITTEN_AS_UNKNOWN if self._reply.quarantined else _UNWRITTEN_AS_NOEXEC
        for number in self._list_planned_tasks():
            indexes = self._get_slice(ordinal_map.get_ordinals(number))
            self.stored_codes[indexes] = self.stored_codes[indexes].translate(translation)

        self.state_codes = self.stored_codes.copy()
        """The code of each subjob's current state."""
        if not self._reply.quarantined:
            self._apply_pending_ranges()
        for assignment in self._reply.assignments:
            self._apply_assignment(assignment)

    def find_ordinals(self, state: SubjobState | None, start: int) -> Iterator[int]:
        """Yield the ordinals from `start` on of the subjobs in `state`, or in any state for None."""
        index = max(0, start - self.first_ordinal)
        if state is None:
            yield from (self.first_ordinal + i for i in range(index, len(self.state_codes)) if self.state_codes[i])
            return
        while (index := self.state_codes.find(SUBJOB_STATE_CODES[state], index)) >= 0:
            yield self.first_ordinal + index
            index += 1

    def get_state(self, ordinal: int) -> SubjobState:
        state = SUBJOB_STATES[self.state_codes[ordinal - self.first_ordinal]]
        assert state is not None
        return state

    def get_attempt(self, ordinal: int) -> Attempt:
        if assignment := self._assignment_by_ordinal.get(ordinal):
            number = assignment.get_attempt(ordinal - assignment.first_ordinal)
            return Attempt(number, node=assignment.node, assigned=True)
        offset = (ordinal - self.first_ordinal) * RESULT.size
        _, number, exit_code, node, started, duration = RESULT.unpack_from(self._results, offset)
        if not number:
            return Attempt(0)
        return Attempt(
            number, None if exit_code < 0 else exit_code, node, started or None, round(duration, 6) if started else None
        )

    def find_next_ordinal(self, skip_normal: bool) -> int:
        """Return an ordinal in the next page that has subjobs or, with `skip_normal`, may have any but NORMAL ones."""
        page_end, last_task = self.first_ordinal + RESULTS_PER_PAGE, self._task_numbers[-1]
        record, task_end = self.task_records.get(last_task), self._ordinal_map.get_ordinals(last_task).stop
        if is_on_demand(self._job.tasks[last_task]) and (record is None or record.next_ordinal <= page_end):
            return max(page_end, task_end)
        if not skip_normal or record is None:
            return page_end
        reply = self._reply
        open_ranges = [*reply.retry_ranges, *((each.first_ordinal, each.count) for each in reply.assignments)]
        starts = [task_end, record.next_ordinal, *(first for first, count in open_ranges if first + count > page_end)]
        if reply.next_retry_ordinal is not None:
            starts.append(reply.next_retry_ordinal)
        if reply.next_non_normal_page is not None:
            starts.append(reply.next_non_normal_page * RESULTS_PER_PAGE)
        return max(page_end, min(starts))

    def _list_planned_tasks(self) -> list[int]:
        return [number for number in self._task_numbers if not is_on_demand(self._job.tasks[number])]

    def _get_slice(self, ordinals: range) -> slice:
        """Return the indexes in this page of those `ordinals` that it covers."""
        size = len(self.stored_codes)
        return slice(*(min(max(end - self.first_ordinal, 0), size) for end in (ordinals.start, ordinals.stop)))

    def _set_states(self, ordinals: range, state: SubjobState) -> None:
        indexes = self._get_slice(ordinals)
        self.state_codes[indexes] = bytes([SUBJOB_STATE_CODES[state]]) * (indexes.stop - indexes.start)

    def _apply_pending_ranges(self) -> None:
        pending = [range(first, first + count) for first, count in self._reply.retry_ranges]
        for number in self._list_planned_tasks():
            ordinals, record = self._ordinal_map.get_ordinals(number), self.task_records.get(number)
            pending.append(range(record.next_ordinal, ordinals.stop) if record else ordinals)
        for ordinals in filter(None, pending):
            record = self.task_records.get(self._ordinal_map.locate_subjob(ordinals.start)[0])
            never_starts = self._reply.dispatch_closed or (record is not None and record.skipped)
            self._set_states(ordinals, SubjobState.NOEXEC if never_starts else SubjobState.READY)

    def _apply_assignment(self, assignment: AssignmentRecord) -> None:
        if assignment.state == "cleared":
            return
        first = assignment.first_ordinal
        ordinals = range(first + assignment.done_count, first + assignment.count)
        if assignment.state in ("running", "dead_unconfirmed"):
            # An assignment's subjobs run one at a time.
            self._set_states(ordinals, SubjobState.READY)
            ordinals = ordinals[:1]
            self._set_states(ordinals, SubjobState.RUNNING)
        else:
            self._set_states(ordinals, SubjobState.UNKNOWN)
        self._assignment_by_ordinal.update(dict.fromkeys(ordinals, assignment))


def read_result_pages(
    store: Store, job_id: int, job: Job, start: int = 0, *, skip_normal: bool = False
) -> Iterator[ResultPage]:
    """Yield the pages from ordinal `start` on. With `skip_normal`, pages of only NORMAL subjobs may be omitted."""
    ordinal_map = OrdinalMap(job)
    while start < ordinal_map.size:
        page = ResultPage(store, job_id, job, ordinal_map, start // RESULTS_PER_PAGE)
        yield page
        start = page.find_next_ordinal(skip_normal)
