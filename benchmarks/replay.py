"""Replay a trace in the Standard Workload Format through gridgate's scheduling core, on a simulated clock.

The machine is one node. A job is included if its run time, requested time and size are positive and the size fits.
A run time is truncated to the requested time. The scheduler sees a job's actual run time only after the job has ended.
"""

import argparse
import gzip
import json
import math
import re
import sys
import zlib
from bisect import insort
from collections import defaultdict, deque
from heapq import heappop, heappush
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, get_args

from gridgate.errors import InvalidInput
from gridgate.model.job import NORMAL_PRIORITY
from gridgate.scheduling.estimates import estimate_runtime
from gridgate.scheduling.planner import create_plan
from gridgate.scheduling.snapshot import Node, Order, RequestQueue, ResourceRequest, SchedulerJob, Snapshot

SLOWDOWN_BOUND_SECONDS = 10
USED_FIELD_COUNT = 12
GZIP_MAGIC = b"\x1f\x8b"
MACHINE_SIZE_PATTERN = re.compile(r";\s*(MaxProcs|MaxNodes)\s*:\s*([1-9]\d*)")


class TraceRecord(NamedTuple):
    submitted: float
    runtime: float
    requested_time: float
    size: int
    user: float


def read_lines(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
        if data.startswith(GZIP_MAGIC):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInput(f"cannot read {path}: {error}") from error
    return data.decode("utf-8-sig", errors="replace").splitlines()


def parse_record(line: str) -> TraceRecord:
    fields = [float(field) for field in line.split()[:USED_FIELD_COUNT]]
    if not all(map(math.isfinite, fields)):
        raise ValueError(line)
    _, submitted, _, runtime, allocated, _, _, processors, requested_time, _, _, user = fields
    size = math.ceil(processors if processors > 0 else allocated)
    return TraceRecord(submitted, min(runtime, requested_time), requested_time, size, user)


def read_trace(path: Path, processors: int | None) -> tuple[list[TraceRecord], int]:
    records = []
    header = {}
    for line_number, line in enumerate(map(str.strip, read_lines(path)), 1):
        if size := MACHINE_SIZE_PATTERN.match(line):
            header[size[1]] = int(size[2])
        elif line and not line.startswith((";", "#")):
            try:
                records.append(parse_record(line))
            except ValueError:
                message = f"{path}, line {line_number}: expected numeric SWF fields, found {line[:60]!r}"
                raise InvalidInput(message) from None
    processors = processors or header.get("MaxProcs") or header.get("MaxNodes")
    if processors is None:
        raise InvalidInput(f"{path} has no MaxProcs or MaxNodes line; give the machine's size with --processors")
    records = [record for record in records if record.runtime > 0 and 0 < record.size <= processors]
    if not records:
        raise InvalidInput(f"{path} has no job with a run time, a requested time and a size of 1 to {processors}")
    return sorted(records, key=lambda record: record.submitted), processors


class Simulation:
    """A discrete-event simulation that replaces the store: it maintains the queues and applies each plan."""

    def __init__(self, records: list[TraceRecord], processors: int, order: Order) -> None:
        self.records = records
        self.order = order
        self.nodes = [Node("machine", processors)]
        self.idle_cores = processors
        self.waiting: dict[int, SchedulerJob] = {}
        self.queues: dict[int, tuple[list[SchedulerJob], list[SchedulerJob], RequestQueue]] = {}
        self.running: dict[int, SchedulerJob] = {}
        self.end_events: list[tuple[float, int]] = []
        self.recent_runtimes: dict[float, deque[float]] = defaultdict(lambda: deque(maxlen=2))
        self.waits = [0.0] * len(records)

    def run(self) -> list[float]:
        """Return each job's wait in seconds."""
        arrivals = deque(enumerate(self.records))
        while arrivals or self.end_events:
            now = min(
                arrivals[0][1].submitted if arrivals else math.inf,
                self.end_events[0][0] if self.end_events else math.inf,
            )
            while self.end_events and self.end_events[0][0] <= now:
                self.finish_job(heappop(self.end_events)[1])
            while arrivals and arrivals[0][1].submitted <= now:
                self.submit_job(*arrivals.popleft())
            while self.queues and self.idle_cores >= min(self.queues) and self.run_pass(now):
                pass
        return self.waits

    def submit_job(self, job_id: int, record: TraceRecord) -> None:
        if record.size not in self.queues:
            by_rank: list[SchedulerJob] = []
            by_estimate: list[SchedulerJob] = []
            self.queues[record.size] = (
                by_rank,
                by_estimate,
                RequestQueue(ResourceRequest(min_units=record.size), by_rank, by_estimate),
            )
        by_rank, by_estimate, queue = self.queues[record.size]
        estimate = estimate_runtime(self.order, record.requested_time, self.recent_runtimes[record.user])
        job = SchedulerJob(
            job_id, NORMAL_PRIORITY, queue.request, record.size, record.submitted, record.requested_time, estimate
        )
        self.waiting[job_id] = job
        by_rank.append(job)
        insort(by_estimate, job, key=lambda queued_job: queued_job.estimate or 0)

    def run_pass(self, now: float) -> bool:
        """Create and apply one plan. Return whether it started a job."""
        queues = [queue for _, _, queue in self.queues.values()]
        grants = create_plan(Snapshot(now, self.nodes, queues, list(self.running.values()), order=self.order)).grants
        for grant in grants:
            job, record = self.waiting.pop(grant.job), self.records[grant.job]
            by_rank, by_estimate, _ = self.queues[record.size]
            by_rank.remove(job)
            by_estimate.remove(job)
            if not by_rank:
                del self.queues[record.size]
            job.allocation_state, job.started, job.allocations = "running", now, grant.allocations
            self.running[job.id] = job
            self.idle_cores -= record.size
            self.waits[job.id] = now - record.submitted
            heappush(self.end_events, (now + record.runtime, job.id))
        return bool(grants)

    def finish_job(self, job_id: int) -> None:
        record = self.records[job_id]
        del self.running[job_id]
        self.idle_cores += record.size
        if record.user >= 0:
            self.recent_runtimes[record.user].append(record.runtime)


def replay_trace(records: list[TraceRecord], processors: int, order: Order) -> dict[str, float]:
    waits = Simulation(records, processors, order).run()
    slowdowns = (
        max(1, (wait + record.runtime) / max(record.runtime, SLOWDOWN_BOUND_SECONDS))
        for wait, record in zip(waits, records, strict=True)
    )
    return {
        "jobs": len(records),
        "mean_wait": round(fmean(waits), 3),
        "max_wait": max(waits),
        "mean_bounded_slowdown": round(fmean(slowdowns), 3),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="an SWF file, plain or gzip")
    parser.add_argument("--order", choices=get_args(Order), default="submitted")
    parser.add_argument("--processors", type=int, help="the machine's size (default: the trace's MaxProcs or MaxNodes)")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    try:
        metrics = replay_trace(*read_trace(arguments.trace, arguments.processors), arguments.order)
    except InvalidInput as error:
        print(f"replay: {error}", file=sys.stderr)
        return error.exit_code
    print(json.dumps(metrics) if arguments.json else "\n".join(f"{name:22} {value}" for name, value in metrics.items()))
    return 0


if __name__ == "__main__":
    sys.exit(main())
