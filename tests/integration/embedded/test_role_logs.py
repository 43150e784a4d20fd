"""The logs of real roles."""

import re
import sys

import pytest
import redis

from tests.harness import Cluster, Role, wait_until
from tests.integration.embedded.support import allocate_dashboard_ports

RECORD = re.compile(r"\d{4}-\S+ (INFO|WARNING|ERROR) [\w.]+: .+")
MAX_LINES_PER_OUTAGE = 10


def wait_for_log(role, text, count=1):
    wait_until(lambda: role.read_logs().count(text) >= count, description=f"{text!r} in the log of {role.name}")


def test_roles_log_their_start_an_outage_and_their_stop(make_cluster):
    cluster = make_cluster({"monitoring": {"interval": 0.1}, **allocate_dashboard_ports()})
    roles = {"control": cluster.control, "beat": cluster.beat, "node": cluster.node}
    flower = cluster.serve("flower")
    wait_for_log(flower, "Connected to")
    wait_until(lambda: cluster.run_cli("status").returncode == 0)
    assert cluster.submit("true").wait(30).state == "Finished"
    line_counts = {role: len(role.read_logs().splitlines()) for role in (*roles.values(), flower)}

    cluster.redis.kill()
    for role in roles.values():
        wait_for_log(role, "Broker is unreachable")
    wait_for_log(flower, "Failed to capture events", count=2)  # By now, dozens of beat's ticks have failed.
    cluster.redis.start()
    for role in roles.values():
        wait_for_log(role, "Broker is reachable again")
    wait_for_log(flower, "Connected to", count=2)
    for role, line_count in line_counts.items():
        assert len(role.read_logs().splitlines()) - line_count <= MAX_LINES_PER_OUTAGE

    for name, role in (roles | {"flower": flower}).items():
        assert role.stop() == 0
        log = role.read_logs()
        assert re.search(rf"Role started: role={name} version=\S+ pid={role.pid} node=\S+ redis=/\S+\.sock\n", log)
        assert f"Role stopped: role={name} pid={role.pid}\n" in log
        assert "Traceback" not in log and " INFO celery" not in log
        # Celery's signal handler writes the shutdown line directly.
        assert [line for line in log.splitlines() if line and not RECORD.fullmatch(line)] in (
            [],
            ["worker: Warm shutdown (MainProcess)"],
        )


def test_beat_waits_for_redis_at_start_with_one_warning(make_cluster):
    cluster = make_cluster(nodes={}, controls=0, beat=False)
    cluster.redis.kill()
    beat = cluster.serve("beat")
    wait_for_log(beat, "Broker is unreachable")
    cluster.redis.start()
    wait_for_log(beat, "Broker is reachable again")
    assert len(beat.read_logs().splitlines()) == 3


@pytest.mark.parametrize("role", ["beat", "flower"])
def test_the_redis_password_is_not_logged(role):
    with Cluster(allocate_dashboard_ports(), nodes={}, controls=0, beat=False) as cluster:
        with redis.Redis.from_url(cluster.url) as server:
            server.config_set("requirepass", "other")  # So that an authentication error is logged too.
        process = cluster.serve(role, env={"GRIDGATE_REDIS_URL": cluster.url.replace("//", "//:hunter2@", 1)})
        wait_until(lambda: re.search(" (WARNING|ERROR) ", process.read_logs()))
        assert "Role started" in process.read_logs() and "hunter2" not in process.read_logs()


def test_celerys_logfile_and_loglevel_options_apply(make_cluster):
    cluster = make_cluster(nodes={}, controls=0, beat=False)
    path = cluster.work / "beat.log"
    argv = [sys.executable, "-m", "celery", "-A", "gridgate.tasks.control", "beat", "-l", "INFO", "-f", str(path)]
    cluster.roles.append(Role("beat", argv, cluster.env, cluster.home / "logs" / "beat.log", cluster.work).start())
    wait_until(lambda: path.exists() and "Role started" in path.read_text())
    assert " INFO celery.beat: " in path.read_text()
