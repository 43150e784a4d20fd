"""The workload for every system, which is shell commands that append their index to a file, and timing functions."""

import os
import statistics
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parent.parent
WARM_UP_COUNT = 200
# Longer than gridgate's Celery tasks wait for more work, so that every stage must be started by a new message.
_IDLE_SECONDS = 0.45


@contextmanager
def run_in_background(argv: list[str], env: dict[str, str] | None = None) -> Iterator[None]:
    process = subprocess.Popen(argv, env=env, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield
    finally:
        process.terminate()
        process.wait()


def wait_until(condition: Callable[[], object], timeout: float = 600, interval: float = 0.01) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {timeout} s waiting for {condition}")
        time.sleep(interval)


class Marks:
    """A file to which each of `count` commands appends its index."""

    def __init__(self, directory: Path, count: int) -> None:
        self.path = directory / f"marks-{os.urandom(4).hex()}"
        self.path.touch()
        self.count = count
        self._expected_size = sum(len(str(index)) + 1 for index in range(count))

    def build_command(self, index: int | str) -> str:
        return f"echo {index} >> {self.path}"

    def build_commands(self) -> list[str]:
        return [self.build_command(index) for index in range(self.count)]

    def wait(self) -> None:
        wait_until(lambda: self.path.stat().st_size >= self._expected_size)

    def measure_rate(self, run: Callable[[Marks], object]) -> float:
        """Call `run`, check that each index ran exactly once, and return the number of commands per second."""
        start_time = time.perf_counter()
        run(self)
        seconds = time.perf_counter() - start_time
        if Counter(self.path.read_text().split()) != Counter(map(str, range(self.count))):
            raise AssertionError(f"An index did not run exactly once: see {self.path}")
        return self.count / seconds


def measure_start_latency(directory: Path, submit: Callable[[str], object], repetitions: int) -> float:
    """Return the median milliseconds from the call of `submit` to the command's first write, on an idle system."""
    fifo = directory / f"fifo-{os.urandom(4).hex()}"
    os.mkfifo(fifo)
    reader = os.open(fifo, os.O_RDWR)
    samples = []
    for _ in range(repetitions):
        time.sleep(_IDLE_SECONDS)
        start_time = time.perf_counter()
        submit(f"echo > {fifo}")
        os.read(reader, 1)
        samples.append((time.perf_counter() - start_time) * 1000)
    os.close(reader)
    return statistics.median(samples)


def measure_median_ms(action: Callable[[], object], repetitions: int) -> float:
    samples = []
    for _ in range(repetitions):
        start_time = time.perf_counter()
        action()
        samples.append((time.perf_counter() - start_time) * 1000)
    return statistics.median(samples)


def run_spawn_loop(marks: Marks, slots: int) -> None:
    """Spawn the commands directly, `slots` at a time. This is the upper bound for any scheduler on this machine."""
    running_count = 0
    for command in marks.build_commands():
        if running_count == slots:
            os.wait()
            running_count -= 1
        os.posix_spawn("/bin/sh", ["sh", "-c", command], {})
        running_count += 1
    for _ in range(running_count):
        os.wait()
