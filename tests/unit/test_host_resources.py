"""The defaults of node.cores and node.memory."""

import os

import pytest

from gridgate import host_resources
from gridgate.settings import NodeSettings
from tests.harness import Home

MACHINE_MEMORY_MB = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
V1_MEMBERSHIP = "5:memory:/a/b\n3:cpuset:/other\n2:cpu,cpuacct:/a/b\n0::/\n"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("", {}, (64, MACHINE_MEMORY_MB)),
        ("0::/a\n", {"a/cpu.max": "max 100000\n", "a/memory.max": "max\n"}, (64, MACHINE_MEMORY_MB)),
        ("0::/\n", {"cpu.max": "250000 100000\n", "memory.max": f"{300 << 20}\n"}, (3, 300)),
        ("0::/\n", {"cpu.max": "1000 100000\n"}, (1, MACHINE_MEMORY_MB)),
        ("0::/\n", {"cpu.max": "9900000 100000\n"}, (64, MACHINE_MEMORY_MB)),
        (
            "0::/a b/c:d\n",
            {"a b/cpu.max": "100000 50000", "a b/c:d/cpu.max": "800000 100000", "a b/c:d/memory.max": f"{9 << 20}"},
            (2, 9),
        ),
        (
            V1_MEMBERSHIP,
            {
                "cpu/a/b/cpu.cfs_quota_us": "-1\n",
                "cpu/a/b/cpu.cfs_period_us": "100000\n",
                "cpu/cpu.cfs_quota_us": "400000\n",
                "cpu/cpu.cfs_period_us": "100000\n",
                "memory/a/b/memory.limit_in_bytes": "9223372036854771712\n",
                "memory/a/memory.limit_in_bytes": f"{200 << 20}\n",
            },
            (4, 200),
        ),
    ],
)
def test_the_lowest_cgroup_limit_applies(tmp_path, monkeypatch, membership, files, expected):
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(host_resources, "_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(host_resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    assert (NodeSettings().cores, NodeSettings().memory) == expected


def bind_to_one_cpu():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def test_a_nodes_core_count_defaults_to_its_cpu_affinity():
    with Home() as home:
        home.run_cli("up", preexec_fn=bind_to_one_cpu, code=0)
        assert [node["cores"] for node in home.run_json("nodes")] == [1]
        assert "differs" not in home.run_cli("status", code=0).stderr
        assert "differs" in home.run_cli("status", env={"GRIDGATE_NODE_CORES": "60000"}, code=0).stderr


def test_more_sockets_than_cores_stop_a_node_but_not_a_client():
    with Home({"node": {"sockets": 2}}) as home:
        stderr = home.run_cli("serve", "node", preexec_fn=bind_to_one_cpu, code=2).stderr
        assert "node.sockets is 2, which is more than node.cores (1)" in stderr
        home.run_cli("down", preexec_fn=bind_to_one_cpu, code=0)
