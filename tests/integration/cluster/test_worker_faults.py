"""A worker either works or exits with an error."""

import os
import pwd
import threading

import pytest

from gridgate import Job, Task
from gridgate.control.worker import ControlWorker
from gridgate.node import session
from gridgate.node.agent import NodeAgent
from gridgate.service.direct import DirectService
from gridgate.settings import load_settings
from gridgate.store.connection import Store
from tests.harness import Home, wait_until


@pytest.fixture
def home(redis_url):
    with Home({"redis": {"url": redis_url, "prefix": f"t{os.urandom(4).hex()}"}}) as home:
        yield home


def test_unexpected_error_during_start_up_ends_the_control_worker(home):
    (home.home / "run" / "policy.json").mkdir(parents=True)
    stderr = home.run_cli("serve", "control", code=1).stderr
    assert "gridgate: " in stderr and "policy.json" in stderr


def test_node_with_an_unusable_spool_exits(home):
    home.write("spool", "not a directory")
    assert "gridgate: " in home.run_cli("serve", "node", code=1).stderr


def test_control_worker_that_cannot_load_a_new_policy_exits_2(home, redis_url):
    worker = home.spawn("serve", "control")
    settings = load_settings(home.home)
    wait_until(lambda: DirectService(settings, Store(redis_url, settings.redis.prefix)).status().control_workers)
    other_settings = {"redis": {"url": redis_url, "prefix": settings.redis.prefix}}
    with Home(other_settings | {"filter": {"f": {"program": ["true"]}}}) as other_host:
        other_host.run_cli("reload", code=0)
    assert "gridgate: The policy in" in worker.communicate(timeout=45)[1]
    assert worker.returncode == 2


@pytest.mark.parametrize("role", ["control", "node"])
def test_heartbeats_continue_after_an_unexpected_error(home, role, monkeypatch, caplog):
    execute, heartbeats, fatal_errors = Store.execute, [], []

    def fail_first_heartbeat(store, command, *args):
        if "Heartbeat" in type(command).__name__:
            heartbeats.append(command)
            if len(heartbeats) == 1:
                raise ZeroDivisionError
        return execute(store, command, *args)

    monkeypatch.setattr(Store, "execute", fail_first_heartbeat)
    settings, old_threads = load_settings(home.home), set(threading.enumerate())
    is_node = role == "node"
    worker = NodeAgent(settings, fatal_errors.append) if is_node else ControlWorker(settings, 1, fatal_errors.append)
    worker.start()
    try:
        wait_until(lambda: len(heartbeats) > 1)
    finally:
        worker.stop()
        wait_until(lambda: set(threading.enumerate()) <= old_threads)
    assert "ZeroDivisionError" in caplog.text and not fatal_errors


def test_job_that_the_node_cannot_prepare_fails_alone(make_cluster, monkeypatch):
    cluster = make_cluster(nodes={})
    build_assignment, fatal_errors = session.build_shim_assignment, []

    def fail_for_one_job(job, *args):
        if job.spec.name == "faulty":
            raise ZeroDivisionError
        return build_assignment(job, *args)

    monkeypatch.setattr(session, "build_shim_assignment", fail_for_one_job)
    monkeypatch.setenv("GRIDGATE_REDIS_URL", cluster.url)
    agent = NodeAgent(load_settings(cluster.home), fatal_errors.append)
    agent.start()
    try:
        faulty, other = cluster.client.wait(
            [cluster.submit("true", sweep=range(50), name=name) for name in ("faulty", "other")], 45
        )
    finally:
        agent.stop()
    assert (faulty.subjobs, other.subjobs, fatal_errors) == ({"ERROR": 50}, {"NORMAL": 50}, [])
    assert "could not be prepared" in faulty.reason.text


@pytest.mark.skipif(os.geteuid() != 0, reason="changes owners")
def test_files_that_root_writes_belong_to_the_services_account(home):
    account = pwd.getpwnam("nobody")
    os.chown(home.home, account.pw_uid, account.pw_gid)
    template_path = home.work / "Site.xml"
    template_path.write_text('<JobTemplate Name="Site"/>')
    home.run_cli("template", "import", template_path, code=0)
    names = ("run", "run/policy.json", "templates", "templates/Site.xml")
    assert [(home.home / name).owner() for name in names] == ["nobody"] * len(names)


def test_node_without_its_shared_directory_is_drained_and_keeps_the_queue(make_cluster):
    cluster = make_cluster({"node": {"shared_account": True}}, nodes={"n": 1})
    directory = cluster.root / "mount"
    services = [cluster.service.authenticate(cluster.service.create_token(user)) for user in ("nobody", "daemon")]
    job = Job(tasks=[Task("true", workdir=str(directory))])
    handles = [cluster.client.get(service.submit([job], [None])[0].id) for service in services * 5]
    wait_until(lambda: cluster.service.nodes()[0].reason_code == "node-launches-failing")
    wait_until(lambda: "could not launch jobs 1, 2, 3, 4" in cluster.run_cli("status").stdout)
    directory.mkdir(mode=0o755)
    cluster.service.resume("n")
    assert [view.state for view in cluster.client.wait(handles, 45)] == ["Failed"] * 3 + ["Finished"] * 7
