"""Site policy on real workers."""

import shlex
import time
from datetime import UTC, datetime, timedelta

import pytest

from gridgate import Job, Task
from gridgate.errors import Refused
from tests.harness import Cluster, wait_until
from tests.harness.system import is_alive
from tests.integration.cluster.helpers import SHORT_INTERVALS, are_all_cores_free, wait_for_reason
from tests.unit.filters.license_server_state import create_license_server

# A filter whose behavior is controlled by each job's properties.
SCRIPTED_FILTER = """
import os, time
from gridgate import Filter, Reject, Verdict

def log_call(job, text):
    if "log" in job.properties:
        with open(job.properties["log"], "a") as file:
            print(text, file=file)

class Scripted(Filter):
    licenses_checked = ()

    def filter_submission(self, job, context):
        log_call(job, "submission")
        if job.name == "forbidden":
            raise Reject("Not that name.")
        job.env["EDITED"] = job.env.get("EDITED", "yes")
        return job

    def filter_activation(self, job, context):
        log_call(job, f"activation {job.state} {context.resource_count}")
        while "gate" in job.properties and not os.path.exists(job.properties["gate"]):
            time.sleep(0.02)
        if "until" in job.properties and not os.path.exists(job.properties["until"]):
            return eval(job.properties.get(job.state, "Verdict.start()"))
        return Verdict.start()

    def revert_activation(self, job, context):
        log_call(job, "revert")

    def release(self, job, context):
        log_call(job, f"release {job.state}")
        if "crash" in job.properties and context.store.add(f"releases {job.id}") == 1:
            os._exit(1)
"""
SETTINGS = SHORT_INTERVALS | {
    "filters": {"submission": ["scripted"], "activation": ["licenses", "scripted"]},
    "filter": {
        "scripted": {"python": "scripted:Scripted"},
        "licenses": {"python": "licenses", "options": {"tokens": {"a": 4, "b": 1}}},
    },
}


@pytest.fixture(scope="module")
def module_cluster():
    with Cluster(SETTINGS, {"filters/scripted.py": SCRIPTED_FILTER}) as cluster:
        yield cluster


@pytest.fixture
def cluster(module_cluster):
    yield module_cluster
    wait_until(lambda: are_all_cores_free(module_cluster))


def build_verdict_properties(marks, **verdicts):
    """Return job properties that make the filter return `verdicts[job.state]` until the gate `free` opens."""
    return {"log": str(marks.path), "until": f"{marks.path}.free", **verdicts}


def test_each_waiting_job_reports_its_cause_and_next_evaluation_time(cluster, marks):
    license_owner = cluster.submit(marks.build_wait_command("free"), licenses={"b": 1})
    waiting = {
        "held": cluster.submit("true", hold_until=datetime.now(UTC) + timedelta(hours=1)),
        "parent": cluster.submit("true", after=[license_owner.id]),
        "filter-hold": cluster.submit("true", licenses={"b": 1}),
        "filter-reserve": cluster.submit(
            "true", properties=build_verdict_properties(marks, Queued="Verdict.reserve('r')")
        ),
        "filter-block": cluster.submit(
            "true", priority=1000, properties=build_verdict_properties(marks, Queued="Verdict.block('b')")
        ),
        "blocked": cluster.submit("true", priority=1000),
    }
    for code, job in waiting.items():
        wait_for_reason(job, code)
    for code in ("held", "filter-hold", "filter-reserve", "filter-block"):
        wait_until(lambda: waiting[code].why()[0].next_look)  # noqa: B023
    assert (waiting["parent"].why()[0].job, waiting["blocked"].why()[0].job) == (
        license_owner.id,
        waiting["filter-block"].id,
    )
    reserving_job = waiting["filter-reserve"]
    wait_until(lambda: any(event.repeats > 2 for event in reserving_job.history()))
    assert len(reserving_job.history()) < 10

    waiting["held"].release()
    marks.open_gate("free")
    assert {job.state for job in cluster.client.wait(waiting.values(), 30)} == {"Finished"}


@pytest.mark.parametrize("verdict", ["block", "reserve", "hold", "fail"])
def test_rejected_growth_keeps_the_job_running_and_leaves_the_cores_available(cluster, marks, verdict):
    blocking_job = cluster.submit(marks.build_wait_command("blocking_job"), min_units=3)
    wait_until(lambda: blocking_job.show().cores)
    sweep = cluster.submit(
        marks.build_wait_command(),
        sweep=range(4),
        properties=build_verdict_properties(marks, Running=f"Verdict.{verdict}()"),
    )
    wait_until(lambda: sweep.show().cores)
    marks.open_gate("blocking_job")
    marks.wait_for("activation Running 4")
    assert cluster.submit("true", min_units=3).wait(30).state == "Finished"
    assert (sweep.show().state, sweep.show().cores) == ("Running", 1)
    marks.open_gate("free")
    wait_until(lambda: sweep.show().cores == 4)
    marks.open_gate()
    sweep.wait(30)
    marks.wait_for("release Finished")


def test_fail_verdict_fails_the_job_with_the_filter_reason(cluster, marks):
    properties = build_verdict_properties(marks, Queued="Verdict.fail('Over budget.')")
    view = cluster.submit(marks.build_write_command("ran"), properties=properties).wait(30)
    assert (view.state, marks.count("ran")) == ("Failed", 0)
    assert "scripted" in view.reason.text and "Over budget." in view.reason.text


def test_job_that_is_canceled_while_its_filter_runs_never_starts_and_is_reverted(cluster, marks):
    job = cluster.submit(
        marks.build_write_command("ran"),
        licenses={"b": 1},
        properties={"log": str(marks.path), "gate": f"{marks.path}.go"},
    )
    marks.wait_for("activation")
    assert job.cancel().state == "Canceled"
    marks.open_gate()
    marks.wait_for("revert")
    assert cluster.submit("true", licenses={"b": 1}).wait(30).state == "Finished" and marks.count("ran") == 0


def test_modify_and_rerun_run_the_filters_again_and_keep_their_edits(cluster, marks):
    until = datetime.now(UTC) + timedelta(hours=1)
    job = cluster.submit(
        f"{marks.build_write_command('ran $EDITED')}; false", hold_until=until, properties={"log": str(marks.path)}
    )
    job.admitted()
    with pytest.raises(Refused, match="Not that name"):
        job.modify(name="forbidden")
    cluster.run_cli("modify", job.id, "--priority", "AboveNormal", code=0)
    assert (job.show().name, job.show().priority, job.show().reason.code) == ("", 3000, "held")
    job.release()
    job.wait(30)
    job.rerun()
    assert (marks.count("submission"), marks.count("activation"), marks.count("ran yes")) == (3, 2, 2)


def test_extended_runtime_applies_to_the_running_subjob(cluster, marks):
    job = cluster.submit(marks.wrap_command("sleep 4"), runtime=3)
    marks.wait_for("start")
    job.modify(runtime=600)
    assert job.wait(30).state == "Finished"


def test_release_call_is_retried_after_a_filter_crash(cluster, marks):
    cluster.submit("true", properties={"log": str(marks.path), "crash": "once"}).wait(30)
    marks.wait_for("release Finished", 2)


def test_job_that_needs_most_tokens_is_not_starved_and_none_is_left_booked(cluster, marks):
    small = [
        cluster.submit(
            f"{marks.build_write_command('small')}; {marks.build_wait_command()}; sleep 0.0{n % 7}", licenses={"a": 1}
        )
        for n in range(24)
    ]
    marks.wait_for("small", 4)
    big = cluster.submit(marks.build_write_command("big"), licenses={"a": 3}, priority=3000)
    big.admitted()
    marks.open_gate()
    cluster.client.wait([*small, big], 60)
    assert marks.read_lines().index("big") < 8
    sweep = cluster.submit(marks.wrap_command("sleep 0.1"), sweep=range(3), licenses={"b": None})
    assert sweep.wait(30).state == "Finished" and marks.read_lines()[-6:] == ["start", "end"] * 3


@pytest.mark.timeout(240)
def test_no_checkout_fails_when_jobs_delay_their_license_checkout(make_cluster, marks, tmp_path):
    server = create_license_server(tmp_path, 1)
    licenses = {"python": "licenses", "options": {"command": [*server, "status", "plain"], "poll": 0.3}}
    cluster = make_cluster(
        SHORT_INTERVALS | {"filters": {"activation": ["l"]}, "filter": {"l": licenses}}, nodes={"n": 8}
    )
    tool = shlex.join(server)
    jobs = [
        cluster.submit(f"sleep {1 if n < 2 else 0.05}; {tool} checkout me && {tool} checkin me", licenses={"solver": 1})
        for n in range(30)
    ]
    assert {job.state for job in cluster.client.wait(jobs, 200)} == {"Finished"}


def test_hung_filter_delays_unrelated_jobs_by_one_timeout(make_cluster, marks):
    files = {
        "filters/hang": f"#!/bin/sh\nsetsid sleep 600 & {marks.build_write_command('hung $!')}; wait\n",
        "templates/Bad.xml": '<JobTemplate Name="Bad">'
        '<TemplateItem PropertyName="ActivationFilters" Default="" ValueRange="hang"/></JobTemplate>',
    }
    cluster = make_cluster(
        {
            "filters": {"activation_timeout": 1.5},
            "scheduler": {"reevaluate_interval": 60},
            "filter": {"hang": {"program": ["hang"]}},
        },
        files,
        nodes={"n": 8},
    )
    jobs = cluster.client.submit_many(
        [Job(template=template, tasks=[Task("true")]) for template in ("Bad", "Default") * 50]
    )
    assert {job.state for job in cluster.client.wait(jobs[1::2], 60)} == {"Finished"}
    assert wait_for_reason(jobs[0], "filter-timeout").next_look and marks.count("hung") == 1
    assert not is_alive(int(marks.read_lines()[0].split()[1]))
    assert cluster.service.nodes()[0].reserved == 4
    assert "hang" in cluster.run_cli("status", code=1).stdout
    assert cluster.run_json("filter", "list")[0]["timeouts"] == 1


def test_hold_set_by_a_filter_program_expires_on_time_across_a_restart(make_cluster, marks):
    script = f"""#!/bin/sh
[ -s {marks.path} ] && exit 0
{marks.build_write_command("held")}
gridgate hold "$(sed -n 's/.* Id="\\([0-9]*\\)".*/\\1/p' "$1")" --until 5s
exit 3
"""
    cluster = make_cluster(
        {"filters": {"activation": ["f"]}, "filter": {"f": {"program": ["f"]}}}, {"filters/f": script}
    )
    job = cluster.submit("true")
    until = wait_for_reason(job, "filter-hold").hold_until
    assert until.timestamp() < time.time() + 6
    cluster.control.restart()
    assert job.wait(30).started >= until


def test_failed_reload_keeps_the_previous_filter_across_a_restart(make_cluster):
    cluster = make_cluster(SETTINGS, {"filters/scripted.py": SCRIPTED_FILTER})
    cluster.write("filters/scripted.py", "def broken(:")
    assert "SyntaxError" in cluster.run_cli("reload", code=2).stderr
    cluster.control.restart()
    assert cluster.submit("true", name="forbidden").wait(30).reason.code == "filter-refused"
    cluster.write("filters/scripted.py", SCRIPTED_FILTER.replace("forbidden", "banned"))
    cluster.run_cli("reload", code=0)
    assert cluster.submit("true", name="forbidden").wait(30).state == "Finished"
    rejected_job = cluster.submit("true", name="banned")
    assert rejected_job.wait(30).state == "Failed"
    assert rejected_job.rerun().rerun.reason.code == "filter-refused"
