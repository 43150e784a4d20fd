"""Filters that fail on certain jobs, and the problems that they cause, on real workers."""

import httpx
import pytest

from gridgate import Job, Task
from tests.harness import Cluster, wait_until
from tests.integration.cluster.helpers import SHORT_INTERVALS
from tests.integration.web.server import WebServer

PYTHON_FILTER = """
import os, time
from gridgate import Verdict

class Fragile:
    def filter_submission(self, job, context):
        assert job.name != "submission"

    def filter_activation(self, job, context):
        eval(job.properties.get("expression", "0"))
        return Verdict.start()
"""
PROGRAM_FILTER = """#!/bin/sh
grep -q 'Name="signal"' "$1" && kill -SEGV $$
grep -q 'Name="exit-code"' "$1" && exit 127
exit 0
"""
RELEASE_PROGRAM = """#!/bin/sh
! grep -q 'Name="release"' "$1" || [ -e ../release-repaired ]
"""
SETTINGS = SHORT_INTERVALS | {
    "filters": {"submission": ["python"], "activation": ["licenses", "python", "program"], "activation_timeout": 2},
    "filter": {
        "python": {"python": "fragile:Fragile"},
        "program": {"program": ["program"], "release": ["release"]},
        "licenses": {"python": "licenses", "options": {"command": ["cat", "../tokens"], "poll": 0.3}},
    },
}
FILES = {"filters/fragile.py": PYTHON_FILTER, "filters/program": PROGRAM_FILTER, "filters/release": RELEASE_PROGRAM}


@pytest.fixture(scope="module")
def module_cluster():
    with Cluster(SETTINGS, FILES) as cluster:
        yield cluster


@pytest.fixture
def cluster(module_cluster):
    yield module_cluster
    wait_until(lambda: not module_cluster.service.status().problems)


def wait_for_problem(cluster, code, subject, job_ids):
    def list_problems():
        return [(each.code, each.subject, each.job_ids) for each in cluster.service.status().problem_details]

    wait_until(lambda: (code, subject, job_ids) in list_problems())


@pytest.mark.parametrize(
    ("filter_name", "fields"),
    [
        ("python", {"properties": {"expression": "1 / 0"}}),
        ("python", {"properties": {"expression": "os._exit(1)"}}),
        ("python", {"properties": {"expression": "time.sleep(60)"}}),
        ("program", {"name": "signal"}),
        ("program", {"name": "exit-code"}),
    ],
)
def test_jobs_on_which_a_filter_fails_do_not_starve_another(cluster, filter_name, fields):
    failing_jobs = cluster.client.submit_many([Job(tasks=[Task("true")], **fields)] * 3)
    wait_for_problem(cluster, "filter-unresponsive", filter_name, [job.id for job in failing_jobs])
    assert cluster.submit("true").wait(60).state == "Finished"
    assert {job.show().state for job in failing_jobs} == {"Queued"}
    for job in failing_jobs:
        job.cancel()
    assert cluster.submit("true").wait(60).state == "Finished"


def test_failing_submission_filter_is_reported_until_it_responds(cluster):
    job = cluster.submit("true", name="submission")
    wait_for_problem(cluster, "submission-filter-failing", "python", [job.id])
    assert "AssertionError" in next(view.failing for view in cluster.service.filters() if view.name == "python")
    cluster.submit("true").wait(30)


def test_release_program_that_exits_non_zero_is_reported_and_retried(cluster):
    job = cluster.submit("true", name="release")
    wait_for_problem(cluster, "filter-cleanup-failing", "program", [job.id])
    cluster.write("release-repaired", "")
    wait_until(lambda: any((event.kind, event.result) == ("release", "done") for event in job.history()))


def test_unreadable_license_server_is_reported_by_status_metrics_and_dashboard(cluster):
    server = WebServer(cluster)
    job = cluster.submit("true", licenses={"solver": 1})
    wait_for_problem(cluster, "license-server-unreadable", "licenses", [job.id])
    output = cluster.run_cli("status", code=1).stdout
    assert "(license-server-unreadable, since 20" in output and f"; 1 job: {job.id})" in output

    headers = {"Authorization": f"Bearer {server.local_token}"}
    with httpx.Client(base_url=server.url, headers=headers, trust_env=False, timeout=30) as client:
        metrics, page = client.get("/metrics").text, client.get("/").text
    labels = '{code="license-server-unreadable",subject="licenses"}'
    assert f"gridgate_problem_jobs{labels} 1.0" in metrics
    assert f"gridgate_problem_start_time_seconds{labels} " in metrics
    assert "license-server-unreadable · began" in page and f'<a href="/jobs/{job.id}">{job.id}</a>' in page

    cluster.write("tokens", "solver 1 0\n")
    assert job.wait(30).state == "Finished"
