"""The migration of the recorded format-1 data. tests/upgrade checks the same data through the public interfaces."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from gridgate.errors import Unavailable
from gridgate.store import connection
from gridgate.store.commands.cluster import GetStatus, MigrateData
from gridgate.store.connection import Store
from tests.integration.store.invariants import check_stored_data, read_all_keys
from tests.upgrade.fixture import Substitutions, load_redis_data

SUBSTITUTIONS = Substitutions()


@pytest.fixture
def client(redis_url):
    return redis.Redis.from_url(redis_url)


def load_format_1(client):
    prefix = f"t{os.urandom(4).hex()}"
    load_redis_data(client, prefix, SUBSTITUTIONS)
    return prefix


def normalize(value):
    """Decode all JSON objects, whose field order Lua does not define."""
    if isinstance(value, dict):
        return {json.dumps(normalize(key), sort_keys=True): normalize(item) for key, item in value.items()}
    return json.loads(value) if isinstance(value, str) and value.startswith('{"') else value


def read_normalized_data(client, prefix):
    data = {key: value for key, value in read_all_keys(client, prefix).items() if not key.startswith("reply:")}
    # The scores of the filter queues are the time of the migration.
    return normalize({key: set(value) if key.startswith("filter-queues:") else value for key, value in data.items()})


@pytest.fixture
def expected_data(redis_url, client):
    prefix = load_format_1(client)
    assert Store(redis_url, prefix).execute(GetStatus()).job_counts["Queued"] > 0
    return read_normalized_data(client, prefix)


def test_first_command_migrates_every_key_to_the_current_schema(redis_url, client):
    prefix = load_format_1(client)
    old_key_count = len(read_normalized_data(client, prefix))
    Store(redis_url, prefix).execute(GetStatus())
    check_stored_data(client, prefix)
    assert client.hget(f"{prefix}:meta", "format") == b"2"
    assert len(read_normalized_data(client, prefix)) == old_key_count + 1  # The parents of the one dependent job.


def test_migration_resumes_in_a_new_process_after_any_step(redis_url, client, expected_data):
    prefix, step_count = load_format_1(client), 1
    while not Store(redis_url, prefix).execute(MigrateData(max_records=1)).done:
        # Release 0.1.0 refuses every format but "1".
        assert client.hget(f"{prefix}:meta", "format") == b"1-to-2"
        step_count += 1
    assert step_count > 100
    assert read_normalized_data(client, prefix) == expected_data


def test_concurrent_migrations_give_the_same_data(redis_url, client, expected_data, monkeypatch):
    monkeypatch.setattr(connection, "MIGRATION_STEP_RECORDS", 3)
    prefix = load_format_1(client)
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: Store(redis_url, prefix).execute(GetStatus()).job_counts, range(4)))
    assert replies == replies[:1] * 4
    assert read_normalized_data(client, prefix) == expected_data


def test_nothing_is_migrated_while_a_control_worker_of_the_release_is_alive(redis_url, client, monkeypatch):
    monkeypatch.setattr(connection, "_OLD_WORKER_TIMEOUT", 0)
    prefix = load_format_1(client)
    client.zadd(f"{prefix}:workers", {"released-worker": time.time() + 3600})
    original_data = read_normalized_data(client, prefix)
    with pytest.raises(Unavailable, match="control worker of an earlier release"):
        Store(redis_url, prefix).execute(GetStatus())
    assert read_normalized_data(client, prefix) == original_data
