"""Unresponsive nodes, killed shims, interrupted steps, and `recover`."""

import shutil
from contextlib import closing

import pytest

from gridgate import Job, Task
from gridgate.model.job import TaskType
from tests.harness import wait_until
from tests.integration.cluster.helpers import (
    SHORT_INTERVALS,
    are_all_cores_free,
    crash_host,
    get_subjob_states,
    wait_for_heartbeats,
    wait_for_subjob_states,
)
from tests.integration.cluster.proxy import RedisProxy


def build_monitoring_settings(**values):
    return SHORT_INTERVALS | {"monitoring": {"interval": 0.2, "count": 2, "node_timeout": 2.5, **values}}


def build_hang_once_command(marks, label="work"):
    """Return a command that appends `label` to `marks`, and blocks forever in its first attempt."""
    return (
        f"{marks.build_write_command(label)}; [ $CCP_RETRY_COUNT != 0 ] || {{ {marks.build_wait_command('never')}; }}"
    )


def test_subjob_is_unknown_during_a_partition_and_gets_its_result_afterwards(make_cluster, marks):
    cluster = make_cluster(build_monitoring_settings(give_up_after=1), nodes={})
    with closing(RedisProxy(cluster)) as proxy:
        cluster.add_node("partitioned", 1, url=proxy.url)
        task = Task(
            marks.wrap_command(f"[ {{}} != 0 ] || {{ {marks.build_wait_command()}; }}", "{}"),
            sweep=range(3),
            rerunnable=True,
        )
        job = cluster.client.submit(Job(tasks=[task], tolerated_failures=3))
        marks.wait_for("start 0")
        proxy.start_partition()
        cluster.add_node("connected", 1, wait=False)
        assert (job.wait(45).state, get_subjob_states(job)) == ("Failed", ["UNKNOWN", "NORMAL", "NORMAL"])
        cluster.run_cli("rerun", job.id, code=90)
        marks.open_gate()
        marks.wait_for("end 0")
        proxy.end_partition()
        wait_until(lambda: job.show().state == "Finished")
    assert (get_subjob_states(job), marks.count("start")) == (["NORMAL"] * 3, 3)


def test_running_subjob_regains_its_allocation_when_its_node_reconnects(make_cluster, marks):
    cluster = make_cluster(build_monitoring_settings(), nodes={"n": 1})
    job = cluster.submit(marks.wrap_command(marks.build_wait_command()))
    marks.wait_for("start")
    cluster.node.kill()
    wait_for_subjob_states(job, "UNKNOWN")
    other = cluster.submit(marks.build_write_command("other"))
    cluster.node.start()
    wait_for_subjob_states(job, "RUNNING")
    assert cluster.service.recover(job.id) == 0
    wait_for_heartbeats(cluster)
    marks.open_gate()
    cluster.client.wait([job, other], 30)
    assert marks.read_lines() == ["start", "end", "other"] and are_all_cores_free(cluster)


def test_redis_outage_does_not_count_toward_node_timeout(make_cluster, marks):
    cluster = make_cluster(build_monitoring_settings(node_timeout=4), nodes={"n": 1})
    job = cluster.submit(marks.wrap_command("sleep 5"))
    marks.wait_for("start")
    cluster.redis.kill()
    marks.wait_for("end")
    cluster.redis.start()
    assert job.wait(30).state == "Finished"
    assert "lost" not in {event.kind for event in job.history()}


def test_commands_survive_their_shim_and_reaper_and_are_cleared_only_after_exiting(cluster, marks):
    job = cluster.client.submit(Job(tasks=[Task(marks.wrap_command(marks.build_wait_command()), rerunnable=True)]))
    marks.wait_for("start")
    shim = cluster.find_shim()
    shim.parent().kill()
    shim.kill()
    assert cluster.submit("true").wait(30).state == "Finished"
    assert (get_subjob_states(job), marks.read_lines()) == (["RUNNING"], ["start"])
    marks.open_gate()
    assert (job.wait(30).state, marks.read_lines()) == ("Finished", ["start", "end", "start", "end"])


@pytest.mark.parametrize(
    ("policy", "spool_lost", "expected_state", "cleared"),
    [
        ("proven", False, "UNKNOWN", True),
        ("always", False, "UNKNOWN", True),
        ("never", False, "RUNNING", False),
        ("proven", True, "UNKNOWN", False),
        ("always", True, "UNKNOWN", True),
    ],
)
def test_node_failure_rerun_decides_the_subjob_state_after_a_host_crash(
    make_cluster, marks, policy, spool_lost, expected_state, cleared
):
    # With a new spool, the node gets its name back only after the timeout.
    settings = build_monitoring_settings(node_failure_rerun=policy, node_timeout=2.5 if spool_lost else 60)
    cluster = make_cluster(settings, nodes={"n": 1})
    tasks = [
        Task(marks.build_write_command("ended")),
        Task(build_hang_once_command(marks)),
        Task(marks.build_write_command("waited")),
    ]
    job = cluster.client.submit(Job(tasks=tasks))
    marks.wait_for("work")
    crash_host(cluster)
    if spool_lost:
        shutil.rmtree(cluster.get_spool_path())
    cluster.node.start()
    wait_for_subjob_states(job, "NORMAL", expected_state, "NORMAL")
    assert job.subjobs()[1].cleared == cleared
    if not cleared:
        cluster.run_cli("rerun", job.id, code=90)
        cluster.run_cli("recover", job.id, "--wait", code=0)
    assert (job.wait(30).state, marks.count("work")) == ("Failed", 1)
    cluster.run_cli("rerun", job.id, code=0)
    assert marks.read_lines() == ["ended", "work", "waited", "work"]


def test_late_result_after_recover_updates_only_its_own_attempt(make_cluster, marks):
    cluster = make_cluster(build_monitoring_settings(), nodes={"a": 2})
    command = f"[ $CCP_RETRY_COUNT = 1 ] && exit 0; {marks.wrap_command(marks.build_wait_command() + '; exit 5')}"
    rerun_job, corrected_job = cluster.submit(command), cluster.submit(command)
    marks.wait_for("start", 2)
    cluster.node.kill()
    cluster.add_node("b", 1)
    wait_for_subjob_states(rerun_job, "UNKNOWN")
    for job in (rerun_job, corrected_job):
        cluster.run_cli("recover", job.id, code=0)
    cluster.run_cli("rerun", rerun_job.id, code=0)
    marks.open_gate()
    marks.wait_for("end", 2)
    cluster.node.start()
    wait_for_subjob_states(corrected_job, "ERROR")
    assert [(subjob.state, subjob.attempt, subjob.node) for subjob in rerun_job.subjobs()] == [("NORMAL", 2, "b")]


def test_rerunnable_subjob_restarts_at_most_three_times_and_a_non_rerunnable_one_never(cluster, marks):
    block_forever = marks.build_wait_command("never")
    tasks = [
        Task(f"{marks.build_write_command('rerunnable')}; {block_forever}", rerunnable=True),
        Task(f"{marks.build_write_command('once')}; {block_forever}", rerunnable=False),
    ]
    job = cluster.client.submit(Job(tasks=tasks))
    marks.wait_for("once")
    for start_count in (1, 2, 3, 4):
        marks.wait_for("rerunnable", start_count)
        crash_host(cluster)
        cluster.node.start()
    assert (job.wait(30).subjobs, marks.count("rerunnable"), marks.count("once")) == ({"UNKNOWN": 2}, 4, 1)
    assert job.rerun(dry_run=True).subjobs == 1


@pytest.mark.parametrize(
    ("policy", "step", "expected_order"),
    [
        ("proven", TaskType.START_STEP, ["step", "step", "work"]),
        ("proven", TaskType.END_STEP, ["work", "step", "step"]),
        ("never", TaskType.START_STEP, ["step", "step", "work"]),
        ("always", TaskType.START_STEP, ["step", "step", "work"]),
    ],
)
def test_interrupted_step_has_exit_code_113_and_runs_again(make_cluster, marks, policy, step, expected_order):
    cluster = make_cluster(build_monitoring_settings(forced_rerun=policy), nodes={"a": 1})
    job = cluster.client.submit(
        Job(tasks=[Task(build_hang_once_command(marks, "step"), type=step), Task(marks.build_write_command("work"))])
    )
    marks.wait_for("step")
    crash_host(cluster)
    if policy == "always":
        cluster.add_node("b", 1)
    else:
        cluster.node.start()
    wait_until(lambda: job.subjobs()[0].exit_code == 113)
    if policy == "proven":
        job.wait(30)
    elif policy == "never":
        cluster.wait_ready()
        cluster.run_cli("rerun", job.id, code=90)
        cluster.run_cli("recover", job.id, code=0)
    cluster.run_cli("rerun", job.id, code=0)
    assert marks.read_lines() == expected_order
