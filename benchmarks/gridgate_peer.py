"""The system under test: an embedded gridgate cluster with default settings, including an fsync on every write."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import redis

from benchmarks.workload import WARM_UP_COUNT, Marks, wait_until
from gridgate import Client, Job, Task
from gridgate.settings import load_settings

PYTHON_FILTER_SETTINGS = """
[filters]
submission = ["trivial"]
activation = ["trivial"]
[filter.trivial]
python = "trivial:Trivial"
"""
PROGRAM_FILTER_SETTINGS = """
[filters]
submission = ["trivial"]
[filter.trivial]
program = ["/bin/true"]
"""
_TRIVIAL_FILTER_SOURCE = """
from gridgate import Filter, Verdict

class Trivial(Filter):
    def filter_submission(self, job, context):
        return None

    def filter_activation(self, job, context):
        return Verdict.start()
"""


class GridgatePeer:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.program = str(Path(sys.executable).with_name("gridgate"))
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("GRIDGATE_")}
        self.env["GRIDGATE_HOME"] = str(home)
        self.client = Client(settings=load_settings(home))

    def run_cli(self, *args: object, check: bool = True) -> str:
        argv = [self.program, *map(str, args)]
        return subprocess.run(argv, env=self.env, check=check, capture_output=True, text=True).stdout

    def submit(self, command: str) -> None:
        self.client.submit(Job(tasks=[Task(command)]))

    def run_sweep(self, marks: Marks) -> None:
        self.client.submit(Job(tasks=[Task(marks.build_command("{}"), sweep=range(marks.count))])).wait()

    def run_separate_jobs(self, marks: Marks) -> None:
        self.client.wait(self.client.submit_many([Job(tasks=[Task(command)]) for command in marks.build_commands()]))

    def queue_waiting_jobs(self, count: int) -> None:
        """Queue `count` jobs for a node group that does not exist, so that they stay ahead of all later jobs."""
        self.client.submit_many([Job(tasks=[Task(f"echo {n}")], node_groups=["absent"]) for n in range(count)])
        self.wait_for_admission()

    def wait_for_admission(self) -> None:
        wait_until(lambda: not self.client.service.status().jobs["Submitted"], interval=0.1)

    def get_redis_memory(self) -> int:
        with redis.Redis.from_url(self.client.settings.redis_url) as server:
            memory = server.info("memory")
        # Exclude the client buffers and the AOF buffer.
        return memory["used_memory"] - memory["mem_clients_normal"] - memory["mem_aof_buffer"]

    def _list_processes(self) -> list[psutil.Process]:
        def belongs_to_cluster(process: psutil.Process) -> bool:
            try:
                return str(self.home) in " ".join(
                    [*process.cmdline(), process.environ().get("GRIDGATE_HOME", ""), process.cwd()]
                )
            except psutil.Error:
                return False

        return [process for process in psutil.process_iter() if belongs_to_cluster(process)]

    def kill_process(self, pattern: str) -> None:
        """Send SIGKILL to the cluster's first process whose command line contains `pattern`."""
        next(process for process in self._list_processes() if pattern in " ".join(process.cmdline())).kill()

    def measure_idle_cost(self, seconds: float) -> tuple[float, float]:
        """Return the cluster's memory (PSS) in MB, and its CPU usage over `seconds` in percent of one core."""
        processes = self._list_processes()

        def read_cpu_seconds() -> float:
            # schedstat counts nanoseconds. The clock ticks in /proc/PID/stat are too coarse.
            threads = (path for process in processes for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat"))
            return sum(int(path.read_text().split()[0]) for path in threads) / 1e9

        before = read_cpu_seconds()
        time.sleep(seconds)
        used = read_cpu_seconds() - before
        return sum(process.memory_full_info().pss for process in processes) / 1e6, 100 * used / seconds


@contextmanager
def start_gridgate_peer(directory: Path, slots: int, extra_settings: str = "") -> Iterator[GridgatePeer]:
    home = Path(tempfile.mkdtemp(dir=directory, prefix="home"))
    (home / "filters").mkdir()
    (home / "filters" / "trivial.py").write_text(_TRIVIAL_FILTER_SOURCE)
    (home / "gridgate.toml").write_text(f"[node]\ncores = {slots}\n{extra_settings}")
    peer = GridgatePeer(home)
    peer.run_cli("up")
    try:
        Marks(directory, WARM_UP_COUNT).measure_rate(peer.run_separate_jobs)
        yield peer
    finally:
        peer.run_cli("down", "--cancel")
