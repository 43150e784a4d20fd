"""The longest Redis call while a cluster handles jobs at the limits.

python -m benchmarks.extreme_jobs [SCENARIO ...]
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import redis

from benchmarks.gridgate_peer import PYTHON_FILTER_SETTINGS, GridgatePeer, start_gridgate_peer
from benchmarks.workload import wait_until
from gridgate import Job, Task
from gridgate.model import limits

_SLOT_COUNT = 16
_SLOW_CALL_MICROSECONDS = 2000
_COMMAND_NAME_INDEX = 3


def _run_map_reduce(gridgate: GridgatePeer) -> None:
    """5,000 mappers, and 200 reducers that each wait for all of them"""
    node = gridgate.client.service.nodes()[0].name
    gridgate.client.service.drain(node)
    mappers = gridgate.client.submit_many([Job(tasks=[Task("true")])] * 5000)
    reducers = gridgate.client.submit_many([Job(tasks=[Task("true")], after=mappers)] * 200)
    reducers[-1].admitted()
    gridgate.run_cli("list")
    gridgate.client.service.resume(node)
    gridgate.client.wait(reducers)


def _run_fan_out(gridgate: GridgatePeer) -> None:
    """10,000 jobs that wait for one, and 5 that wait for those"""
    parent = gridgate.client.submit(Job(tasks=[Task("true")], node_groups=["absent"]))
    children = gridgate.client.submit_many([Job(tasks=[Task("true")], after=[parent])] * limits.MAX_LIST_LENGTH)
    last_jobs = gridgate.client.submit_many([Job(tasks=[Task("true")], after=children)] * 5)
    last_jobs[-1].admitted()
    parent.modify(node_groups=[])
    gridgate.client.wait(last_jobs)


def _run_task_graph(gridgate: GridgatePeer) -> None:
    """10,000 tasks in 10,000 groups, with 160,000 dependencies; then all again"""
    task_count = limits.MAX_TASKS_PER_JOB
    tasks = [
        Task("true", name=f"t{n}", group=f"g{n}", depends_on=[f"t{m}" for m in range(max(0, n - 80), n - 64)])
        for n in range(task_count)
    ]
    job = gridgate.client.submit(Job(tasks=tasks, task_groups={f"g{n}": [] for n in range(task_count)}))
    job.wait()
    gridgate.run_cli("subjobs", job.id)
    gridgate.run_cli("rerun", job.id, "--all")


def _run_large_spec(gridgate: GridgatePeer) -> None:
    """A list of 1,000,000 items in 60 MB, started and canceled"""
    job = gridgate.client.submit(Job(tasks=[Task(": {}", each=[f"{n:057}" for n in range(10**6)])]))
    wait_until(lambda: job.show().subjobs.get("NORMAL"))
    job.cancel()
    job.wait()


def _run_scattered_rerun(gridgate: GridgatePeer) -> None:
    """A rerun of every second subjob of 60,000"""
    job = gridgate.client.submit(Job(tasks=[Task("exit $(({} % 2))", sweep=range(60_000))]))
    job.wait()
    gridgate.client.service.check_rerun(job.id, None)
    job.cancel()
    job.wait()


def _run_many_requests(gridgate: GridgatePeer) -> None:
    """One job behind 10,000 different requests that cannot run"""
    jobs = [Job(tasks=[Task("true")], node_groups=[f"absent{n}"]) for n in range(10_000)]
    gridgate.client.submit_many(jobs)
    gridgate.client.submit(Job(tasks=[Task("true")])).wait()


def _run_mass_cancel(gridgate: GridgatePeer) -> None:
    """`gridgate cancel` of 50,000 queued jobs"""
    gridgate.queue_waiting_jobs(50_000)
    last_id = gridgate.client.service.find("last")
    started = time.perf_counter()
    gridgate.run_cli("cancel", f"{last_id - 49_999}-{last_id}")
    print(f"The cancel took {time.perf_counter() - started:.1f} s.")


_SCENARIOS: dict[str, Callable[[GridgatePeer], None]] = {
    "map-reduce": _run_map_reduce,
    "fan-out": _run_fan_out,
    "task-graph": _run_task_graph,
    "large-spec": _run_large_spec,
    "scattered-rerun": _run_scattered_rerun,
    "many-requests": _run_many_requests,
    "mass-cancel": _run_mass_cancel,
}


def _find_longest_calls(server: redis.Redis) -> dict[str, float]:
    """Return the milliseconds of the longest call of each store command in Redis's slow log, longest first."""
    longest_calls: dict[str, float] = {}
    for entry in sorted(server.slowlog_get(-1), key=lambda entry: -entry["duration"]):
        if entry["command"].startswith(b"FCALL"):
            name = entry["command"].split()[_COMMAND_NAME_INDEX].decode()
            longest_calls.setdefault(name, entry["duration"] / 1000)
    return longest_calls


def main() -> None:
    for name in sys.argv[1:] or _SCENARIOS:
        with (
            tempfile.TemporaryDirectory(prefix="bench") as directory,
            start_gridgate_peer(Path(directory), _SLOT_COUNT, PYTHON_FILTER_SETTINGS) as gridgate,
            redis.Redis.from_url(gridgate.client.settings.redis_url) as server,
        ):
            server.config_set("slowlog-log-slower-than", _SLOW_CALL_MICROSECONDS, "slowlog-max-len", 10**6)
            server.slowlog_reset()
            started = time.perf_counter()
            _SCENARIOS[name](gridgate)
            seconds = time.perf_counter() - started
            calls = [f"{command} {ms:.0f} ms" for command, ms in _find_longest_calls(server).items()]
            print(f"| {_SCENARIOS[name].__doc__} | {seconds:.0f} s | {', '.join(calls[:3])} |", flush=True)


if __name__ == "__main__":
    main()
