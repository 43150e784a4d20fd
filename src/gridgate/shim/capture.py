"""Captures a command's output in regular files, so that the command can outlive the shim."""

import os
import stat
from contextlib import suppress

from gridgate.files import close_descriptor
from gridgate.shim.spool import STREAMS, Spool

_MAX_POOLED_ACCOUNTS = 8
_OPEN_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT
_MODE = 0o600


class Capture:
    """A command's default streams: /dev/null for stdin, and a file each for stdout and stderr."""

    def __init__(self, spool: Spool, account: str | None) -> None:
        self.account = account
        self.name = os.urandom(6).hex()
        self._paths = [spool.get_capture_path(self.name, stream) for stream in STREAMS]
        self._descriptors: list[int] = []

    def open(self) -> list[int]:
        """Return the descriptors of stdin, stdout and stderr, which are the same until `close`."""
        if not self._descriptors:
            try:
                self._descriptors.append(os.open(os.devnull, os.O_RDWR))
                for path in self._paths:
                    self._descriptors.append(os.open(path, _OPEN_FLAGS, _MODE))
            except OSError:
                self.close()
                raise
        return self._descriptors

    def close(self) -> None:
        for descriptor in self._descriptors:
            close_descriptor(descriptor)
        self._descriptors = []

    def is_open_and_empty(self) -> bool:
        if not self._descriptors:
            return False
        _, stdout, stderr = self._descriptors
        return not (os.lseek(stdout, 0, os.SEEK_END) or os.lseek(stderr, 0, os.SEEK_END))

    def is_unchanged(self) -> bool:
        """Return whether the files are empty, have their original mode, and have no other hard link."""
        try:
            statuses = [os.stat(path) for path in self._paths]
        except OSError:
            return False
        return all(
            (status.st_size, status.st_nlink, stat.S_IMODE(status.st_mode)) == (0, 1, _MODE) for status in statuses
        )


class CapturePool:
    """Reuses the captures that stayed empty, because creating two files takes a fifth of a short command's time."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._idle_captures: dict[str | None, list[Capture]] = {}
        """By account, because another process of an account could keep a file open and read later output."""

    def acquire(self, account: str | None) -> Capture:
        captures = self._idle_captures.get(account)
        return captures.pop() if captures else Capture(self._spool, account)

    def release_if_unchanged(self, capture: Capture) -> bool:
        """Close `capture`, and return whether it went back to the pool. All its processes must have exited."""
        capture.close()  # Its descriptors would pass one job's status flags and locks on to the next.
        has_room = capture.account in self._idle_captures or len(self._idle_captures) < _MAX_POOLED_ACCOUNTS
        if not (has_room and capture.is_unchanged()):
            return False
        self._idle_captures.setdefault(capture.account, []).append(capture)
        return True


def create_output_directory(spool: Spool, job_id: int) -> None:
    """Call this before a job's commands start, since they may fill the disk."""
    with suppress(OSError):
        os.mkdir(spool.get_output_directory(job_id))


def publish_output(spool: Spool, capture_name: str, job_id: int, ordinal: int, attempt: int) -> None:
    """Move the files of a capture to the output directory, where the worker reads them."""
    create_output_directory(spool, job_id)  # It is deleted when it is empty.
    for stream in STREAMS:
        path = spool.get_output_path(job_id, ordinal, attempt, stream)
        # The file may have been moved already. On a full disk, the result is reported without its output.
        with suppress(OSError):
            os.rename(spool.get_capture_path(capture_name, stream), path)


def delete_capture(spool: Spool, capture_name: str) -> None:
    """Delete the files that `publish_output` could not move, which would otherwise keep the disk full."""
    for stream in STREAMS:
        with suppress(OSError):
            os.unlink(spool.get_capture_path(capture_name, stream))


def keep_nonempty_output(spool: Spool, job_id: int, ordinal: int, attempt: int) -> bool:
    """Delete an attempt's published files that are empty, and return whether a file remains."""
    has_output = False
    for stream in STREAMS:
        path = spool.get_output_path(job_id, ordinal, attempt, stream)
        with suppress(OSError):
            if path.stat().st_size:
                has_output = True
            else:
                path.unlink()
    return has_output
