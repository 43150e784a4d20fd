"""Searches for the damaged records that made a command fail. lua/lib/quarantine.lua fails their jobs."""

import hashlib
from collections.abc import Callable, Iterator
from itertools import batched
from typing import Any

import msgspec

from gridgate.model.states import JobState
from gridgate.store.commands.base import Command
from gridgate.store.commands.quarantine import QuarantineJob, ResetNodeRecord, ScanJobRecords, ScanNodeRecords
from gridgate.store.schema.jobs import JobRecord
from gridgate.store.schema.nodes import AllocationRecord, NodeRecord

type _Execute = Callable[[Command[Any]], tuple[Any, list[bytes]]]

_decode_record = msgspec.json.Decoder(JobRecord, strict=False).decode
_decode_allocations = msgspec.json.Decoder(list[AllocationRecord], strict=False).decode


def _find_damage(job_id: int, state: JobState, record_json: bytes, allocations_json: bytes) -> str | None:
    if not record_json:
        return "its record is missing"
    try:
        record = _decode_record(record_json)
        _decode_allocations(allocations_json)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        return f"a record cannot be decoded ({error})"
    is_admitted = record.request is not None
    if (record.id, record.state) != (job_id, state) or (
        state in (JobState.QUEUED, JobState.RUNNING) and not is_admitted
    ):
        return "its record contradicts the indexes"
    return None


def _scan_jobs(execute: _Execute) -> Iterator[tuple[int, JobState, bytes, bytes]]:
    for state in JobState:
        after_id = 0
        while (page := execute(ScanJobRecords(state, after_id)))[0].job_ids:
            reply, blobs = page
            for index, job_id in enumerate(reply.job_ids):
                yield job_id, state, blobs[2 * index], blobs[2 * index + 1]
            after_id = reply.job_ids[-1]


def _reset_damaged_nodes(execute: _Execute) -> None:
    for name, record_json in batched(execute(ScanNodeRecords())[1], 2, strict=True):
        try:
            msgspec.json.decode(record_json, type=NodeRecord, strict=False)
        except msgspec.MsgspecError, UnicodeDecodeError:
            execute(ResetNodeRecord(name.decode(), hashlib.sha1(record_json, usedforsecurity=False).hexdigest()))


def quarantine_damaged_records(execute: _Execute) -> None:
    """Check the records of all nodes and jobs. Reset each damaged node, and quarantine each damaged job."""
    _reset_damaged_nodes(execute)
    for job_id, state, record_json, allocations_json in _scan_jobs(execute):
        if cause := _find_damage(job_id, state, record_json, allocations_json):
            execute(QuarantineJob(job_id, cause))
