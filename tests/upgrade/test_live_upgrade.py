"""An upgrade from release 0.1.0 while a command runs.

GRIDGATE_RELEASED_CLI is the path of the release's `gridgate` executable. Without it these tests are skipped.
"""

import os
from pathlib import Path

import pytest

from tests.upgrade.installation import (
    CURRENT_CLI,
    Installation,
    build_mark_command,
    build_wait_command,
    create_root_directory,
    find_processes,
    is_running,
    kill_processes,
    wait_until,
)

RELEASED_CLI = os.environ.get("GRIDGATE_RELEASED_CLI")
RUNNING_JOB, QUEUED_JOB, HELD_JOB = 1, 2, 3

pytestmark = pytest.mark.skipif(not RELEASED_CLI, reason="GRIDGATE_RELEASED_CLI is not set")


@pytest.fixture
def release():
    """The release's cluster, with a running command on its only core, a queued sweep and a held job."""
    with create_root_directory() as root:
        release = Installation([Path(RELEASED_CLI).absolute()], root)
        (release.home / "gridgate.toml").write_text('[node]\nname = "node1"\ncores = 1\n')
        release.run_cli("up")
        steps = (build_mark_command("running start"), "echo before", build_wait_command("exit"), "echo after", "exit 7")
        release.run_cli("submit", "--", "; ".join(steps))
        release.run_cli("submit", "--sweep", "1-3", "--", build_mark_command("queued {}"))
        release.run_cli("submit", "--hold-until", "1h", "--", build_mark_command("held run"))
        wait_until(lambda: release.run_cli("logs", RUNNING_JOB) == b"before\n", "the running command's output")
        yield release


def get_job_states(installation):
    return {job["id"]: job["state"] for job in installation.run_json("list")}


def assert_work_completes_once(current):
    assert get_job_states(current) == {RUNNING_JOB: "Running", QUEUED_JOB: "Queued", HELD_JOB: "Queued"}
    current.open_gate("exit")
    current.run_cli("wait", RUNNING_JOB, exit_code=60)
    (subjob,) = current.run_json("subjobs", RUNNING_JOB)
    assert (subjob["state"], subjob["exit_code"], subjob["attempt"]) == ("ERROR", 7, 1)
    assert current.run_cli("logs", RUNNING_JOB) == b"before\nafter\n"

    current.run_cli("release", HELD_JOB)
    current.run_cli("wait", f"{QUEUED_JOB},{HELD_JOB}")
    assert current.read_marks("running") == ["start"]
    assert current.read_marks("queued") == ["1", "2", "3"]
    assert current.read_marks("held") == ["run"]


def test_command_survives_an_upgrade_after_the_roles_are_killed(release):
    kill_processes(release.get_supervised_processes())
    current = Installation(CURRENT_CLI, release.root)
    current.run_cli("up")
    assert_work_completes_once(current)

    # `down` must stop the release's shim too, so that the next `up` starts the current one.
    current.run_cli("down")
    assert not find_processes(release.root)
    assert current.run_cli("run", "--", "echo upgraded") == b"upgraded\n"


def test_no_work_is_lost_if_the_release_is_still_up(release):
    current = Installation(CURRENT_CLI, release.root)
    current.run_cli("up")
    assert_work_completes_once(current)


def test_up_replaces_the_roles_of_the_release(release):
    # Redis runs no gridgate code of its own, so it may stay.
    old_roles = [process for process in release.get_supervised_processes() if "-server" not in process.name()]
    current = Installation(CURRENT_CLI, release.root)
    current.run_cli("up")
    assert not list(filter(is_running, old_roles))
    interpreters = {
        process.cmdline()[0] for process in current.get_supervised_processes() if "-server" not in process.name()
    }
    assert interpreters == {CURRENT_CLI[0]}
    assert_work_completes_once(current)
