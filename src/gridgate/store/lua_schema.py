"""Generates the Lua module `schema`: the constants, field lists and binary layouts that Python defines."""

import json
import struct
from collections.abc import Iterable
from enum import Enum

import msgspec
from msgspec import Struct

from gridgate.model.job import TaskType
from gridgate.model.limits import MAX_SUBJOBS_PER_JOB
from gridgate.model.states import FAILED_SUBJOB_STATES, LEGAL_TRANSITIONS, JobState
from gridgate.model.verdict import VerdictCode
from gridgate.policy.messages import NO_RESPONSE_RESULTS
from gridgate.store.names import Names
from gridgate.store.ordinals import ON_DEMAND_CAPACITY
from gridgate.store.schema import binary, cluster, filters, jobs, nodes
from gridgate.store.schema.base import FORMAT_VERSION

REPLY_TTL_SECONDS = 300
"""For how long Redis keeps a caller's last reply, to return it if the request is repeated."""

_STAGING_TTL_SECONDS = 600
_LUA_STRUCT_CODES = frozendict({"H": "I2", "h": "i2", "I": "I4"})
_RECORD_TYPES: tuple[type[Struct], ...] = (
    jobs.JobRecord,
    jobs.JobSettings,
    jobs.MutableSettings,
    jobs.TaskRecord,
    jobs.HistoryRecord,
    jobs.ProvisionalAllocation,
    nodes.NodeRecord,
    nodes.NodeRegistration,
    nodes.AllocationRecord,
    nodes.AssignmentRecord,
    cluster.MetaRecord,
)


def _format_lua(value: object) -> str:
    """Return `value` as a Lua literal. Strings must be ASCII."""
    if isinstance(value, str):
        return json.dumps(value)
    if isinstance(value, dict | frozendict):
        return "{" + ",".join(f"[{_format_lua(key)}]={_format_lua(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "{" + ",".join(map(_format_lua, value)) + "}"
    return str(value).lower()


def _build_set(members: Iterable[object]) -> dict[object, bool]:
    return dict.fromkeys(members, True)


def _get_members(enum: type[Enum]) -> dict[str, object]:
    return {member.name: member.value for member in enum}


def _describe_layout(layout: struct.Struct) -> dict[str, object]:
    return {"format": "".join(_LUA_STRUCT_CODES.get(code, code) for code in layout.format), "size": layout.size}


def _list_per_run_fields() -> list[str]:
    annotations = jobs.JobRecord.__annotations__
    return [name for name, annotation in annotations.items() if jobs.PER_RUN in getattr(annotation, "__metadata__", ())]


def generate_lua_schema(names: Names, *, strict: bool) -> str:
    """Return the module's source. With `strict`, Lua raises an error for a record field that the schema lacks."""
    constants = {
        "STRICT": strict,
        "FORMAT": str(FORMAT_VERSION),
        "PREFIX": names.prefix,
        "CONTROL_QUEUE": names.control_queue,
        "NODE_QUEUE_PREFIX": names.get_node_queue(""),
        "STAGE_CHANNEL_PREFIX": names.get_stage_channel(""),
        "NODE_CHANNEL_PREFIX": names.get_node_channel(""),
        "JOB_CHANNEL_PREFIX": names.get_job_channel(""),
        "REPLY_TTL_SECONDS": REPLY_TTL_SECONDS,
        "STAGING_TTL_SECONDS": _STAGING_TTL_SECONDS,
        "SPEC_REFERENCE_PREFIX": jobs.SPEC_REFERENCE_PREFIX,
        "MAX_ORDINAL_COUNT": MAX_SUBJOBS_PER_JOB + sum(ON_DEMAND_CAPACITY.values()),
        "MAX_BATCH_BYTES": jobs.MAX_BATCH_BYTES,
        "HEARTBEAT_TIMEOUT": nodes.HEARTBEAT_TIMEOUT,
        "DEFAULT_CONFIG_JSON": msgspec.json.encode(cluster.DEFAULT_CONFIG).decode(),
        "FIELDS": {record_type.__name__: record_type.__struct_fields__ for record_type in _RECORD_TYPES},
        "PER_RUN_FIELDS": _list_per_run_fields(),
        "JOB_STATES": list(JobState),
        "ENDED_STATES": _build_set(state for state in JobState if state.ended),
        "LEGAL_TRANSITIONS": {state: _build_set(successors) for state, successors in LEGAL_TRANSITIONS.items()},
        "FAILED_SUBJOB_STATES": FAILED_SUBJOB_STATES,
        "TaskType": _get_members(TaskType),
        "ON_DEMAND_TASK_TYPES": _build_set(ON_DEMAND_CAPACITY),
        "VerdictCode": _get_members(VerdictCode),
        "NO_RESPONSE_RESULTS": _build_set(NO_RESPONSE_RESULTS),
        "QueueKind": _get_members(filters.QueueKind),
        "STAGE_BY_QUEUE_KIND": filters.STAGE_BY_QUEUE_KIND,
        "FILTER_STAGES": sorted(set(filters.STAGE_BY_QUEUE_KIND.values())),
        "EventType": _get_members(cluster.EventType),
        "RESULT": _describe_layout(binary.RESULT),
        "RESULTS_PER_PAGE": binary.RESULTS_PER_PAGE,
        "MAX_STORED_ATTEMPT": binary.MAX_STORED_ATTEMPT,
        "SUBJOB_STATE_CODES": binary.SUBJOB_STATE_CODES,
        "CHUNK_HEADER": _describe_layout(binary.CHUNK_HEADER),
        "STREAM_CODES": binary.STREAM_CODES,
    }
    return f"return {_format_lua(constants)}\n"
