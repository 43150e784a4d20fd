"""Query, job, policy and cluster commands, run as real processes."""

import subprocess
import sys

import pytest

from gridgate.cli.commands import gridgate
from tests.harness import Cluster, Home

JOB_XML = """<Job Name="a">
  <Tasks><Task Type="ParametricSweep" StartValue="1" EndValue="3" CommandLine="x %VAR% *"/></Tasks>
</Job>"""
TEMPLATE_XML = '<JobTemplate Name="Short"><TemplateItem PropertyName="Project" Default="p"/></JobTemplate>'
FILES = {
    "filters/gate.sh": '#!/bin/sh\ngrep -q forbidden "$1" && { echo not today; exit 7; }\n'
    'sed -i \'s/Name="a"/Name="edited"/\' "$1"; exit 1',
    "filters/later.sh": "#!/bin/sh\necho too early; exit 3",
}
SETTINGS = {
    "filters": {"submission": ["gate"]},
    "filter": {"gate": {"program": ["gate.sh"]}, "later": {"program": ["later.sh"]}},
}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(SETTINGS, FILES) as cluster:
        yield cluster


def test_submit_prints_the_id_of_a_rejected_job(cluster):
    result = cluster.run_cli("submit", "--name", "forbidden", "--", "true", code=60)
    assert "not today" in result.stderr
    assert "not today" in cluster.run_cli("history", int(result.stdout), code=0).stdout
    assert cluster.run_json("filter", "list")[0]["results"]["reject"] == 1
    assert "gate" in cluster.run_cli("filter", "list", code=0).stdout


def test_hold_modify_and_cancel_accept_job_lists(cluster):
    first, second = (int(cluster.run_cli("submit", "--cores", 99, "--", "true", code=0).stdout) for _ in range(2))
    job_range = f"{first}-{second}"
    assert all(job["hold_until"] for job in cluster.run_json("hold", job_range, "--until", "1h"))
    cause = cluster.run_json("why", first)[0]
    assert cause["code"] == "held"
    assert cause["text"] in cluster.run_cli("why", first, code=0).stdout
    assert cluster.run_json("release", first)["hold_until"] is None
    assert cluster.run_json("modify", "last", "--priority", 3000, "--name", "名\u202e")["priority"] == 3000
    assert "名\\u202e" in cluster.run_cli("list", "--state", "queued", code=0).stdout
    cluster.run_cli("modify", first, "--name", "forbidden", code=60)
    assert "999999" in cluster.run_cli("cancel", f"999999,{job_range}", code=2).stderr
    assert [job["state"] for job in cluster.run_json("wait", first, second, code=60)] == ["Canceled"] * 2
    assert "Canceled" in cluster.run_cli("show", first, code=0).stdout


def test_subjobs_and_logs_paginate_a_large_sweep(cluster):
    job = cluster.submit("echo {}", sweep=range(1, 1101))
    assert sorted(map(int, cluster.run_cli("logs", job.id, "-f", code=0).stdout.split())) == list(range(1, 1101))
    assert [subjob["index"] for subjob in cluster.run_json("subjobs", job.id)] == list(range(1, 1101))
    assert len(cluster.run_cli("subjobs", job.id, "--state", "normal", "-n", 1001, code=0).stdout.splitlines()) == 1002
    assert [chunk["data"] for chunk in cluster.run_json("logs", job.id, "--index", 7)] == ["7\n"]
    assert cluster.run_json("mark", job.id, "3,5-6") == {"marked": 3}
    assert sorted(cluster.run_cli("rerun", job.id, code=0).stdout.split()) == ["3", "5", "6"]
    assert cluster.run_json("recover", job.id) == {"cleared": 0}


def test_drain_and_resume_change_the_node_state(cluster):
    assert cluster.run_json("drain", "node1")[0]["state"] == "draining"
    assert "online" in cluster.run_cli("resume", "node1", code=0).stdout
    assert [(node["name"], node["cores"]) for node in cluster.run_json("nodes")] == [("node1", 4)]


def test_token_create_list_and_revoke(cluster):
    token = cluster.run_cli("token", "create", "nobody", code=0).stdout.strip()
    assert "nobody" in cluster.run_cli("token", "list", code=0).stdout
    cluster.run_cli("token", "revoke", token, code=0)
    assert cluster.run_json("token", "list") == []


def test_template_import_list_and_show(cluster):
    cluster.run_cli("template", "import", cluster.write("short.xml", TEMPLATE_XML), code=0)
    assert "Short" in cluster.run_cli("template", "list", code=0).stdout
    assert "TemplateItem" in cluster.run_cli("template", "show", "short", code=0).stdout
    cluster.run_cli("template", "show", "absent", code=2)
    assert cluster.run_json("reload")["policy"] == cluster.service.status().policy


def test_status_and_reload_warn_about_unapplied_configuration(cluster):
    assert not cluster.run_cli("status").stderr
    program = cluster.home / "filters/later.sh"
    program.chmod(0o644)
    assert "gridgate reload" in cluster.run_cli("status").stderr
    assert "later.sh" in cluster.run_cli("reload", code=0).stderr
    program.chmod(0o755)
    assert "Note" not in cluster.run_cli("reload", code=0).stderr


def test_rerun_of_a_rejected_job_prints_the_filter_reason(cluster):
    job_id = int(cluster.run_cli("submit", "--name", "forbidden", "--", "true", code=60).stdout)
    assert "not today" in cluster.run_cli("rerun", job_id, code=60).stderr
    assert cluster.run_json("show", job_id)["reason"]["code"] == "filter-refused"


def test_validate_and_filter_test_need_no_cluster():
    with Home(SETTINGS, FILES) as home:
        path = home.write("job.xml", JOB_XML)
        parsed = home.run_json("validate", path)
        assert (parsed["name"], parsed["priority"], parsed["tasks"][0]["subjobs"]) == ("a", 2000, 3)
        assert "%VAR%" in home.run_cli("validate", path, code=0).stderr
        assert '+  "name": "edited"' in home.run_cli("filter", "test", "gate", path, code=0).stdout
        unchanged_path = home.write("b.xml", JOB_XML.replace('"a"', '"b"'))
        assert "unchanged" in home.run_cli("filter", "test", "gate", unchanged_path, code=0).stderr
        assert "too early" in home.run_cli("filter", "test", "later", path, "--stage", "activation").stdout
        for command in ("validate", "run"):
            assert "bad.xml" in home.run_cli(command, home.write("bad.xml", "<Job>\n<Tasks>"), code=2).stderr
        assert "'status'" in home.run_cli("stauts", code=2).stderr
        assert not home.list_processes()


def test_help_lists_every_command_under_its_own_name():
    with Home() as home:
        help_text = home.run_cli("--help", code=0).stdout
    for name in gridgate.list_commands(None):
        assert gridgate.get_command(None, name).name == name
        assert f"\n  {name} " in help_text


@pytest.mark.parametrize("args", [["list", "--owner", "no-such-user"], ["submit", "--", "true"]])
def test_list_and_submit_do_not_import_slow_packages(cluster, args):
    argv = [sys.executable, "-X", "importtime", "-m", "gridgate", *args]
    report = subprocess.run(argv, env=cluster.env, cwd=cluster.work, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in report.splitlines()}
    assert "click" in imported
    assert imported.isdisjoint({"celery", "kombu", "rich", "lxml", "httpx", "supervisor"})
