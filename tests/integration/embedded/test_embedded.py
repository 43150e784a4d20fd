import os
import signal
import stat

import psutil
import pytest

from gridgate import logs
from gridgate.embedded.liveness import get_pid
from tests.harness import Home, Role, wait_until
from tests.integration.embedded.support import allocate_dashboard_ports, kill_processes

ROLES = ("redis", "control", "beat", "node")


@pytest.fixture
def home():
    with Home({"node": {"cores": 2, "cancel_grace": 1}}) as home:
        yield home


def test_concurrent_runs_start_one_private_cluster(home):
    unusual_home = home.root / ("100% of a home; " + "long" * 25)
    env = {"GRIDGATE_HOME": str(unusual_home), "GRIDGATE_TOKEN": "secret", "CELERY_BROKER_URL": "memory://"}
    runs = [home.spawn("run", "--", "echo", number, env=env) for number in range(3)]
    results = [run.communicate(timeout=90) for run in runs]
    assert [out for out, _ in results] == ["0\n", "1\n", "2\n"], results
    assert sum("`gridgate down`" in err for _, err in results) == 1
    home.run_cli("status", env=env, code=0)

    assert stat.S_IMODE(unusual_home.stat().st_mode) == 0o700
    server = psutil.Process(get_pid(unusual_home, "redis"))
    assert server.net_connections("inet") == []
    assert {stat.S_IMODE(os.stat(c.laddr).st_mode) for c in server.net_connections("unix") if c.laddr} == {0o600}
    assert all("secret" not in process.environ().values() for process in home.list_processes())

    home.run_cli("down", env=env, code=0)
    wait_until(lambda: not home.list_processes(), 3)
    assert "gridgate up" in home.run_cli("list", env=env, code=1).stderr
    assert "not running" in home.run_cli("down", env=env, code=0).stderr


def test_a_command_outlives_every_role_and_the_supervisor(home, marks):
    home.run_cli("up", code=0)
    home.run_cli("status", code=0)
    assert "already" in home.run_cli("up", code=0).stderr
    run = home.spawn("run", "--", marks.wrap_command(marks.build_wait_command()))
    marks.wait_for("start")

    kill_processes(home, *ROLES)
    wait_until(lambda: all(get_pid(home.home, role) for role in ROLES))

    orphans = {get_pid(home.home, role) for role in ROLES}
    kill_processes(home, "supervisor")
    home.run_cli("up", code=0)
    assert orphans.isdisjoint(get_pid(home.home, role) for role in ROLES)

    kill_processes(home, "supervisor", *ROLES)
    assert "--cancel" in home.run_cli("down", code=1).stderr
    down = home.spawn("down", "--wait")
    marks.open_gate()
    assert down.wait(60) == 0
    assert marks.read_lines() == ["start", "end"]
    home.run_cli("up", code=0)
    assert run.wait(60) == 0


def test_down_cancels_running_jobs_and_keeps_the_queue(home, marks):
    home.run_cli("submit", "--cores", 2, "--", marks.wrap_command(marks.build_wait_command()), code=0)
    home.run_cli("submit", "--", marks.build_write_command("queued"), code=0)
    marks.wait_for("start")
    home.run_cli("down", code=1)
    home.run_cli("down", "--cancel", code=0)
    wait_until(lambda: not home.list_processes(), 3)
    assert marks.read_lines() == ["start"]

    # Append a truncated command, as a crash during a write would.
    with next((home.home / "redis").rglob("*.incr.aof")).open("ab") as append_only_file:
        append_only_file.write(b"*3\r\n$3\r\nSET\r\n$4\r\nto")
    home.run_cli("up", code=0)
    home.run_cli("wait", 2, code=0)
    assert [job["state"] for job in home.run_json("list")] == ["Finished", "Canceled"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"node": {"coers": 2}}, "coers"),
        ({"filters": {"submission": ["x"]}, "filter": {"x": {"python": "absent:Filter"}}}, "absent"),
    ],
)
def test_up_reports_an_invalid_setting_and_leaves_no_process(home, settings, cause):
    home.configure(settings)
    assert cause in home.run_cli("up", code=2).stderr
    wait_until(lambda: not home.list_processes(), 3)


def test_up_shows_why_redis_cannot_start(home):
    home.write("redis/appendonlydir/appendonly.aof.manifest", "nonsense\n")
    assert "manifest" in home.run_cli("up", code=1).stderr
    wait_until(lambda: not home.list_processes(), 3)


def test_up_supervises_workers_of_an_external_redis(home, redis_url):
    home.configure({"redis": {"url": redis_url, "prefix": "external"}})
    home.run_cli("up", code=0)
    assert get_pid(home.home, "redis") is None
    assert home.run_cli("run", "--", "echo hi", code=0).stdout == "hi\n"
    home.run_cli("down", code=0)
    wait_until(lambda: not home.list_processes(), 3)


def test_dashboards_listen_only_on_loopback(home):
    home.configure(ports := allocate_dashboard_ports())
    stderr = home.run_cli("up", "--dashboards", code=0).stderr
    for role, setting in ports.items():
        assert f"http://127.0.0.1:{setting['port']}/" in stderr
        listening = [
            c.laddr for c in psutil.Process(get_pid(home.home, role)).net_connections() if c.status == "LISTEN"
        ]
        assert listening == [("127.0.0.1", setting["port"])]
    home.run_cli("down", code=0)
    wait_until(lambda: not home.list_processes(), 3)


def test_every_log_file_rotates(home):
    names = [f"{name}.log" for name in (*ROLES, "supervisor")]
    for name in names:
        for suffix in ("", ".1", ".2"):
            with home.write(f"logs/{name}{suffix}", "").open("wb") as file:
                file.truncate(logs.MAX_FILE_BYTES)
    home.run_cli("up", code=0)
    home.run_cli("down", code=0)
    sizes = {path.name: path.stat().st_size for path in (home.home / "logs").iterdir()}
    assert set(sizes) == {name + suffix for name in names for suffix in ("", ".1", ".2")}
    assert all(sizes[name] < logs.MAX_FILE_BYTES / 10 for name in names)


def test_honcho_runs_the_procfile(home, request):
    home.configure(allocate_dashboard_ports())
    argv = ["honcho", "-f", str(request.config.rootpath / "Procfile"), "start"]
    honcho = Role("honcho", argv, home.env, home.home / "logs" / "honcho.log", home.work).start()
    wait_until(lambda: home.run_cli("status").returncode == 0, interval=0.5)
    assert home.run_cli("run", "--", "echo hi", code=0).stdout == "hi\n"
    assert "already" in home.run_cli("serve", "redis", code=1).stderr
    assert "did not start" in home.run_cli("down", code=1).stderr
    assert honcho.alive
    honcho.signal(signal.SIGTERM)
    honcho.wait()
