"""Loads format_1/, the state that release 0.1.0 (commit d90e640) left when all its processes were killed.

    format_1/redis.json      every Redis key, with its type, value and TTL
    format_1/home/, work/    GRIDGATE_HOME, and the jobs' working directory; archive segments are decompressed
    format_1/expected.json   what the release reported for that state; `jobs` is indexed by job name
    format_1/manifest.json   the time of the snapshot, and the release's version

The files hold placeholders for the directory, the account and the key prefix. Loading also shifts every timestamp, so
that the snapshot is always AGE_SECONDS old: filter leases have expired; holds, run times and retention have not. The
boot id is no machine's, so the nodes see a reboot.

Pass one `Substitutions` to all calls whose results are compared. This module does not import gridgate.
"""

import gzip
import json
import os
import pwd
import re
import struct
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

import redis

from tests.upgrade.installation import TIMEOUT_SECONDS, read_records, wait_until

FIXTURE_DIRECTORY = Path(__file__).with_name("format_1")
AGE_SECONDS = 120
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
"""The release's PATH, which its CLI copied into each job."""
KEYED_SUBMISSION = ("submit", "--name", "keyed", "--key", "report", "--workdir", "/", "--sweep", "1-2", "--", "true")
"""A key stores a digest of its job's description. Only this job's description holds no placeholder."""
RESULT_RECORD = struct.Struct(">BHhIdf")
"""One subjob in a result page of format 1: state, attempt, exit code, node number, start time, duration."""

_EPOCH_SECONDS = re.compile(r"(?<![\w.])\d{10}(?!\w)")
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ])\d\d:\d\d:\d\d")
_DAY_SECONDS = 86400


def get_account_name():
    return pwd.getpwuid(os.geteuid()).pw_name


def get_month_start(timestamp):
    """Return the start of the `usage` filter's budget period that contains `timestamp`."""
    moment = datetime.fromtimestamp(timestamp, UTC)
    return int(datetime(moment.year, moment.month, 1, tzinfo=UTC).timestamp())


@dataclass(frozen=True)
class Substitutions:
    root: Path = Path("/nonexistent")
    """The parent directory of `home` and `work`."""
    user: str = field(default_factory=get_account_name)
    """The owner of all jobs but `token-owned`, which belongs to user1."""
    snapshot_time: int = field(default_factory=lambda: int(time.time()) - AGE_SECONDS)
    """When the snapshot appears to have been taken, in seconds since the epoch."""

    def apply(self, text):
        recorded_time = json.loads((FIXTURE_DIRECTORY / "manifest.json").read_text())["snapshot_time"]
        offset = self.snapshot_time - recorded_time

        def shift_epoch_seconds(match):
            is_timestamp = -_DAY_SECONDS < int(match[0]) - recorded_time < 366 * _DAY_SECONDS
            return str(int(match[0]) + offset) if is_timestamp else match[0]

        def shift_iso_time(match):
            return (datetime.fromisoformat(match[0]) + timedelta(seconds=offset)).isoformat(match[1])

        text = _ISO_TIME.sub(shift_iso_time, _EPOCH_SECONDS.sub(shift_epoch_seconds, text))
        text = text.replace("@MONTH_START@", str(get_month_start(self.snapshot_time + AGE_SECONDS)))
        return text.replace("@ROOT@", str(self.root)).replace("@USER@", self.user)


def decode_bytes(data):
    """Return `data` as text that JSON can hold. Bytes that are not UTF-8 become lone surrogates."""
    return data.decode(errors="surrogateescape")


def encode_text(text):
    """The inverse of `decode_bytes`."""
    return text.encode(errors="surrogateescape")


def load_expected(substitutions):
    return json.loads(substitutions.apply((FIXTURE_DIRECTORY / "expected.json").read_text()))


def load_redis_data(redis_client, prefix="gridgate", substitutions=None):
    """Write the snapshot's keys under `prefix` in one transaction, and return the `Substitutions` that were applied."""
    substitutions = substitutions or Substitutions()
    text = substitutions.apply((FIXTURE_DIRECTORY / "redis.json").read_text()).replace("@PREFIX@", prefix)
    with redis_client.pipeline() as pipeline:
        for entry in json.loads(text):
            key = entry["key"]
            match entry:
                case {"type": "string", "records": records}:
                    pipeline.set(key, b"".join(RESULT_RECORD.pack(*record) for record in records))
                case {"type": "string", "value": value}:
                    pipeline.set(key, encode_text(value))
                case {"type": "hash", "value": fields}:
                    pipeline.hset(key, mapping={name: encode_text(value) for name, value in fields.items()})
                case {"type": "list", "value": items}:
                    pipeline.rpush(key, *map(encode_text, items))
                case {"type": "set", "value": members}:
                    pipeline.sadd(key, *map(encode_text, members))
                case {"type": "zset", "value": scores}:
                    pipeline.zadd(key, scores)
                case _:
                    raise ValueError(f"The key {key} has the unsupported type {entry['type']}.")
            if entry["ttl_ms"] is not None:
                pipeline.pexpire(key, entry["ttl_ms"])
        pipeline.execute()
    return substitutions


def read_stored_records(file_name, job_name):
    """Return what `Installation.read_records` returned at the time of the snapshot."""
    return read_records(FIXTURE_DIRECTORY / "work" / file_name, job_name)


def restore_files(substitutions):
    """Write `home` and `work` under `substitutions.root`."""
    for source in [*FIXTURE_DIRECTORY.glob("home/**/*"), *FIXTURE_DIRECTORY.glob("work/**/*")]:
        if source.is_dir() or "__pycache__" in source.parts:
            continue
        target = substitutions.root / source.relative_to(FIXTURE_DIRECTORY)
        content = encode_text(substitutions.apply(decode_bytes(source.read_bytes())))
        if source.parent.name == "archive":
            target, content = target.with_suffix(".json.gz"), gzip.compress(content)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
        target.chmod(0o700 if content.startswith(b"#!") else 0o600)


def wait_for_redis(installation):
    def is_ready():
        path = str(installation.redis_socket)
        with suppress(redis.ConnectionError), redis.Redis(unix_socket_path=path, retry=None) as client:
            return client.ping()

    wait_until(is_ready, f"Redis at {installation.redis_socket}")


def restore_home(installation, prefix="gridgate"):
    """Restore the files and the embedded Redis's data, leave nothing running, and return the `Substitutions`."""
    substitutions = Substitutions(installation.root)
    restore_files(substitutions)
    server = installation.spawn_cli("serve", "redis")
    wait_for_redis(installation)
    with redis.Redis(unix_socket_path=str(installation.redis_socket)) as client:
        load_redis_data(client, prefix, substitutions)
    server.terminate()
    server.wait(TIMEOUT_SECONDS)
    return substitutions
