"""Monitors the free space of the spool's file system."""

import os
from math import inf

from gridgate.processes import get_uptime
from gridgate.shim.spool import Spool

_MIN_FREE_BYTES = 64 << 10
_MAX_BYTES_PER_SECOND = 20e9
"""No disk is assumed to fill faster, which saves most checks after short commands."""


class DiskSpaceMonitor:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._status_path = str(spool.status_file)
        self._last_full_time = -inf
        self._earliest_full_time = -inf

    def check_space(self) -> str:
        """Return why the spool cannot take more data, or an empty string if it can."""
        try:
            file_system = os.statvfs(self._status_path)
        except OSError as error:
            return f"cannot access its spool {self._spool.path}: {error.strerror}."
        spare_bytes = file_system.f_bavail * file_system.f_frsize - _MIN_FREE_BYTES
        self._earliest_full_time = get_uptime() + spare_bytes / _MAX_BYTES_PER_SECOND
        if spare_bytes < 0:
            self._last_full_time = get_uptime()
            return f"no space is left in its spool {self._spool.path}."
        return ""

    def was_full_since(self, uptime: float) -> bool:
        """Return whether the disk is full, or was at any check since `uptime`."""
        if get_uptime() >= self._earliest_full_time:
            self.check_space()
        return self._last_full_time >= uptime
