"""Time commands and endpoints with 10 jobs, 100,000 jobs and a million subjobs, and parsing of large job files.

python -m benchmarks.at_scale [--subjobs N]
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import httpx

from benchmarks.gridgate_peer import GridgatePeer, start_gridgate_peer
from benchmarks.workload import measure_median_ms, run_in_background, wait_until
from gridgate import Job, Task
from gridgate.model.checks import check_consistency, check_job

_COMMANDS = (
    *("list", "list --state Queued", "list --state Failed", "status", "nodes", "filter list", "template list"),
    *("show JOB", "why JOB", "history JOB", "subjobs JOB --limit 50", "subjobs JOB --state ERROR", "logs JOB"),
    *("logs JOB --index 5", "mark JOB 5", "rerun JOB --dry-run", "hold WAITING", "release WAITING"),
    *("why WAITING", "modify WAITING --name other", "submit --node-group absent -- true"),
)
_PATHS = (
    *("/", "/jobs", "/jobs/JOB", "/nodes", "/filters", "/metrics", "/api/status", "/api/queue", "/api/jobs"),
    *("/api/jobs?limit=1000", "/api/jobs?state=Failed", "/api/jobs/JOB", "/api/jobs/WAITING/why"),
    *("/api/jobs/JOB/subjobs", "/api/jobs/JOB/subjobs?state=ERROR", "/api/jobs/JOB/output", "/api/jobs/JOB/history"),
)


def _measure_requests(gridgate: GridgatePeer, web: httpx.Client, subjobs: int) -> dict[str, float]:
    """Return the median milliseconds per command and path. JOB is an ended sweep whose last subjob failed."""
    job = gridgate.client.submit(Job(tasks=[Task(f"[ {{}} != {subjobs} ]", sweep=range(1, subjobs + 1))]))
    job.wait()
    waiting = gridgate.client.submit(Job(tasks=[Task("true")], node_groups=["absent"]))
    waiting.admitted()

    def substitute_job_ids(text: str) -> str:
        return text.replace("JOB", str(job.id)).replace("WAITING", str(waiting.id))

    actions: dict[str, Callable[[], object]] = {
        args: partial(gridgate.run_cli, *substitute_job_ids(args).split()) for args in _COMMANDS
    }
    actions |= {
        f"GET {path}": lambda path=path: web.get(substitute_job_ids(path)).raise_for_status() for path in _PATHS
    }
    return {name: measure_median_ms(action, 5) for name, action in actions.items()}


def _measure_large_job_files() -> None:
    for count in (100, 1000, 10_000):
        tasks = "".join(f'<Task Name="t{n}" DependsOn="t{n - 1}" CommandLine="echo {n}"/>' for n in range(1, count))
        xml = f'<Job><Tasks><Task Name="t0" CommandLine="true"/>{tasks}</Tasks></Job>'.encode()

        def parse_and_check(xml: bytes = xml) -> None:
            job = Job.from_xml(xml)
            check_job(job)
            check_consistency(job)

        print(f"Reading and checking a chain of {count:,} tasks: {measure_median_ms(parse_and_check, 5):.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument(
        "--subjobs", type=int, default=1_000_000, help="size of the large job, which runs at about 2,000/s"
    )
    subjobs = parser.parse_args().subjobs
    _measure_large_job_files()
    with (
        tempfile.TemporaryDirectory() as directory,
        start_gridgate_peer(Path(directory), 2, "[web]\nport = 18470") as gridgate,
    ):
        headers = {"Authorization": f"Bearer {gridgate.client.service.create_token('admin', admin=True)}"}
        web = httpx.Client(
            base_url="http://127.0.0.1:18470",
            headers=headers,
            trust_env=False,
            transport=httpx.HTTPTransport(retries=10),
        )
        with run_in_background([gridgate.program, "serve", "web"], gridgate.env):
            wait_until(lambda: web.get("/healthz").is_success)
            gridgate.queue_waiting_jobs(8)
            columns = [_measure_requests(gridgate, web, 10)]
            gridgate.queue_waiting_jobs(100_000)
            columns += [_measure_requests(gridgate, web, 10), _measure_requests(gridgate, web, subjobs)]
    print(f"| {'ms':<42} | 10 jobs | 100,000 | and {subjobs:,} subjobs |")
    for name in columns[0]:
        print(f"| {name:<42} | " + " | ".join(f"{column[name]:7.0f}" for column in columns) + " |")


if __name__ == "__main__":
    main()
