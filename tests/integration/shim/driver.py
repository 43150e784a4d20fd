"""A test driver that takes the place of the node worker and controls a real shim."""

import itertools
import os
import select
import signal
import time

import psutil

from gridgate.shim.client import ShimClient, stop_shim
from gridgate.shim.protocol import Assignment, Launch
from gridgate.shim.spool import Spool
from tests.harness import wait_until
from tests.harness.system import is_alive


class ShimDriver:
    """Each assignment's job id equals its serial."""

    def __init__(self, home):
        self.work_directory = home.work
        self.spool = Spool(home.home / ("long" * 30) / "spool")  # Longer than a socket address may be.
        self._serials = itertools.count(1)
        self._latest_reports = {}
        self.client = self.connect()

    @property
    def pid(self):
        return int(self.spool.lock.read_text())

    @property
    def reaper_pid(self):
        return psutil.Process(self.pid).ppid()

    def connect(self, worker_start_ns=None):
        worker_start_ns = worker_start_ns or time.monotonic_ns()
        return ShimClient.connect(self.spool, worker_start_ns=worker_start_ns, cancel_grace=0.3, retention=1000)

    def reconnect(self):
        self.client.close()
        self.client = self.connect()

    def kill_shim(self):
        """Kill the shim alone, and connect to the one that its reaper starts."""
        pid = self.pid
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_alive(pid))
        self.reconnect()

    def kill_and_restart(self, edit_status_file=lambda content: content):
        """Kill the shim and its reaper, pass the status file through `edit_status_file`, and connect to a new shim."""
        pids = [self.reaper_pid, self.pid]
        os.kill(self.pid, signal.SIGSTOP)  # It would exit by itself without its reaper.
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, pids)))
        self.spool.status_file.write_bytes(edit_status_file(self.spool.status_file.read_bytes()))
        self.reconnect()

    def restart_with_startup_code(self, monkeypatch, startup_code):
        """Replace the shim by one whose interpreter runs `startup_code` before it imports gridgate."""
        (self.work_directory / "sitecustomize.py").write_text(startup_code)
        monkeypatch.setenv("PYTHONPATH", str(self.work_directory))
        stop_shim(self.spool)
        self.reconnect()

    def build_assignment(self, *commands, launch=None, **options):
        """`launch` holds fields of each Launch, and `options` fields of the Assignment."""
        launch = {"workdir": str(self.work_directory)} | (launch or {})
        launches = [Launch(ordinal, 1, command, {}, **launch) for ordinal, command in enumerate(commands)]
        options = {"shell": "sh", "env": {"PATH": os.defpath}, "start_within": 60} | options
        serial = next(self._serials)
        return Assignment(serial=serial, job_id=serial, metadata="metadata", launches=launches, **options)

    def start_commands(self, *commands, **options):
        """Send one assignment, and return its serial."""
        assignment = self.build_assignment(*commands, **options)
        self.client.send([assignment])
        return assignment.serial

    def wait_for_report(self, serial, *, allow_running=False):
        def has_report():
            report = self._latest_reports.get(serial)
            return report is not None and (allow_running or not report.running_attempt)

        def receive_report():
            select.select([self.client], [], [], 0 if self.client.has_buffered_reports or has_report() else 0.02)
            self._latest_reports |= {report.serial: report for report in self.client.receive_reports()}
            return has_report()

        wait_until(receive_report, interval=0)
        return self._latest_reports.pop(serial)

    def run_commands(self, *commands, **options):
        """Send one assignment, and return its final report."""
        return self.wait_for_report(self.start_commands(*commands, **options))

    def read_output(self, serial, ordinal=0, stream="stdout"):
        return self.spool.get_output_path(serial, ordinal, 1, stream).read_text()


def get_outcomes(report):
    return [(result.outcome, result.exit_code) for result in report.results]
