"""A lack of descriptors or disk space, or an unexpected error, neither ends the shim nor loses an exit code."""

import os
import resource

import psutil
import pytest

from gridgate.shim.client import ShimConnectionError
from tests.harness import Home, wait_until
from tests.harness.storage_faults import can_mount, fill_disk, mount_small_file_system
from tests.integration.cluster.helpers import read_output
from tests.integration.shim.driver import ShimDriver, get_outcomes

requires_mount = pytest.mark.skipif(not can_mount(), reason="mounts a small file system")

FAIL_ONCE = """
from gridgate.shim.{module} import {class_name} as cls

original_method = cls.{method}

def fail_once(*arguments):
    cls.{method} = original_method
    raise RuntimeError("injected")

cls.{method} = fail_once
"""


@pytest.fixture
def shim_on_small_disk():
    with Home() as home, mount_small_file_system(home.home, 2):
        driver = ShimDriver(home)
        yield driver, home.home
        driver.client.close()


def test_1000_slots_work_with_1024_descriptors(shim, monkeypatch):
    shim.restart_with_startup_code(monkeypatch, "from resource import *; setrlimit(RLIMIT_NOFILE, (1024, 1024))")
    assert shim.read_output(shim.run_commands("mkfifo gate; ulimit -n").serial) == "1024\n"
    serials = [shim.start_commands("read line < gate; exit 3", "exit 4") for _ in range(1000)]
    wait_until(lambda: shim.spool.status_file.read_bytes().count(b'"spawned"') == 1001)
    assert psutil.Process(shim.pid).num_fds() < 256
    with open(shim.work_directory / "gate", "w") as gate:
        print("\n" * 1000, file=gate, flush=True)
        for serial in serials:
            assert get_outcomes(shim.wait_for_report(serial)) == [("exited", 3), ("exited", 4)]


def test_a_lack_of_descriptors_only_delays_results_and_launches(shim, marks):
    serial, pid = shim.start_commands(marks.wrap_command(f"sleep 600 & {marks.build_wait_command()}; exit 3")), shim.pid
    marks.wait_for("start")
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    # poll(2) refuses more entries than the limit, and the shim has more than 8 descriptors open.
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (8, limits[1]))
    report = shim.run_commands(marks.build_write_command("returned"))
    assert (report.results, report.is_remainder_unstarted) == ([], True) and "open files" in report.node_error
    marks.open_gate()
    wait_until(lambda: "will retry" in shim.spool.log.read_text())
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert get_outcomes(shim.wait_for_report(serial)) == [("exited", 3)]
    assert (get_outcomes(shim.run_commands("true")), shim.pid) == ([("exited", 0)], pid)
    assert marks.read_lines() == ["start", "end"] and not psutil.Process(pid).children()


@pytest.mark.parametrize(
    "target",
    [
        "runner.Runner.accept_assignment",
        "runner.Runner._record_result",
        "runner.Runner.close_assignment",
        "runner.Runner.poll_assignments",
        "capture.Capture.open",
        "server.Server._send_reports",
        "retention.RetentionCleaner.run_step",
    ],
)
def test_an_unexpected_error_does_not_end_the_shim(shim, marks, monkeypatch, target):
    module, class_name, method = target.split(".")
    shim.restart_with_startup_code(monkeypatch, FAIL_ONCE.format(module=module, class_name=class_name, method=method))
    pid, serial = shim.pid, shim.start_commands(f"{marks.build_write_command('ran')}; exit 3")
    try:
        report = shim.wait_for_report(serial)
    except ShimConnectionError:
        shim.reconnect()
        (report,) = shim.client.adopt([serial])
    assert report.is_remainder_unstarted and get_outcomes(report) == [("exited", 3)] * marks.count("ran")
    assert (get_outcomes(shim.run_commands("true")), shim.pid) == ([("exited", 0)], pid)
    assert "injected" in shim.spool.log.read_text()


@requires_mount
def test_a_full_disk_loses_no_exit_code_even_with_a_kill_and_starts_nothing(shim_on_small_disk, marks):
    shim, mount_point = shim_on_small_disk
    serial = shim.start_commands(marks.wrap_command(f"{marks.build_wait_command()}; echo lost; exit 3"))
    marks.wait_for("start")
    with open(shim.spool.status_file, "ab") as file:  # Use up the file's last page.
        file.write(b"\n" * (-file.tell() % os.sysconf("SC_PAGESIZE")))
    free_space = fill_disk(mount_point)
    marks.open_gate()
    (result,) = shim.wait_for_report(serial).results
    assert (result.exit_code, result.was_spool_full) == (3, True)
    assert b'"ended"' not in shim.spool.status_file.read_bytes()
    refused_report = shim.run_commands(marks.build_write_command("unjournaled"))
    assert refused_report.results == [] and "space" in refused_report.node_error

    shim.kill_shim()
    assert shim.client.adopt([serial])[0].results == [result]
    free_space()
    assert shim.client.check_health() == ""
    assert [result.was_spool_full for result in shim.run_commands("echo complete").results] == [False]
    shim.kill_and_restart()
    assert shim.client.adopt([serial])[0].results == [result]
    assert marks.read_lines() == ["start", "end"]


@requires_mount
def test_output_that_a_full_disk_has_cut_is_reported(make_cluster):
    cluster = make_cluster(nodes={})
    with mount_small_file_system(cluster.get_spool_path("n"), 2):
        cluster.add_node("n")
        chatty_job = cluster.submit("yes | head -c 5000000; exit 7")
        chatty_job.wait(30)
        assert [subjob.exit_code for subjob in chatty_job.subjobs()] == [7]
        assert "output may be incomplete" in cluster.run_cli("logs", chatty_job.id).stderr
        next_job = cluster.submit("echo next")
        for path in cluster.get_spool_path().glob("output/*/*"):
            path.unlink(missing_ok=True)
        assert (next_job.wait(30).state, read_output(next_job)) == ("Finished", "next\n")
