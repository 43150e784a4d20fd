"""A launch that blocks stalls no other, and can be canceled or time out."""

import os
import subprocess

import pytest

from gridgate.shim.protocol import Cancel
from tests.harness import wait_until
from tests.harness.storage_faults import can_mount
from tests.integration.shim.driver import get_outcomes

BLOCK_LOOKUP_OF_ONE_ACCOUNT = """
import pwd, time

original_getpwnam = pwd.getpwnam
pwd.getpwnam = lambda name: time.sleep(600) if name == "remote" else original_getpwnam(name)
"""


@pytest.fixture
def hung_mount(shim):
    """A FUSE mount whose server never answers, so that every access blocks."""
    if not (os.access("/dev/fuse", os.W_OK) and can_mount()):
        pytest.skip("cannot mount a FUSE file system")
    shim.run_commands("true")  # The shim has read the mount table before the mount.
    directory = shim.work_directory / "hung mount"
    directory.mkdir()
    with open("/dev/fuse", "r+b", buffering=0) as device:
        options = f"fd={device.fileno()},rootmode=40000,user_id=0,group_id=0"
        command = ["mount", "--internal-only", "-t", "fuse", "-o", options, "hung", directory]
        subprocess.run(command, pass_fds=[device.fileno()], check=True)
        yield directory
    subprocess.run(["umount", "--lazy", "--no-canonicalize", directory], check=True)


def check_blocked_launches(shim, marks, *option_sets):
    command = marks.build_write_command("blocked")
    canceled_serials = [shim.start_commands(command, command, **options) for options in option_sets]
    limited_serials = [shim.start_commands(command, time_limit=0.3, **options) for options in option_sets]
    assert get_outcomes(shim.run_commands("exit 3")) == [("exited", 3)]
    for serial in limited_serials:
        assert [result.outcome for result in shim.wait_for_report(serial).results] == ["timed_out"]
    for serial in canceled_serials:
        shim.client.send([Cancel(serial)])
        assert [result.outcome for result in shim.wait_for_report(serial).results] == ["canceled"]
    assert marks.read_lines() == []


def test_a_hung_mount_stalls_only_the_launches_that_use_it(shim, marks, hung_mount):
    (shim.work_directory / "link").symlink_to(f"../{shim.work_directory.name}/{hung_mount.name}/sub")
    check_blocked_launches(
        shim,
        marks,
        {"launch": {"workdir": str(hung_mount)}},
        {"launch": {"workdir": f"{shim.work_directory}/link"}},
        {"launch": {"stdin": f"{hung_mount}/in"}},
        {"launch": {"stderr": "link/err"}},
        {"shell": f"{hung_mount}/sh"},
        {"shell": "link/sh"},
        {"env": {"PATH": f"{hung_mount}:{os.defpath}"}},
    )


def test_a_hung_account_lookup_stalls_only_that_accounts_launches(shim, marks, monkeypatch):
    shim.restart_with_startup_code(monkeypatch, BLOCK_LOOKUP_OF_ONE_ACCOUNT)
    check_blocked_launches(shim, marks, {"account": "remote"})


def test_a_fifo_stalls_only_its_own_launch(shim, marks):
    shim.run_commands("mkfifo in out")
    check_blocked_launches(shim, marks, {"launch": {"stdin": "in"}}, {"launch": {"stdout": "out"}})


def test_a_blocked_launch_continues_also_after_a_kill_of_the_shim(shim):
    shim.run_commands("mkfifo fifo")
    serial = shim.start_commands("cat; exit 4", launch={"stdin": "fifo"})
    shim.client.check_health()
    shim.kill_shim()
    (shim.work_directory / "fifo").write_text("input\n")
    assert (get_outcomes(shim.wait_for_report(serial)), shim.read_output(serial)) == ([("exited", 4)], "input\n")


def test_a_blocked_launch_holds_neither_the_lock_nor_the_socket(shim):
    shim.run_commands("mkfifo fifo")
    serial = shim.start_commands("true", launch={"stdin": "fifo"})
    wait_until(lambda: shim.client.adopt([serial])[0].running_attempt)
    shim.kill_and_restart()
    shim.client.send([Cancel(serial)])
    assert get_outcomes(shim.wait_for_report(serial)) == [("canceled", None)]


@pytest.mark.parametrize("account", [None, "nobody"])
def test_a_command_has_the_same_state_however_it_is_launched(shim, account):
    if account and os.geteuid() != 0:
        pytest.skip("switches accounts")
    command = "grep -E '^(Sig[IB]|Uid|Gid|Groups|Cap|Umask)' /proc/self/status; ls /proc/$$/fd; ulimit -n; pwd; env"
    command += " | grep -vE '^(GRIDGATE_ATTEMPT|PATH)'; echo reopened >> /dev/stdout"
    # The first launch of an account needs a launch process, and the second one finds the account in the cache.
    local_report = shim.run_commands(command, command, account=account)
    # A FIFO in the search path counts as blocking. After a launch process, the second launch goes through env(1).
    os.mkfifo(shim.work_directory / "sh")
    remote_report = shim.run_commands(command, command, account=account, env={"PATH": f"{shim.work_directory}:/bin"})
    outputs = {shim.read_output(report.serial, index) for report in (local_report, remote_report) for index in (0, 1)}
    assert get_outcomes(local_report) + get_outcomes(remote_report) == [("exited", 0)] * 4
    assert len(outputs) == 1


def test_each_launch_fails_if_a_shell_that_may_block_cannot_be_executed(shim):
    shim.run_commands("mkfifo fifo")
    assert get_outcomes(shim.run_commands("true", "true", shell="./fifo")) == [("not_launched", 127)] * 2
