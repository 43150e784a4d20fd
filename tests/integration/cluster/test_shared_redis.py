"""A cluster on a Redis that it does not own: with an ACL user, other clients, and temporary refusals."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import redis
from celery import Celery
from redis.connection import DefaultParser

from gridgate import Client, Job, Task
from gridgate.errors import Unavailable
from gridgate.store import connection
from gridgate.store.names import Names
from gridgate.store.outages import classify_error
from gridgate.store.permissions import build_acl_rules
from tests.harness import Cluster, Home, wait_until
from tests.integration.cluster.external_redis import DURABILITY_OPTIONS, run_external_redis

NAMES = Names("gridgate")


def read_documented_acl_rules():
    page = (Path(__file__).parents[3] / "docs" / "several-hosts.md").read_text()
    return re.search(r"^user gridgate on >PASSWORD (.*)$", page, re.MULTILINE)[1]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The connection of the server's administrator."""
    directory = tmp_path_factory.mktemp("redis")
    options = ("--port", 0, "--unixsocket", directory / "socket", "--enable-debug-command", "local")
    with (
        run_external_redis(directory, *DURABILITY_OPTIONS, *options),
        redis.Redis(unix_socket_path=str(directory / "socket"), retry=None, socket_timeout=60) as server,
    ):
        yield server


def create_user(server, name, *extra_rules):
    """Create a user with the documented rules and `extra_rules`, and return its URL."""
    server.execute_command("ACL SETUSER", name, "reset", "on", ">word", *read_documented_acl_rules().split())
    server.execute_command("ACL SETUSER", name, *extra_rules)
    return f"unix://{name}:word@{server.get_connection_kwargs()['path']}"


@pytest.fixture(scope="module")
def cluster(server):
    with Cluster(url=create_user(server, "gridgate")) as cluster:
        yield cluster


@pytest.fixture
def running_job(server, cluster, marks):
    """After the test this job and a new one must finish, with no role restarted and no request denied."""
    job = cluster.submit(marks.wrap_command(marks.build_wait_command()))
    marks.wait_for("start")
    yield job
    marks.open_gate()
    assert [each.wait(30).state for each in (job, cluster.submit("true"))] == ["Finished", "Finished"]
    assert marks.read_lines() == ["start", "end"]
    wait_until(lambda: not cluster.service.status().problems)
    assert all(role.alive for role in cluster.roles)
    assert [entry for entry in server.acl_log() if entry["username"] == "gridgate"] == []


def test_documented_acl_rules_are_those_of_the_error_message():
    assert read_documented_acl_rules() == build_acl_rules(NAMES)


@pytest.mark.parametrize("rule", ["resetchannels", "-zadd", "-info", "-fcall", "resetkeys"])
def test_submission_with_a_missing_right_writes_nothing(server, rule):
    service = Client(f"{create_user(server, 'limited', rule)}?db=1").service
    with pytest.raises(Unavailable, match=r"ACL SETUSER: ~gridgate.* &/1\.gridgate") as error:
        service.submit([Job(tasks=[Task("true")])], [None])
    assert error.value.code == "redis-permission-denied"
    assert "db1" not in server.info("keyspace")


def test_read_with_a_missing_right_names_it(server):
    with pytest.raises(Unavailable, match="denies gridgate's user TIME"):
        Client(create_user(server, "limited", "-time")).service.nodes()


@pytest.mark.parametrize(("role", "command"), [("control", "INFO"), ("node", "BRPOP")])
def test_worker_with_a_missing_right_exits(server, role, command):
    with Home({"redis": {"allow_volatile": True}}) as home:
        url = create_user(server, "limited", f"-{command}")
        stderr = home.run_cli("serve", role, env={"GRIDGATE_REDIS_URL": url}, code=1).stderr
    assert f"denies gridgate's user {command}" in stderr and "Traceback" not in stderr


@contextmanager
def set_config(server, **changes):
    changes = {name.replace("_", "-"): value for name, value in changes.items()}
    previous = server.config_get(*changes)
    for name, value in changes.items():
        server.config_set(name, value)
    try:
        yield
    finally:
        for name, value in previous.items():
            server.config_set(name, value)


@contextmanager
def become_replica(server, **config):
    with socket.socket() as primary, set_config(server, **config):
        primary.bind(("127.0.0.1", 0))
        server.replicaof(*primary.getsockname())
        try:
            yield
        finally:
            server.replicaof("NO", "ONE")


@contextmanager
def fail_snapshots(server):
    snapshot_path = Path(server.config_get("dir")["dir"], "dump.rdb")
    snapshot_path.unlink(missing_ok=True)
    snapshot_path.mkdir()
    with set_config(server, save="3600 1"):
        server.bgsave()
        yield
    snapshot_path.rmdir()


@contextmanager
def run_endless_script(server):
    with set_config(server, busy_reply_threshold=200), ThreadPoolExecutor() as executor:
        executor.submit(server.eval, "while true do end", 0)
        try:
            yield
        finally:
            server.script_kill()


@contextmanager
def reload_slowly(server):
    server.mset({f"other:{index}": str(list(range(index, index + 500))) for index in range(400)})
    with (
        ThreadPoolExecutor() as executor,
        set_config(server, loading_process_events_interval_bytes=1024),
        set_config(server, key_load_delay=100_000),
    ):
        executor.submit(server.execute_command, "DEBUG RELOAD")
        yield


@contextmanager
def limit_clients(server):
    with set_config(server, maxclients=1):
        server.client_kill_filter(user="gridgate")
        yield


OUTAGES = {
    "redis-loading": reload_slowly,
    "redis-busy": run_endless_script,
    "redis-cannot-persist": fail_snapshots,
    "redis-read-only": lambda server: become_replica(server, replica_serve_stale_data="yes"),
    "redis-primary-down": lambda server: become_replica(server, replica_serve_stale_data="no"),
    "redis-no-replicas": lambda server: set_config(server, min_replicas_to_write=1),
    "redis-max-clients": limit_clients,
}


def read_problem_codes(cluster):
    try:
        return cluster.service.status().problem_codes
    except Unavailable as error:
        return [error.code]


@pytest.mark.usefixtures("running_job")
@pytest.mark.parametrize("code", OUTAGES)
def test_refusal_is_named_and_ridden_out(server, cluster, code, monkeypatch):
    # A replica refuses a write as such, whether or not it has lost its primary.
    write_code = "redis-read-only" if code == "redis-primary-down" else code
    with ThreadPoolExecutor() as executor, OUTAGES[code](server):
        with monkeypatch.context() as patch:
            patch.setattr(connection, "_PRODUCER_REFUSAL_RETRY_SECONDS", 0)
            wait_until(lambda: code in read_problem_codes(cluster))
            with pytest.raises(Unavailable, match=write_code) as error:
                cluster.submit("true")
        submission = executor.submit(cluster.submit, "true")
        wait_until(lambda: all(f"code={write_code}" in role.read_logs() for role in (cluster.control, cluster.node)))
    assert error.value.code == write_code
    assert submission.result().wait(30).state == "Finished"


@pytest.mark.usefixtures("running_job")
def test_workers_wait_for_memory_to_load_their_functions_again(server, cluster):
    with set_config(server, maxmemory=1):
        assert "redis-out-of-memory" in cluster.run_json("status", code=1)["problem_codes"]
        server.function_flush()
        wait_until(lambda: "code=redis-out-of-memory" in cluster.node.read_logs())


@pytest.mark.parametrize(
    ("reply", "expected_code"),
    [("TRYAGAIN any text", "redis-try-again"), ("CLUSTERDOWN any text", "redis-try-again"), ("BUSYKEY exists", None)],
)
def test_reply_is_classified_by_its_code(reply, expected_code):
    outage = classify_error(DefaultParser.parse_error(reply))
    assert (outage and outage.code) == expected_code


@pytest.mark.usefixtures("running_job")
def test_flushed_code_and_killed_connections_fail_no_job(server, cluster, marks):
    job = cluster.submit(f"echo {{}} >> {marks.path}.sweep", sweep=range(300))

    def disturb_until_ended():
        server.function_flush()
        server.script_flush()
        server.client_kill_filter(user="gridgate")
        return job.show().state.ended

    wait_until(disturb_until_ended, interval=0.2)
    assert job.show().subjobs == {"NORMAL": 300}
    assert sorted(map(int, Path(f"{marks.path}.sweep").read_text().split())) == list(range(300))


@pytest.mark.usefixtures("running_job")
def test_stray_messages_are_discarded(server, cluster):
    envelope = {"body": "[]", "content-type": "application/json", "properties": {"delivery_tag": "tag"}}
    envelopes = [envelope, envelope | {"headers": {"task": "unknown"}}, envelope | {"headers": {"task": []}}]
    messages = [b"", b"\xff", b"text", b"1", b"{}", *map(json.dumps, envelopes)]
    queues = [NAMES.control_queue, NAMES.tick_queue, NAMES.get_node_queue("node1")]
    channels = [NAMES.get_stage_channel("submit"), NAMES.get_node_channel("node1"), "/0.gridgate.remote.pidbox"]
    for message in messages:
        for queue in queues:
            server.lpush(queue, message)
        for channel in channels:
            server.publish(channel, message)
    wait_until(lambda: not any(map(server.llen, queues)))
    assert all("Discarded an invalid message" in role.read_logs() for role in (cluster.control, cluster.node))


@pytest.mark.usefixtures("running_job")
def test_broadcasts_reach_only_the_workers_of_their_own_app_and_database(server, cluster):
    def create_app(database=0, **config):
        url = f"redis+socket://{server.get_connection_kwargs()['path']}?virtual_host={database}"
        return Celery(broker=url, set_as_current=False, changes=config)

    for other_app in (create_app(), create_app(2, control_exchange="gridgate.remote")):
        with other_app:
            other_app.control.shutdown()
    with create_app(control_exchange="gridgate.remote") as own_app:
        wait_until(lambda: len(own_app.control.ping(limit=2)) == 2)


def test_subscriber_to_all_channels_does_not_replace_the_celery_message(server):
    with Home({"redis": {"prefix": "observed"}}) as home, server.pubsub() as observer:
        observer.psubscribe("*")
        observer.get_message(timeout=30)
        url = f"unix://{server.get_connection_kwargs()['path']}"
        home.run_cli("submit", "--", "true", env={"GRIDGATE_REDIS_URL": url})
    assert server.llen("observed.control") == 1


def test_cluster_in_another_database_is_independent(server, cluster, running_job):
    with Cluster(url=f"unix://{server.get_connection_kwargs()['path']}?db=3") as other_cluster:
        job = other_cluster.submit("true").wait(30)
        assert (job.id, job.state) == (1, "Finished")
    assert running_job.show().state == "Running" and cluster.service.status().control_workers == 1
