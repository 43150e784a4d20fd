import subprocess
import sys

import httpx

from gridgate.web.flower import get_flower_credentials
from tests.harness import wait_until
from tests.integration.web.server import HttpServer

CELERY_PRODUCER_SCRIPT = """
import sys
from celery import Celery
app = Celery(broker=sys.argv[1])
for _ in range(2):
    app.send_task("gridgate.submit", args=[sys.argv[2]], kwargs={"key": "k"}, queue="gridgate.control")
assert not any(name.startswith("gridgate") for name in sys.modules)
"""


def build_job_xml(name, command):
    return f'<Job Name="{name}"><Tasks><Task CommandLine="{command}" WorkDirectory="/"/></Tasks></Job>'


def test_a_plain_celery_producer_submits_once_for_each_key(shared_cluster, marks):
    broker = shared_cluster.url.replace("unix://", "redis+socket://")
    subprocess.run(
        [
            sys.executable,
            "-c",
            CELERY_PRODUCER_SCRIPT,
            broker,
            build_job_xml("plain", marks.build_write_command("ran")),
        ],
        check=True,
    )
    marks.wait_for("ran")
    assert shared_cluster.client.get(key="k").wait(30).state == "Finished"
    assert [job.name for job in shared_cluster.service.list_jobs(limit=1000)].count("plain") == 1


def test_flower_requires_its_password_submits_jobs_and_shows_each_stage(make_cluster, marks):
    cluster = make_cluster({"filters": {"activation": ["f"]}, "filter": {"f": {"program": ["true"]}}})
    url = HttpServer(cluster, "flower").url
    assert httpx.get(f"{url}/api/tasks", trust_env=False).status_code == 401
    assert (cluster.home / "flower-password").stat().st_mode & 0o077 == 0
    with httpx.Client(
        base_url=url, auth=get_flower_credentials(cluster.client.settings), trust_env=False, timeout=30
    ) as flower:
        wait_until(lambda: list(flower.get("/api/workers?status=1").json().values()) == [True, True], interval=0.2)
        body = {"args": [build_job_xml("by flower", marks.build_write_command("ran"))], "kwargs": {"key": "f"}}
        assert flower.post("/api/task/send-task/gridgate.submit", json=body).status_code == 200
        marks.wait_for("ran")

        def get_task_names():
            return {
                task["name"]
                for task in flower.get("/api/tasks").json().values()
                if "job 1" in f"{task['args']} {task['result']}"
            }

        wait_until(
            lambda: (
                get_task_names() == {f"gridgate.{stage}" for stage in ("submit", "schedule", "activate", "execute")}
            ),
            interval=0.2,
        )
        assert "job 1 by flower" in flower.get("/api/tasks").text
