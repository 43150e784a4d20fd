"""Selects the subjobs of a job's next run, and starts that run."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import batched

from gridgate.model.job import Job, TaskType
from gridgate.model.states import FAILED_SUBJOB_STATES, SubjobState
from gridgate.store.commands.jobs import RerunJob, StageRetryRanges
from gridgate.store.connection import Store
from gridgate.store.ordinals import STEP_TYPES, OrdinalMap, count_planned_subjobs, is_on_demand
from gridgate.store.result_pages import read_result_pages
from gridgate.store.schema.binary import SUBJOB_STATE_CODES, SUBJOB_STATES
from gridgate.store.schema.jobs import JobRecord, OrdinalRanges, TaskRecord
from gridgate.store.task_records import (
    build_task_records,
    encode_task_records,
    estimate_pending_units,
    stage_task_records,
)

_READY_CODE = SUBJOB_STATE_CODES[SubjobState.READY]
_MAX_RANGES_PER_CALL = 5000


def _find_ranges(codes: bytearray, first_ordinal: int, states: set[SubjobState]) -> Iterator[tuple[int, int]]:
    """Yield the first ordinal and the count of each maximal range of `codes` whose state is one of `states`."""
    is_selected = bytes(state in states for state in SUBJOB_STATES).ljust(256, b"\0")
    for match in re.finditer(b"\x01+", codes.translate(is_selected)):
        yield first_ordinal + match.start(), len(match[0])


class RerunSelection:
    """The subjobs that are in `marks` or in one of `states` (all with `everything`), and the steps that they need."""

    def __init__(
        self,
        store: Store,
        record: JobRecord,
        job: Job,
        marks: OrdinalRanges,
        states: Sequence[SubjobState],
        everything: bool,
    ) -> None:
        self._store, self._record, self._job = store, record, job
        self._ordinal_map = OrdinalMap(job)
        self._old_task_records: dict[int, TaskRecord] = {}
        self._old_codes = bytearray(self._ordinal_map.size)
        self._new_codes = bytearray(self._ordinal_map.size)
        for page in read_result_pages(store, record.id, job):
            ordinals = slice(page.first_ordinal, page.first_ordinal + len(page.state_codes))
            self._old_codes[ordinals], self._new_codes[ordinals] = page.state_codes, page.stored_codes
            self._old_task_records |= page.task_records
        self._select_subjobs(marks, states, everything)

        was_admitted = record.request is not None
        self.subjob_count = self._new_codes.count(_READY_CODE) if was_admitted else count_planned_subjobs(job)
        runs_indefinitely = job.run_until_canceled or any(task.type == TaskType.SERVICE for task in job.tasks)
        self.has_work = self.subjob_count > 0 or runs_indefinitely

    def _select_subjobs(self, marks: OrdinalRanges, states: Sequence[SubjobState], everything: bool) -> None:
        for number, task in enumerate(self._job.tasks):
            if is_on_demand(task):
                continue
            if everything:
                selected_states = set(SubjobState)
            else:
                # A step that did not complete runs again regardless of `rerun.states`.
                selected_states = set(FAILED_SUBJOB_STATES if task.type in STEP_TYPES else states)
                if task.rerunnable is False:
                    selected_states.discard(SubjobState.UNKNOWN)
            ordinals = self._ordinal_map.get_ordinals(number)
            codes = self._old_codes[ordinals.start : ordinals.stop]
            for first, count in _find_ranges(codes, ordinals.start, selected_states):
                self._set_ready(first, count)
        for first, count in marks:
            self._set_ready(first, count)
        if _READY_CODE in self._new_codes:
            for number, task in enumerate(self._job.tasks):
                if task.type == TaskType.END_STEP:
                    self._set_ready(self._ordinal_map.get_ordinals(number).start, 1)

    def _set_ready(self, first_ordinal: int, count: int) -> None:
        self._new_codes[first_ordinal : first_ordinal + count] = bytes([_READY_CODE]) * count

    def start_run(self, user: str) -> bool:
        """Queue the job with the selected subjobs. Return False if the job has changed since it was read."""
        task_records = build_task_records(self._job)
        ranges: OrdinalRanges = []
        for record, task in zip(task_records, self._job.tasks, strict=False):
            end = record.first_ordinal + record.count
            if is_on_demand(task):
                if old_record := self._old_task_records.get(record.number):
                    record.next_ordinal = old_record.next_ordinal
                record.pending_count = record.unfinished_count = end - record.next_ordinal
                continue
            codes = self._new_codes[record.first_ordinal : end]
            record.next_ordinal = end
            record.pending_count = record.unfinished_count = codes.count(_READY_CODE)
            record.failed = any(SUBJOB_STATE_CODES[state] in codes for state in FAILED_SUBJOB_STATES)
            ranges += _find_ranges(codes, record.first_ordinal, {SubjobState.READY})
        counts = {state: self._new_codes.count(code) for state, code in SUBJOB_STATE_CODES.items()}
        staging_id = os.urandom(8).hex()
        for batch in batched(ranges, _MAX_RANGES_PER_CALL, strict=False):
            self._store.execute(StageRetryRanges(staging_id, list(batch)))
        tasks_json, staged_tasks = stage_task_records(self._store, encode_task_records(task_records))
        command = RerunJob(
            job_id=self._record.id,
            revision=self._record.revision,
            user=user,
            subjob_count=self.subjob_count,
            subjob_counts={state: count for state, count in counts.items() if count},
            pending_units=estimate_pending_units(task_records),
            tasks_json=tasks_json,
            staged_tasks=staged_tasks,
            staging_id=staging_id,
            range_count=len(ranges),
        )
        return not self._store.execute(command).outdated
