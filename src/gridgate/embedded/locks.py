"""Lock files that identify the process of each role. The kernel releases a lock at exit, so none becomes stale."""

import fcntl
import os
import signal
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# struct flock: l_type, l_whence, l_start, l_len, l_pid.
_FLOCK_STRUCT = struct.Struct("hhqqi")
_POLL_SECONDS = 0.02


def _open_lock_file(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def acquire_until_exit(path: Path) -> bool:
    """Lock `path`, or return False if another process holds it. The lock survives exec, and no child inherits it."""
    descriptor = _open_lock_file(path)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError, PermissionError:
        os.close(descriptor)
        return False
    os.set_inheritable(descriptor, True)
    return True


@contextmanager
def hold_lock(path: Path) -> Iterator[None]:
    """Wait for the lock on `path`, and hold it during the `with` block."""
    descriptor = _open_lock_file(path)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def get_owner_pid(path: Path) -> int | None:
    """Return the pid of the other process that holds the POSIX lock on `path`, or None."""
    try:
        with path.open("rb") as file:
            reply = fcntl.fcntl(file, fcntl.F_GETLK, _FLOCK_STRUCT.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
    except FileNotFoundError:
        return None
    lock_type, *_, pid = _FLOCK_STRUCT.unpack(reply)
    # An owner in another pid namespace is reported as 0, and a signal to pid 0 would go to this process group.
    return None if lock_type == fcntl.F_UNLCK or pid <= 0 else int(pid)


def is_flocked(path: Path) -> bool:
    """Return whether `path` is locked with flock(2). The shim uses flock, because its lock must survive a fork."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def terminate_owners(paths: list[Path], timeout: float) -> None:
    """Send SIGTERM to the processes that hold the locks on `paths`, and SIGKILL after `timeout` seconds."""
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        for pid in filter(None, map(get_owner_pid, paths)):
            with suppress(ProcessLookupError):
                os.kill(pid, signal_number)
                os.kill(pid, signal.SIGCONT)
        deadline = time.monotonic() + timeout
        while any(map(get_owner_pid, paths)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
