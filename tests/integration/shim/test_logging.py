"""The shim's log file."""

import os
from datetime import datetime

from gridgate.logs import MAX_FILE_BYTES
from gridgate.shim.client import stop_shim
from gridgate.shim.protocol import Cancel
from tests.integration.shim.driver import get_outcomes


def read_messages(shim):
    """Return the log's messages, after checking that each has a timestamp."""
    messages = []
    for line in shim.spool.log.read_text().splitlines():
        timestamp, _level, _logger, message = line.split(" ", 3)
        assert datetime.fromisoformat(timestamp).tzinfo
        messages.append(message)
    return messages


def test_start_connection_and_stop_are_logged_but_successful_launches_are_not(shim):
    pid = shim.pid
    shim.run_commands("true", "echo output", "exit 3")
    stop_shim(shim.spool)
    started, connected, stopped = read_messages(shim)
    assert started.startswith(f"Shim started: pid={pid} ") and started.endswith(" adopted_attempts=0")
    assert connected.startswith("Worker connected: ")
    assert stopped == f"Shim stopped: pid={pid} reason=sigterm"


def test_a_failed_launch_is_logged_with_its_reason(shim):
    shim.run_commands("true", launch={"stdin": "missing"})
    expected = "Launch failed: job_id=1 ordinal=0 attempt=1 reason='missing: No such file or directory'"
    assert read_messages(shim)[-1] == expected


def test_a_timeout_is_logged_once(shim):
    shim.run_commands("sleep 600", time_limit=0.05)
    assert read_messages(shim).count("Attempt timed out: job_id=1 ordinal=0 attempt=1") == 1


def test_a_cancellation_and_its_sigkill_are_logged_once(shim, marks):
    serial = shim.start_commands("true", f"trap '' TERM; {marks.build_write_command('ready')}; exec sleep 600")
    marks.wait_for("ready")
    shim.client.send([Cancel(serial), Cancel(serial)])
    shim.wait_for_report(serial)
    assert read_messages(shim)[2:] == [
        "Attempt canceled: job_id=1 ordinal=1 attempt=1",
        "Killed processes that outlived SIGTERM: job_id=1 ordinal=1 attempt=1 process_count=1",
    ]


def test_an_adopted_attempt_is_counted_and_its_loss_is_logged(shim, marks):
    serial = shim.start_commands(marks.wrap_command(marks.build_wait_command()))
    marks.wait_for("start")
    shim.kill_and_restart()
    marks.open_gate()
    shim.wait_for_report(serial)
    started, _connected, lost = read_messages(shim)[-3:]
    assert started.endswith(" adopted_attempts=1")
    assert lost.startswith("Attempt lost") and lost.endswith(": job_id=1 ordinal=0 attempt=1")


def test_no_log_descriptor_reaches_a_command_after_a_rotation(shim):
    os.truncate(shim.spool.log, MAX_FILE_BYTES)
    shim.kill_and_restart()
    assert shim.spool.log.stat().st_size < MAX_FILE_BYTES
    report = shim.run_commands("ls /proc/$$/fd; true")
    assert shim.read_output(report.serial).split() == ["0", "1", "2"]


def test_the_shim_works_when_its_log_cannot_be_written(shim):
    shim.spool.log.unlink()
    shim.spool.log.symlink_to("/dev/full")
    shim.kill_and_restart()
    assert get_outcomes(shim.run_commands("true", launch={"stdin": "missing"})) == [("not_launched", 127)]
    assert get_outcomes(shim.run_commands("sleep 600", time_limit=0.05)) == [("timed_out", 143)]
    assert get_outcomes(shim.run_commands("true")) == [("exited", 0)]
