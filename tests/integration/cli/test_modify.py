"""`gridgate modify` changes how a job is executed, through filters and templates alike."""

import pytest

from tests.harness import Cluster, wait_until

RETRY_FILTER = """
from gridgate import Filter

class Retry(Filter):
    def filter_submission(self, job, context):
        if job.project == "flaky":
            job.retries = 2
            return job
"""
STRICT_TEMPLATE = """
<JobTemplate Name="Strict"><TemplateItem PropertyName="FailOnTaskFailure" Default="True" /></JobTemplate>
"""


@pytest.fixture(scope="module")
def cluster():
    settings = {"filters": {"submission": ["retry"]}, "filter": {"retry": {"python": "retry:Retry"}}}
    with Cluster(settings, {"filters/retry.py": RETRY_FILTER, "templates/Strict.xml": STRICT_TEMPLATE}) as cluster:
        yield cluster


def run_modified_job(cluster, submit_arguments, modify_arguments):
    """Submit a held job, modify it and release it. Return its id once it has failed."""
    job_id = int(cluster.run_cli("submit", "--hold-until", "1h", *submit_arguments, code=0).stdout)
    cluster.run_cli("modify", job_id, *modify_arguments, code=0)
    cluster.run_cli("release", job_id, code=0)
    cluster.run_cli("wait", job_id, code=60)
    return job_id


def test_retries_from_a_filter_apply_and_each_failure_is_logged(cluster, marks):
    job_id = run_modified_job(cluster, ["--", f"{marks.build_write_command('ran')}; false"], ["--project", "flaky"])
    assert marks.count("ran") == 3
    wait_until(lambda: f"Job failed: job_id={job_id} " in cluster.control.read_logs())
    for attempt in (1, 2, 3):
        assert f"Subjob failed: job_id={job_id} node=node1 ordinal=0 attempt={attempt} " in cluster.node.read_logs()


def test_switch_to_a_fail_fast_template_stops_a_sweep_at_its_first_failure(cluster, marks):
    command = f"{marks.build_write_command('ran')}; false"
    run_modified_job(cluster, ["--sweep", "1-20", "-j", 1, "--", command], ["--template", "Strict"])
    assert marks.count("ran") == 1
