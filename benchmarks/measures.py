"""Benchmarks that yield result rows. Systems alternate, so that drift in machine speed affects all alike."""

import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import slurm_peer
from benchmarks.celery_peer import CeleryPeer
from benchmarks.gridgate_peer import PROGRAM_FILTER_SETTINGS, PYTHON_FILTER_SETTINGS, GridgatePeer, start_gridgate_peer
from benchmarks.workload import Marks, measure_median_ms, measure_start_latency, run_spawn_loop
from gridgate import Job, Task
from gridgate.client.waiting import retry_while_unavailable

# A substring of each role's command line.
_PROCESS_PATTERNS = frozendict(
    {"control worker": "tasks.control worker", "node worker": "tasks.node worker", "Redis": "redis-server"}
)


@dataclass
class Row:
    name: str
    unit: str
    value: float
    baseline: str = ""
    baseline_value: float | None = None


@dataclass
class BenchmarkContext:
    directory: Path
    celery: CeleryPeer
    scale: float
    rounds: int

    def scale_count(self, count: int) -> int:
        return max(10, int(count * self.scale))

    def measure_rates(self, count: int, *runs: Callable[[Marks], object]) -> list[float]:
        rounds = [[Marks(self.directory, count).measure_rate(run) for run in runs] for _ in range(self.rounds)]
        return [statistics.median(rates) for rates in zip(*rounds, strict=True)]


def measure_sweep(context: BenchmarkContext) -> Iterator[Row]:
    with start_gridgate_peer(context.directory, 2, PYTHON_FILTER_SETTINGS) as gridgate, context.celery.start_worker(2):
        gridgate_rate, celery_rate, spawn_rate = context.measure_rates(
            context.scale_count(10_000),
            gridgate.run_sweep,
            context.celery.run_separate_jobs,
            partial(run_spawn_loop, slots=2),
        )
    yield Row("Sweep, 2 slots", "subjobs/s", gridgate_rate, "Celery", celery_rate)
    yield Row("Sweep, 2 slots", "subjobs/s", gridgate_rate, "spawn loop", spawn_rate)


def measure_separate(context: BenchmarkContext) -> Iterator[Row]:
    for slots in (16, 2):
        with (
            start_gridgate_peer(context.directory, slots, PYTHON_FILTER_SETTINGS) as gridgate,
            context.celery.start_worker(slots),
        ):
            gridgate_rate, celery_rate = context.measure_rates(
                context.scale_count(4000), gridgate.run_separate_jobs, context.celery.run_separate_jobs
            )
        yield Row(
            f"Separate jobs, filter at both stages, {slots} slots", "jobs/s", gridgate_rate, "Celery", celery_rate
        )


def measure_submit_many(context: BenchmarkContext) -> Iterator[Row]:
    count = context.scale_count(10_000)
    with start_gridgate_peer(context.directory, 2) as gridgate:
        gridgate_ms, celery_ms = [], []
        for _ in range(context.rounds):
            jobs = (Job(tasks=[Task(f"echo {n}")], node_groups=["absent"]) for n in range(count))
            gridgate_ms.append(measure_median_ms(partial(gridgate.client.submit_many, jobs), 1))
            gridgate.wait_for_admission()
            celery_ms.append(measure_median_ms(partial(context.celery.publish, [f"echo {n}" for n in range(count)]), 1))
            context.celery.purge()
    yield Row(
        "submit_many",
        "jobs/s",
        count * 1000 / statistics.median(gridgate_ms),
        "Celery",
        count * 1000 / statistics.median(celery_ms),
    )


def measure_latency(context: BenchmarkContext) -> Iterator[Row]:
    waiting_count, repetitions = context.scale_count(100_000), 7 * context.rounds
    with start_gridgate_peer(context.directory, 2) as gridgate:
        with context.celery.start_worker(2):
            celery_ms = measure_start_latency(context.directory, context.celery.submit, repetitions)
        idle = measure_start_latency(context.directory, gridgate.submit, repetitions)
        yield Row("Submit to start, idle", "ms", idle, "Celery", celery_ms)
        before = gridgate.get_redis_memory()
        gridgate.queue_waiting_jobs(waiting_count)
        bytes_per_job = (gridgate.get_redis_memory() - before) / waiting_count
        yield Row(
            f"Submit to start, behind {waiting_count:,} jobs",
            "ms",
            measure_start_latency(context.directory, gridgate.submit, repetitions),
            "idle",
            idle,
        )
        yield Row("Redis memory for a queued job", "bytes", bytes_per_job)


def measure_command_line(context: BenchmarkContext) -> Iterator[Row]:
    repetitions = 4 * context.rounds
    with start_gridgate_peer(context.directory, 2) as gridgate:
        call_ms = measure_median_ms(context.celery.run_call_command, repetitions)
        context.celery.purge()
        yield Row(
            "gridgate submit",
            "ms",
            measure_median_ms(lambda: gridgate.run_cli("submit", "--", "true"), repetitions),
            "celery call",
            call_ms,
        )
        yield Row(
            "gridgate list",
            "ms",
            measure_median_ms(lambda: gridgate.run_cli("list"), repetitions),
            "celery call",
            call_ms,
        )


def measure_batches(context: BenchmarkContext) -> Iterator[Row]:
    with start_gridgate_peer(context.directory, 16, PYTHON_FILTER_SETTINGS) as gridgate:
        rates = [
            Marks(context.directory, context.scale_count(2000)).measure_rate(gridgate.run_separate_jobs)
            for _ in range(12)
        ]
    yield Row("Twelfth batch", "jobs/s", rates[-1], "first batch", rates[0])


def _measure_queued_sweep(gridgate: GridgatePeer, count: int) -> tuple[float, float]:
    """Return the milliseconds and the bytes of Redis memory needed to queue a sweep of `count` subjobs."""
    job = Job(tasks=[Task("echo {}", sweep=range(count))], node_groups=["absent"])
    before = gridgate.get_redis_memory()
    duration_ms = measure_median_ms(lambda: gridgate.client.submit(job).admitted(), 200)
    return duration_ms, (gridgate.get_redis_memory() - before) / 200


def measure_footprint(context: BenchmarkContext) -> Iterator[Row]:
    with start_gridgate_peer(context.directory, 2) as gridgate:
        time.sleep(2)
        megabytes, percent = gridgate.measure_idle_cost(5 * context.rounds)
        yield Row("Idle embedded cluster, memory", "MB PSS", megabytes)
        yield Row("Idle embedded cluster, CPU", "% of a core", percent)
        before, count = gridgate.get_redis_memory(), context.scale_count(20_000)
        Marks(context.directory, count).measure_rate(gridgate.run_sweep)
        yield Row("Redis memory for a finished subjob", "bytes", (gridgate.get_redis_memory() - before) / count)
        small, large = _measure_queued_sweep(gridgate, 10), _measure_queued_sweep(gridgate, 1_000_000)
        yield Row("Queueing a sweep of 1,000,000", "ms", large[0], "one of 10", small[0])
        yield Row("Redis memory for that sweep", "bytes", large[1], "one of 10", small[1])


def measure_filters(context: BenchmarkContext) -> Iterator[Row]:
    def measure_ms_per_job(settings: str, count: int) -> float:
        with start_gridgate_peer(context.directory, 2, settings) as gridgate:
            jobs = [Job(tasks=[Task(f"echo {n}")], node_groups=["absent"]) for n in range(count)]
            return measure_median_ms(lambda: gridgate.client.submit_many(jobs)[-1].admitted(), context.rounds) / count

    baseline_ms = measure_ms_per_job("", context.scale_count(5000))
    yield Row(
        "Added by a trivial Python filter",
        "ms/job",
        measure_ms_per_job(PYTHON_FILTER_SETTINGS, context.scale_count(5000)) - baseline_ms,
    )
    program_ms = measure_median_ms(partial(subprocess.run, ["/bin/true"]), 200)
    yield Row(
        "Added by a program filter, over its run time",
        "ms/job",
        measure_ms_per_job(PROGRAM_FILTER_SETTINGS, context.scale_count(1000)) - baseline_ms - program_ms,
    )


def measure_restarts(context: BenchmarkContext) -> Iterator[Row]:
    """Measure the time from SIGKILL under load to the end of a job submitted afterwards, including the restart."""
    with start_gridgate_peer(context.directory, 4, PYTHON_FILTER_SETTINGS) as gridgate:
        for role, pattern in _PROCESS_PATTERNS.items():
            seconds = []
            for _ in range(context.rounds + 2):
                load = gridgate.client.submit_many([Job(tasks=[Task("true")], priority=0)] * 300)
                load[20].wait()
                gridgate.kill_process(pattern)
                start_time = time.perf_counter()
                retry_while_unavailable(lambda: gridgate.client.submit(Job(tasks=[Task("true")]))).wait()
                seconds.append(time.perf_counter() - start_time)
                gridgate.client.wait(load)
            yield Row(f"Recovery after SIGKILL of {role}, maximum", "s", max(seconds))


def measure_slurm(context: BenchmarkContext) -> Iterator[Row]:
    """Compare with Slurm. Yields nothing unless Slurm is installed and the user is root."""
    if not slurm_peer.is_available():
        return
    slurm_results = slurm_peer.measure_slurm(context.scale_count(500))
    with start_gridgate_peer(context.directory, 2, PYTHON_FILTER_SETTINGS) as gridgate:
        sweep_rate, separate_rate = context.measure_rates(
            context.scale_count(2000), gridgate.run_sweep, gridgate.run_separate_jobs
        )
        latency_ms = measure_start_latency(context.directory, gridgate.submit, 7)
    yield Row("Sweep, 2 slots", "subjobs/s", sweep_rate, "Slurm", slurm_results["sweep"])
    yield Row(
        "Separate jobs, filter at both stages, 2 slots", "jobs/s", separate_rate, "Slurm", slurm_results["separate"]
    )
    yield Row("Submit to start, filter at both stages", "ms", latency_ms, "Slurm", slurm_results["latency"])


BENCHMARKS = frozendict(
    sweep=measure_sweep,
    separate=measure_separate,
    submit_many=measure_submit_many,
    latency=measure_latency,
    command_line=measure_command_line,
    batches=measure_batches,
    footprint=measure_footprint,
    filters=measure_filters,
    restarts=measure_restarts,
    slurm=measure_slurm,
)
