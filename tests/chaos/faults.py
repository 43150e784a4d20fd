"""Random faults: killed and paused processes, network partitions, storage faults, and jobs that crash a filter."""

import time
from collections import Counter
from contextlib import contextmanager, nullcontext, suppress

import psutil
import redis

from gridgate.embedded.aof_repair import truncate_incomplete_write
from tests.harness.storage_faults import exhaust_memory, fill_disk, tear_aof

_CONCURRENT_FAULT_COUNTS = (1, 1, 1, 2, 2, 3, 6)
# In seconds. The longest exceeds the workload's monitoring.node_timeout.
_FAULT_DURATIONS = (0, 0.1, 0.3, 0.3, 1, 1, 4.5)
_KILL_PROBABILITY = 0.7
_TORN_AOF_PROBABILITY = 0.5
_SHIM_KILL_SCOPES = ("shim",) * 4 + ("shim and reaper", "shim, reaper and commands")


def _call_ignoring_process_errors(action):
    with suppress(psutil.Error):
        action()


class FaultInjector:
    def __init__(self, cluster, proxies, workload, rng, *, may_fill_disk):
        self._cluster = cluster
        self._proxies = proxies
        self._workload = workload
        self._rng = rng
        self._may_fill_disk = may_fill_disk
        self.fault_counts = Counter()
        self.reaper_kills = []
        """(timestamp, node name) pairs. An UNKNOWN result is valid only after a kill of both a shim and its reaper."""

    def inject_random_faults(self):
        """Inject one or more concurrent faults, and end them in random order after a random duration."""
        rng, cluster = self._rng, self._cluster
        candidates = [("redis", cluster.redis)] * 2 + [("beat", cluster.beat)]
        candidates += [("control", role) for role in cluster.controls]
        candidates += [("node", role) for role in cluster.nodes.values()]
        candidates += [(kind, node) for kind in ("shim", "network") for node in cluster.nodes]
        candidates += [("client", None), ("memory", None), ("filter", None)] + [("disk", None)] * self._may_fill_disk
        targets = dict.fromkeys(rng.sample(candidates, rng.choice(_CONCURRENT_FAULT_COUNTS)))
        self.restart_redis_after_full_disk()
        # Redis must not be paused when its memory limit changes, and no role is restarted on a full disk.
        with self._exhaust_memory() if ("memory", None) in targets else nullcontext():
            with self._fill_disk() if ("disk", None) in targets else nullcontext():
                end_callbacks = [
                    self._inject_fault(kind, target, kill=rng.random() < _KILL_PROBABILITY)
                    for kind, target in targets
                    if kind not in ("memory", "disk")
                ]
                time.sleep(rng.choice(_FAULT_DURATIONS))
            rng.shuffle(end_callbacks)
            for end_fault in end_callbacks:
                end_fault()
        time.sleep(rng.uniform(0.1, 1.5))
        self.restart_redis_after_full_disk()

    def restart_redis_after_full_disk(self):
        """Act as Redis's supervisor, because it exits when it cannot write its AOF. No other role may exit."""
        if self.fault_counts["full disk"] and not self._cluster.redis.alive:
            self._cluster.redis.start()

    def _inject_fault(self, kind, target, kill):
        """Start a fault, and return a callback that ends it. A process is killed if `kill` is true, or else paused."""
        if kind == "network":
            self.fault_counts["partition node"] += 1
            self._proxies[target].start_partition()
            return self._proxies[target].end_partition
        if kind == "client":
            self.fault_counts["kill client"] += 1
            return self._workload.start_client().kill
        if kind == "filter":
            self.fault_counts["job that crashes a filter"] += 1
            self._workload.request_poison_job()
            return lambda: None
        if kind == "shim":
            return self._inject_shim_fault(target, kill)
        self.fault_counts[f"{'kill' if kill else 'pause'} {kind}"] += 1
        if not kill:
            target.pause()
            return target.resume
        target.kill()
        if kind == "redis" and self._rng.random() < _TORN_AOF_PROBABILITY:
            self._tear_aof()
        return target.start

    def _tear_aof(self):
        # Redis may have been killed before it repaired an earlier tear. No crash can append a second one to that.
        truncate_incomplete_write(self._cluster.home / "redis")
        # This fails if the disk is full.
        with suppress(OSError):
            tear_aof(self._cluster.home / "redis", self._rng)
            self.fault_counts["torn AOF"] += 1

    @contextmanager
    def _exhaust_memory(self):
        """This has no effect while Redis is down, and a restart of Redis ends it early."""
        restore_memory = None
        with suppress(redis.ConnectionError):
            restore_memory = exhaust_memory(self._cluster.url)
            self.fault_counts["full memory"] += 1
        yield
        if restore_memory:
            with suppress(redis.ConnectionError):
                restore_memory()

    @contextmanager
    def _fill_disk(self):
        free_disk_space = fill_disk(self._cluster.home)
        self.fault_counts["full disk"] += 1
        yield
        free_disk_space()

    def _inject_shim_fault(self, node, kill):
        shim = self._cluster.find_shim(node)
        if shim is None:
            return lambda: None
        if not kill:
            self.fault_counts["pause shim"] += 1
            _call_ignoring_process_errors(shim.suspend)
            return lambda: _call_ignoring_process_errors(shim.resume)
        scope, processes = self._rng.choice(_SHIM_KILL_SCOPES), [shim]
        reaper = self._cluster.find_reaper(node)
        if scope != "shim" and reaper:
            with suppress(psutil.Error):
                processes = [reaper, *reaper.children(recursive=True)] if "commands" in scope else [reaper, shim]
            self.reaper_kills.append((time.time(), node))
        self.fault_counts[f"kill {scope if reaper else 'shim'}"] += 1
        for process in processes:
            _call_ignoring_process_errors(process.kill)
        return lambda: None
