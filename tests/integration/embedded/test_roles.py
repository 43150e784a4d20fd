import re
import shlex
from pathlib import Path

import psutil
import pytest

from gridgate.cli.serving import ROLES
from gridgate.embedded.liveness import ALL_ROLES
from gridgate.embedded.redis_server import find_redis_server
from gridgate.embedded.roles import build_python_arguments
from gridgate.settings import Settings
from tests.harness import Home, wait_until

ROOT = Path(__file__).parents[3]
PROCFILE = dict(line.split(": ", 1) for line in (ROOT / "Procfile").read_text().splitlines())


def test_the_procfile_lists_every_role():
    assert set(PROCFILE) == set(ROLES) == set(ALL_ROLES)


@pytest.mark.parametrize("role", [role for role in ROLES if PROCFILE[role] != f"gridgate serve {role}"])
def test_serve_runs_the_command_in_the_procfile(role):
    arguments = shlex.join(build_python_arguments(role, Settings(home=ROOT)))
    arguments = arguments.replace("gridgate.tasks.celery_compat.cli", "celery")
    arguments = re.sub(r"-n (\w+)-\S+@", r"-n \1@", arguments)  # `serve` adds the pid or the node's name.
    assert arguments == "-m " + PROCFILE[role].removeprefix("python -m ")


def test_an_old_redis_on_path_is_skipped(monkeypatch):
    banners = {"redis-server": "Redis server v=6.2.14 sha=0", "valkey-server": "Valkey server v=8.0.1 sha=0"}
    with Home(files={name: f"#!/bin/sh\necho {banner}" for name, banner in banners.items()}) as home:
        monkeypatch.setenv("PATH", str(home.home))
        assert find_redis_server() == str(home.home / "valkey-server")


def test_serve_node_removes_the_url_from_its_arguments(cluster):
    with Home() as node_home:
        node = node_home.spawn("serve", "node", "--url", cluster.url, "--name", "remote", "--cores", 3)
        wait_until(lambda: ("remote", 3) in [(view.name, view.cores) for view in cluster.service.nodes()])
        assert cluster.url not in " ".join(psutil.Process(node.pid).cmdline())


def test_a_command_survives_restarts_through_pytest_celery(cluster, celery_setup, marks):
    job = cluster.submit(marks.wrap_command(marks.build_wait_command()))
    marks.wait_for("start")
    shim = cluster.find_shim()
    for service in (celery_setup.broker, *celery_setup.worker_cluster):
        service.kill()
        service.restart()
    marks.open_gate()
    assert job.wait(45).state == "Finished"
    assert marks.read_lines() == ["start", "end"]
    assert cluster.find_shim().pid == shim.pid
