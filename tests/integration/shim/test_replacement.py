"""A shim that runs other code than is installed is replaced as soon as it has no work."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gridgate
from gridgate.shim.client import stop_shim
from gridgate.shim.code_version import compute_code_version, list_source_files
from gridgate.shim.protocol import Acknowledge
from tests.harness import wait_until
from tests.harness.system import is_alive
from tests.integration.shim.driver import get_outcomes


@pytest.fixture
def package_copy(tmp_path):
    """A directory for PYTHONPATH that holds a copy of the gridgate package."""
    shutil.copytree(Path(gridgate.__file__).parent, tmp_path / "site" / "gridgate")
    return tmp_path / "site"


def modify_shim_source(package_copy):
    with open(package_copy / "gridgate/shim/runner.py", "a") as file:
        file.write("# Modified.\n")


@pytest.fixture
def outdated_shim(shim, package_copy, monkeypatch):
    """The driver, connected to a shim with modified source. The next shim has the original source."""
    modify_shim_source(package_copy)
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(package_copy))
        stop_shim(shim.spool)
        shim.reconnect()
    assert shim.client.handshake_reply.code_version != compute_code_version()
    return shim


def test_the_code_version_covers_every_module_that_the_shim_imports():
    script = """
import sys, gridgate.shim.__main__
print(*(module.__file__ for name, module in sys.modules.items() if name.startswith("gridgate")), sep="\\n")
"""
    imported_files = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).splitlines()
    assert set(map(Path, imported_files)) <= set(list_source_files())


def test_the_code_version_depends_on_the_interpreter(monkeypatch):
    code_version = compute_code_version()
    monkeypatch.setattr(sys, "version", "3.99.0")
    assert compute_code_version() != code_version


def test_a_current_shim_is_kept(shim):
    pid = shim.pid
    shim.reconnect()
    assert (shim.pid, shim.client.is_outdated) == (pid, False)


def test_a_replacement_that_also_differs_does_not_cause_a_restart_loop(outdated_shim):
    assert not outdated_shim.client.is_outdated


def test_an_idle_outdated_shim_is_replaced_and_no_assignment_runs_twice(outdated_shim, marks):
    shim, old_pid = outdated_shim, outdated_shim.pid
    spool_id = shim.client.handshake_reply.spool_id
    finished = shim.build_assignment(marks.build_write_command("finished"))
    undelivered = shim.build_assignment(marks.build_write_command("undelivered"))
    shim.client.send([finished])
    shim.client.send([Acknowledge([shim.wait_for_report(finished.serial).serial])])
    shim.client.check_health()

    shim.reconnect()
    wait_until(lambda: not is_alive(old_pid))
    reply = shim.client.handshake_reply
    assert (reply.code_version, reply.spool_id, shim.client.is_outdated) == (compute_code_version(), spool_id, False)
    finished_report, undelivered_report = shim.client.adopt([finished.serial, undelivered.serial])
    assert get_outcomes(finished_report) == [("exited", 0)]
    assert (undelivered_report.is_known, undelivered_report.is_remainder_unstarted) == (False, True)
    shim.client.send([finished, undelivered])
    shim.run_commands(marks.build_write_command("next"))
    assert marks.read_lines() == ["finished", "next"]


def test_an_outdated_shim_is_kept_until_its_assignments_are_acknowledged(outdated_shim, marks):
    shim, old_pid = outdated_shim, outdated_shim.pid
    serial = shim.start_commands(marks.wrap_command(f"{marks.build_wait_command()}; exit 7"))
    marks.wait_for("start")
    shim.reconnect()
    assert (shim.pid, shim.client.is_outdated) == (old_pid, True)

    marks.open_gate()
    assert get_outcomes(shim.wait_for_report(serial)) == [("exited", 7)]
    shim.reconnect()
    assert (shim.pid, shim.client.is_outdated) == (old_pid, True)

    shim.client.send([Acknowledge([serial])])
    shim.client.check_health()
    shim.reconnect()
    assert shim.pid != old_pid


def test_a_node_replaces_its_outdated_shim_when_it_becomes_idle(make_cluster, package_copy, marks):
    cluster = make_cluster(nodes={})
    node = cluster.add_node("node1", env={"PYTHONPATH": str(package_copy)})
    job = cluster.submit(marks.wrap_command(marks.build_wait_command()))
    marks.wait_for("start")
    old_shim = cluster.find_shim()

    modify_shim_source(package_copy)
    node.restart()
    log_path = cluster.get_spool_path() / "keeper.log"
    wait_until(lambda: log_path.read_text().count("Worker connected") >= 2)
    assert cluster.find_shim() == old_shim

    marks.open_gate()
    wait_until(lambda: cluster.find_shim() not in (None, old_shim))
    next_job = cluster.submit(marks.build_write_command("next"))
    assert [view.state for view in cluster.client.wait([job, next_job], 60)] == ["Finished", "Finished"]
    assert marks.read_lines() == ["start", "end", "next"]
    assert log_path.read_text().count("Shim started") == 2
