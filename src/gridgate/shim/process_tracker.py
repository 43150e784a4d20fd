"""Tracks which processes belong to each attempt, and terminates them.

The shim is a subreaper: a process whose parent exits becomes the shim's child. Such a process is an orphan here.
"""

import logging
import os
import signal
from collections.abc import Callable, Set

from gridgate import processes
from gridgate.processes import Process, ProcessSnapshot, Subreaper, get_uptime
from gridgate.shim.protocol import Outcome
from gridgate.shim.reaper import get_exit_code
from gridgate.shim.state import AssignmentState, Attempt

log = logging.getLogger(__name__)

MARKER_VARIABLE = "GRIDGATE_ATTEMPT"

_MIN_PID_WRAPAROUND_SECONDS = 0.1
_MIN_EMPTY_SECONDS = 0.1
_MAX_REAPED_PER_CALL = 64


class ProcessTracker:
    def __init__(self, spool_id: str, running_assignments: Set[AssignmentState]) -> None:
        """`running_assignments` is a live view, which the caller updates."""
        self._spool_id = spool_id
        self._running_assignments = running_assignments
        self._subreaper = Subreaper()
        self._assignments_by_pid: dict[int, AssignmentState] = {}
        self._orphan_owners: dict[int, set[Attempt]] = {}
        """For the pid of each orphan, the running attempts that it may belong to."""
        self._scanned_zombie_pids: set[int] = set()
        """The commands that had exited before the latest full scan, which therefore found their orphans."""
        self._scanned_poll_time = 0.0

    def get_marker(self, attempt: Attempt) -> str:
        """Return the value of MARKER_VARIABLE in the environment of `attempt`."""
        return f"{self._spool_id}.{attempt.starting.serial}.{attempt.starting.ordinal}"

    def add_command(self, pid: int, state: AssignmentState) -> None:
        self._assignments_by_pid[pid] = state

    def remove_attempt(self, attempt: Attempt) -> None:
        for owners in self._orphan_owners.values():
            owners.discard(attempt)

    def reap_children(self, record_exit: Callable[[AssignmentState, int, int], None]) -> None:
        """Reap exited children. For a command, first call `record_exit` with its assignment, pid and exit code.

        If the shim is killed before `record_exit` has journaled the exit code, the reaper inherits the zombie.
        """
        for _ in range(_MAX_REAPED_PER_CALL):
            try:
                child = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except ChildProcessError:
                return
            if child is None:
                return
            pid = child.si_pid
            if state := self._assignments_by_pid.get(pid):
                record_exit(state, pid, get_exit_code(child))
                del self._assignments_by_pid[pid]
                self._scanned_zombie_pids.discard(pid)
            else:
                self._remove_orphan(pid)
            os.waitpid(pid, 0)
        signal.raise_signal(signal.SIGCHLD)  # Continue after the event loop has served the worker.

    def has_orphans(self, attempt: Attempt, pid: int) -> bool:
        """Return whether the command `pid` of `attempt`, which has just exited, has left an orphan."""
        if get_uptime() - attempt.starting.uptime < _MIN_PID_WRAPAROUND_SECONDS:
            self._scan_orphans(after_pid=pid)
        elif pid not in self._scanned_zombie_pids:
            # A full scan lists all processes, so commands that exit together share one.
            flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
            zombie_pids = {each for each in self._assignments_by_pid if os.waitid(os.P_PID, each, flags)}
            self._scan_orphans()
            self._scanned_zombie_pids = zombie_pids
        return bool(self._get_orphan_pids(attempt))

    def _scan_orphans(self, after_pid: int | None = None) -> None:
        live_pids, reaped_pids = self._subreaper.scan_orphans(self._assignments_by_pid, after_pid)
        for pid in reaped_pids:
            self._remove_orphan(pid)
        for pid in live_pids:
            if pid not in self._orphan_owners:
                self._orphan_owners[pid] = self._find_possible_owners(pid)

    def _remove_orphan(self, pid: int) -> None:
        self._orphan_owners.pop(pid, None)
        self._scanned_zombie_pids.clear()  # It may have left orphans of its own.

    def _get_orphan_pids(self, attempt: Attempt) -> list[int]:
        """Return the pids of the orphans that can belong to no running attempt other than `attempt`."""
        return [pid for pid, owners in self._orphan_owners.items() if owners == {attempt}]

    def poll_attempt(
        self, attempt: Attempt, snapshot: ProcessSnapshot, now: float, cancel_grace: float
    ) -> Outcome | None:
        """Return the outcome of `attempt` if all its processes are gone. If it is being terminated, signal them."""
        if now != self._scanned_poll_time:
            self._scan_orphans()
            self._scanned_poll_time = now
        orphan_pids = self._get_orphan_pids(attempt)
        orphans = {snapshot.processes[pid].identity for pid in orphan_pids if pid in snapshot.processes}
        leader_pid, spawn_time = (attempt.spawned.pid, attempt.spawned.uptime) if attempt.spawned else (0, 0)
        process_tree = snapshot.get_process_tree(
            self.get_marker(attempt), leader_pid, spawn_time, attempt.known_processes | orphans
        )
        attempt.known_processes = {process.identity for process in process_tree}
        if attempt.is_killed and [(each.pid, each.has_executed) for each in process_tree] == [(leader_pid, False)]:
            # A launch process can sleep uninterruptibly on a hung mount. After SIGKILL it will never run the command.
            if self._assignments_by_pid.pop(leader_pid, None):
                self._orphan_owners[leader_pid] = set()
            return attempt.pending_outcome
        if process_tree and attempt.pending_outcome:
            self._signal_processes(attempt, process_tree, now, cancel_grace)

        if process_tree or orphan_pids or ((attempt.is_child or attempt.is_reaper_child) and attempt.exit_code is None):
            attempt.empty_since = None
        elif attempt.is_child:
            return attempt.pending_outcome or "exited"
        elif attempt.empty_since is None:
            # A snapshot can miss a process during fork or exec, so a second one must confirm it.
            attempt.empty_since = now
        elif now - attempt.empty_since >= _MIN_EMPTY_SECONDS:
            is_outcome_known = attempt.exit_code is not None or attempt.sigterm_time is not None
            return attempt.pending_outcome if is_outcome_known else "vanished"
        return None

    def _signal_processes(self, attempt: Attempt, process_tree: set[Process], now: float, cancel_grace: float) -> None:
        """Send SIGTERM at the first call, and SIGKILL at each call from `cancel_grace` seconds later."""
        if attempt.sigterm_time is None:
            attempt.sigterm_time = now
            processes.send_signal(process_tree, signal.SIGTERM)
            processes.send_signal(process_tree, signal.SIGCONT)  # A stopped process cannot handle SIGTERM.
        elif now >= attempt.sigterm_time + cancel_grace:
            processes.send_signal(process_tree, signal.SIGKILL)
            if not attempt.is_killed:
                attempt.is_killed = True
                log.warning("Killed processes that outlived SIGTERM: %s process_count=%d", attempt, len(process_tree))

    def _find_possible_owners(self, pid: int) -> set[Attempt]:
        process = processes.read_process(pid)
        if process is None:
            return set()
        marker = processes.read_environment_variable(pid, MARKER_VARIABLE)
        attempts = [state.attempt for state in self._running_assignments if state.attempt and state.attempt.is_child]
        for attempt in attempts:
            is_in_session = attempt.spawned is not None and attempt.spawned.pid == process.session_id
            if is_in_session or process.identity in attempt.known_processes or marker == self.get_marker(attempt):
                return {attempt}
        # The process has changed both its session and its environment. It is terminated when the last attempt that
        # may have started it ends.
        return {attempt for attempt in attempts if process.may_have_started_after(attempt.starting.uptime)}
