"""Linux system calls that `os` lacks, in all Python builds or in those compiled against old kernel headers.

Those that an old libc lacks are called by number, so they depend on the running kernel alone (5.6 or newer).
"""

import ctypes
import errno
import os
import struct

# These numbers are the same on every architecture but Alpha and MIPS.
_SYS_PIDFD_OPEN = ctypes.c_long(434)
_SYS_OPENAT2 = ctypes.c_long(437)
_AT_FDCWD = ctypes.c_long(-100)
_RESOLVE_NO_MAGICLINKS = 0x02
_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC = 1
_OPEN_HOW = struct.Struct("QQQ")
"""`struct open_how`: flags, mode, resolve."""

_libc = ctypes.CDLL(None, use_errno=True)


def _check_result(result: int, path: str | None = None) -> int:
    if result < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number), path)
    return result


def set_child_subreaper() -> None:
    """Make this process the parent of its descendants' orphans."""
    _check_result(_libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))


def create_memory_file(name: str) -> int:
    """Return a close-on-exec descriptor of a new anonymous file in memory. This needs glibc 2.27 or musl 1.1.20."""
    return _check_result(_libc.memfd_create(os.fsencode(name), _MFD_CLOEXEC))


def open_pidfd(pid: int) -> int:
    """Return a close-on-exec descriptor that becomes readable when the process `pid` exits."""
    return _check_result(_libc.syscall(_SYS_PIDFD_OPEN, ctypes.c_long(pid), ctypes.c_long(0)))


def open_without_magic_links(path: str, flags: int) -> int:
    """Like `os.open` with mode 666, but fail with ELOOP at a magic link, such as /proc/PID/cwd or /proc/PID/fd/N."""
    if "\0" in path:
        raise ValueError(f"the path {path!r} contains a NUL character")
    how = _OPEN_HOW.pack(flags | os.O_CLOEXEC, 0o666 if flags & os.O_CREAT else 0, _RESOLVE_NO_MAGICLINKS)
    while True:
        result = _libc.syscall(_SYS_OPENAT2, _AT_FDCWD, os.fsencode(path), how, ctypes.c_size_t(len(how)))
        # A signal, such as SIGCHLD, can interrupt an open on a network or FUSE file system.
        if result >= 0 or ctypes.get_errno() != errno.EINTR:
            return _check_result(result, path)
