"""Finds the processes of a command in /proc: by session, by an inherited environment variable, and by descent."""

import os
import time
from collections import defaultdict
from collections.abc import Container, Iterable
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from gridgate.syscalls import set_child_subreaper

type ProcessIdentity = tuple[int, float]
"""A pid and a start time, which distinguish a process from a later one with the same pid."""

CLOCK_TICK_SECONDS = 1 / os.sysconf("SC_CLK_TCK")
_MAX_PID_RANGE = 200
"""For a longer range of pids, listing /proc is faster than trying each."""
_LOADAVG_READ_BYTES = 128
_PF_FORKNOEXEC = 0x40

# Indexes into the fields of /proc/PID/stat that follow the command name. See proc_pid_stat(5).
_STAT_STATE = 0
_STAT_PARENT_PID = 1
_STAT_SESSION_ID = 3
_STAT_FLAGS = 6
_STAT_THREAD_COUNT = 17
_STAT_START_TIME = 19


class Process(NamedTuple):
    pid: int
    start_time: float
    """Seconds since the boot, rounded down to a clock tick."""
    parent_pid: int
    session_id: int
    has_executed: bool
    """Whether it has executed a program since its fork."""

    @property
    def identity(self) -> ProcessIdentity:
        return self.pid, self.start_time

    def may_have_started_after(self, uptime: float) -> bool:
        return self.start_time + CLOCK_TICK_SECONDS >= uptime


def get_uptime() -> float:
    """Return the seconds since the boot, on the clock of `Process.start_time`."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def read_boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def _read_proc_file(pid: int, name: str) -> bytes:
    """Return the content of /proc/`pid`/`name`, or no bytes if the process is gone or inaccessible.

    Any other error, such as a lack of descriptors, is raised, since it does not prove that the process has exited.
    """
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except FileNotFoundError, ProcessLookupError, PermissionError:
        return b""


def list_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def read_process(pid: int) -> Process | None:
    """Return the process `pid`, or None if it does not exist or is a zombie with no running thread."""
    fields = _read_proc_file(pid, "stat").rpartition(b")")[2].split()
    if not fields or (fields[_STAT_STATE] in b"ZX" and int(fields[_STAT_THREAD_COUNT]) <= 1):
        return None
    start_time = int(fields[_STAT_START_TIME]) * CLOCK_TICK_SECONDS
    has_executed = not int(fields[_STAT_FLAGS]) & _PF_FORKNOEXEC
    return Process(pid, start_time, int(fields[_STAT_PARENT_PID]), int(fields[_STAT_SESSION_ID]), has_executed)


def read_environment_variable(pid: int, name: str) -> str:
    """Return the value of `name` in the initial environment of process `pid`, or "" if it is unset or unreadable."""
    environment = b"\0" + _read_proc_file(pid, "environ")
    _, _, remainder = environment.partition(f"\0{name}=".encode())
    return remainder.partition(b"\0")[0].decode("latin-1")


def send_signal(processes: Iterable[Process], signal_number: int) -> None:
    """Signal `processes`, oldest first. Otherwise a shell could run its next command when its child dies."""
    for process in sorted(processes, key=lambda process: (process.start_time, process.pid)):
        with suppress(ProcessLookupError, PermissionError):
            os.kill(process.pid, signal_number)


class ProcessSnapshot:
    """A non-atomic snapshot of all processes. A process's marker is its value of the variable `marker_variable`."""

    def __init__(self, marker_variable: str) -> None:
        self._marker_variable = marker_variable
        self.processes = {process.pid: process for process in map(read_process, list_pids()) if process}

    @cached_property
    def marked(self) -> dict[str, list[Process]]:
        """The processes by marker."""
        by_marker = defaultdict(list)
        for process in self.processes.values():
            by_marker[read_environment_variable(process.pid, self._marker_variable)].append(process)
        return by_marker

    @cached_property
    def _children_by_pid(self) -> dict[int, list[Process]]:
        children = defaultdict(list)
        for process in self.processes.values():
            children[process.parent_pid].append(process)
        return children

    @cached_property
    def _processes_by_session(self) -> dict[int, list[Process]]:
        sessions = defaultdict(list)
        for process in self.processes.values():
            sessions[process.session_id].append(process)
        return sessions

    def get_process_tree(
        self, marker: str, leader_pid: int, spawn_time: float, known_processes: set[ProcessIdentity]
    ) -> set[Process]:
        """Return the processes with `marker`, in session `leader_pid` or in `known_processes`, and their descendants.

        `leader_pid` is 0 if it is unknown. If the process with that pid started after the uptime `spawn_time`, the
        pid has been reused, and its session is ignored.
        """
        leader = self.processes.get(leader_pid)
        if leader and leader.start_time > spawn_time + CLOCK_TICK_SECONDS:
            leader_pid = 0
        known_pids = {pid for pid, _ in known_processes if pid in self.processes}
        unvisited = [self.processes[pid] for pid in known_pids if self.processes[pid].identity in known_processes]
        if leader_pid:
            unvisited += self._processes_by_session.get(leader_pid, ())
        unvisited += self.marked.get(marker, ())
        process_tree: set[Process] = set()
        while unvisited:
            if (process := unvisited.pop()) not in process_tree:
                process_tree.add(process)
                unvisited += self._children_by_pid.get(process.pid, ())
        return process_tree


class Subreaper:
    """Makes this process the parent of its orphaned descendants, and finds those orphans."""

    def __init__(self) -> None:
        set_child_subreaper()
        self._loadavg_descriptor = os.open("/proc/loadavg", os.O_RDONLY)

    def scan_orphans(self, spawned_pids: Container[int], after_pid: int | None) -> tuple[list[int], list[int]]:
        """Return the children that are not in `spawned_pids`: those that are alive, and those that this call reaped.

        `after_pid`, if given, is a recently allocated pid. The scan may then skip the processes that are older.
        """
        reaped_pids: list[int] = []
        while True:
            live_pids: list[int] = []
            previous_reaped_count = len(reaped_pids)
            for pid in self._list_candidate_pids(after_pid):
                if pid not in spawned_pids:
                    with suppress(ChildProcessError):
                        has_exited = os.waitpid(pid, os.WNOHANG)[0]
                        (reaped_pids if has_exited else live_pids).append(pid)
            # A process that has just exited may have left an orphan that this iteration missed.
            if len(reaped_pids) == previous_reaped_count:
                return live_pids, reaped_pids

    def _list_candidate_pids(self, after_pid: int | None) -> Iterable[int]:
        if after_pid is not None:
            # Pids are allocated in ascending order, and the last field of /proc/loadavg is the latest one.
            last_pid = int(os.pread(self._loadavg_descriptor, _LOADAVG_READ_BYTES, 0).split()[-1])
            if after_pid <= last_pid < after_pid + _MAX_PID_RANGE:
                return range(after_pid + 1, last_pid + 1)
        return list_pids()
