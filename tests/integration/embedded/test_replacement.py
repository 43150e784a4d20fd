"""Replacement of a running cluster that another installation or version started."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gridgate
from gridgate.embedded import liveness
from gridgate.embedded.installation import compute_content_checksum
from gridgate.embedded.liveness import ALL_ROLES, SUPERVISOR, WORKER_ROLES, get_pid
from gridgate.errors import Unavailable
from gridgate.settings import load_settings
from tests.harness import Home, wait_until
from tests.integration.embedded.support import allocate_dashboard_ports, kill_processes

# Records the processes that hold the workers' locks when a command first connects to Redis through redis-py.
RECORD_WORKERS_AT_FIRST_REQUEST = """
import os, sys
if sys.orig_argv[2:4] == ["-m", "gridgate"] and (path := os.environ.pop("WORKER_PIDS_PATH", None)):
    from pathlib import Path
    from redis.connection import UnixDomainSocketConnection
    from gridgate.embedded.liveness import WORKER_ROLES, get_pid
    connect = UnixDomainSocketConnection._connect
    def record_and_connect(self):
        if not os.path.exists(path):
            Path(path).write_text(str([get_pid(Path(os.environ["GRIDGATE_HOME"]), role) for role in WORKER_ROLES]))
        return connect(self)
    UnixDomainSocketConnection._connect = record_and_connect
"""


@pytest.fixture
def home():
    settings = {"node": {"cores": 2, "cancel_grace": 1}, **allocate_dashboard_ports()}
    with Home(settings, {"site/sitecustomize.py": RECORD_WORKERS_AT_FIRST_REQUEST}) as home:
        yield home


def get_pids(home):
    return {name: pid for name in (SUPERVISOR, *ALL_ROLES) if (pid := get_pid(home.home, name))}


def read_shim_pids(home):
    return [path.read_text() for path in home.home.glob("spool/*/keeper.lock")]


def start_as_other_installation(home, marks, *up_options, env=None):
    """Start a cluster with one running command, and change its recorded checksums."""
    home.run_cli("up", *up_options, env=env, code=0)
    home.run_cli("submit", "--", marks.wrap_command(marks.build_wait_command()), code=0)
    marks.wait_for("start")
    home.write("run/installation", f"{get_pid(home.home, SUPERVISOR)} 1 1\n")


def assert_command_completes_once(home, marks):
    marks.open_gate()
    home.run_cli("wait", 1, code=0)
    assert marks.read_lines() == ["start", "end"]


@pytest.mark.parametrize(
    ("arguments", "up_options", "exit_code"),
    [(["up"], ["--dashboards"], 0), (["run", "--", "true"], [], 0), (["down"], [], 1)],
    ids=["up", "run", "down"],
)
def test_roles_are_replaced_before_the_first_request(home, marks, arguments, up_options, exit_code):
    start_as_other_installation(home, marks, *up_options)
    old_pids, shim_pids = get_pids(home), read_shim_pids(home)

    env = {"PYTHONPATH": str(home.home / "site"), "WORKER_PIDS_PATH": str(home.work / "pids")}
    assert "another installation" in home.run_cli(*arguments, env=env, code=exit_code).stderr
    assert (home.work / "pids").read_text() == str([None] * len(WORKER_ROLES))
    new_pids = get_pids(home)
    assert new_pids.keys() == old_pids.keys() and set(new_pids.values()).isdisjoint(old_pids.values())
    assert read_shim_pids(home) == shim_pids

    home.run_cli("up", code=0)
    assert get_pids(home) == new_pids
    assert_command_completes_once(home, marks)
    home.run_cli("down", code=0)
    wait_until(lambda: not home.list_processes(), 3)


def test_the_node_keeps_its_name_while_its_shim_runs(home, marks):
    start_as_other_installation(home, marks, env={"GRIDGATE_NODE_NAME": "original"})
    home.run_cli("up", code=0)
    assert [node["name"] for node in home.run_json("nodes")] == ["original"]
    assert_command_completes_once(home, marks)


def test_queries_and_jobs_neither_use_nor_replace_the_cluster(home, marks):
    start_as_other_installation(home, marks)
    pids = get_pids(home)
    assert "gridgate up" in home.run_cli("list", code=1).stderr
    assert "outside a job" in home.run_cli("submit", "--", "true", env={"GRIDGATE_ATTEMPT": "x"}, code=1).stderr
    with pytest.raises(Unavailable, match="another installation"):
        liveness.check_not_down(load_settings(home.home))
    assert get_pids(home) == pids


def test_a_missing_or_stale_record_means_another_installation(home):
    home.run_cli("up", code=0)
    record_path = home.home / "run" / "installation"
    record = record_path.read_text()
    assert not liveness.runs_other_installation(home.home)
    record_path.write_text(f"1 {record.split(maxsplit=1)[1]}")
    assert liveness.runs_other_installation(home.home)

    pid, _, content_checksum = record.split()
    record_path.write_text(f"{pid} 1 {content_checksum}")  # The same code at another path.
    assert not liveness.runs_other_installation(home.home)

    record_path.write_text(record)
    kill_processes(home, SUPERVISOR)
    assert not liveness.runs_other_installation(home.home)
    record_path.unlink()
    assert liveness.runs_other_installation(home.home)
    home.run_cli("down", code=0)
    wait_until(lambda: not home.list_processes(), 3)


def test_the_content_checksum_depends_only_on_the_source_text(tmp_path):
    package = shutil.copytree(Path(gridgate.__file__).parent, tmp_path / "gridgate")

    def compute_copy_checksum():
        source = "from gridgate.embedded.installation import *; print(compute_content_checksum())"
        return int(subprocess.check_output([sys.executable, "-c", source], cwd=tmp_path))

    original_checksum = compute_copy_checksum()
    assert original_checksum == compute_content_checksum()
    with next(package.rglob("*.lua")).open("a") as file:
        file.write("\n")
    assert compute_copy_checksum() != original_checksum
