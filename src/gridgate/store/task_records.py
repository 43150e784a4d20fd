"""Builds the task records from which Lua runs a job."""

import os

import msgspec

from gridgate.model.dependencies import build_dependency_graph
from gridgate.model.job import Job, TaskType
from gridgate.store.commands.jobs import StagedTasks, StageTaskRecords
from gridgate.store.connection import Store
from gridgate.store.ordinals import OrdinalMap
from gridgate.store.schema.jobs import TaskRecord

_WORK_TYPES = (TaskType.BASIC, TaskType.SWEEP, TaskType.SERVICE)
_NODE_TASK_TYPES = (TaskType.NODE_PREP, TaskType.NODE_RELEASE)
_MAX_SUBJOB_UNITS = 2**22
"""More than any cluster has, and few enough that a job's sum has at most the 14 digits that cjson keeps."""
_MAX_RECORDS_PER_CALL = 2000
_encode = msgspec.json.Encoder().encode


def _build_record(number: int, task_type: str, ordinals: range, children: list[int]) -> TaskRecord:
    return TaskRecord(
        number=number,
        type=task_type,
        first_ordinal=ordinals.start,
        count=len(ordinals),
        next_ordinal=ordinals.start,
        pending_count=len(ordinals),
        unfinished_count=len(ordinals),
        min_units=1,
        max_units=1,
        children=list(children),
    )


def _link_steps(records: list[TaskRecord]) -> None:
    """Make all work depend on the start step, and the end step on all work."""
    for step in records:
        if step.type == TaskType.START_STEP:
            step.children = [record.number for record in records if record.type in (*_WORK_TYPES, TaskType.END_STEP)]
        elif step.type == TaskType.END_STEP:
            for record in records:
                if record.type in _WORK_TYPES:
                    record.children.append(step.number)


def build_task_records(job: Job) -> list[TaskRecord]:
    """Return a record for each task, followed by one for each barrier of the dependency graph."""
    ordinal_map, graph = OrdinalMap(job), build_dependency_graph(job)
    records = []
    for number, task in enumerate(job.tasks):
        record = _build_record(number, task.type, ordinal_map.get_ordinals(number), graph[number])
        record.min_units, record.max_units = task.min_units, min(task.max_units or task.min_units, _MAX_SUBJOB_UNITS)
        record.rerunnable, record.max_failures = task.rerunnable is True, task.max_failures
        records.append(record)
    no_ordinals = range(ordinal_map.size, ordinal_map.size)
    records += [_build_record(number, "", no_ordinals, graph[number]) for number in range(len(records), len(graph))]

    _link_steps(records)
    for record in records:
        for child in record.children:
            records[child].unfinished_parents += 1
    return records


def estimate_pending_units(records: list[TaskRecord]) -> int:
    """Return the units that the tasks without parents could use. Lua computes the exact value when the job starts."""
    roots = (record for record in records if not record.unfinished_parents and record.type not in _NODE_TASK_TYPES)
    return sum(record.pending_count * record.max_units for record in roots) or 1


def encode_task_records(records: list[TaskRecord]) -> list[str]:
    """Return each record as JSON, which Lua stores without decoding."""
    return [_encode(record).decode() for record in records]


def stage_task_records(store: Store, tasks_json: list[str]) -> tuple[list[str], StagedTasks | None]:
    """Return `tasks_json` and None if it fits one call. Otherwise stage it, and return no records and its reference."""
    if len(tasks_json) <= _MAX_RECORDS_PER_CALL:
        return tasks_json, None
    staging_id = os.urandom(8).hex()
    for first in range(0, len(tasks_json), _MAX_RECORDS_PER_CALL):
        blobs = [text.encode() for text in tasks_json[first : first + _MAX_RECORDS_PER_CALL]]
        store.execute(StageTaskRecords(staging_id, first), blobs)
    return [], StagedTasks(staging_id, len(tasks_json))
