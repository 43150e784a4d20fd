"""A new shim recovers its predecessor's state from the status file."""

import errno
import os
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridgate.processes import read_boot_id
from gridgate.shim.journal import Journal
from gridgate.shim.protocol import Acknowledge, Cancel
from gridgate.shim.spool import Spool
from tests.harness import wait_until
from tests.integration.shim.driver import get_outcomes

FORMAT_1 = f"""["header",1,"spool",0,0]
["accepted",1,7,"metadata","{read_boot_id()}",null,null]
["starting",1,0,1,"c",1.5,1.0]
["spawned",1,4242,1.0]
["ended",1,[0,1,"exited",3,1.5,0.25,false]]
["starting",1,1,1,"c",2.5,2.0]
["ended",1,[1,1,"exited",0,2.5,0.25,false]]
["closed",1,2]
["refused",2]
""".encode()


def load_journal(content, backlog=b""):
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile(buffering=0) as backlog_file:
        backlog_file.write(backlog)
        spool = Spool(Path(directory))
        spool.create_directories()
        spool.status_file.write_bytes(content)
        return Journal(spool, backlog_file.fileno())


def test_format_1_is_replayed():
    journal = load_journal(FORMAT_1)
    assert (journal.header.spool_id, journal.header.last_serial) == ("spool", 2)
    assert get_outcomes(journal.assignments[1].build_report()) == [("exited", 3), ("exited", 0)]


def test_a_truncated_file_never_reports_a_started_launch_as_unstarted():
    for size in range(FORMAT_1.index(b'["starting"'), len(FORMAT_1)):
        report = load_journal(FORMAT_1[:size]).assignments[1].build_report()
        lines = FORMAT_1[:size].splitlines()
        started_count = sum(line.startswith(b'["starting"') and line.endswith(b"]") for line in lines)
        assert len(report.results) + (report.running_attempt is not None) == started_count


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.binary(max_size=40), st.integers(0, 9))
def test_garbage_between_records_is_ignored(garbage, index):
    lines = FORMAT_1.splitlines()
    assert (
        load_journal(b"\n".join([*lines[:index], garbage, *lines[index:]])).assignments[1].build_report()
        == load_journal(FORMAT_1).assignments[1].build_report()
    )


def test_a_backlog_that_is_partly_or_wholly_in_the_file_is_replayed_once():
    backlog_start = FORMAT_1.index(b'\n["ended",1,[1,')
    expected = load_journal(FORMAT_1).assignments[1].build_report()
    for size in range(backlog_start, len(FORMAT_1) + 1):
        assert load_journal(FORMAT_1[:size], FORMAT_1[backlog_start:]).assignments[1].build_report() == expected


def test_an_unreadable_status_file_is_not_replaced_by_an_empty_one(tmp_path, monkeypatch):
    spool, original_stat = Spool(tmp_path), os.stat
    spool.create_directories()
    spool.status_file.write_bytes(FORMAT_1)

    def fail_for_status_file(path, **options):
        if str(path) == str(spool.status_file):
            raise OSError(errno.EIO, "injected")
        return original_stat(path, **options)

    monkeypatch.setattr(os, "stat", fail_for_status_file)
    with pytest.raises(OSError, match="injected"), tempfile.TemporaryFile() as backlog_file:
        Journal(spool, backlog_file.fileno())
    assert spool.status_file.read_bytes() == FORMAT_1


def test_a_later_format_is_refused(shim):
    with pytest.raises(OSError, match=r"format 2.*Upgrade"):
        shim.kill_and_restart(lambda content: content.replace(b'["header",1,', b'["header",2,'))


@pytest.mark.parametrize("missing_record", [b"nothing", b'["spawned"'])
def test_an_inherited_attempt_runs_until_its_last_process_exits(shim, marks, missing_record):
    serial = shim.start_commands(
        "true",
        f"echo kept; setsid sh -c '{marks.build_write_command('child')}; {marks.build_wait_command()}' & "
        f"{marks.build_wait_command('leader')}",
        marks.build_write_command("third"),
    )
    marks.wait_for("child")

    def damage_records(content):
        lines = [line for line in content.splitlines() if not line.startswith(missing_record)]
        return b"\n".join([*lines, b'["ended",1,[1,'])

    shim.kill_and_restart(damage_records)
    marks.open_gate("leader")
    shim.run_commands("sleep 0.6")
    (report,) = shim.client.adopt([serial])
    assert (report.running_attempt, report.is_inherited, report.is_remainder_unstarted) == ((1, 1), True, True)
    marks.open_gate()
    assert get_outcomes(shim.wait_for_report(serial)) == [("exited", 0), ("vanished", None)]
    assert (shim.read_output(serial, 1), marks.read_lines()) == ("kept\n", ["child"])


def test_an_inherited_attempt_can_be_canceled(shim, marks):
    serial = shim.start_commands(marks.wrap_command(marks.build_wait_command("never")))
    marks.wait_for("start")
    shim.kill_and_restart()
    shim.client.send([Cancel(serial)])
    assert get_outcomes(shim.wait_for_report(serial)) == [("canceled", None)]


def test_after_a_reboot_running_attempts_are_lost_and_later_launches_are_uncertain(shim, marks):
    finished_serial = shim.run_commands("true").serial
    interrupted_serial = shim.start_commands(marks.wrap_command(marks.build_wait_command("never")), "true")
    marks.wait_for("start")
    shim.kill_and_restart(lambda content: content.replace(read_boot_id().encode(), b"earlier-boot"))
    reports = shim.client.adopt([finished_serial, interrupted_serial])
    assert [(get_outcomes(report), report.is_remainder_unstarted) for report in reports] == [
        ([("exited", 0)], True),
        ([("vanished", None)], False),
    ]


def test_acknowledged_assignments_are_archived_and_then_expire(shim, marks):
    running_serial = shim.start_commands(marks.wrap_command(marks.build_wait_command("never")))
    marks.wait_for("start")
    for _ in range(30):
        assignment = shim.build_assignment("echo out")
        assignment.metadata = "n" * 100_000
        shim.client.send([assignment])
        shim.client.send([Acknowledge([shim.wait_for_report(assignment.serial).serial])])
    shim.client.check_health()
    shim.kill_and_restart()
    assert shim.spool.status_file.stat().st_size < 1.2e6
    assert shim.client.handshake_reply.unacknowledged_serials == [running_serial]
    assert [report.serial for report in shim.client.read_archive(0)] == list(range(1, 32))
    assert get_outcomes(shim.client.adopt([2])[0]) == [("exited", 0)]

    for path in (*shim.spool.archive_directory.iterdir(), *shim.spool.output_directory.glob("*/*")):
        os.utime(path, (0, time.time() - 2000))
    shim.kill_and_restart()
    wait_until(
        lambda: (
            {path.name.partition(".")[0] for path in shim.spool.output_directory.glob("*/*")} == {str(running_serial)}
        )
    )
    (expired,) = shim.client.adopt([2])
    assert (expired.is_known, expired.is_remainder_unstarted, shim.client.handshake_reply.last_serial) == (
        False,
        False,
        31,
    )


def test_temporary_files_of_an_interrupted_compaction_are_deleted(shim):
    paths = [shim.spool.path / ".status.0a1b2c3d", shim.spool.archive_directory / ".1-9.json.gz.0a1b2c3d"]
    for path in paths:
        path.write_text("partial")
    shim.kill_and_restart()
    assert not any(path.exists() for path in paths)
