"""`gridgate up` completes a migration that was interrupted by a kill of every process, Redis included."""

import json

import redis

from tests.upgrade.fixture import load_expected, restore_home, wait_for_redis
from tests.upgrade.installation import (
    CURRENT_CLI,
    TIMEOUT_SECONDS,
    Installation,
    create_root_directory,
    find_processes,
    kill_processes,
)

COPY_COUNT = 20_000
"""Enough ended jobs for the migration to take many steps."""
FIRST_COPY_ID = 1000


def connect_to_redis(installation):
    wait_for_redis(installation)
    return redis.Redis(unix_socket_path=str(installation.redis_socket), retry=None)


def copy_ended_job(installation, job_id):
    """Add copies of the job to the format-1 data."""
    server = installation.spawn_cli("serve", "redis")
    with connect_to_redis(installation) as client, client.pipeline() as pipeline:
        fields = client.hgetall(f"gridgate:job:{job_id}")
        record = json.loads(fields[b"record"])
        results = client.get(f"gridgate:job:{job_id}:results:0")
        for copy_id in range(FIRST_COPY_ID, FIRST_COPY_ID + COPY_COUNT):
            pipeline.hset(f"gridgate:job:{copy_id}", mapping=fields | {b"record": json.dumps(record | {"id": copy_id})})
            pipeline.set(f"gridgate:job:{copy_id}:results:0", results)
            pipeline.zadd("gridgate:jobs:Finished", {copy_id: copy_id})
        pipeline.hset("gridgate:meta", "job", FIRST_COPY_ID + COPY_COUNT)
        pipeline.execute()
    server.terminate()
    server.wait(TIMEOUT_SECONDS)


def kill_all_processes_during_migration(installation):
    """Return the stored progress at the time of the kill."""
    up_command = installation.spawn_cli("up")
    with connect_to_redis(installation) as client:
        while int(json.loads(client.get("gridgate:migration") or "{}").get("job_id", 0)) < FIRST_COPY_ID:
            assert up_command.poll() is None, "The migration ended before it could be interrupted."
        # This keeps the migration from completing while the processes are being found.
        client.client_pause(TIMEOUT_SECONDS * 1000, all=False)
        progress = client.get("gridgate:migration")
    kill_processes(find_processes(installation.root))
    installation.kill_children()
    return progress


def test_up_completes_a_killed_migration():
    with create_root_directory() as root:
        installation = Installation(CURRENT_CLI, root)
        expected_jobs = load_expected(restore_home(installation))["jobs"]
        finished = expected_jobs["finished"]
        copy_ended_job(installation, finished["show"]["id"])
        assert kill_all_processes_during_migration(installation) is not None

        installation.run_cli("up")
        jobs = installation.run_json("list", "--all", "--limit", 2 * COPY_COUNT)
        original_ids = {job["show"]["id"] for job in expected_jobs.values()}
        assert {job["id"] for job in jobs} >= original_ids | set(range(FIRST_COPY_ID, FIRST_COPY_ID + COPY_COUNT))
        for job_id in (finished["show"]["id"], FIRST_COPY_ID, FIRST_COPY_ID + COPY_COUNT - 1):
            subjobs = installation.run_json("subjobs", job_id)
            assert [subjob["state"] for subjob in subjobs] == [subjob["state"] for subjob in finished["subjobs"]]
