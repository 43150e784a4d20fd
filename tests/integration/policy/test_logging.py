"""The control worker's log records for filter failures and for the lifecycle of filter processes."""

import ast
import logging
import os
import re
import signal

import pytest

from gridgate.policy.evaluation import ReleaseRequest
from tests.harness import Home, wait_until
from tests.harness.system import is_alive
from tests.integration.policy.helpers import (
    JOB_ID,
    build_edit_command,
    evaluate_activation,
    evaluate_submission,
    make_job,
)

FILTER_SOURCE = """
import os, time
from gridgate import Filter

class SiteFilter(Filter):
    def filter_submission(self, job, context):
        return eval(job.name or "None")

    def release(self, job, context):
        eval(job.name or "None")
"""


@pytest.fixture
def read_log(caplog):
    """Return a function that returns the messages logged since its last call."""
    caplog.set_level(logging.DEBUG, "gridgate.policy")

    def read_messages():
        messages = caplog.messages
        caplog.clear()
        return messages

    return read_messages


@pytest.fixture
def python_engine(make_engine):
    filters = {"f": {"python": "site_filters:SiteFilter"}}
    return make_engine(filters, ["f"], ["f"], files={"filters/site_filters.py": FILTER_SOURCE}, timeout=2)


def assert_failure_logged(message, action, result, reason_prefix):
    fields, _, quoted_reason = message.partition(" reason=")
    assert fields == f"Filter call failed: filter=f action={action} job_id={JOB_ID} result={result}"
    assert ast.literal_eval(quoted_reason).startswith(reason_prefix)


def parse_started_pid(message):
    return int(re.fullmatch(r"Filter process started: filter=f pid=(\d+)", message)[1])


@pytest.mark.parametrize(
    ("definition", "action", "result", "reason"),
    [
        ("sleep 60", "submission", "timeout", "it timed out after 2 s"),
        ("kill -9 $$", "submission", "crash", "it was terminated by a signal"),
        ({"program": ["absent"]}, "submission", "not-found", "absent: No such file"),
        ('echo invalid > "$1"; exit 1', "submission", "unreadable", "job.xml, line 1"),
        (build_edit_command('MinCores="0"') + "; exit 1", "submission", "unreadable", "min_units"),
        ("kill -9 $$", "activation", "crash", "it was terminated by a signal"),
        ('echo invalid > "$1"; exit 3', "activation", "hold", "job.xml, line 1"),
        ({"program": ["absent"], "enforce": False}, "activation", "not-found", "absent: No such file"),
    ],
)
def test_program_failure_is_logged_once(make_engine, read_log, definition, action, result, reason):
    engine = make_engine({"f": definition}, ["f"], ["f"], timeout=2 if result == "timeout" else 30)
    evaluate = evaluate_submission if action == "submission" else evaluate_activation
    evaluate(engine)
    (message,) = read_log()
    assert_failure_logged(message, action, result, reason)


@pytest.mark.parametrize(
    ("command", "result", "reason"),
    [(["sh", "-c", "echo disk full; exit 3"], "crash", "disk full (exit code 3)"), (["absent"], "not-found", "absent")],
)
def test_failed_revert_and_release_programs_are_logged(make_engine, read_log, command, result, reason):
    filters = {"f": {"program": ["true"], "revert": command, "release": command}, "rejector": "exit 2"}
    engine = make_engine(filters, ["f", "rejector"])
    evaluate_submission(engine)
    engine.release_resources([ReleaseRequest(make_job(), evaluation_id=1)], ["f"])
    revert_message, release_message = read_log()
    assert_failure_logged(revert_message, "revert", result, reason)
    assert_failure_logged(release_message, "release", result, reason)


def test_failure_in_a_batch_is_logged_with_its_own_job_id(python_engine, read_log):
    jobs = [make_job(id=1), make_job(name="1 / 0"), make_job(id=2)]
    python_engine.release_resources([ReleaseRequest(job, evaluation_id=1) for job in jobs], ["f"])
    (message,) = [message for message in read_log() if message.startswith("Filter call failed")]
    assert_failure_logged(message, "release", "crash", "ZeroDivisionError")


@pytest.mark.parametrize("exit_code", range(5))
def test_program_decisions_are_not_logged(make_engine, read_log, exit_code):
    engine = make_engine({"a": "", "f": f"echo reason; exit {exit_code}"}, ["a", "f"], ["a", "f"])
    evaluate_submission(engine)
    evaluate_activation(engine)
    assert read_log() == []


def test_successful_python_filter_logs_only_its_start_and_exit(python_engine, read_log):
    evaluate_submission(python_engine)
    evaluate_activation(python_engine)
    python_engine.release_resources([ReleaseRequest(make_job(), evaluation_id=1)], ["f"])
    python_engine.close()
    started, exited = read_log()
    assert exited == f"Filter process exited: filter=f pid={parse_started_pid(started)} exit_code=0"


@pytest.mark.parametrize(
    ("expression", "result", "expected_format"),
    [
        ("time.sleep(60)", "timeout", "Filter process killed: filter=f pid={pid} cause=timeout"),
        ("os._exit(3)", "crash", "Filter process exited: filter=f pid={pid} exit_code=3"),
    ],
)
def test_process_termination_during_a_call_is_logged(python_engine, read_log, expression, result, expected_format):
    evaluate_submission(python_engine, name=expression)
    started, terminated, failed = read_log()
    assert terminated == expected_format.format(pid=parse_started_pid(started))
    assert_failure_logged(failed, "submission", result, "")


def test_process_exit_between_calls_is_logged_with_the_restart(python_engine, read_log):
    evaluate_submission(python_engine)
    pid = parse_started_pid(*read_log())
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(pid))
    assert evaluate_submission(python_engine).refusal is None
    exited, restarted = read_log()
    assert exited == f"Filter process exited: filter=f pid={pid} exit_code=-9"
    assert parse_started_pid(restarted) != pid


def test_failure_appears_in_the_control_workers_log(make_cluster):
    settings = {"filters": {"submission": ["f"]}, "filter": {"f": {"program": ["absent"]}}}
    cluster = make_cluster(settings, nodes={}, beat=False)
    job = cluster.submit("true")
    expected = f"Filter call failed: filter=f action=submission job_id={job.id} result=not-found reason="
    wait_until(lambda: expected in cluster.control.read_logs())


def test_filter_test_command_reports_a_failure_without_log_records():
    with Home({"filter": {"f": {"program": ["absent"]}}}) as home:
        job_path = home.work / "job.xml"
        job_path.write_text('<Job><Tasks><Task CommandLine="true"/></Tasks></Job>')
        result = home.run_cli("filter", "test", "f", str(job_path), code=1)
    assert "not-found" in result.stdout
    assert result.stderr == ""
