"""A torn append-only file, a Redis at `maxmemory`, and a restore from a backup."""

import shutil
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
import redis

from gridgate import Client, Job, Task
from gridgate.errors import InvalidInput, NotFound, Unavailable
from gridgate.settings import Settings
from gridgate.store.connection import Store
from gridgate.store.durability import check_server
from gridgate.store.restore_record import RestoreRecord
from gridgate.tasks.celery_compat.transport import MAX_QUEUED_TICKS
from tests.harness import Home, wait_until
from tests.harness.storage_faults import exhaust_memory, tear_aof
from tests.integration.cluster.external_redis import DURABILITY_OPTIONS, run_external_redis

JOB = Job(tasks=[Task("true")])


def test_a_torn_transaction_is_never_applied_by_the_embedded_redis(make_cluster):
    cluster = make_cluster(nodes={}, controls=0, beat=False)
    cluster.submit("true")
    cluster.redis.kill()
    tear_aof(cluster.home / "redis")
    for expected_id in (2, 3):
        cluster.redis.restart()
        cluster.wait_for_redis()
        assert cluster.submit("true").id == expected_id
        with redis.Redis.from_url(cluster.url) as server:
            assert not server.exists("gridgate:torn")
            assert server.info("persistence")["aof_rewrites"] == 0


def test_a_torn_transaction_is_never_applied_by_an_external_redis():
    with Home() as home:
        url = f"unix://{home.root}/redis.sock"
        client = Client(url, settings=Settings(home=home.home))
        options = ("--port", 0, "--unixsocket", home.root / "redis.sock", *DURABILITY_OPTIONS)
        for expected_id in (1, 2, 3):
            with run_external_redis(home.root, *options), redis.Redis.from_url(url) as server:
                assert client.submit(JOB).id == expected_id
                assert not server.exists("gridgate:torn")
                wait_until(lambda: not server.info("persistence")["aof_rewrite_in_progress"])
            if expected_id == 1:
                tear_aof(home.root)


def test_workers_refuse_a_redis_that_could_apply_a_torn_transaction():
    with Home() as home:
        url = f"unix://{home.root}/redis.sock"
        options = ("--port", 0, "--unixsocket", home.root / "redis.sock", *DURABILITY_OPTIONS)
        with run_external_redis(home.root, *options), redis.Redis.from_url(url) as server:
            server.execute_command("ACL", "SETUSER", "default", "-bgrewriteaof")
            with pytest.raises(InvalidInput, match="aof-load-truncated no"):
                check_server(Store(url, "gridgate"), allow_volatile=False)
            server.config_set("aof-load-truncated", "no")
            check_server(Store(url, "gridgate"), allow_volatile=False)


def test_at_maxmemory_workers_start_and_jobs_run_end_and_expire(make_cluster, marks):
    cluster = make_cluster({"monitoring": {"interval": 0.1}, "scheduler": {"reevaluate_interval": 0.1}})
    running, canceled = (cluster.submit(marks.wrap_command(marks.build_wait_command())) for _ in range(2))
    held = cluster.submit("echo released", hold_until=datetime.now(UTC) + timedelta(hours=1))
    marks.wait_for("start", 2)
    workers = (cluster.control, cluster.beat, cluster.node)
    for role in workers:
        role.kill()
    server = redis.Redis.from_url(cluster.url)
    server.delete(*server.keys("_kombu*"))
    free_memory = exhaust_memory(cluster.url)
    for role in workers:
        role.start()

    assert "out of memory" in cluster.run_cli("submit", "--", "true", code=1).stderr
    assert "redis-out-of-memory" in cluster.run_json("status", code=1)["problem_codes"]
    canceled.cancel()
    assert canceled.wait(30).state == "Canceled"
    marks.open_gate()
    held.hold(datetime.now(UTC) + timedelta(seconds=0.5))
    assert [job.state for job in cluster.client.wait([running, held], 30)] == ["Finished", "Finished"]
    assert [chunk.data for chunk in held.output()] == [b"released\n"]
    cluster.configure({"retention": {"ended_jobs": 0.1}})
    cluster.run_cli("reload", code=0)
    wait_until(lambda: not cluster.service.list_jobs())
    for role in workers:
        assert role.stop() == 0
        assert "maxmemory" not in role.read_logs()
    free_memory()
    assert cluster.submit("true").id == held.id + 1


def test_ticks_are_bounded_without_a_control_worker(make_cluster):
    cluster = make_cluster({"monitoring": {"interval": 0.01}}, nodes={}, controls=0)
    with redis.Redis.from_url(cluster.url) as server:
        wait_until(lambda: server.info("commandstats").get("cmdstat_lpush", {"calls": 0})["calls"] > 30)
        assert server.llen("gridgate.ticks") == MAX_QUEUED_TICKS


@contextmanager
def undo_by_restore(cluster):
    """Back up Redis before the `with` block. After it, kill the workers and restore the backup."""
    data, backup = cluster.home / "redis", cluster.root / "backup"
    cluster.redis.pause()
    shutil.copytree(data, backup)
    cluster.redis.resume()
    yield
    for role in cluster.roles:
        role.kill()
    shutil.rmtree(data)
    backup.rename(data)
    cluster.redis.start()
    cluster.wait_for_redis()


def test_a_restore_undoes_no_id_or_revocation_from_a_workers_home(make_cluster):
    cluster = make_cluster(nodes={}, beat=False)
    kept_token, revoked_token = (cluster.service.create_token(user) for user in ("kept", "revoked"))
    wait_until(lambda: RestoreRecord(cluster.home).read_last_job_id()[0])
    cluster.control.kill()
    with undo_by_restore(cluster):
        lost_id = cluster.submit("true").id
        cluster.service.revoke_token(revoked_token)
    assert cluster.service.authenticate(revoked_token) is None
    assert cluster.service.authenticate(kept_token)
    next_id = cluster.submit("true").id
    assert next_id > lost_id
    with pytest.raises(NotFound, match="restored"):
        cluster.service.show(lost_id)

    cluster.redis.restart()
    cluster.wait_for_redis()
    assert cluster.submit("true").id == next_id + 1


def test_a_restore_undoes_no_id_or_revocation_from_another_host(make_cluster, tmp_path, monkeypatch):
    """The only record is a node's, as when the control host was lost with Redis."""
    cluster = make_cluster(controls=0, beat=False)
    remote = Client(cluster.url, settings=Settings(home=tmp_path))
    token, record = remote.service.create_token("user1"), RestoreRecord(cluster.home)
    wait_until(lambda: record.read_last_job_id()[0])
    with undo_by_restore(cluster):
        remote.submit(JOB)
        remote.service.revoke_token(token)
        wait_until(lambda: record.read_last_job_id()[1] and record.read_revoked_hashes())
        cluster.node.kill()
        unrecorded_id = remote.submit(JOB).id

    with monkeypatch.context() as patch:
        patch.setattr("gridgate.store.restore_guard._CONFIRMATION_TIMEOUT_SECONDS", 0.1)
        with pytest.raises(Unavailable, match="backup"):
            remote.submit(JOB)
        with pytest.raises(Unavailable, match="backup"):
            remote.service.authenticate(token)
    monkeypatch.setattr("gridgate.store.restore_guard._CONFIRMATION_TIMEOUT_SECONDS", 45)
    cluster.node.start()
    assert remote.service.authenticate(token) is None
    assert remote.submit(JOB).id > unrecorded_id


def test_a_worker_without_a_record_confirms_when_no_other_does(make_cluster, monkeypatch):
    cluster = make_cluster(nodes={}, beat=False)
    wait_until(lambda: RestoreRecord(cluster.home).read_last_job_id()[0])
    cluster.control.kill()
    (cluster.home / "run" / "last-job-id").unlink()
    cluster.redis.restart()
    cluster.control.start()
    cluster.wait_for_redis()
    monkeypatch.setattr("gridgate.store.restore_guard._CONFIRMATION_TIMEOUT_SECONDS", 45)
    assert cluster.submit("true").id == 1
