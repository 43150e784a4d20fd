"""Starts filter processes, and guarantees that neither they nor their descendants outlive the control worker.

Each process gets a unique marker in its environment, which its descendants inherit even if they leave its session.
Every marker begins with the path of the manager's temporary directory, so that path identifies all of them.

The cleanup process runs this module as: python -m gridgate.policy.process_manager TEMPORARY_DIRECTORY
"""

import itertools
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gridgate import processes

_MARKER_VARIABLE = "GRIDGATE_FILTER_PROCESS"
_MAX_KILL_ROUNDS = 50
# `read` returns when the control worker closes the pipe or dies. The directory remains only in the second case.
_CLEANUP_SCRIPT = 'read _; [ -d "$2" ] && exec "$1" -P -m gridgate.policy.process_manager "$2"'


def _kill_marked_processes(marker_prefix: str, session_leader: int = 0) -> None:
    """Kill the processes whose marker begins with `marker_prefix`, the leader's session, and their descendants."""
    # Repeat, because a process may fork after the snapshot. The limit is for processes that cannot be killed.
    for _ in range(_MAX_KILL_ROUNDS):
        snapshot = processes.ProcessSnapshot(_MARKER_VARIABLE)
        markers = [marker_prefix, *(marker for marker in snapshot.marked if marker.startswith(marker_prefix))]
        trees = (snapshot.get_process_tree(marker, session_leader, math.inf, set()) for marker in markers)
        remaining = set().union(*trees)
        if not remaining:
            return
        processes.send_signal(remaining, signal.SIGKILL)


def _clean_up(temporary_directory: str) -> None:
    """Kill all processes of the manager that owns `temporary_directory`, and remove the directory."""
    _kill_marked_processes(f"{temporary_directory}/")
    shutil.rmtree(temporary_directory, ignore_errors=True)


class ManagedProcess(NamedTuple):
    popen: subprocess.Popen[bytes]
    marker: str

    @property
    def output_descriptor(self) -> int:
        """The read end of the pipe that receives both stdout and stderr."""
        assert self.popen.stdout
        return self.popen.stdout.fileno()

    def kill_and_wait(self, *, include_detached: bool) -> int:
        """Kill the process group, and return the process's exit code.

        `include_detached` also kills the descendants that have left the group, at the cost of a scan of /proc.
        """
        if include_detached:
            _kill_marked_processes(self.marker, self.popen.pid)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        with self.popen:
            return self.popen.wait()


class FilterProcessManager:
    """Provides the working directory, the environment and the temporary directory of a policy's filter processes."""

    def __init__(self, home: Path, backfill_enabled: bool) -> None:
        self.filter_directory = home / "filters"
        search_path = [str(self.filter_directory), os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)]
        self._environment = os.environ | {
            "PATH": os.pathsep.join(search_path),
            "GRIDGATE_HOME": str(home),
            "GRIDGATE_BACKFILL_ENABLED": str(backfill_enabled).lower(),
            "CCP_SCHEDULER": os.uname().nodename,
        }
        self._process_numbers = itertools.count()
        self._lock = threading.Lock()
        self._cleanup_process: subprocess.Popen[bytes] | None = None
        self._temporary_directory = ""

    def is_executable(self, program: str) -> bool:
        """Return whether `program` resolves to an executable file, as it would for `start_process`."""
        command = self.filter_directory / program if "/" in program else program
        return shutil.which(command, path=self._environment["PATH"]) is not None

    def ensure_temporary_directory(self) -> str:
        """Return the path of a private directory. The first call creates it and starts the cleanup process."""
        with self._lock:
            if self._cleanup_process is None:
                self._temporary_directory = tempfile.mkdtemp(prefix="gridgate-filters-")
                self._cleanup_process = subprocess.Popen(
                    ["/bin/sh", "-c", _CLEANUP_SCRIPT, "filter-cleanup", sys.executable, self._temporary_directory],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    start_new_session=True,
                )
            # Checked on every call, because tools such as systemd-tmpfiles remove old temporary directories.
            for directory in (self._temporary_directory, self.filter_directory):
                if not os.path.isdir(directory):
                    os.makedirs(directory, mode=0o700)
            return self._temporary_directory

    def start_process(
        self, argv: list[str], extra_environment: dict[str, str], pass_fds: tuple[int, ...] = ()
    ) -> ManagedProcess:
        """Start `argv` in a new session, with the filters directory as its working directory."""
        marker = f"{self.ensure_temporary_directory()}/{next(self._process_numbers)}/"
        popen = subprocess.Popen(
            argv,
            env=self._environment | extra_environment | {_MARKER_VARIABLE: marker},
            cwd=self.filter_directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            pass_fds=pass_fds,
            start_new_session=True,
        )
        return ManagedProcess(popen, marker)

    def close(self) -> None:
        if self._cleanup_process:
            _clean_up(self._temporary_directory)
            self._cleanup_process.communicate()
            self._cleanup_process = None


if __name__ == "__main__":
    _clean_up(sys.argv[1])
