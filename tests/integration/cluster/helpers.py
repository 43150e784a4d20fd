"""Queries, waits and fault injection shared by the cluster tests."""

import time
from contextlib import suppress

import psutil

from gridgate.errors import Unavailable
from tests.harness import wait_until
from tests.harness.system import is_alive

SHORT_INTERVALS = {"scheduler": {"reevaluate_interval": 0.2}, "monitoring": {"interval": 0.2}}


def get_subjob_states(job):
    return [str(subjob.state) for subjob in job.subjobs()]


def read_output(job, **selection):
    return b"".join(chunk.data for chunk in job.output(**selection)).decode()


def wait_for_reason(job, code):
    """Wait until the reason of `job` has `code`, and return the JobView in which it does."""

    def get_matching_view():
        view = job.show()
        return view if view.reason and view.reason.code == code else None

    return wait_until(get_matching_view, description=f"{job} to have the reason {code}")


def wait_for_subjob_states(job, *expected):
    def has_expected_states():
        with suppress(Unavailable):
            return get_subjob_states(job) == list(expected)

    wait_until(has_expected_states, description=f"{job} to have the subjob states {expected}")


def wait_for_heartbeats(cluster, count=2):
    """Wait for `count` heartbeats from every node, so that a test can then assert that something did not happen."""
    for _ in range(count):
        since = time.time()
        wait_until(lambda: all(node.last_seen.timestamp() > since for node in cluster.service.nodes()))  # noqa: B023


def are_all_cores_free(cluster):
    return all(node.busy == node.reserved == 0 for node in cluster.service.nodes())


def crash_host(cluster, node=None):
    """Kill the worker, reaper, shim and commands of `node` (default: the first node). Nothing is restarted."""
    shim = cluster.find_shim(node)
    (cluster.nodes[node] if node else cluster.node).kill()
    processes = [shim.parent(), *shim.parent().children(recursive=True)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not any(map(is_alive, processes)))
