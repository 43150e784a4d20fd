"""`run`, `submit` and `wait`, run as real processes."""

import os
import pty
import signal
from contextlib import suppress

import pytest

from tests.harness import wait_until


@pytest.fixture
def cluster(shared_cluster):
    return shared_cluster


def test_run_separates_streams_and_passes_only_requested_variables(cluster):
    command = 'printf "%s\\377" "$PWD $A ${B:-} ${SECRET:-none}"; echo oops >&2'
    env = {"B": "2", "SECRET": "x"}
    result = cluster.run_cli("run", "--env", "A=1", "--export", "B", "--", command, env=env, text=False)
    assert (result.returncode, result.stdout) == (0, f"{cluster.work} 1 2 none".encode() + b"\xff")
    assert b"oops\n" in result.stderr


def test_items_are_not_interpreted_by_the_shell(cluster):
    items = ["a b", "$(touch owned)", "it's", "*"]
    result = cluster.run_cli("run", "--each", "-", "--", "printf", "%s\\n", "<{}>", input="\r\n".join(items), code=0)
    assert sorted(result.stdout.splitlines()) == sorted(f"<{item}>" for item in items)


def test_key_reruns_a_failure_and_then_returns_the_stored_result(cluster, marks):
    command = f"{marks.build_write_command('{}')}; [ {{}} != 2 -o -e fixed ]"
    args = ["run", "--key", "nightly", "--sweep", "1-3", "--", command]
    assert "index 2: exit code 1" in cluster.run_cli(*args, code=60).stderr
    (cluster.work / "fixed").touch()
    assert cluster.run_json("rerun", "key:nightly", "--dry-run")["subjobs"] == 1
    report = cluster.run_cli(*args, code=0).stderr
    assert "monitored" in report
    assert "rerun" in report
    cluster.run_cli(*args, code=0)
    assert sorted(marks.read_lines()) == ["1", "2", "2", "3"]
    cluster.run_cli("run", "--key", "nightly", "--", "true", code=2)


def test_warnings_exit_10(cluster):
    xml = '<Job><Tasks><Task CommandLine="exit 3" WarningThreshold="0" ErrorThreshold="5"/></Tasks></Job>'
    assert cluster.run_json("run", "-", "--workdir", ".", input=xml, code=10)["subjobs"] == {"WARNING": 1}


@pytest.mark.parametrize(
    ("signal_number", "options", "code", "state"),
    [
        (signal.SIGINT, [], 60, "Canceled"),
        (signal.SIGTERM, ["--cancel-on-term"], 60, "Canceled"),
        (signal.SIGTERM, [], -signal.SIGTERM, "Finished"),
    ],
)
def test_signal_determines_exit_code_and_job_state(cluster, marks, signal_number, options, code, state):
    run = cluster.spawn("run", *options, "--", marks.wrap_command(marks.build_wait_command()))
    marks.wait_for("start")
    run.send_signal(signal_number)
    assert "Traceback" not in run.communicate(timeout=45)[1]
    marks.open_gate()
    assert (run.returncode, cluster.client.get("last").wait(45).state) == (code, state)


def test_sigint_does_not_cancel_a_job_that_another_command_submitted(cluster, marks):
    args = ["--key", "shared", "--", marks.wrap_command(marks.build_wait_command())]
    job = cluster.client.get(cluster.run_cli("submit", *args, code=0).stdout.strip())
    run = cluster.spawn("run", *args)
    wait_until(lambda: any(event.kind == "monitored" for event in job.history()))
    run.send_signal(signal.SIGINT)
    assert f"gridgate cancel {job.id}" in run.communicate(timeout=45)[1]
    cluster.run_cli("wait", job.id, "--timeout", "0.1", code=90)
    marks.open_gate()
    cluster.run_cli("wait", job.id, code=0)


def test_broken_pipe_exits_without_an_error_message_and_the_job_continues(cluster):
    run = cluster.spawn("run", "--", "seq 100000")
    assert run.stdout.readline() == "1\n"
    run.stdout.close()
    assert run.wait(45) == 1
    assert "Error" not in run.stderr.read()
    assert cluster.client.get("last").wait(45).state == "Finished"


def test_terminal_shows_a_progress_bar_and_escapes_job_output(cluster, marks):
    master_fd, slave_fd = pty.openpty()
    command = f"printf '\\033]0;title\\007\\033[31mred\\n'; {marks.build_wait_command()}"
    run = cluster.spawn("run", "--", command, stdout=slave_fd, stderr=slave_fd, env={"TERM": "xterm"})
    os.close(slave_fd)
    output = b""
    with suppress(OSError), open(master_fd, "rb", buffering=0) as reader:
        while data := reader.read(4096):
            output += data
            if b"0/1" in output:
                marks.open_gate()
    assert run.wait(45) == 0
    assert b"\\x1b]0;title\\x07\x1b[31mred" in output


def test_submit_with_no_control_worker_stores_the_job(make_cluster):
    cluster = make_cluster(controls=0, beat=False, nodes={})
    result = cluster.run_cli("submit", "--", "true", code=0)
    assert result.stdout == "1\n"
    assert "stored" in result.stderr
    assert cluster.run_json("status", code=1)["control_workers"] == 0
    assert "Problem" in cluster.run_cli("status", code=1).stdout
    cluster.redis.kill()
    assert len(cluster.run_cli("list", code=1).stderr.splitlines()) == 1
