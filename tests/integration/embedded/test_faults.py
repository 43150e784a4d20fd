"""The embedded cluster with a full disk, and with an error in its settings."""

import pytest

from gridgate.embedded.liveness import ALL_ROLES, DASHBOARD_ROLES, get_pid, is_port_listening
from tests.harness import Home, wait_until
from tests.harness.storage_faults import can_mount, fill_disk, mount_small_file_system
from tests.integration.embedded.support import allocate_dashboard_ports, kill_processes


def test_the_cluster_resumes_by_itself_after_a_full_disk(marks):
    if not can_mount():
        pytest.skip("cannot mount a file system")
    with Home({"node": {"cores": 1}}) as home, mount_small_file_system(home.home, 48):
        home.run_cli("submit", "--", marks.wrap_command(marks.build_wait_command()), code=0)
        home.run_cli("submit", "--", marks.build_write_command("queued"), code=0)
        marks.wait_for("start")
        supervisor_pid, redis_pid = get_pid(home.home, "supervisor"), get_pid(home.home, "redis")
        # Use up the last block of each log, so that the next record cannot be written.
        for path in (home.home / "logs").iterdir():
            with path.open("ab") as file:
                file.write(b"\n" * (-path.stat().st_size % path.stat().st_blksize))
        free_disk = fill_disk(home.home)
        wait_until(lambda: get_pid(home.home, "redis") not in (None, redis_pid))
        for arguments in (["list"], ["submit", "--", "true"]):
            assert "is full" in home.run_cli(*arguments, code=1).stderr
        marks.open_gate()
        marks.wait_for("end")

        free_disk()
        wait_until(lambda: home.run_cli("list").returncode == 0)
        home.run_cli("wait", "1,2", code=0)
        assert marks.read_lines() == ["start", "end", "queued"]
        assert get_pid(home.home, "supervisor") == supervisor_pid


def test_an_invalid_setting_stops_only_the_commands_that_need_it(marks):
    with Home({"node": {"cores": 2, "cancel_grace": 1}}) as home:
        home.run_cli("submit", "--", marks.wrap_command(marks.build_wait_command()), code=0)
        marks.wait_for("start")
        home.write("gridgate.toml", '[node]\nname = "unterminated\n')
        assert "line 2" in home.run_cli("list", code=0).stderr
        assert "line 2" in home.run_cli("reload", code=2).stderr
        kill_processes(home, "node")
        home.run_cli("cancel", 1, code=0)
        home.run_cli("wait", 1, code=60)

        home.write("gridgate.toml", '[redis]\nulr = "unix:///other.sock"\n')
        assert "ulr" in home.run_cli("cancel", 1, code=2).stderr
        home.run_cli("down", code=0)
        wait_until(lambda: not home.list_processes(), 3)


def test_up_restores_the_dashboards_until_they_are_stopped():
    with Home(ports := allocate_dashboard_ports()) as home:
        home.run_cli("up", "--dashboards", code=0)
        kill_processes(home, "supervisor", *ALL_ROLES)
        home.run_cli("up", code=0)
        assert all(is_port_listening("127.0.0.1", setting["port"]) for setting in ports.values())
        home.run_cli("up", "--no-dashboards", code=0)
        home.run_cli("up", code=0)
        assert [get_pid(home.home, role) for role in DASHBOARD_ROLES] == [None, None]
