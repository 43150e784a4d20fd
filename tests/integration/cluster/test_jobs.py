"""Jobs from submission to result, on real workers."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from gridgate import Job, Task
from gridgate.errors import Conflict, InvalidInput, KeyConflict
from gridgate.model.job import TaskType
from tests.harness import wait_until
from tests.harness.system import is_alive
from tests.integration.cluster.helpers import (
    are_all_cores_free,
    get_subjob_states,
    read_output,
    wait_for_reason,
    wait_for_subjob_states,
)


@pytest.fixture
def client(shared_cluster):
    yield shared_cluster.client
    wait_until(lambda: are_all_cores_free(shared_cluster))


def test_each_index_of_a_sweep_runs_once(client, marks):
    job = client.submit(Job(tasks=[Task(marks.build_write_command("{}"), sweep=range(5000))]))
    assert job.wait(90).subjobs == {"NORMAL": 5000}
    assert sorted(map(int, marks.read_lines())) == list(range(5000))
    assert [subjob.index for subjob in job.subjobs()] == list(range(5000))


def test_job_fields_accept_path_objects_and_job_handles(client, tmp_path):
    first = client.submit(Job(tasks=[Task("echo made", workdir=tmp_path, stdout=tmp_path / "made")]))
    second = client.submit(
        Job(tasks=[Task("sh -c 'cat; echo {}'", each=["a; exit 1"], stdin=tmp_path / "made")], after=[first])
    )
    assert (second.wait(30).state, read_output(second)) == ("Finished", "made\na; exit 1\n")


def test_short_subjob_does_not_wait_behind_a_long_one(client, marks):
    command = f"[ {{}} != 300 ] || {{ {marks.build_wait_command()}; }}; {marks.build_write_command('done')}"
    job = client.submit(Job(tasks=[Task(command, sweep=range(600))]))
    marks.wait_for("done", 599)
    wait_until(lambda: job.show().cores == 1)
    marks.open_gate()
    assert job.wait(30).subjobs == {"NORMAL": 600}


def test_command_environment_has_job_variables_and_no_worker_variables(client):
    job = client.submit(
        Job(name="n", env={"A": "job", "B": "job"}, tasks=[Task("env", env={"B": "task"}, min_units=2)])
    )
    job.wait(30)
    env = dict(line.split("=", 1) for line in read_output(job).splitlines())
    assert (env["A"], env["B"]) == ("job", "task")
    assert (env["CCP_JOBID"], env["CCP_JOBNAME"]) == (str(job.id), "n")
    assert (env["CCP_NUMCPUS"], env["CCP_NODES"]) == ("2", "1 node1 2")
    assert not any("redis" in value for name, value in env.items() if name not in ("PATH", "PWD"))


def test_items_are_not_interpreted_by_the_shell(client):
    items = ["a b", "$(echo no)", "it's", "é;*"]
    job = client.submit(Job(tasks=[Task("printf '%s\\n' {}", each=items)]))
    job.wait(30)
    assert [read_output(job, index=number) for number in (1, 2, 3, 4)] == [f"{item}\n" for item in items]


def test_long_output_is_truncated_in_the_middle_and_complete_on_the_node(client, shared_cluster):
    job = client.submit(Job(tasks=[Task("seq 1 400000")]))
    job.wait(30)
    output = read_output(job)
    assert output.startswith("1\n2\n") and output.endswith("399999\n400000\n") and len(output) <= 1 << 20
    path = re.search(rf"{re.escape(str(shared_cluster.get_spool_path()))}/[\w./-]*\w", output)[0]
    with open(path) as file:
        assert len(file.readlines()) == 400000


def test_output_past_the_jobs_limit_stays_on_the_node(client):
    job = client.submit(Job(tasks=[Task("head -c 1000000 /dev/zero", sweep=range(20))]))
    assert job.wait(60).state == "Finished"
    assert 15 << 20 < sum(len(chunk.data) for chunk in job.output()) <= 16 << 20


def test_output_can_be_followed(client, marks):
    job = client.submit(Job(tasks=[Task(f"echo one; {marks.build_wait_command()}; echo two")]))
    wait_until(lambda: read_output(job) == "one\n")
    marks.open_gate()
    job.wait(30)
    assert read_output(job) == "one\ntwo\n"


def test_thresholds_determine_subjob_states_and_the_exit_code(client):
    job = client.submit(Job(tasks=[Task("exit {}", sweep=range(0, 12, 4), warning_threshold=0, error_threshold=4)]))
    assert (job.wait(30).exit_code, get_subjob_states(job)) == (60, ["NORMAL", "WARNING", "ERROR"])
    job = client.submit(Job(tasks=[Task("exit 4", warning_threshold=0, error_threshold=4)]))
    assert job.wait(30).exit_code == 10


def test_failure_is_tolerated_after_retries_are_exhausted(client, marks):
    job = client.submit(
        Job(retries=2, tolerated_failures=1, tasks=[Task(f"{marks.build_write_command('try')}; false")])
    )
    assert (job.wait(30).state, marks.count("try"), job.subjobs()[0].attempt) == ("Finished", 3, 3)


def test_max_failures_stops_a_sweep_at_that_failure(client, marks):
    task = Task(f"{marks.build_write_command('{}')}; [ {{}} -lt 500 ]", sweep=range(100_000), max_failures=3)
    view = client.submit(Job(max_units=1, tasks=[task])).wait(60)
    assert (view.state, view.reason.code) == ("Failed", "max-failures")
    assert (view.subjobs["ERROR"], len(marks.read_lines())) == (3, 503)


def test_fail_on_task_failure_cancels_the_rest(client, marks):
    tasks = [Task(marks.build_wait_command("never")), Task("sleep 0.1; false")]
    job = client.submit(Job(fail_on_task_failure=True, tasks=tasks))
    assert (job.wait(30).state, get_subjob_states(job)) == ("Failed", ["CANCEL", "ERROR"])


def test_task_runtime_fails_the_subjob_and_job_runtime_cancels_the_job(client, marks):
    task_limited = client.submit(Job(tasks=[Task(marks.build_wait_command("never"), runtime=0.2)]))
    job_limited = client.submit(
        Job(runtime=1, max_units=1, tasks=[Task(marks.build_wait_command("never"), sweep=range(2))])
    )
    assert (task_limited.wait(30).state, get_subjob_states(task_limited)) == ("Failed", ["ERROR"])
    view = job_limited.wait(30)
    assert (view.state, view.reason.code) == ("Canceled", "runtime")
    assert get_subjob_states(job_limited) == ["CANCEL", "NOEXEC"]


def test_cancel_kills_the_process_tree_before_releasing_cores(client, marks):
    child = f"sh -c '{marks.build_write_command('pid $$')}; {marks.build_wait_command('never')}'"
    job = client.submit(Job(tasks=[Task(f"{child} & (trap '' TERM; {child}) & setsid {child} & wait")]))
    marks.wait_for("pid", 3)
    job.cancel()
    wait_until(lambda: job.show().cores == 0)
    assert not any(is_alive(int(line.split()[1])) for line in marks.read_lines())
    assert (job.wait(30).state, get_subjob_states(job)) == ("Canceled", ["CANCEL"])


@pytest.mark.parametrize(
    ("exit_codes", "expected_states", "expected_order"),
    [
        ("000", ["NORMAL"] * 4, ["start", "work", "work", "end"]),
        ("100", ["NOEXEC", "NOEXEC", "NOEXEC", "ERROR"], ["start"]),
        ("010", ["NOEXEC", "ERROR", "ERROR", "NORMAL"], ["start", "work", "work"]),
        ("001", ["ERROR", "NORMAL", "NORMAL", "NORMAL"], ["start", "work", "work", "end"]),
    ],
)
def test_start_and_end_steps_run_in_order_and_stop_at_a_failure(
    client, marks, exit_codes, expected_states, expected_order
):
    start, work, end = (
        f"{marks.build_write_command(name)}; exit {code}"
        for name, code in zip(("start", "work", "end"), exit_codes, strict=True)
    )
    tasks = [Task(end, type=TaskType.END_STEP), Task(work, sweep=range(2)), Task(start, type=TaskType.START_STEP)]
    job = client.submit(Job(tasks=tasks))
    assert job.wait(30).state == ("Finished" if exit_codes == "000" else "Failed")
    assert (get_subjob_states(job), marks.read_lines()) == (expected_states, expected_order)


@pytest.mark.parametrize(("fail_dependent_tasks", "expected"), [(None, "NOEXEC"), (False, "NORMAL")])
def test_fail_dependent_tasks_decides_whether_dependents_of_a_failed_task_run(client, fail_dependent_tasks, expected):
    tasks = [Task("false", name="a"), Task("true", name="b", depends_on=["a"]), Task("true", depends_on=["b"])]
    job = client.submit(Job(tasks=tasks, fail_dependent_tasks=fail_dependent_tasks))
    assert (job.wait(30).state, get_subjob_states(job)) == ("Failed", ["ERROR", expected, expected])


def test_groups_of_tasks_run_in_order(client, marks):
    tasks = [Task(marks.build_write_command(group), group=group) for group in "ccbbaa"]
    client.submit(Job(tasks=tasks, task_groups={"a": ["b"], "b": ["c"], "c": []})).wait(30)
    assert marks.read_lines() == list("aabbcc")


def test_dependency_cycle_fails_the_job_with_the_task_names(client):
    tasks = [Task("true", name="alpha", depends_on=["beta"]), Task("true", name="beta", depends_on=["alpha"])]
    view = client.submit(Job(tasks=tasks)).wait(30)
    assert view.state == "Failed" and "alpha" in view.reason.text and "beta" in view.reason.text


def test_child_waits_for_its_parent_to_finish_even_by_a_rerun(client, marks):
    parent = client.submit(Job(tasks=[Task(f"{marks.build_write_command('parent')}; [ $CCP_RETRY_COUNT = 1 ]")]))
    child = client.submit(Job(after=[parent.id], tasks=[Task(marks.build_write_command("child"))]))
    wait_for_reason(child, "parent-failed")
    parent.rerun()
    child.wait(30)
    assert marks.read_lines() == ["parent", "parent", "child"]
    assert client.submit(Job(after=[10**6], tasks=[Task("true")])).wait(30).reason.code == "parent-missing"


def test_service_is_restarted_until_the_job_is_canceled(client, marks):
    job = client.submit(
        Job(
            min_units=2,
            max_units=2,
            tasks=[Task(f"{marks.build_write_command('up')}; sleep 0.05", type=TaskType.SERVICE)],
        )
    )
    marks.wait_for("up", 6)
    job.cancel()
    assert job.wait(30).state == "Canceled"
    assert set(get_subjob_states(job)) <= {"NORMAL", "CANCEL"}


def test_run_until_canceled_keeps_its_cores(client):
    job = client.submit(Job(run_until_canceled=True, min_units=2, max_units=2, tasks=[Task("true")]))
    wait_for_subjob_states(job, "NORMAL")
    assert (job.show().state, job.show().cores) == ("Running", 2)
    assert job.cancel().state == "Canceled"


def test_held_sweep_starts_nothing_more_until_it_is_released(client, marks):
    job = client.submit(
        Job(max_units=1, tasks=[Task(marks.wrap_command(marks.build_wait_command(), "{}"), sweep=range(2))])
    )
    marks.wait_for("start")
    job.hold()
    marks.open_gate()
    wait_until(lambda: job.show().cores == 0)
    assert get_subjob_states(job) == ["NORMAL", "READY"]
    job.release()
    assert job.wait(30).state == "Finished"
    with pytest.raises(Conflict, match="Finished"):
        job.hold()


def test_hold_until_is_cleared_once_the_job_has_run(client):
    until = datetime.now(UTC) + timedelta(seconds=1)
    view = client.submit(Job(hold_until=until, tasks=[Task("true")])).wait(30)
    assert view.started >= until - timedelta(milliseconds=1) and view.hold_until is None


def test_key_is_idempotent_and_an_invalid_batch_stores_nothing(client):
    job = Job(tasks=[Task("true")])
    first = client.submit(job, key="once")
    assert (client.submit(job, key="once").id, client.get(key="once").id) == (first.id, first.id)
    with pytest.raises(KeyConflict):
        client.submit_many([job, Job(tasks=[Task("false")])], [None, "once"])
    with pytest.raises(InvalidInput, match="Job 2 of 2"):
        client.submit_many([job, Job()])
    assert client.get("last").id == first.id
