"""Moves a job's spec to and from Redis. A large one goes in parts, so that no call takes long."""

import os
from itertools import count

import msgspec

from gridgate.errors import NotFound
from gridgate.model.codec import decode_job
from gridgate.model.job import Job
from gridgate.store.commands.job_queries import GetSpecPart
from gridgate.store.commands.jobs import StageSpecPart
from gridgate.store.commands.quarantine import QuarantineJob
from gridgate.store.connection import Store
from gridgate.store.schema.jobs import SPEC_REFERENCE_PREFIX

_PART_BYTES = 2 << 20
_REFERENCE_PREFIX = SPEC_REFERENCE_PREFIX.encode()


def stage_spec(store: Store, spec: bytes) -> bytes:
    """Return the blob by which a command stores `spec`: itself, or a reference to the parts that this has stored."""
    if len(spec) <= _PART_BYTES:
        return spec
    staging_id = os.urandom(8).hex()
    for start in range(0, len(spec), _PART_BYTES):
        store.execute(StageSpecPart(staging_id), [spec[start : start + _PART_BYTES]])
    return _REFERENCE_PREFIX + staging_id.encode()


def resolve_spec(store: Store, blob: bytes) -> bytes:
    """Return the spec that a command's reply holds or refers to in `blob`."""
    if not blob.startswith(_REFERENCE_PREFIX):
        return blob
    staging_id = blob.removeprefix(_REFERENCE_PREFIX).decode(errors="replace")
    parts: list[bytes] = []
    for part_index in count():
        _, blobs = store.execute_with_blobs(GetSpecPart(staging_id, part_index))
        if not blobs:
            break
        parts += blobs
    return b"".join(parts)


def decode_spec(store: Store, job_id: int, blob: bytes) -> Job:
    """Return the spec in `blob`. If it is damaged, quarantine the job and raise NotFound."""
    try:
        return decode_job(resolve_spec(store, blob))
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        store.execute(QuarantineJob(job_id, f"its description cannot be decoded ({error})"))
        raise NotFound(f"The description of job {job_id} in Redis is damaged, so the job has failed.") from None
