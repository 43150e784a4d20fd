"""Scheduling on real workers."""

from contextlib import suppress

import pytest

from gridgate import Job, Task
from gridgate.errors import Conflict
from gridgate.model.job import Dialect, TaskType, Unit
from tests.harness import Cluster, wait_until
from tests.integration.cluster.helpers import SHORT_INTERVALS, are_all_cores_free, get_subjob_states, wait_for_reason


@pytest.fixture(scope="module")
def two_nodes():
    with Cluster(SHORT_INTERVALS, nodes={}) as cluster:
        for name, env in {"a": {"GRIDGATE_NODE_GPUS": "2", "GRIDGATE_NODE_SOCKETS": "2"}, "b": {}}.items():
            cluster.add_node(name, 4, env={"GRIDGATE_NODE_GROUPS": f"all,group-{name}", **env}, wait=False)
        cluster.wait_ready()
        yield cluster


@pytest.fixture
def cluster(two_nodes):
    yield two_nodes
    while active_jobs := two_nodes.service.list_jobs(["Submitted", "Queued", "Running"], limit=500):
        for job in active_jobs:
            with suppress(Conflict):
                two_nodes.service.cancel(job.id)
    wait_until(lambda: are_all_cores_free(two_nodes))


def test_jobs_start_by_priority_and_then_by_submission_order(cluster, marks):
    cluster.submit(marks.wrap_command(marks.build_wait_command(), "first"), min_units=8)
    marks.wait_for("start")
    jobs = [
        cluster.submit(marks.build_write_command(name), priority=priority, min_units=8)
        for name, priority in zip("cabd", (2000, 3000, 3000, 1), strict=True)
    ]
    jobs[-1].admitted()
    marks.open_gate()
    cluster.client.wait(jobs, 30)
    assert marks.read_lines()[2:] == list("abcd")


def test_large_sweep_is_preempted_by_a_higher_priority_and_regains_its_cores(cluster, marks):
    sweep = cluster.submit("sleep 0.05", sweep=range(1_000_000))
    wait_until(lambda: sweep.show().cores == 8)
    urgent = cluster.submit(marks.wrap_command(marks.build_wait_command()), priority=3000, min_units=8)
    marks.wait_for("start")
    assert (sweep.show().cores, sweep.show().state) == (0, "Running")
    marks.open_gate()
    urgent.wait(30)
    wait_until(lambda: sweep.show().cores == 8)
    assert "CANCEL" not in sweep.show().subjobs


def test_wide_job_is_not_starved_by_a_stream_of_narrow_ones(cluster, marks):
    def submit_narrow_jobs(count):
        return cluster.client.submit_many(
            [Job(tasks=[Task(f"{marks.build_write_command('narrow')}; sleep 0.1")])] * count
        )

    submit_narrow_jobs(8)
    wide = cluster.submit(marks.build_write_command("wide"), min_units=8)
    submit_narrow_jobs(40)
    wide.wait(30)
    assert marks.read_lines().index("wide") == 8


def test_jobs_for_an_idle_node_group_do_not_wait_behind_jobs_for_a_full_one(cluster, marks):
    cluster.client.submit_many([Job(node_groups=["group-a"], tasks=[Task(marks.build_wait_command("never"))])] * 1000)
    later_jobs = cluster.client.submit_many([Job(node_groups=["group-b"], tasks=[Task("true")])] * 100)
    assert {job.state for job in cluster.client.wait(later_jobs, 60)} == {"Finished"}


def test_backfill_starts_only_jobs_that_cannot_delay_the_first_blocked_job(cluster, marks):
    cluster.submit(marks.wrap_command(marks.build_wait_command(), "running"), min_units=6, runtime=600)
    marks.wait_for("start")
    wide = cluster.submit(marks.build_write_command("wide"), min_units=8, runtime=600)
    long = cluster.submit(marks.build_write_command("long"), runtime=6000)
    short = cluster.submit(marks.build_write_command("short"), runtime=60)
    short.wait(30)
    assert long.show().state == "Queued"
    (cause, *_) = cluster.run_json("why", wide.id)
    assert (cause["asked"], cause["free"]) == (8, 2) and cause["expected_start"]
    marks.open_gate()
    long.wait(30)
    assert marks.read_lines() == ["start running", "short", "end running", "wide", "long"]


def test_each_gpu_is_allocated_to_one_subjob_at_a_time(cluster, marks):
    job = cluster.submit(
        f"{marks.build_write_command('gpu $CUDA_VISIBLE_DEVICES')}; {marks.build_wait_command()}",
        sweep=range(3),
        unit=Unit.GPU,
    )
    marks.wait_for("gpu", 2)
    assert (sorted(marks.read_lines()), job.show().cores) == (["gpu 0", "gpu 1"], 2)
    marks.open_gate()
    job.wait(30)
    assert {subjob.node for subjob in job.subjobs()} == {"a"}


@pytest.mark.parametrize(
    ("job_fields", "units", "expected_nodes"),
    [
        ({"unit": Unit.NODE}, 2, {"2 a 4 b 4", "2 b 4 a 4"}),
        ({"dialect": Dialect.HPC_PACK}, 8, {"2 a 4 b 4", "2 b 4 a 4"}),
        ({"unit": Unit.SOCKET, "requested_nodes": ["a"]}, 1, {"1 a 2"}),
    ],
)
def test_unit_type_determines_the_allocation_across_nodes(cluster, marks, job_fields, units, expected_nodes):
    task = Task(marks.build_write_command("$CCP_NODES"), min_units=units, sweep=range(2))
    assert cluster.client.submit(Job(tasks=[task], **job_fields)).wait(30).state == "Finished"
    assert len(marks.read_lines()) == 2 and set(marks.read_lines()) <= expected_nodes


def test_exclusive_job_does_not_share_its_node(cluster, marks):
    cluster.submit(marks.wrap_command(marks.build_wait_command()), exclusive=True, requested_nodes=["b"])
    marks.wait_for("start")
    other = cluster.submit(marks.build_write_command("other"), requested_nodes=["b"])
    wait_for_reason(other, "resources")
    marks.open_gate()
    other.wait(30)
    assert marks.read_lines() == ["start", "end", "other"]


def test_job_that_fits_no_node_reports_it_and_blocks_no_other_job(cluster):
    wait_for_reason(cluster.client.submit(Job(tasks=[Task("true", min_units=5)])), "no-node-fits")
    assert cluster.submit("true", min_units=8).wait(30).state == "Finished"


def test_prolog_and_epilog_run_around_subjobs_and_a_failed_prolog_excludes_its_node(cluster, marks):
    node = "$(echo $CCP_NODES | cut -d' ' -f2)"
    tasks = [
        Task(f"{marks.build_write_command(f'prep {node}')}; [ {node} = a ]", type=TaskType.NODE_PREP),
        Task(f"{marks.build_write_command(f'work {node}')}; sleep 0.05", sweep=range(8)),
        Task(marks.build_write_command(f"release {node}"), type=TaskType.NODE_RELEASE),
    ]
    job = cluster.client.submit(Job(tasks=tasks))
    assert (job.wait(30).state, job.show().exit_code) == ("Finished", 0)
    assert [line for line in marks.read_lines() if line.endswith(" a")] == ["prep a", *["work a"] * 8, "release a"]
    assert marks.count("prep b") == 1 and marks.count("work b") == 0 and get_subjob_states(job).count("ERROR") == 1


def test_drained_node_finishes_its_subjobs_and_takes_no_more(cluster, marks):
    job = cluster.submit(marks.wrap_command(marks.build_wait_command()), sweep=range(6), requested_nodes=["b"])
    marks.wait_for("start", 4)
    cluster.run_cli("drain", "b", code=0)
    marks.open_gate()
    wait_until(lambda: job.show().cores == 0)
    assert job.show().subjobs == {"NORMAL": 4, "READY": 2}
    cluster.run_cli("resume", "b", code=0)
    assert job.wait(30).state == "Finished"


def test_balanced_mode_shares_the_cluster_by_priority(make_cluster):
    cluster = make_cluster(SHORT_INTERVALS | {"scheduler": {"mode": "balanced"}}, nodes={"n": 6})
    low = cluster.submit("sleep 0.1", sweep=range(100_000))
    wait_until(lambda: low.show().cores == 6)
    equal = cluster.submit("sleep 0.1", sweep=range(100_000))
    wait_until(lambda: (low.show().cores, equal.show().cores) == (3, 3))
    equal.modify(priority=3000)
    wait_until(lambda: (low.show().cores, equal.show().cores) == (2, 4))
