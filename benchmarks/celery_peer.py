"""Tuned plain Celery: prefork, a unix socket, no persistence, results, events, gossip, mingle or heartbeat."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from celery import Celery

from benchmarks.workload import ROOT, WARM_UP_COUNT, Marks, run_in_background, wait_until
from gridgate.embedded.redis_server import find_redis_server

_CELERY = [sys.executable, "-m", "celery", "-A", "benchmarks.celery_app"]


class CeleryPeer:
    def __init__(self, directory: Path, socket: Path) -> None:
        self._directory = directory
        self._env = {**os.environ, "BASELINE_BROKER": f"redis+socket://{socket}", "C_FORCEROOT": "1"}
        self._app = Celery(broker=self._env["BASELINE_BROKER"], set_as_current=False)

    def submit(self, command: str) -> None:
        self._app.send_task("run", [command], ignore_result=True)

    def publish(self, commands: list[str]) -> None:
        with self._app.producer_or_acquire() as producer:
            for command in commands:
                self._app.send_task("run", [command], producer=producer, ignore_result=True)

    def run_separate_jobs(self, marks: Marks) -> None:
        self.publish(marks.build_commands())
        marks.wait()

    def run_call_command(self) -> None:
        """Submit one task with the `celery call` command."""
        subprocess.run(
            [*_CELERY, "call", "run", "--args", '["true"]'], env=self._env, cwd=ROOT, check=True, capture_output=True
        )

    def purge(self) -> None:
        self._app.control.purge()

    @contextmanager
    def start_worker(self, slots: int) -> Iterator[None]:
        options = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=error"]
        with run_in_background([*_CELERY, "worker", f"--concurrency={slots}", *options], self._env):
            Marks(self._directory, WARM_UP_COUNT).measure_rate(self.run_separate_jobs)
            yield


@contextmanager
def start_celery_peer(directory: Path) -> Iterator[CeleryPeer]:
    socket = directory / "baseline.sock"
    options = ["--port", "0", "--unixsocket", str(socket), "--unixsocketperm", "600"]
    options += ["--save", "", "--dir", str(directory)]
    with run_in_background([str(find_redis_server()), *options]):
        wait_until(socket.exists, 10)
        yield CeleryPeer(directory, socket)
