"""Clusters with several hosts, several accounts or an external Redis."""

import os
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from gridgate import Job, Task
from tests.harness import Cluster, Home, Role, wait_until
from tests.harness.home import GRIDGATE
from tests.harness.system import find_free_port
from tests.integration.cluster.external_redis import (
    DURABILITY_OPTIONS,
    PASSWORD,
    build_tls_options,
    create_certificate,
    run_external_redis,
)
from tests.integration.cluster.helpers import read_output

requires_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")


@requires_openssl
def test_redis_password_and_tls_certificate_are_verified(tmp_path):
    port, (key, cert) = find_free_port(), create_certificate(tmp_path, "redis", "127.0.0.1")
    address = f"rediss://:{PASSWORD}@127.0.0.1:{port}/3"
    with (
        run_external_redis(
            tmp_path, *DURABILITY_OPTIONS, "--requirepass", PASSWORD, *build_tls_options(port, key, cert)
        ),
        Cluster(url=f"{address}?ssl_ca_certs={cert}") as cluster,
    ):
        output = cluster.run_cli("run", "--", "env; cat /proc/$PPID/environ /proc/$PPID/cmdline", code=0).stdout
        assert "CCP_JOBID" in output and PASSWORD not in output + cluster.read_logs()
        for url, expected_word in [(address, "certificate"), (cluster.url.replace(PASSWORD, "wrong-word"), "password")]:
            stderr = cluster.run_cli("list", env={"GRIDGATE_REDIS_URL": url}, code=1).stderr
            assert expected_word in stderr and len(stderr.splitlines()) == 1 and "-word" not in stderr


@pytest.mark.parametrize("role", ["control", "node"])
def test_volatile_redis_is_rejected_with_the_required_settings(tmp_path, role):
    port = find_free_port()
    with (
        run_external_redis(tmp_path, "--port", port, "--maxmemory-policy", "allkeys-lru"),
        Home({"redis": {"url": f"redis://127.0.0.1:{port}"}}) as home,
    ):
        stderr = home.run_cli("serve", role, code=2).stderr
    assert all(line in stderr for line in ("appendonly yes", "appendfsync always", "maxmemory-policy noeviction"))
    assert "Traceback" not in stderr


def test_clusters_with_different_prefixes_share_one_redis(tmp_path):
    port = find_free_port()
    with run_external_redis(tmp_path, "--port", port), ExitStack() as stack:
        all_settings = [{"redis": {"prefix": prefix, "allow_volatile": True}} for prefix in ("one", "two")]
        url = f"redis://127.0.0.1:{port}"
        clusters = [stack.enter_context(Cluster(settings, url=url)) for settings in all_settings]
        jobs = [cluster.submit("true").wait(30) for cluster in clusters]
        assert [(job.id, job.state) for job in jobs] == [(1, "Finished")] * 2


def test_control_worker_with_a_different_policy_exits_2(shared_cluster):
    with Home({"filters": {"submission": ["f"]}, "filter": {"f": {"program": ["true"]}}}) as standby:
        stderr = standby.run_cli("serve", "control", env={"GRIDGATE_REDIS_URL": shared_cluster.url}, code=2).stderr
    assert shared_cluster.service.status().policy[:12] in stderr and "Traceback" not in stderr


def test_second_host_with_the_name_of_a_live_node_exits_1(shared_cluster, marks):
    job = shared_cluster.submit(marks.wrap_command(marks.build_wait_command()))
    marks.wait_for("start")
    with Home(env={"GRIDGATE_REDIS_URL": shared_cluster.url}) as host:
        stderr = host.run_cli("serve", "node", "--name", "node1", code=1).stderr
    marks.open_gate()
    assert "gridgate: Another host is running as node node1" in stderr
    assert job.wait(30).state == "Finished"


@pytest.mark.timeout(300)
def test_sweep_runs_each_index_once_across_twenty_nodes(make_cluster, marks):
    cluster = make_cluster(nodes={})
    for number in range(20):
        cluster.add_node(f"n{number}", 1, wait=number % 5 == 4)
    job = cluster.submit(f"{marks.build_write_command('{}')}; {marks.build_wait_command()}", sweep=range(2000))
    marks.wait_for("", 20)
    marks.open_gate()
    assert job.wait(120).subjobs == {"NORMAL": 2000}
    assert sorted(map(int, marks.read_lines())) == list(range(2000))
    assert len({subjob.node for subjob in job.subjobs()}) == 20


@pytest.fixture
def hosts():
    """Yield a command prefix for each simulated host. The hosts are network namespaces on an isolated bridge."""
    tag = f"gg{os.getpid()}"
    names = {host: f"{tag}-{host}" for host in ("control", "a", "b", "client")}
    if (
        os.geteuid() != 0
        or not shutil.which("ip")
        or subprocess.run(["ip", "netns", "add", names["control"]]).returncode
    ):
        pytest.skip("needs root and network namespaces")

    def run_ip(host, args):
        subprocess.run(["ip", "-n", names[host], *args.split()], check=True)

    try:
        for args in (
            "link set lo up",
            "link add lan type bridge",
            "address add 10.77.0.1/24 dev lan",
            "link set lan up",
        ):
            run_ip("control", args)
        for number, host in enumerate(("a", "b", "client"), 2):
            subprocess.run(["ip", "netns", "add", names[host]], check=True)
            run_ip("control", f"link add to-{host} master lan up type veth peer name eth0 netns {names[host]}")
            run_ip(host, f"address add 10.77.0.{number}/24 dev eth0")
            run_ip(host, "link set eth0 up")
        yield {host: ["ip", "netns", "exec", name] for host, name in names.items()}
    finally:
        for name in names.values():
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@requires_openssl
def test_http_client_runs_a_job_on_two_remote_nodes(hosts, tmp_path):
    key, cert = create_certificate(tmp_path, "control", "10.77.0.1")
    url = f"rediss://:{PASSWORD}@10.77.0.1:6380?ssl_ca_certs={cert}"
    options = (
        *DURABILITY_OPTIONS,
        "--requirepass",
        PASSWORD,
        *build_tls_options(6380, key, cert),
        "--bind",
        "10.77.0.1",
    )
    with run_external_redis(tmp_path, *options, prefix=hosts["control"]), ExitStack() as stack:
        homes = {host: stack.enter_context(Home()) for host in hosts}
        homes["control"].env |= {"GRIDGATE_REDIS_URL": url, "GRIDGATE_WEB_ADDRESS": "10.77.0.1"}

        def start_role(host, *args):
            argv, home = [*hosts[host], *GRIDGATE, *args], homes[host]
            stack.callback(Role(host, argv, home.env, home.home / "logs" / f"{args[1]}.log", home.root).start().kill)

        def run_cli(host, *args):
            return subprocess.run(
                [*hosts[host], *GRIDGATE, *args],
                env=homes[host].env,
                cwd="/",
                capture_output=True,
                text=True,
                timeout=60,
            )

        for role in ("control", "beat", "web"):
            start_role("control", "serve", role)
        for host in "ab":
            start_role(host, "serve", "node", "--url", url, "--name", host, "--cores", "1")
        token = run_cli("control", "token", "create", "nobody").stdout.strip()
        homes["client"].env |= {"GRIDGATE_URL": "http://10.77.0.1:8470", "GRIDGATE_TOKEN": token}
        wait_until(lambda: run_cli("client", "nodes").stdout.count("online") == 2)
        result = run_cli("client", "run", "--sweep", "1-2", "--", "id -un; grep -o '10.77.0.[23]' /proc/net/fib_trie")
    assert (result.returncode, set(result.stdout.split()) - {"10.77.0.2"}) == (0, {"nobody", "10.77.0.3"}), (
        result.stderr
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="switches accounts")
class TestRootNode:
    def run_as_user(self, cluster, user, task):
        """Run `task` as `user`, and return the job's final state and output."""
        service = cluster.service.authenticate(cluster.service.create_token(user))
        job = cluster.client.get(service.submit([Job(tasks=[task])], [None])[0].id)
        return job.wait(30).state, read_output(job)

    def test_runs_commands_and_opens_files_as_their_owner(self, shared_cluster):
        assert self.run_as_user(shared_cluster, "nobody", Task("id -un", workdir="/")) == ("Finished", "nobody\n")
        state, output = self.run_as_user(
            shared_cluster, "nobody", Task("true", workdir="/", stdout=f"{shared_cluster.work}/denied")
        )
        assert state == "Failed" and "Permission denied" in output and not (shared_cluster.work / "denied").exists()

    def test_fails_the_job_of_an_owner_with_no_account(self, shared_cluster):
        state, output = self.run_as_user(shared_cluster, "no-such-account", Task("true", workdir="/"))
        assert state == "Failed" and "no-such-account" in output

    def test_rejects_a_world_readable_settings_file_with_a_password(self):
        with Home({"redis": {"url": f"redis://:{PASSWORD}@127.0.0.1:{find_free_port()}"}}) as home:
            assert "chmod 600" in home.run_cli("serve", "node", code=2).stderr


@pytest.mark.parametrize("shared_account", [False, True])
def test_unprivileged_node_runs_other_users_jobs_only_with_shared_account(make_cluster, shared_account):
    cluster = make_cluster({"node": {"shared_account": shared_account}}, nodes={})
    # A user namespace makes root appear as an unprivileged account.
    prefix = ["unshare", "--map-user=65534", "--map-group=65534"] if os.geteuid() == 0 else []
    if prefix and subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("needs user namespaces")
    cluster.add_node("plain", prefix=prefix)
    service = cluster.service.authenticate(cluster.service.create_token("someone"))
    user_job = cluster.client.get(service.submit([Job(tasks=[Task("true", workdir="/")])], [None])[0].id)
    assert cluster.submit("true").wait(30).state == "Finished"
    assert (user_job.wait(30) if shared_account else user_job.show()).state == (
        "Finished" if shared_account else "Queued"
    )
