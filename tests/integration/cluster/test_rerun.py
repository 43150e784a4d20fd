"""`rerun`, `mark` and `run --key`, run as real processes."""

import pytest

from gridgate import Job, Task
from gridgate.model.job import TaskType
from tests.harness import wait_until
from tests.integration.cluster.helpers import get_subjob_states

SHORT_MONITORING = {"GRIDGATE_MONITORING_COUNT": "2", "GRIDGATE_MONITORING_INTERVAL": "0.1"}
FAST_POLLING = {"GRIDGATE_MONITORING_INTERVAL": "0.1"}


@pytest.fixture
def cluster(shared_cluster):
    return shared_cluster


def build_fail_once_command(marks, indexes):
    """Return a command whose first attempt fails for `indexes`, which is a shell `case` pattern."""
    return f"{marks.build_write_command('ran {}')}; [ $CCP_RETRY_COUNT != 0 ] || case {{}} in {indexes}) exit 1;; esac"


def wait_for_waiter(cluster, job_id):
    """Wait until another process holds the lease of the job's run."""
    wait_until(lambda: cluster.service.check_rerun(job_id, "observer", dry_run=True).action == "watch_live")


def test_failed_job_reruns_its_failures_and_the_report_shows_both_runs(cluster, marks):
    job = cluster.submit(build_fail_once_command(marks, "2|5"), sweep=range(8))
    job.wait(30)
    assert cluster.run_json("rerun", job.id, "--dry-run")["subjobs"] == 2 and marks.count("ran") == 8
    report = cluster.run_json("rerun", job.id)
    assert (report["monitored"]["subjobs"], report["rerun"]["subjobs"]) == ({"NORMAL": 6, "ERROR": 2}, {"NORMAL": 8})
    assert sorted(marks.read_lines()[8:]) == ["ran 2", "ran 5"]


def test_rerun_states_setting_selects_the_subjobs(cluster, marks):
    job = cluster.submit(build_fail_once_command(marks, "0"), sweep=range(1))
    job.wait(30)
    report = cluster.run_json("rerun", job.id, code=60, env={"GRIDGATE_RERUN_STATES": "UNKNOWN"})
    assert report["rerun"] is None and marks.count("ran") == 1


def test_finished_job_reruns_only_marked_subjobs(cluster, marks):
    job = cluster.submit(marks.build_write_command("ran {}"), sweep=range(10, 60, 10))
    job.wait(30, attend=True)
    assert cluster.run_json("rerun", job.id)["rerun"] is None
    cluster.run_cli("mark", job.id, "15-45", code=0)
    cluster.run_cli("mark", job.id, "30", "--unset", code=0)
    cluster.run_cli("mark", job.id, "11", code=2)
    assert [subjob.marked for subjob in job.subjobs()] == [False, True, False, True, False]
    cluster.run_cli("rerun", job.id, code=0)
    assert sorted(marks.read_lines()[5:]) == ["ran 20", "ran 40"]
    cluster.run_cli("rerun", job.id, "--all", code=0)
    assert marks.count("ran") == 12


def test_finished_interrupted_run_is_reported_by_one_rerun_and_restarted_by_the_next(cluster, marks):
    task_types = {"start": TaskType.START_STEP, "work": TaskType.BASIC, "end": TaskType.END_STEP}
    job = cluster.client.submit(
        Job(tasks=[Task(marks.build_write_command(name), type=task_type) for name, task_type in task_types.items()])
    )
    job.wait(30)
    assert cluster.run_json("rerun", job.id)["rerun"] is None
    assert cluster.run_json("rerun", job.id)["rerun"]["run"] == 2
    assert marks.read_lines() == ["start", "work", "end"] * 2


def test_canceled_job_reruns_its_incomplete_subjobs(cluster, marks):
    job = cluster.submit(
        f"{marks.build_write_command('ran {}')}; [ {{}} = 0 ] || {{ {marks.build_wait_command()}; }}",
        sweep=range(3),
        max_units=1,
    )
    marks.wait_for("ran", 2)
    job.cancel()
    job.wait(30)
    assert get_subjob_states(job) == ["NORMAL", "CANCEL", "NOEXEC"]
    marks.open_gate()
    cluster.run_cli("rerun", job.id, code=0)
    assert marks.read_lines() == ["ran 0", "ran 1", "ran 1", "ran 2"]


def test_only_one_concurrent_rerun_acquires_an_interrupted_run(cluster, marks):
    job = cluster.submit(f"{marks.build_wait_command()}; {build_fail_once_command(marks, '1')}", sweep=range(2))
    cluster.run_cli("rerun", job.id, code=90, env=SHORT_MONITORING)
    cluster.run_cli("rerun", job.id, code=90, env={"GRIDGATE_MONITORING_COUNT": "0"})
    first = cluster.spawn("rerun", job.id)
    wait_for_waiter(cluster, job.id)
    report = job.rerun(on_progress=lambda _: marks.open_gate())
    assert (first.wait(30), report.exit_code, report.rerun, marks.count("ran")) == (0, 123, None, 3)


def test_live_run_is_not_rerun_until_its_waiter_is_killed(cluster, marks):
    command = "; ".join(
        [marks.build_write_command("started"), marks.build_wait_command(), build_fail_once_command(marks, "1")]
    )
    args = ("run", "--key", "live", "--sweep", "1-1", "--", command)
    waiter = cluster.spawn(*args)
    marks.wait_for("started")
    job = cluster.client.get(key="live")
    wait_for_waiter(cluster, job.id)
    cluster.run_cli(*args, code=90, env=SHORT_MONITORING)
    second = cluster.spawn(*args, env=FAST_POLLING)
    waiter.kill()
    marks.open_gate()
    assert (second.wait(45), marks.count("ran")) == (0, 2)
    cluster.run_cli(*args, code=0)
    assert marks.count("ran") == 2


def test_rerun_times_out_when_beat_and_the_control_worker_are_down(make_cluster, marks):
    cluster = make_cluster(beat=False)
    wait_until(lambda: (status := cluster.service.status()).problems and not status.beat)
    job = cluster.submit(marks.wrap_command(marks.build_wait_command()))
    marks.wait_for("start")
    cluster.control.kill()
    cluster.run_cli("rerun", job.id, code=90, env=SHORT_MONITORING)
    assert marks.read_lines() == ["start"]
