"""The reaper: the shim's parent. It restarts a shim that dies, and records the exit codes of that shim's commands.

It runs as `python -S reaper.py SHIM_PID EXITS_DESCRIPTOR BACKLOG_DESCRIPTOR RESTART_COMMAND...`, and is already a
subreaper. To stay small it imports only modules that are built into the interpreter. After an upgrade it restarts a
newer shim, so its records and the arguments of RESTART_COMMAND must stay compatible.
"""

import os
import sys
import time

_RETRY_SECONDS = 1
_SIGNAL_EXIT_CODE_BASE = 128
_STAT_PARENT_PID = 1
_STAT_START_TIME = 19


def get_exit_code(child: os.waitid_result) -> int:
    """Return the exit code of `child` as a shell would: 128 + N after signal N."""
    return child.si_status if child.si_code == os.CLD_EXITED else _SIGNAL_EXIT_CODE_BASE + child.si_status


def read_origin(pid: int) -> tuple[int, int, int]:
    """Return the parent's pid, the start time in clock ticks and the launch tag of `pid`, which may be a zombie.

    Each is 0 if the process is gone or hidden.
    """
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat_file, open(f"/proc/{pid}/limits", "rb") as limits_file:
            fields = stat_file.read().rpartition(b")")[2].split()
            tag = limits_file.read().partition(b"Max file locks")[2].split()[0]
        return int(fields[_STAT_PARENT_PID]), int(fields[_STAT_START_TIME]), int(tag) if tag.isdigit() else 0
    except FileNotFoundError, ProcessLookupError, PermissionError, IndexError:
        return 0, 0, 0


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def _record_exits_until_shim_exits(shim_pid: int, exits_descriptor: int) -> int:
    """Return the shim's wait status. Each other child is recorded before it is reaped."""
    while True:
        child = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        assert child
        if child.si_pid == shim_pid:
            return os.waitpid(shim_pid, 0)[1]
        _, start_ticks, tag = read_origin(child.si_pid)
        os.write(exits_descriptor, b"%d %d %d %d\n" % (child.si_pid, start_ticks, tag, get_exit_code(child)))
        os.waitpid(child.si_pid, 0)


def main(shim_pid: int, exits_descriptor: int, backlog_descriptor: int, restart_command: list[str]) -> None:
    while True:
        try:
            shim_pid = shim_pid or os.posix_spawn(restart_command[0], restart_command, os.environ)
            wait_status = _record_exits_until_shim_exits(shim_pid, exits_descriptor)
            shim_pid = 0
            if wait_status == 0:
                return
            if os.WIFSIGNALED(wait_status):
                continue
        except OSError, MemoryError:
            pass
        # With nothing to protect, leave the restart of a failing shim to the worker, which reports the error.
        if not (_has_children() or os.fstat(exits_descriptor).st_size or os.fstat(backlog_descriptor).st_size):
            sys.exit(1)
        time.sleep(_RETRY_SECONDS)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
