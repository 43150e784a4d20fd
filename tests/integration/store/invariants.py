"""Checks all of a cluster's data in Redis: each key against its schema, and each index against the records."""

import json
import re
from collections import Counter

import msgspec
import pytest
from msgspec import inspect

from gridgate.scheduling.queue_scores import compute_queue_scores
from gridgate.store.schema import cluster, filters, jobs, nodes, problems

RECORD_TYPES = {
    "node-records": nodes.NodeRecord,
    "node:.+:allocations": nodes.AllocationRecord,
    "node:.+:assignments": nodes.AssignmentRecord,
    r"job:\d+:chunk-index": jobs.ChunkIndexRecord,
    r"job:\d+:history": jobs.HistoryRecord,
    "leased-batches:.+": filters.BatchRecord,
    "filter-queue:(revert_submission|revert_activation|release):.*": filters.FilterRequest,
    "cleanup-retries": filters.CleanupRetry,
    "failing-filters": filters.FilterFailure,
    "problems": problems.ProblemRecord,
    "tokens": cluster.TokenRecord,
    "events": cluster.EventRecord,
}
"""By key pattern, the type of each value of a hash, or of each element of a list or sorted set."""
OTHER_KEY_PATTERN = "|".join(
    [
        "meta|policy|reply:.+|workers|libraries|usage|job-keys|expiring|due|reasons|runtimes|node-names|jobs:.+|owner:.+",
        "problem-jobs:.+",
        "allocated-jobs|underallocated-jobs|parents-to-notify|queue|request-queues|request-queue:.+|blocks",
        r"jobs-to-propagate|staged:.+|job:\d+:(parents|worklist|tasks)",
        "provisional(:undecided|:approved)?|filter-queues:.+|filter-queue:(submission|activation):.*|filters:notes",
        "filter:.+:(metrics|state|reservations)|nodes:(unconfirmed|needing-replay)|node:.+:jobs-to-sync|lost-assignments",
        "revoked-tokens",
        r"job:\d+(:(runnable|retry-ranges|non-normal-pages|nodes|assignments|children|waiter|output|results:\d+))?",
    ]
)


def read_all_keys(client, prefix):
    """Return each value by its key without the prefix. A sorted set is a dictionary of scores."""

    def decode(data):
        return data.decode(errors="surrogateescape")

    readers = {
        b"string": lambda key: decode(client.get(key) or b""),
        b"list": lambda key: [decode(item) for item in client.lrange(key, 0, -1)],
        b"set": lambda key: {decode(member) for member in client.smembers(key)},
        b"hash": lambda key: {decode(field): decode(value) for field, value in client.hgetall(key).items()},
        b"zset": lambda key: {decode(member): score for member, score in client.zrange(key, 0, -1, withscores=True)},
    }
    key_types = {key: client.type(key) for key in client.scan_iter(f"{prefix}:*", 10_000)}
    # A key with a TTL may expire meanwhile.
    return {
        decode(key).removeprefix(f"{prefix}:"): readers[key_type](key)
        for key, key_type in key_types.items()
        if key_type != b"none"
    }


def check_no_unknown_fields(value, type_info):
    if isinstance(type_info, inspect.Metadata):
        check_no_unknown_fields(value, type_info.type)
    elif isinstance(type_info, inspect.UnionType):
        for member in type_info.types:
            check_no_unknown_fields(value, member)
    elif isinstance(type_info, inspect.ListType):
        for item in value:
            check_no_unknown_fields(item, type_info.item_type)
    elif isinstance(type_info, inspect.StructType) and isinstance(value, dict):
        field_types = {field.encode_name: field.type for field in type_info.fields}
        assert value.keys() <= field_types.keys(), f"{type_info.cls.__name__} lacks {value.keys() - field_types.keys()}"
        for name, item in value.items():
            check_no_unknown_fields(item, field_types[name])


TYPE_INFO = {
    record_type: inspect.type_info(record_type)
    for record_type in (*RECORD_TYPES.values(), jobs.JobRecord, jobs.TaskRecord, cluster.MetaRecord)
}


def decode_record(text, record_type):
    check_no_unknown_fields(json.loads(text), TYPE_INFO[record_type])
    return msgspec.json.decode(text, type=record_type)


def decode_all_records(data):
    """Return the decoded records by type."""
    records = {record_type: [] for record_type in TYPE_INFO}
    check_no_unknown_fields(data["meta"], TYPE_INFO[cluster.MetaRecord])
    for key, value in data.items():
        record_type = next((each for pattern, each in RECORD_TYPES.items() if re.fullmatch(pattern, key)), None)
        if record_type:
            is_hash = isinstance(value, dict) and all(isinstance(item, str) for item in value.values())
            records[record_type] += [
                decode_record(text, record_type) for text in (value.values() if is_hash else value)
            ]
            continue
        assert re.fullmatch(OTHER_KEY_PATTERN, key), f"The key {key} is not part of the format."
        if re.fullmatch(r"job:\d+", key):
            job = decode_record(value["record"], jobs.JobRecord)
            records[jobs.JobRecord].append(job)
            tasks = data[f"{key}:tasks"] if job.has_task_hash else value
            records[jobs.TaskRecord] += [decode_record(tasks[f"t{n}"], jobs.TaskRecord) for n in range(job.task_count)]
    return records


def check_job_indexes(data, job_records):
    def check_members(key, predicate):
        assert {int(member) for member in data.get(key, ())} == {job.id for job in job_records if predicate(job)}, key

    for state in {job.state for job in job_records}:
        check_members(f"jobs:{state}", lambda job, state=state: job.state == state)
    check_members("queue", lambda job: job.in_queue)
    check_members("jobs-to-propagate", lambda job: job.propagation_pending)
    assert all(job.has_unfinished_parents == (f"job:{job.id}:parents" in data) for job in job_records)
    for key in [key for key in data if key.endswith(":reservations")]:
        name = key.split(":")[1]
        check_members(key, lambda job, name=name: job.provisional and job.provisional.unresponsive_filter == name)
    check_members("blocks", lambda job: job.block)
    check_members("provisional", lambda job: job.provisional and not job.provisional.growth)
    check_members("allocated-jobs", lambda job: job.state in ("Running", "Canceling") or job.units or job.provisional)
    check_members("underallocated-jobs", lambda job: job.state == "Running" and job.requested_units > job.units)
    check_members("due", lambda job: job.state in ("Queued", "Running") and (job.next_evaluation or job.deadline))
    check_members("expiring", lambda job: job.state.ended and not job.uncleared and not job.active_assignments)

    reasons = Counter(job.reason.code if job.reason else "resources" for job in job_records if job.state == "Queued")
    assert {code: int(count) for code, count in data.get("reasons", {}).items() if count != "0"} == reasons
    for job in job_records:
        if job.in_queue:
            rank, estimate_rank = compute_queue_scores(job.id, job.priority, job.request, job.estimate)
            request_queue = f"request-queue:{job.request_id}"
            assert int(job.rank) == data["queue"][str(job.id)] == data[request_queue][str(job.id)] == rank
            assert data["request-queues"][job.request_id] == min(data[request_queue].values())
            # The stored estimate has 14 digits, so it may round up to another second than the original did.
            estimate_score = data.get(f"{request_queue}:by-estimate", {}).get(str(job.id))
            assert estimate_score == (estimate_rank and pytest.approx(estimate_rank, abs=1))


def check_job_totals(job, allocations, assignments):
    assert job.units == sum(allocation.units for allocation in allocations)
    assert job.cores == sum(allocation.cores for allocation in allocations)
    assert all(0 <= allocation.busy_units <= allocation.units for allocation in allocations)
    states = Counter(assignment.state for assignment in assignments)
    assert (job.active_assignments, job.lost_assignments) == (
        states["running"] + states["dead_unconfirmed"],
        states["lost"],
    )
    uncleared = [each.count - each.done_count for each in assignments if each.state in ("lost", "abandoned")]
    assert job.uncleared == sum(uncleared)


def check_stored_data(client, prefix):
    data = read_all_keys(client, prefix)
    records = decode_all_records(data)
    check_job_indexes(data, records[jobs.JobRecord])
    for job in records[jobs.JobRecord]:
        allocations = [each for each in records[nodes.AllocationRecord] if each.job == job.id and not each.provisional]
        check_job_totals(job, allocations, [each for each in records[nodes.AssignmentRecord] if each.job == job.id])
