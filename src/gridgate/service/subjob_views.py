"""Lists and marks subjobs and reads their output, translating users' task numbers and indexes to ordinals."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice

from gridgate.errors import InvalidInput
from gridgate.model.codec import encode
from gridgate.model.job import Job, Task, TaskType
from gridgate.model.states import INTERRUPTED_STEP_CODE, SubjobState
from gridgate.model.substitution import get_subjob_index
from gridgate.model.text import parse_index_list
from gridgate.model.views import OutputChunk, OutputPage, SubjobView
from gridgate.service.job_views import to_datetime
from gridgate.service.validation import build_argument_error
from gridgate.store import job_reads
from gridgate.store.commands.job_queries import GetOutput
from gridgate.store.commands.jobs import ReplaceMarks
from gridgate.store.commands.nodes import ListNodeNames
from gridgate.store.connection import Store
from gridgate.store.ordinals import ON_DEMAND_CAPACITY, STEP_TYPES, OrdinalMap, is_on_demand
from gridgate.store.result_pages import read_result_pages
from gridgate.store.schema.jobs import OrdinalRanges

_MAX_TASK_NUMBER_DIGITS = 9
_MAX_SELECTION_LENGTH_IN_HISTORY = 200
_TRUNCATION_NOTICE = (
    "Output past retention.job_output is not shown. It stays in the spool of the node that ran the subjob."
)


def _is_marked(marks: OrdinalRanges, ordinal: int) -> bool:
    preceding_count = bisect_right(marks, ordinal, key=lambda mark: mark[0])
    if not preceding_count:
        return False
    first, count = marks[preceding_count - 1]
    return ordinal < first + count


def _iterate_subjobs(
    store: Store, job_id: int, state: SubjobState | None, start: int, skip_normal: bool
) -> Iterator[SubjobView]:
    job, marks = job_reads.read_spec_and_marks(store, job_id)
    ordinal_map, node_names = OrdinalMap(job), dict(enumerate(store.execute(ListNodeNames()).names, 1))
    for page in read_result_pages(store, job_id, job, start, skip_normal=skip_normal):
        for ordinal in page.find_ordinals(state, start):
            task_index, position = ordinal_map.locate_subjob(ordinal)
            task, subjob_state, attempt = job.tasks[task_index], page.get_state(ordinal), page.get_attempt(ordinal)
            is_unknown = subjob_state == SubjobState.UNKNOWN
            yield SubjobView(
                ordinal=ordinal,
                task=task_index + 1,
                task_name=task.name,
                index=get_subjob_index(task, position),
                item=None if task.each is None else task.each[position],
                state=subjob_state,
                cleared=is_unknown and not attempt.assigned,
                marked=_is_marked(marks, ordinal),
                exit_code=INTERRUPTED_STEP_CODE if is_unknown and task.type in STEP_TYPES else attempt.exit_code,
                attempt=attempt.number,
                node=node_names.get(attempt.node) if isinstance(attempt.node, int) else attempt.node,
                started=to_datetime(attempt.started),
                duration=attempt.duration,
            )


def list_subjobs(store: Store, job_id: int, state: SubjobState | None, start: int, limit: int) -> list[SubjobView]:
    skip_normal = False
    if state is not None:
        record = job_reads.read_record(store, job_id)
        # The index of non-normal pages omits the subjobs that a rerun left NOEXEC.
        skip_normal = state != SubjobState.NORMAL and (state != SubjobState.NOEXEC or record.run == 1)
        max_count = record.subjob_counts.get(state, 0)
        if state == SubjobState.READY:
            # Assigned subjobs that have not started are counted as RUNNING, and shown as READY.
            max_count += record.subjob_counts.get(SubjobState.RUNNING, 0)
        limit = min(limit, max_count)
    return list(islice(_iterate_subjobs(store, job_id, state, start, skip_normal), limit))


def _find_positions(task: Task, indexes: range) -> range:
    """Return the positions within `task` of the subjobs whose index lies between the ends of `indexes`."""
    count = ON_DEMAND_CAPACITY.get(task.type) or task.subjob_count
    values = task.sweep or range(get_subjob_index(task, 0), get_subjob_index(task, 0) + count)
    ascending = values if values.step > 0 else values[::-1]
    start = bisect_right(ascending, indexes.start - 1)
    stop = bisect_right(ascending, indexes.stop - 1)
    return range(start, stop) if values.step > 0 else range(len(values) - stop, len(values) - start)


def _get_task_indexes(job: Job, task_number: int | None) -> list[int]:
    """Return the zero-based index of the task `task_number`, or of all tasks if it is None."""
    if task_number is None:
        return list(range(len(job.tasks)))
    if not 1 <= task_number <= len(job.tasks):
        raise InvalidInput(f"The job has no task {task_number}. Its tasks are numbered 1 to {len(job.tasks)}.")
    return [task_number - 1]


def _find_ordinals(job: Job, task_indexes: list[int], indexes: range | None) -> list[range]:
    """Return, for each task with a match, the ordinals of its subjobs in `indexes`. None matches all."""
    ordinal_map, matches = OrdinalMap(job), []
    for task_index in task_indexes:
        ordinals = ordinal_map.get_ordinals(task_index)
        if indexes is not None:
            positions = _find_positions(job.tasks[task_index], indexes)
            ordinals = ordinals[positions.start : positions.stop]
        if ordinals:
            matches.append(ordinals)
    return matches


def _parse_selection(job: Job, selection: str) -> list[range]:
    """Return the ordinals that `selection` names: `1,3,5-8`, `2:5-8` within task 2, or `2:` for all of task 2."""
    task_text, colon, index_text = selection.rpartition(":")
    if colon and not (task_text.isascii() and task_text.isdigit() and len(task_text) <= _MAX_TASK_NUMBER_DIGITS):
        raise build_argument_error("subjobs", selection, "expected indexes such as 1,3,5-8, or 2:5-8 for task 2")
    task_indexes = _get_task_indexes(job, int(task_text) if colon else None)
    task_indexes = [task_index for task_index in task_indexes if not is_on_demand(job.tasks[task_index])]
    if colon and not index_text:
        return _find_ordinals(job, task_indexes, None)
    try:
        index_ranges = parse_index_list(index_text)
    except InvalidInput as error:
        raise build_argument_error("subjobs", selection, str(error)) from None

    sweep_indexes = [task_index for task_index in task_indexes if job.tasks[task_index].type == TaskType.SWEEP]
    task_indexes = sweep_indexes or task_indexes
    if len(task_indexes) > 1:
        raise InvalidInput(
            f"The job has several tasks. Specify the task number, as in 2:{index_text}, or 2: for all of task 2."
        )
    selected = []
    for indexes in index_ranges:
        matches = _find_ordinals(job, task_indexes, indexes)
        if not matches:
            raise InvalidInput(f"The job has no subjob with index {indexes.start}. `gridgate subjobs` lists them.")
        selected += matches
    return selected


def _merge_marks(marks: OrdinalRanges, selected: list[range], unset: bool) -> OrdinalRanges:
    """Return the union of `marks` and `selected` or, with `unset`, their difference, by a sweep over their ends."""
    # Each boundary is an ordinal, and the change there in how many marked and how many selected ranges cover it.
    boundaries = []
    for first, count in marks:
        boundaries += [(first, 1, 0), (first + count, -1, 0)]
    for ordinals in selected:
        boundaries += [(ordinals.start, 0, 1), (ordinals.stop, 0, -1)]

    merged: OrdinalRanges = []
    marked_depth = selected_depth = previous = 0
    for ordinal, marked_change, selected_change in sorted(boundaries):
        is_included = (marked_depth and not selected_depth) if unset else (marked_depth or selected_depth)
        if is_included and ordinal > previous:
            extends_last_range = merged and sum(merged[-1]) == previous
            first = merged.pop()[0] if extends_last_range else previous
            merged.append((first, ordinal - first))
        marked_depth += marked_change
        selected_depth += selected_change
        previous = ordinal
    return merged


def mark_subjobs(store: Store, job_id: int, selection: str, unset: bool, user: str) -> int:
    """Mark or unmark the subjobs of `selection`, and return their count."""
    event = f"{user} {'unmarked' if unset else 'marked'} subjobs {selection[:_MAX_SELECTION_LENGTH_IN_HISTORY]}."
    while True:  # Compare and swap.
        job, marks = job_reads.read_spec_and_marks(store, job_id)
        selected = _parse_selection(job, selection)
        new_marks = _merge_marks(marks, selected, unset)
        if not store.execute(ReplaceMarks(job_id, encode(marks).decode(), encode(new_marks).decode(), event)).outdated:
            return sum(count for _, count in _merge_marks([], selected, unset=False))


def _build_output_chunks(job: Job, stored_chunks: list[job_reads.Chunk]) -> list[OutputChunk]:
    ordinal_map, chunks = OrdinalMap(job), []
    for chunk in stored_chunks:
        task_index, position = ordinal_map.locate_subjob(chunk.ordinal)
        index = get_subjob_index(job.tasks[task_index], position)
        chunks.append(OutputChunk(task_index + 1, index, chunk.attempt, chunk.stream, chunk.data))
    return chunks


def read_output(store: Store, job_id: int, cursor: int, index: int | None, task_number: int | None) -> OutputPage:
    """Return a page of output. `cursor` counts chunks, or is an ordinal if `index` or `task_number` is given."""
    job = None
    if index is None and task_number is None:
        stored_chunks, page = job_reads.read_output(store, GetOutput(job_id, cursor))
        has_more = page.more
    else:
        job = job_reads.read_spec(store, job_id)
        indexes = None if index is None else range(index, index + 1)
        matches = _find_ordinals(job, _get_task_indexes(job, task_number), indexes)
        if not matches:
            raise InvalidInput(f"Job {job_id} has no subjob with index {index}. `gridgate subjobs` lists them.")
        unread = [ordinals for ordinals in matches if ordinals.stop > cursor]
        if not unread:
            return OutputPage([], cursor, more=False)
        command = GetOutput(job_id, max(cursor, unread[0].start), last_ordinal=unread[0][-1])
        stored_chunks, page = job_reads.read_output(store, command)
        has_more = page.more or len(unread) > 1

    chunks = []
    if stored_chunks:
        chunks = _build_output_chunks(job or job_reads.read_spec(store, job_id), stored_chunks)
    return OutputPage(chunks, page.cursor, has_more, _TRUNCATION_NOTICE if page.truncated and not has_more else "")
