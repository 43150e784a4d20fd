import re
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest
import redis
from prometheus_client.parser import text_string_to_metric_families

from gridgate import Job, Task
from gridgate.model.limits import MAX_FILE_BYTES
from gridgate.service.operations import list_operations
from tests.harness import Cluster
from tests.integration.web.server import WebServer

XML = '<Job Name="x" NotifyOnStart="true"><Tasks><Task CommandLine="echo hello" WorkDirectory="/"/></Tasks></Job>'


def test_submit_xml_and_json_once_for_each_key(api, server):
    first = api.post("/api/jobs", content=XML, headers={"Idempotency-Key": "k"})
    assert (first.status_code, first.json()["owner"]) == (201, server.local_user) and "NotifyOnStart" in first.headers[
        "gridgate-notes"
    ]
    assert api.post("/api/jobs", content=XML, headers={"Idempotency-Key": "k"}).json()["id"] == first.json()["id"]
    assert (
        api.post("/api/jobs", content=XML.replace("hello", "bye"), headers={"Idempotency-Key": "k"}).status_code == 409
    )
    job = api.post(
        "/api/jobs", json={"owner": "other", "tasks": [{"command_line": "exit {}", "sweep": "0-2", "workdir": "/"}]}
    ).json()
    (ended,) = api.post("/api/watches", json={"ids": [job["id"]], "timeout": 5}).json()
    assert (ended["owner"], sum(ended["subjobs"].values())) == (server.local_user, 3)
    assert api.get("/api/jobs/key:k").json() == api.get(first.headers["location"]).json()


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("POST", "/api/jobs", XML.replace("Name", "Nane"), 400, "Did you mean Name"),
        ("POST", "/api/jobs", "<Job>", 400, "not well-formed"),
        ("POST", "/api/jobs", '{"tasks": [{"command": "x"}]}', 400, "command"),
        ("POST", "/api/jobs", '{"tasks": []}', 400, "0 tasks"),
        ("POST", "/api/jobs", bytes(MAX_FILE_BYTES + 1), 413, "Large"),
        ("POST", "/api/jobs", '{"tasks": [{"command_line": "x", "sweep": [1, 5, 9]}]}', 400, "goes in `each`"),
        ("POST", "/api/jobs/1/mark", None, 400, "needs a JSON body"),
        ("POST", "/api/jobs/1/mark", "null", 400, "needs a JSON body"),
        ("POST", "/api/jobs/1/mark", '{"subjobs": "1", "job": 2}', 400, "unknown field `job`"),
        ("POST", "/api/jobs/1/hold", '{"until": "2030-01-01T00:00:00"}', 400, "timezone"),
        ("POST", "/api/watches", '{"ids": [1], "timeout": 6}', 400, "timeout"),
        ("POST", "/api/tokens", r'{"user": "a\u0000"}', 400, "NUL"),
        ("GET", "/api/job-id", None, 400, "reference"),
        ("GET", "/api/jobs/1/logs?cursor=-1", None, 400, "cursor"),
        ("GET", "/api/jobs?owner=a%00", None, 400, "NUL"),
        ("GET", "/api/tokens", None, 403, "administrator"),
        ("GET", "/api/jobs?limit=5000", None, 400, "limit"),
        ("GET", "/api/jobs?state=Asleep", None, 400, "state"),
        ("GET", "/api/jobs/999999", None, 404, "no job 999999"),
        ("GET", "/api/jobs/soon", None, 400, "not a job"),
        ("POST", "/api/jobs/1/hold", '{"until": "soon"}', 400, "until"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests_name_the_cause(api, method, path, body, status, cause):
    response = api.request(method, path, content=body)
    assert response.status_code == status and cause in response.json()["detail"]


def test_all_routes_except_healthz_require_a_valid_token(server, api):
    token = server.create_token("revoked-user")
    paths = ["/api/jobs", "/metrics", "/openapi.json", "/schema/openapi.json", "/", "/nodes"]

    def get_statuses(**headers):
        return {httpx.get(server.url + path, headers=headers, trust_env=False).status_code for path in paths}

    assert (
        get_statuses(),
        get_statuses(authorization="Bearer wrong"),
        get_statuses(authorization=f"Bearer {token}"),
    ) == (
        {401},
        {401},
        {200},
    )
    assert httpx.get(f"{server.url}/healthz", trust_env=False).status_code == 200
    assert (
        httpx.get(f"{server.url}/api/jobs", headers={"cookie": f"gridgate={token}"}, trust_env=False).status_code == 401
    )
    assert token not in str(redis.Redis.from_url(server.cluster.url).hgetall("gridgate:tokens"))
    server.cluster.run_cli(
        "token",
        "revoke",
        next(item.id for item in server.cluster.service.tokens() if item.user == "revoked-user"),
        code=0,
    )
    assert get_statuses(authorization=f"Bearer {token}") == {401}


def test_routes_keep_their_status_codes_and_bodies(server, api):
    batch = api.post("/api/job-batches", json={"jobs": [{"tasks": [{"command_line": "x"}], "node_groups": ["absent"]}]})
    job_id = batch.json()[0]["id"]
    assert (batch.status_code, batch.json()) == (201, [{"id": job_id, "created": True}])
    assert api.get("/api/job-id?reference=last").json() == {"id": job_id, "created": False}
    assert api.post("/api/watches", json={"ids": [job_id], "until": "admitted", "timeout": 5}).status_code == 200
    for action in ("hold", "release"):
        assert api.post(f"/api/jobs/{job_id}/{action}").status_code == 200
    assert api.post("/api/jobs/last/modify", json={"name": "renamed"}).json()["name"] == "renamed"
    assert api.get("/api/jobs?state=Queued&state=Running&limit=1").json()[0]["id"] == job_id
    assert api.post("/api/jobs/last/mark", json={"subjobs": "0"}).json() == {"count": 1}
    assert api.post("/api/jobs/last/cancel").json()["state"] == "Canceled"
    assert api.post("/api/jobs/last/rerun").json()["action"] == "rerun"
    assert api.post("/api/jobs/last/attend", json={"waiter": "w", "leave": "gone"}).json() == {"held": True}

    api.headers["Authorization"] = f"Bearer {server.create_token('admin1', admin=True)}"
    created = api.post("/api/tokens", json={"user": "user1"})
    revoked = api.delete(f"/api/tokens/{created.json()['token']}")
    assert (created.status_code, revoked.status_code, revoked.content) == (201, 204, b"")
    imported = api.post("/api/templates?name=Named", content="<JobTemplate/>")
    assert (imported.status_code, imported.json()["name"]) == (201, "Named")
    assert api.post("/api/recover").json() == {"count": 0}
    assert api.post("/api/reload").json() == {"policy": api.get("/api/status").json()["policy"]}


def test_openapi_describes_every_operation_and_resolves_every_reference(api):
    response = api.get("/openapi.json")
    document = response.json()
    for operation in list_operations():
        described = document["paths"][f"/api{operation.route.path}"][operation.route.method.lower()]
        assert described["description"] and str(operation.route.status) in described["responses"]
    assert set(re.findall(r'"#/components/schemas/(\w+)"', response.text)) == set(document["components"]["schemas"])
    limit = document["paths"]["/api/jobs"]["get"]["parameters"][-1]
    assert limit["schema"] == {"type": "integer", "minimum": 1, "maximum": 1000, "default": 50}


def test_the_client_and_the_command_line_work_over_http(server, create_client):
    client = create_client(server.local_user)
    jobs = client.submit_many([Job(tasks=[Task("echo {}", each=["é"])]), Job(tasks=[Task("true", sweep=range(1200))])])
    assert [job.state for job in client.wait(jobs, 60)] == ["Finished"] * 2
    assert (next(jobs[0].output()).data, len(jobs[1].subjobs())) == ("é\n".encode(), 1200)
    first = client.service.list_jobs(limit=1)
    assert client.service.list_jobs(before=first[0].id, limit=1)[0].id == jobs[0].id

    env = {"GRIDGATE_URL": server.url, "GRIDGATE_TOKEN": server.local_token, "GRIDGATE_REDIS_URL": "unix:///nowhere"}
    arguments = ("run", "--key", "web", "--", "echo try $CCP_RETRY_COUNT; [ $CCP_RETRY_COUNT = 1 ]")
    assert server.cluster.run_cli(*arguments, env=env, code=60).stdout == "try 0\n"
    assert server.cluster.run_cli(*arguments, env=env, code=0).stdout == "try 1\n"
    for command in (
        "list",
        "show last",
        "subjobs last",
        "history last",
        "why last",
        "nodes",
        "filter list",
        "template list",
    ):
        assert server.cluster.run_json(*command.split(), env=env) is not None


def test_metrics_report_nodes_queue_and_filters(server, api):
    server.cluster.submit("true", licenses={"solver": 1}).wait(30)
    server.cluster.submit("true", hold_until=datetime.now(UTC) + timedelta(hours=1)).admitted()
    samples = {
        (item.name, *item.labels.values()): item.value
        for family in text_string_to_metric_families(api.get("/metrics").text)
        for item in family.samples
    }
    assert (samples["gridgate_cores", "node1"], samples["gridgate_node_up", "node1"]) == (4, 1)
    for key in [
        ("gridgate_queue_depth", "held"),
        ("gridgate_filter_verdicts_total", "licenses", "start"),
        ("gridgate_wait_seconds_count",),
    ]:
        assert samples[key] >= 1


@pytest.mark.timeout(240)
def test_schemathesis_finds_no_server_error(tmp_path):
    # With no node, no generated command ever runs.
    with Cluster(nodes={}) as cluster:
        server = WebServer(cluster)
        for _ in range(3):
            cluster.submit("true", sweep=range(3))
        (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.job" = "2"\n')
        options = "--checks not_a_server_error --max-examples 8 --seed 1 --phases fuzzing --exclude-path /api/watches"
        argv = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", *options.split()]
        token = server.create_token("admin1", admin=True)
        result = subprocess.run(
            [*argv, "-H", f"Authorization: Bearer {token}"], cwd=tmp_path, env={}, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + cluster.read_logs()
