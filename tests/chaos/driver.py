"""Runs one chaos scenario: starts a cluster and a workload, injects faults, and checks the results."""

import random
from collections import Counter
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.chaos.checker import InvariantChecker
from tests.chaos.faults import FaultInjector
from tests.chaos.workload import FILES, SETTINGS, Workload
from tests.harness import Cluster, wait_until
from tests.harness.storage_faults import can_mount, mount_small_file_system
from tests.integration.cluster.proxy import RedisProxy

_DISABLE_ADOPTION_ENV = {"PYTHONPATH": str(Path(__file__).with_name("disable_adoption"))}
_COMPLETION_TIMEOUT = 90
_HOME_SIZE_MB = 256


@dataclass
class ChaosResult:
    fault_counts: Counter
    metrics: Counter
    violations: list[str]


def run_chaos(seed, scenario, *, disable_adoption=False):
    """Call `scenario(injector, cluster, workload)` on a new cluster under load, and return a ChaosResult."""
    with ExitStack() as stack:
        cluster = Cluster(SETTINGS, FILES, nodes={}, controls=2)
        stack.callback(cluster.close)
        if may_fill_disk := can_mount():
            stack.enter_context(mount_small_file_system(cluster.home, _HOME_SIZE_MB))
        stack.enter_context(cluster)
        proxies = {name: stack.enter_context(closing(RedisProxy(cluster, name))) for name in "ab"}
        node_env = _DISABLE_ADOPTION_ENV if disable_adoption else None
        for name, proxy in proxies.items():
            cluster.add_node(name, 3, url=proxy.url, env=node_env, wait=False)
        cluster.wait_ready()
        workload = Workload(cluster, random.Random(f"work {seed}"))
        rng = random.Random(f"faults {seed}")
        injector = FaultInjector(cluster, proxies, workload, rng, may_fill_disk=may_fill_disk)
        try:
            with closing(workload):
                scenario(injector, cluster, workload)
            cluster.wait_for_redis()
        except Exception as error:
            return ChaosResult(injector.fault_counts, Counter(), [repr(error), cluster.read_logs()])

        # On a timeout, the checker reports the jobs that have not ended.
        with suppress(AssertionError):
            wait_until(lambda: not workload.count_active_jobs(), _COMPLETION_TIMEOUT, interval=0.2)
        checker = InvariantChecker(cluster, workload, injector.reaper_kills)
        checker.check_all()
        violations = checker.violations
        violations += [f"{role.name} exited unexpectedly" for role in cluster.roles if not role.alive]
        if violations:
            violations.append(cluster.read_logs())
        return ChaosResult(injector.fault_counts, checker.metrics, violations)


def build_random_scenario(fault_count):
    """Return a scenario that injects at least `fault_count` random faults."""

    def inject_faults(injector, _cluster, _workload):
        while injector.fault_counts.total() < fault_count:
            injector.inject_random_faults()

    return inject_faults
