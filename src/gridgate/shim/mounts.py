"""Decides whether opening a path may block indefinitely, without accessing a file system that could hang."""

import os
import re
import select
import stat
from collections.abc import Iterable

from gridgate.processes import get_uptime

_LOCAL_FILE_SYSTEMS = frozenset(
    b"bcachefs btrfs devpts devtmpfs erofs ext2 ext3 ext4 f2fs overlay proc ramfs squashfs sysfs tmpfs xfs zfs".split()
)
_MAX_SYMBOLIC_LINKS = 40
_CACHE_SECONDS = 1


def _unescape_mount_point(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field))


class MountTable:
    """Every file system of a type that is not known to be local counts as remote, such as NFS, FUSE and autofs."""

    def __init__(self) -> None:
        self._file = open("/proc/self/mounts", "rb", buffering=0)  # noqa: SIM115
        self._poller = select.poll()
        self._poller.register(self._file, select.POLLPRI)
        self._remote_mount_points = self._read_remote_mount_points()
        self._search_results: dict[tuple[str, ...], bool] = {}
        self._cache_expiry = 0.0

    def _read_remote_mount_points(self) -> set[str]:
        self._file.seek(0)
        # Of several mounts at one point, the last is visible.
        types = {fields[1]: fields[2] for fields in (line.split(b" ") for line in self._file.read().splitlines())}
        return {_unescape_mount_point(point) for point, name in types.items() if name not in _LOCAL_FILE_SYSTEMS}

    def refresh(self) -> None:
        """Read the table again if it has changed, and expire the results of `may_search_block`."""
        now = get_uptime()
        if self._poller.poll(0):
            self._remote_mount_points, self._cache_expiry = self._read_remote_mount_points(), 0
        if now >= self._cache_expiry:
            self._search_results, self._cache_expiry = {}, now + _CACHE_SECONDS

    def may_search_block(self, paths: tuple[str, ...]) -> bool:
        """Return whether trying `paths` in order may block. The search ends at a system program. Results are cached."""
        if paths not in self._search_results:
            self._search_results[paths] = self._check_search(paths)
        return self._search_results[paths]

    def _check_search(self, paths: Iterable[str]) -> bool:
        for path in paths:
            if self.may_open_block(path):
                return True
            if os.path.dirname(path) in os.defpath.split(":") and os.access(path, os.X_OK):
                break
        return False

    def may_open_block(self, path: str) -> bool:
        """Return whether the absolute `path` is a FIFO, or leads through a remote file system other than the root."""
        resolved_path, remaining_names, link_count, mode = "", path.split("/")[::-1], 0, 0
        while remaining_names and link_count <= _MAX_SYMBOLIC_LINKS:
            name = remaining_names.pop()
            if name == "..":
                resolved_path = resolved_path.rpartition("/")[0]
            elif name not in ("", "."):
                next_path = f"{resolved_path}/{name}"
                if next_path in self._remote_mount_points:
                    return True
                try:
                    mode = os.lstat(next_path).st_mode
                    target = os.readlink(next_path) if stat.S_ISLNK(mode) else ""
                except OSError, ValueError:
                    return False  # An open fails at the same component, or creates a file there.
                if target:
                    link_count += 1
                    remaining_names += target.split("/")[::-1]
                    resolved_path = "" if target.startswith("/") else resolved_path
                else:
                    resolved_path = next_path
        return stat.S_ISFIFO(mode)
