"""Launching, terminating and reporting commands."""

import os
import signal

import pytest

from gridgate.shim.client import WorkerSuperseded, stop_shim
from gridgate.shim.protocol import Cancel
from tests.harness import wait_until
from tests.harness.system import is_alive
from tests.integration.shim.driver import get_outcomes


def test_exit_codes_and_output_are_reported(shim):
    report = shim.run_commands(
        "true", "echo out; echo err >&2; exit 3", "kill -9 $$", "ls /proc/$$/fd; grep -E 'Sig(Ign|Blk)' /proc/$$/status"
    )
    assert get_outcomes(report) == [("exited", 0), ("exited", 3), ("exited", 137), ("exited", 0)]
    assert [result.has_output for result in report.results] == [False, True, False, True]
    assert (shim.read_output(1, 1), shim.read_output(1, 1, "stderr")) == ("out\n", "err\n")
    *descriptors, _, _, _, ignored_signals = shim.read_output(1, 3).split()
    assert descriptors == ["0", "1", "2"]
    assert int(ignored_signals, 16) & 0x7FFFFFFF == 0


def test_streams_are_redirected_to_files(shim):
    (shim.work_directory / "in").write_text("input\n")
    shim.run_commands("cat; echo err >&2", launch={"stdin": "in", "stdout": "both", "stderr": "./both"})
    assert (shim.work_directory / "both").read_text() == "input\nerr\n"


@pytest.mark.parametrize(
    ("options", "expected_reason"),
    [
        ({"launch": {"workdir": "/no/such"}}, "/no/such: No such file"),
        ({"launch": {"stdout": "missing/out"}}, "missing/out: No such file"),
        ({"shell": "no-such-shell"}, "no-such-shell"),
        ({"env": {"BIG": "x" * 200_000}}, "too long"),
    ],
)
def test_the_reason_for_a_failed_launch_is_in_its_stderr(shim, options, expected_reason):
    # The first launch is in a launch process, and the second is direct, because the account is then cached.
    report = shim.run_commands("true", "true", **options)
    assert (get_outcomes(report), report.node_error) == ([("not_launched", 127)] * 2, "")
    assert expected_reason in shim.read_output(1, 0, "stderr")
    assert shim.read_output(1, 1, "stderr") == shim.read_output(1, 0, "stderr")


def test_launches_that_are_pending_after_start_within_are_returned(shim, marks):
    serial = shim.start_commands(marks.build_wait_command(), marks.build_write_command("second"), start_within=0.05)
    assert shim.wait_for_report(serial, allow_running=True).running_attempt == (0, 1)
    marks.open_gate()
    assert get_outcomes(shim.wait_for_report(serial)) == [("exited", 0)]
    assert marks.read_lines() == []


def test_stop_on_failure_returns_the_launches_after_a_failure(shim, marks):
    report = shim.run_commands("false", marks.build_write_command("second"), stop_on_failure=True)
    assert get_outcomes(report) == [("exited", 1)]
    assert marks.read_lines() == []


@pytest.mark.parametrize("outcome", ["canceled", "timed_out", "exited"])
def test_no_descendant_outlives_its_result(shim, marks, outcome):
    child = f"sh -c '{marks.build_write_command('$$')}; sleep 600'"
    tree = (
        f"{child} & (trap '' TERM; {child}) & setsid {child} & (setsid env -i {child} &); {marks.build_wait_command()}"
    )
    serial = shim.start_commands(tree, time_limit=2 if outcome == "timed_out" else None)
    marks.wait_for("", 4)
    if outcome == "canceled":
        shim.client.send([Cancel(serial)])
    elif outcome == "exited":
        marks.open_gate()
    assert shim.wait_for_report(serial).results[0].outcome == outcome
    assert not any(is_alive(int(pid)) for pid in marks.read_lines())


def test_a_short_commands_orphan_is_terminated_and_a_concurrent_commands_is_not(shim, marks):
    concurrent_serial = shim.start_commands(
        f"(setsid sh -c '{marks.build_write_command('$$')}; sleep 600' &); {marks.build_wait_command()}"
    )
    marks.wait_for("", 1)
    shim.run_commands(f"setsid sleep 600 & {marks.build_write_command('$!')}")
    assert [is_alive(int(pid)) for pid in marks.read_lines()] == [True, False]
    marks.open_gate()
    shim.wait_for_report(concurrent_serial)
    assert not is_alive(int(marks.read_lines()[0]))


def test_an_assignment_is_accepted_once_and_never_after_its_refusal(shim, marks):
    duplicated = shim.build_assignment(marks.build_write_command("duplicated"))
    delayed = shim.build_assignment(marks.build_write_command("delayed"))
    shim.client.send([duplicated, duplicated])
    shim.wait_for_report(duplicated.serial)
    assert not shim.client.adopt([delayed.serial])[0].is_known
    shim.kill_and_restart()
    shim.client.send([duplicated, delayed])
    shim.run_commands("true")
    assert marks.read_lines() == ["duplicated"]


def test_an_older_worker_is_rejected_even_by_the_next_shim(shim):
    old_client, shim.client = shim.client, shim.connect()
    with pytest.raises(WorkerSuperseded):
        wait_until(old_client.receive_reports)
    old_client.close()
    shim.kill_and_restart()
    with pytest.raises(WorkerSuperseded):
        shim.connect(worker_start_ns=1)


def test_sigterm_waits_for_running_commands(shim, marks):
    serial, pid = shim.start_commands(marks.wrap_command(f"{marks.build_wait_command()}; exit 4")), shim.pid
    marks.wait_for("start")
    reaper_pid = shim.reaper_pid
    shim.client.close()
    os.kill(pid, signal.SIGTERM)
    marks.open_gate()
    wait_until(lambda: not is_alive(pid) and not is_alive(reaper_pid))
    shim.client = shim.connect()
    assert get_outcomes(shim.client.adopt([serial])[0]) == [("exited", 4)]
    pid = shim.pid
    stop_shim(shim.spool)
    wait_until(lambda: not is_alive(pid))
