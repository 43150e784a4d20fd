"""Short chaos runs. `make chaos` runs the full one."""

import pytest

from tests.chaos.driver import build_random_scenario, run_chaos
from tests.harness import wait_until


@pytest.mark.timeout(240)
def test_random_faults_violate_no_guarantee():
    result = run_chaos(7, build_random_scenario(12))
    assert result.violations == []
    assert result.fault_counts.total() >= 12
    assert result.metrics["subjobs"] > 0


@pytest.mark.timeout(240)
def test_checker_detects_duplicate_runs_when_adoption_is_disabled():
    def restart_nodes_until_a_subjob_starts_twice(_injector, cluster, workload):
        def read_starts():
            lines = workload.marks_path.read_text().splitlines()
            return [tuple(line.split()[1:4]) for line in lines if line.startswith("start")]

        while len(set(previous_starts := read_starts())) == len(previous_starts):
            for node in cluster.nodes.values():
                node.restart()
            wait_until(lambda: len(read_starts()) > len(previous_starts) + 30)

    result = run_chaos(7, restart_nodes_until_a_subjob_starts_twice, disable_adoption=True)
    assert result.metrics["duplicate run"] > 0
