"""Finds the commands that the reaper has inherited from a killed shim, and collects their exit codes.

A shim can be killed after a spawn and before it records the pid, and a zombie has no environment that would identify
it. Each command therefore also carries a launch tag: its soft RLIMIT_LOCKS, a limit that Linux does not enforce.
"""

import os
import resource
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from gridgate.processes import CLOCK_TICK_SECONDS, list_pids
from gridgate.shim.reaper import read_origin
from gridgate.shim.state import Attempt
from gridgate.shim.status_file import Spawned

_RLIMIT_LOCKS = 10
_LAUNCH_TAGS = range(1 << 62, (1 << 62) + (1 << 32))


def _compute_launch_tag(marker: str) -> int:
    return _LAUNCH_TAGS[zlib.crc32(marker.encode())]


def set_launch_tag(marker: str) -> None:
    """Tag the processes that are spawned from now on. They stay untagged if the hard limit is finite."""
    with suppress(ValueError, OSError):
        resource.setrlimit(_RLIMIT_LOCKS, (_compute_launch_tag(marker), resource.RLIM_INFINITY))


class ReaperChild(NamedTuple):
    """A present or former child of the reaper. The fields are those of the reaper's records."""

    pid: int
    start_ticks: int
    """0 if /proc hides the process."""
    tag: int
    exit_code: int | None = None

    def may_be_command_of(self, attempt: Attempt) -> bool:
        start_time, spawned = self.start_ticks * CLOCK_TICK_SECONDS, attempt.spawned
        if spawned and (spawned.pid != self.pid or start_time > spawned.uptime + CLOCK_TICK_SECONDS):
            return False
        return not self.start_ticks or start_time + 2 * CLOCK_TICK_SECONDS >= attempt.starting.uptime


class ReaperLink:
    """The shim's view of its reaper, whose records are in the memory file `exits_descriptor`."""

    def __init__(self, pid: int, exits_descriptor: int) -> None:
        self.pid = pid
        self._exits_descriptor = exits_descriptor
        self._read_offset = 0

    def is_alive(self) -> bool:
        return os.getppid() == self.pid

    def list_children(self) -> list[ReaperChild]:
        """Return the processes that the reaper has inherited, alive or not."""
        origins = {pid: read_origin(pid) for pid in list_pids() if pid != os.getpid()}
        children = [ReaperChild(pid, ticks, tag) for pid, (parent, ticks, tag) in origins.items() if parent == self.pid]
        # A child is recorded before it disappears from /proc, so this order misses none.
        return children + self._read_records(0)[0]

    def _read_records(self, offset: int) -> tuple[list[ReaperChild], int]:
        """Return the complete records from `offset` on, and the offset that follows them."""
        content = os.pread(self._exits_descriptor, os.fstat(self._exits_descriptor).st_size - offset, offset)
        content = content[: content.rfind(b"\n") + 1]
        return [ReaperChild(*map(int, line.split())) for line in content.splitlines()], offset + len(content)

    def collect_exit_codes(self, attempts: Iterable[Attempt]) -> None:
        """Set `exit_code` in those of the inherited `attempts` whose command has exited since the last call."""
        records, next_offset = self._read_records(self._read_offset)
        attempts_by_pid = {attempt.spawned.pid: attempt for attempt in attempts if attempt.spawned}
        for record in records:
            if (attempt := attempts_by_pid.get(record.pid)) and record.may_be_command_of(attempt):
                attempt.exit_code = record.exit_code
                attempt.pending_outcome = attempt.pending_outcome or "exited"
        self._read_offset = next_offset

    def clear_records(self) -> None:
        """Free the records' memory. No inherited attempt may be running."""
        os.ftruncate(self._exits_descriptor, 0)
        self._read_offset = 0

    def identify_command(self, attempt: Attempt, marker: str, children: list[ReaperChild]) -> bool:
        """Look for the command of `attempt` in `children`, and set `spawned` and `is_reaper_child` if it is there.

        Return False only if the command certainly never started.
        """
        candidates = [child for child in children if child.may_be_command_of(attempt)]
        if attempt.spawned:
            attempt.is_reaper_child = bool(candidates)
            return True
        tag = _compute_launch_tag(marker)
        # An untagged process may be the command, if it has changed its limits.
        if candidates := [child for child in candidates if child.tag == tag or child.tag not in _LAUNCH_TAGS]:
            oldest = min(candidates, key=lambda child: (child.start_ticks, child.pid))
            if oldest.tag == tag:
                spawn_time = (oldest.start_ticks + 1) * CLOCK_TICK_SECONDS
                attempt.spawned = Spawned(attempt.starting.serial, oldest.pid, spawn_time)
                attempt.is_reaper_child = True
            return True
        return not self._has_seen_all_processes_since(attempt.starting.uptime)

    def _has_seen_all_processes_since(self, uptime: float) -> bool:
        _, start_ticks, _ = read_origin(self.pid)
        is_proc_complete = os.access("/proc/1/stat", os.R_OK)  # False under the mount option hidepid.
        return is_proc_complete and self.is_alive() and (start_ticks + 1) * CLOCK_TICK_SECONDS < uptime
