"""A command is isolated from the shim and from earlier jobs, and a failed launch affects no other."""

import os
import pwd
import sys

import psutil
import pytest

from gridgate.logs import MAX_SIMILAR_MESSAGES
from tests.integration.shim.driver import get_outcomes

requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="switches accounts")
ACCOUNTS = [None, pytest.param("nobody", marks=requires_root)]
NOT_LAUNCHED = [("not_launched", 127)]


def read_stdout(shim, command, **options):
    report = shim.run_commands(command, **options)
    assert get_outcomes(report) == [("exited", 0)]
    return shim.read_output(report.serial)


def read_launch_error(shim, **options):
    report = shim.run_commands("true", **options)
    assert (get_outcomes(report), report.node_error) == (NOT_LAUNCHED, "")
    return shim.read_output(report.serial, stream="stderr")


@pytest.fixture
def private_directory(shim):
    """A world-readable directory inside daemon's directory of mode 700."""
    directory = shim.work_directory / "private" / "run"
    directory.mkdir(parents=True)
    for path in (directory, directory.parent):
        os.chown(path, pwd.getpwnam("daemon").pw_uid, -1)
    directory.parent.chmod(0o700)
    return directory


@pytest.mark.parametrize("launch", [{}, {"stdin": "missing"}, {"workdir": "/proc/self"}])
def test_the_shim_leaves_the_jobs_directory(shim, launch):
    shim.run_commands("true", launch=launch)
    assert psutil.Process(shim.pid).cwd() == "/"


@requires_root
def test_another_accounts_private_directory_is_unreachable(shim, private_directory):
    launch = {"workdir": str(private_directory), "stdout": "result"}
    assert get_outcomes(shim.run_commands("echo secret", account="daemon", launch=launch)) == [("exited", 0)]
    assert "in /proc" in read_launch_error(shim, account="nobody", launch={"workdir": "/proc/self/cwd"})
    assert "in /proc" in read_launch_error(shim, account="nobody", launch={"stdin": "/proc/self/cwd/result"})
    assert "Permission denied" in read_launch_error(shim, account="nobody", launch={"workdir": launch["workdir"]})
    assert "Permission denied" in read_launch_error(
        shim, account="nobody", launch={"workdir": str(private_directory.parent)}
    )


@requires_root
def test_the_shell_is_looked_up_with_the_owners_permissions(shim, private_directory):
    (private_directory / "sh").write_text("#!/bin/sh\necho private\n")
    (private_directory / "sh").chmod(0o755)
    env = {"PATH": str(private_directory)}
    assert read_stdout(shim, "echo public", account="daemon", env=env) == "private\n"
    assert read_stdout(shim, "echo public", account="nobody", env=env) == "public\n"


@pytest.mark.parametrize("account", ACCOUNTS)
@pytest.mark.parametrize("field", ["stdin", "stdout", "stderr", "workdir"])
def test_paths_cannot_reach_the_shim_through_proc(shim, account, field):
    (shim.work_directory / "link").symlink_to("/proc/self")
    prefixes = ["/proc/self", "/proc/thread-self", f"/proc/{shim.pid}", "/dev/fd/..", f"{shim.work_directory}/link"]
    descriptors = [f"fd/{number}" for number in os.listdir(f"/proc/{shim.pid}/fd") if int(number) > 2]
    status_before = shim.spool.status_file.read_bytes()
    for prefix in prefixes:
        for name in (".", "cwd", "root/etc", "fd", "environ", "maps", "mem", "oom_score_adj", *descriptors):
            path = f"{prefix}/{name}"
            assert path in read_launch_error(shim, account=account, launch={field: path})
    assert shim.spool.status_file.read_bytes().startswith(status_before)


def test_paths_cannot_reach_the_shim_through_the_id_of_its_logging_thread(shim):
    # The rate limiter starts its timer thread when it first suppresses a message.
    shim.run_commands(*["true"] * (MAX_SIMILAR_MESSAGES + 1), launch={"stdin": "missing"})
    (thread_id,) = {thread.id for thread in psutil.Process(shim.pid).threads()} - {shim.pid}
    assert "shim's directory" in read_launch_error(shim, launch={"stdin": f"/proc/{thread_id}/maps"})


def test_a_relative_path_cannot_reach_the_shim_through_proc(shim):
    assert "shim's directory" in read_launch_error(shim, launch={"workdir": "/proc", "stdin": "self/maps"})


@pytest.mark.parametrize("options", [{"shell": "/proc/self/exe"}, {"shell": "exe", "env": {"PATH": "/proc/self"}}])
def test_the_shell_cannot_be_reached_through_proc(shim, options):
    assert "in /proc" in read_launch_error(shim, **options)


def test_other_files_in_proc_and_directories_named_like_the_shims_pid_are_usable(shim):
    directory = shim.work_directory / "proc" / str(shim.pid)
    directory.mkdir(parents=True)
    shim.run_commands("cut -d' ' -f1", launch={"workdir": str(directory), "stdin": "/proc/version", "stdout": "result"})
    assert (directory / "result").read_text() == "Linux\n"
    assert read_stdout(shim, "cut -d' ' -f1", launch={"stdin": f"/proc/{os.getpid()}/stat"}) == f"{os.getpid()}\n"


@pytest.mark.parametrize("account", ACCOUNTS)
@pytest.mark.parametrize(
    ("launch", "expected_stream"),
    [
        ({"stderr": "/dev/stdout"}, "stdout"),
        ({"stdin": "/dev/stdin", "stdout": "/dev/stdout", "stderr": "/dev/fd/1"}, "stdout"),
        ({"stdin": "/proc/self/fd/0", "stdout": "/proc/self/fd/2", "stderr": "/dev/stderr"}, "stderr"),
    ],
)
def test_standard_stream_paths_name_the_commands_own_streams(shim, account, launch, expected_stream):
    report = shim.run_commands("cat; echo out; echo err >&2", account=account, launch=launch)
    assert shim.read_output(report.serial, stream=expected_stream) == "out\nerr\n"
    assert not {"out", "err"} & set(shim.spool.log.read_text().splitlines())


@pytest.mark.parametrize("account", ACCOUNTS)
def test_a_command_gets_three_descriptors_while_others_are_open(shim, marks, account):
    shim.start_commands(marks.build_wait_command(), "true")
    launch = {"stdin": "/dev/null", "stderr": "/dev/null"}
    assert read_stdout(shim, "ls /proc/$$/fd; true", account=account, launch=launch).split() == ["0", "1", "2"]


def test_the_shim_holds_no_descriptor_for_a_single_command_or_an_ended_assignment(shim, marks):
    shim.client.check_health()
    descriptor_count = psutil.Process(shim.pid).num_fds()
    for _ in range(5):
        shim.start_commands(marks.build_wait_command(), launch={"stdin": "/dev/null"})
    shim.run_commands("true", "echo output", "true", "true")
    shim.run_commands("true", "false", "true", stop_on_failure=True)
    shim.run_commands("true", "true", launch={"stdin": "/dev/null", "stdout": "missing/out"})
    assert psutil.Process(shim.pid).num_fds() == descriptor_count


@pytest.mark.parametrize(
    "change",
    [
        "fcntl.fcntl(1, fcntl.F_SETFL, os.O_NONBLOCK)",
        "fcntl.flock(1, fcntl.LOCK_EX)",
        "fcntl.fcntl(0, fcntl.F_SETFL, os.O_NONBLOCK)",
        "fcntl.flock(0, fcntl.LOCK_SH)",
        "os.fchmod(1, 0o666)",
        'os.link(os.readlink("/proc/self/fd/1"), "link")',
    ],
)
def test_a_jobs_changes_to_its_streams_do_not_reach_the_next_job(shim, change):
    inspection_command = "grep -hE '^(flags|lock)' /proc/$$/fdinfo/[01]; stat -L -c '%a %h' /proc/$$/fd/1"
    expected = read_stdout(shim, inspection_command)
    assert (
        get_outcomes(shim.run_commands("true", f"{sys.executable} -c 'import fcntl, os; {change}'"))
        == [("exited", 0)] * 2
    )
    assert read_stdout(shim, inspection_command) == expected


@requires_root
def test_a_command_has_only_its_accounts_groups(shim, monkeypatch):
    shim.restart_with_startup_code(monkeypatch, "import os; os.setgroups([4242]); os.setgid(4243)")
    for account in ("daemon", "nobody", None):
        entry = pwd.getpwnam(account or "root")
        groups = {int(word) for word in read_stdout(shim, "id -G", account=account).split()}
        assert groups == set(os.getgrouplist(entry.pw_name, entry.pw_gid))


@pytest.mark.parametrize("account", ACCOUNTS)
def test_an_unexpected_exception_fails_only_its_launch(shim, monkeypatch, marks, account):
    startup_code = """
import sys

def raise_for_one_command(event, arguments):
    if event in ("subprocess.Popen", "os.exec") and "defective" in arguments[1]:
        raise NotImplementedError("injected")

sys.addaudithook(raise_for_one_command)
"""
    shim.restart_with_startup_code(monkeypatch, startup_code)
    pid, concurrent_serial = shim.pid, shim.start_commands(f"{marks.build_wait_command()}; exit 3")
    report = shim.run_commands("defective", "true", "defective", account=account)
    assert (get_outcomes(report), report.node_error) == ([*NOT_LAUNCHED, ("exited", 0), *NOT_LAUNCHED], "")
    assert "NotImplementedError: injected" in shim.read_output(report.serial, stream="stderr")
    assert shim.spool.log.read_text().count("Traceback") == 1
    marks.open_gate()
    assert (get_outcomes(shim.wait_for_report(concurrent_serial)), shim.pid) == ([("exited", 3)], pid)


@requires_root
def test_a_denied_switch_of_account_fails_the_launch_and_not_the_node(shim, monkeypatch):
    startup_code = """
import errno, os

def deny_setgroups(groups):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))

os.setgroups = deny_setgroups
"""
    shim.restart_with_startup_code(monkeypatch, startup_code)
    assert "account nobody: Operation not permitted" in read_launch_error(shim, account="nobody")
    assert read_stdout(shim, "id -u") == "0\n"


def test_an_exception_in_the_account_lookup_fails_only_its_assignment(shim):
    assert "null" in read_launch_error(shim, account="no\0body")
    assert read_stdout(shim, "echo alive") == "alive\n"


def test_a_path_is_not_truncated_at_a_nul_character(shim):
    assert "NUL" in read_launch_error(shim, launch={"stdout": "prefix\0suffix"})
    assert not (shim.work_directory / "prefix").exists()
