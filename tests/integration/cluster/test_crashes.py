"""Crashes of each process and of Redis. The commands' marker lines show that nothing is lost or started twice."""

import os
import shutil
import signal
from contextlib import closing

import pytest
import redis
from celery import Celery

from gridgate import Client, Job, Task
from gridgate.errors import Unavailable
from gridgate.store.broker import build_broker_options
from gridgate.store.commands.cluster import NotifyStage
from gridgate.store.connection import Store
from tests.harness import wait_until
from tests.integration.cluster.helpers import (
    SHORT_INTERVALS,
    are_all_cores_free,
    get_subjob_states,
    read_output,
    wait_for_heartbeats,
    wait_for_reason,
    wait_for_subjob_states,
)
from tests.integration.cluster.proxy import RedisProxy

# A sitecustomize module that kills the control worker at crash point number CRASH_POINT. There is one crash point
# before and one after each store command that commits a decision.
CRASH_PATCH = """
import itertools, os, signal, sys

if "worker" in sys.orig_argv and "gridgate.tasks.control" in sys.orig_argv:
    from gridgate.store.commands.scheduling import CommitPlan
    from gridgate.store.connection import Store

    original_call = Store.execute_with_blobs
    crash_points = itertools.count()

    def reach_crash_point():
        if next(crash_points) >= int(os.environ["CRASH_POINT"]):
            os.kill(os.getpid(), signal.SIGKILL)

    def call_with_crash_points(self, command, blobs=()):
        is_commit = isinstance(command, CommitPlan) or getattr(command, "commit", None) is not None
        if is_commit:
            reach_crash_point()
        result = original_call(self, command, blobs)
        if is_commit:
            reach_crash_point()
        return result

    Store.execute_with_blobs = call_with_crash_points
"""
# A sitecustomize module that suspends the node worker just before it sends an assignment to the shim.
PAUSE_PATCH = """
import os, signal, sys

if "gridgate.tasks.node" in sys.orig_argv:
    from gridgate.shim.client import ShimClient
    from gridgate.shim.protocol import Assignment

    original_send = ShimClient.send

    def pause_and_send(self, messages):
        if any(isinstance(message, Assignment) for message in messages):
            open(os.environ["PAUSED_FILE"], "w").close()
            os.kill(os.getpid(), signal.SIGSTOP)
        original_send(self, messages)

    ShimClient.send = pause_and_send
"""


def build_logging_filter_config(marks):
    """Return the settings and files for a filter at both stages that appends `filter ARGUMENT_COUNT` to `marks`."""
    chains = {"filters": {"submission": ["f"], "activation": ["f"]}, "filter": {"f": {"program": ["f.sh"]}}}
    return SHORT_INTERVALS | chains, {"filters/f.sh": f"#!/bin/sh\n{marks.build_write_command('filter $#')}\n"}


def test_job_runs_once_when_control_workers_crash_around_each_commit(make_cluster, marks):
    cluster = make_cluster(*build_logging_filter_config(marks), controls=0)
    patch_directory = cluster.write("patch/sitecustomize.py", CRASH_PATCH).parent
    job = cluster.submit(marks.build_write_command("ran"))
    # For each of the three commits, one worker is killed just before it, and the next worker just after it.
    for crash_point in (0, 1) * 3:
        worker = cluster.add_control({"PYTHONPATH": str(patch_directory), "CRASH_POINT": str(crash_point)})
        assert worker.wait() == -signal.SIGKILL
    cluster.add_control()
    assert (job.wait(30).state, marks.count("ran")) == ("Finished", 1)


def test_stale_verdict_of_a_paused_control_worker_is_reverted(make_cluster, marks):
    script = (
        f"#!/bin/sh\n{marks.build_write_command('evaluated')}\n"
        f"[ $(wc -l < {marks.path}) = 1 ] || exit 3\n{marks.build_wait_command()}\n"
    )
    settings = {"filters": {"activation": ["f"]}, "filter": {"f": {"program": ["f.sh"], "revert": ["r.sh"]}}}
    cluster = make_cluster(
        SHORT_INTERVALS | settings,
        {"filters/f.sh": script, "filters/r.sh": f"#!/bin/sh\n{marks.build_write_command('revert')}\n"},
    )
    job = cluster.submit(marks.build_write_command("ran"))
    marks.wait_for("evaluated")
    cluster.control.pause()
    cluster.add_control()
    wait_for_reason(job, "filter-hold")
    marks.open_gate()
    cluster.control.resume()
    marks.wait_for("revert", 2)
    assert (job.show().state, marks.count("ran")) == ("Queued", 0)


def test_submit_with_a_lost_reply_creates_one_job(make_cluster, marks):
    cluster = make_cluster(*build_logging_filter_config(marks))
    with closing(RedisProxy(cluster)) as proxy:
        client = Client(proxy.url, settings=cluster.client.settings)
        client.submit(Job(tasks=[Task("true")])).wait(30)
        proxy.drop_reply_to = b"lost reply"
        job = client.submit(Job(name="lost reply", tasks=[Task(marks.build_write_command("ran"))]))
        job.wait(30)
    assert proxy.drop_reply_to is None
    assert (len(cluster.service.list_jobs()), marks.count("filter 1"), marks.count("ran")) == (2, 2, 1)


def test_duplicate_celery_messages_have_no_effect(cluster, marks):
    job = cluster.submit(marks.wrap_command(marks.build_wait_command()))
    marks.wait_for("start")
    server = redis.Redis.from_url(cluster.url)
    for role in (cluster.control, cluster.node):
        role.pause()
    store = Store(cluster.url, "gridgate")
    for stage in ("submit", "schedule", "activate"):
        store.execute(NotifyStage(stage))
    with Celery(broker=build_broker_options(cluster.url)[0], set_as_current=False) as producer:
        producer.send_task("gridgate.execute", queue="gridgate.node.node1")
    for queue in ("gridgate.control", "gridgate.node.node1"):
        for message in server.lrange(queue, 0, -1) * 5:
            server.lpush(queue, message)
    for role in (cluster.control, cluster.node):
        role.resume()
    wait_until(lambda: not server.exists("gridgate.control", "gridgate.node.node1"))
    marks.open_gate()
    assert (job.wait(30).state, marks.read_lines()) == ("Finished", ["start", "end"])


def test_restart_of_redis_control_and_beat_starts_no_extra_subjobs(make_cluster, marks):
    licenses = {"python": "licenses", "options": {"tokens": {"solver": 2}}}
    cluster = make_cluster(
        SHORT_INTERVALS | {"filters": {"activation": ["licenses"]}, "filter": {"licenses": licenses}}, nodes={"n": 3}
    )
    jobs = [
        cluster.submit(marks.wrap_command(marks.build_wait_command()), licenses=requested_licenses)
        for requested_licenses in [{"solver": 1}] * 4 + [{}] * 2
    ]
    marks.wait_for("start", 3)
    cluster.node.pause()
    for role in (cluster.redis, cluster.control, cluster.beat):
        role.restart()
    cluster.wait_for_redis()
    assert cluster.submit("true").admitted().state in ("Queued", "Submitted")
    cluster.node.resume()
    wait_for_heartbeats(cluster)
    assert marks.count("start") == 3
    marks.open_gate()
    assert {job.state for job in cluster.client.wait(jobs, 60)} == {"Finished"}
    assert cluster.submit("true", licenses={"solver": 2}, min_units=3).wait(30).state == "Finished"
    assert marks.count("start") == 6 and are_all_cores_free(cluster)


def test_redis_crash_loses_no_results_of_a_sweep_or_a_long_subjob(cluster, celery_setup, marks):
    long_job = cluster.submit(marks.wrap_command(f"{marks.build_wait_command()}; exit 7"))
    marks.wait_for("start")
    sweep = cluster.submit(marks.build_write_command("i {}"), sweep=range(3000))
    for line_count in (300, 1200):
        marks.wait_for("i", line_count)
        celery_setup.broker.kill()
        cluster.redis.start()
    assert sweep.wait(60).subjobs == {"NORMAL": 3000}
    assert cluster.submit("true").wait(30).state == "Finished"
    marks.open_gate()
    long_job.wait(30)
    assert (long_job.subjobs()[0].exit_code, marks.count("start")) == (7, 1)
    assert marks.count("i") == len(set(marks.read_lines())) - 2 == 3000


@pytest.mark.parametrize("stop_method", ["stop", "kill"])
def test_restarted_node_worker_adopts_the_running_subjob(cluster, marks, stop_method):
    job = cluster.submit(marks.wrap_command(f"echo before; {marks.build_wait_command()}; echo after; exit 7"))
    wait_until(lambda: list(job.output()))
    getattr(cluster.node, stop_method)()
    cluster.node.start()
    assert cluster.submit("true").wait(30).state == "Finished"
    assert get_subjob_states(job) == ["RUNNING"]
    marks.open_gate()
    job.wait(30)
    assert (job.subjobs()[0].exit_code, marks.read_lines()) == (7, ["start", "end"])
    assert read_output(job) == "before\nafter\n"


def test_superseded_node_worker_does_not_launch_its_pending_assignment(make_cluster, marks):
    cluster = make_cluster(nodes={})
    paused_file = cluster.work / "paused"
    patch_directory = cluster.write("patch/sitecustomize.py", PAUSE_PATCH).parent
    old_worker = cluster.add_node("n", env={"PYTHONPATH": str(patch_directory), "PAUSED_FILE": str(paused_file)})
    job = cluster.submit(marks.wrap_command(marks.build_wait_command()))
    wait_until(paused_file.exists)
    cluster.add_node("n")
    marks.wait_for("start")
    old_worker.resume()
    old_worker.wait()
    marks.open_gate()
    assert (job.wait(30).state, marks.read_lines()) == ("Finished", ["start", "end"])


def test_finished_subjobs_do_not_run_again_after_redis_is_restored_from_a_backup(make_cluster, marks):
    cluster = make_cluster(SHORT_INTERVALS, nodes={"a": 1, "b": 1})
    data, backup = cluster.home / "redis", cluster.root / "backup"
    started = cluster.submit(
        f"{marks.build_write_command('i {}')}; [ {{}} -ge 2 ] || {{ {marks.build_wait_command('one')}; }}",
        sweep=range(300),
    )
    queued = cluster.submit(
        f"{marks.build_write_command('i q{}')}; [ {{}} != 4 ] || {{ {marks.build_wait_command('two')}; }}",
        sweep=range(5),
    )
    marks.wait_for("i", 2)
    wait_for_reason(queued, "resources")
    cluster.redis.pause()
    shutil.copytree(data, backup)
    cluster.redis.resume()
    marks.open_gate("one")
    marks.wait_for("i", 305)
    lost = cluster.submit("true")
    lost.wait(30)

    cluster.redis.kill()
    shutil.rmtree(data)
    backup.rename(data)
    cluster.redis.start()
    cluster.wait_for_redis()
    wait_until(lambda: "gridgate recover" in cluster.run_cli("status").stdout)
    wait_for_heartbeats(cluster)
    assert marks.count("i") == 305
    cluster.run_cli("recover", code=0)
    marks.open_gate("two")
    assert [job.subjobs for job in cluster.client.wait([started, queued], 60)] == [{"NORMAL": 300}, {"NORMAL": 5}]
    assert marks.count("i") == len(set(marks.read_lines())) == 305
    later = cluster.submit("true")
    assert later.id > lost.id and later.wait(30).state == "Finished"


def test_node_accepts_no_assignments_from_an_empty_redis_until_recover(cluster, marks):
    cluster.submit("true").wait(30)
    redis.Redis.from_url(cluster.url).flushall()
    wait_until(lambda: [node for node in cluster.service.nodes() if "recover" in (node.reason or "")])
    job = cluster.submit(marks.build_write_command("ran"))
    assert job.admitted().state == "Queued" and marks.read_lines() == []
    cluster.run_cli("recover", code=0)
    assert job.wait(30).state == "Finished"


def test_redis_out_of_memory_rejects_submissions_and_stores_results(cluster, marks):
    job = cluster.submit(marks.wrap_command(marks.build_wait_command(), "{}"), sweep=range(8))
    marks.wait_for("start", 4)
    server = redis.Redis.from_url(cluster.url)
    server.config_set("maxmemory", 1)
    with pytest.raises(Unavailable, match="memory"):
        cluster.submit("true")
    marks.open_gate()
    assert job.wait(30).subjobs == {"NORMAL": 8}
    server.config_set("maxmemory", 0)
    assert cluster.submit("true").wait(30).id == job.id + 1


@pytest.mark.skipif(os.geteuid() != 0, reason="mounts a small file system")
def test_node_with_a_full_spool_is_drained_and_loses_no_subjobs(make_cluster, marks):
    cluster = make_cluster(SHORT_INTERVALS, nodes={"good": 1})
    spool = cluster.get_spool_path("full")
    spool.mkdir(parents=True, mode=0o700)
    mount_prefix = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs -o size=256k,mode=700 spool {spool} && exec "$@"',
        "-",
    ]
    if os.system(f"unshare --mount mount -t tmpfs spool {spool}"):
        pytest.skip("cannot mount here")
    node = cluster.add_node("full", 4, prefix=mount_prefix)
    filler = f"/proc/{node.pid}/root{spool}/filler"
    with pytest.raises(OSError, match="No space"), open(filler, "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    jobs = [cluster.submit(marks.build_write_command(f"ran {number}")) for number in range(60)]
    assert {job.state for job in cluster.client.wait(jobs, 60)} == {"Finished"}
    assert marks.count("ran") == len(set(marks.read_lines())) == 60
    full_node = next(node for node in cluster.run_json("nodes") if node["name"] == "full")
    assert full_node["state"] == "draining" and "space" in full_node["reason"]
    os.unlink(filler)
    wait_until(lambda: {node.state for node in cluster.service.nodes()} == {"online"})


def test_ended_jobs_expire_with_their_keys_and_output(make_cluster):
    cluster = make_cluster(SHORT_INTERVALS | {"retention": {"ended_jobs": 1}})
    job = cluster.submit("echo {}", sweep=range(3), key="k")
    server = redis.Redis.from_url(cluster.url)
    assert server.keys("gridgate:job*")
    wait_for_subjob_states(job, *["NORMAL"] * 3)
    wait_until(lambda: not server.keys("gridgate:job*"))
    assert cluster.submit("true", key="k").id == job.id + 1
