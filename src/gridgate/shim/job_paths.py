"""Opens the paths that a job names, without exposing the shim through /proc.

The shim or a fork of it resolves these paths, so /proc/self has the shim's memory, and the kernel grants a process
access to its own entries whatever its effective ids are. The checks apply to the resolved file, so symbolic links
cannot bypass them.
"""

import errno
import os

from gridgate.shim.protocol import Launch
from gridgate.syscalls import open_without_magic_links

_STANDARD_STREAMS = frozendict(
    {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
    | {f"{directory}/{number}": number for directory in ("/dev/fd", "/proc/self/fd") for number in range(3)}
)
_OUTPUT_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


def _refuse_own_proc_directory(path: str, resolved_path: str) -> None:
    """Raise if `resolved_path` is in /proc/ID for a thread of this process, wherever procfs is mounted.

    Besides its main thread, the shim may have the timer thread of the log's rate limiter.
    """
    components = resolved_path.split("/")
    for index, name in enumerate(components):
        if not name.isdigit():
            continue
        # Unlike another directory with a numeric name, one in procfs has a sibling link named `self`.
        parent = "/".join(components[:index])
        if not os.path.islink(f"{parent}/self"):
            continue
        # The second test covers a thread that has exited since the path was opened.
        if os.path.exists(f"{parent}/self/task/{name}") or not os.path.exists(f"{parent}/{name}"):
            raise PermissionError(errno.EACCES, "the path leads to the shim's directory in /proc", path)


def _open_path(path: str, flags: int) -> int:
    try:
        return open_without_magic_links(path, flags)
    except OSError as error:
        if error.errno == errno.ELOOP:
            error.strerror = "the path has a loop of symbolic links, or a link to a process's files in /proc"
        raise


def check_executable_path(path: str) -> str:
    """Return `path`, or raise if it leads through a link such as /proc/self/exe."""
    os.close(_open_path(path, os.O_PATH))
    return path


def enter_directory(path: str) -> None:
    """Make `path` the working directory. The caller must leave it again, also after an error."""
    descriptor = _open_path(path, os.O_PATH | os.O_DIRECTORY)
    try:
        os.fchdir(descriptor)
        resolved_path = os.getcwd()
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(descriptor)
    _refuse_own_proc_directory(path, resolved_path)


def _open_file(path: str, flags: int, opened_descriptors: list[int]) -> int:
    descriptor = _open_path(path, flags | os.O_NOCTTY)
    opened_descriptors.append(descriptor)
    _refuse_own_proc_directory(path, os.readlink(f"/proc/self/fd/{descriptor}"))
    os.set_blocking(descriptor, True)
    return descriptor


def redirect_streams(launch: Launch, streams: list[int], opened_descriptors: list[int], *, block: bool) -> None:
    """Replace those of `streams` (stdin, stdout, stderr) that `launch` redirects.

    New descriptors are appended to `opened_descriptors`, which the caller closes, also after an error. As in a shell,
    the redirections apply in order, and /dev/stdout and its equivalents name the command's own streams. Without
    `block`, an open does not wait for a device, a lease or the other end of a FIFO.
    """
    for number, path in enumerate((launch.stdin, launch.stdout, launch.stderr)):
        if not path:
            continue
        normalized_path = os.path.normpath(path)
        if normalized_path in _STANDARD_STREAMS:
            streams[number] = streams[_STANDARD_STREAMS[normalized_path]]
        elif number == 2 and launch.stdout and normalized_path == os.path.normpath(launch.stdout):
            streams[2] = streams[1]
        else:
            flags = (_OUTPUT_FLAGS if number else os.O_RDONLY) | (0 if block else os.O_NONBLOCK)
            streams[number] = _open_file(path, flags, opened_descriptors)
