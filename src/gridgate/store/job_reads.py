"""Reads of jobs that take several commands, or whose blobs need decoding."""

import time
from collections.abc import Callable, Sequence
from itertools import batched
from typing import NamedTuple

import msgspec

from gridgate.model.job import Job
from gridgate.store.commands.job_queries import GetJobs, GetJobSpec, GetOutput, OutputReply
from gridgate.store.connection import Store
from gridgate.store.schema.binary import CHUNK_HEADER, STREAM_CODES, Stream
from gridgate.store.schema.jobs import JobRecord, OrdinalRanges
from gridgate.store.specs import decode_spec
from gridgate.store.subscription import Subscription

_MAX_RECORDS_PER_CALL = 1000
_POLL_INTERVAL = 1
_STREAMS_BY_CODE = frozendict({code: stream for stream, code in STREAM_CODES.items()})


class Chunk(NamedTuple):
    ordinal: int
    attempt: int
    stream: Stream
    data: bytes


def read_records(store: Store, job_ids: Sequence[int]) -> list[JobRecord]:
    batches = batched(job_ids, _MAX_RECORDS_PER_CALL, strict=False)
    return [record for batch in batches for record in store.execute(GetJobs(list(batch))).jobs]


def read_record(store: Store, job_id: int) -> JobRecord:
    return store.execute(GetJobs([job_id])).jobs[0]


def wait_for_record(store: Store, job_id: int, predicate: Callable[[JobRecord], bool], deadline: float) -> JobRecord:
    """Return the job's record once it satisfies `predicate`, or as it is at `deadline` on the monotonic clock."""
    subscription = Subscription(store, store.names.get_job_channel(job_id))
    try:
        while True:
            subscription.subscribe(confirm=True)
            record = read_record(store, job_id)
            if predicate(record) or (seconds_left := deadline - time.monotonic()) <= 0:
                return record
            subscription.wait(min(seconds_left, _POLL_INTERVAL))
    finally:
        subscription.close()


def read_spec_and_marks(store: Store, job_id: int) -> tuple[Job, OrdinalRanges]:
    """Return the job's description, and the subjobs that are marked for its next rerun."""
    _, (spec, marks) = store.execute_with_blobs(GetJobSpec(job_id))
    return decode_spec(store, job_id, spec), msgspec.json.decode(marks, type=OrdinalRanges)


def read_spec(store: Store, job_id: int) -> Job:
    return read_spec_and_marks(store, job_id)[0]


def read_output(store: Store, command: GetOutput) -> tuple[list[Chunk], OutputReply]:
    reply, blobs = store.execute_with_blobs(command)
    chunks = []
    for blob in blobs:
        ordinal, attempt, stream_code = CHUNK_HEADER.unpack_from(blob)
        chunks.append(Chunk(ordinal, attempt, _STREAMS_BY_CODE[stream_code], blob[CHUNK_HEADER.size :]))
    return chunks, reply
