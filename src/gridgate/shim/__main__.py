"""`python -m gridgate.shim SPOOL` starts a shim and its reaper, and exits when it listens or another shim has the lock.

The reaper restarts a shim with further arguments: the fields of `_ReaperState`.
"""

import fcntl
import logging
import os
import pwd
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from gridgate.files import path_exists
from gridgate.logs import configure_logging
from gridgate.shim import reaper
from gridgate.shim.code_version import compute_code_version
from gridgate.shim.inheritance import ReaperLink
from gridgate.shim.journal import Journal
from gridgate.shim.server import Server
from gridgate.shim.spool import Spool
from gridgate.shim.status_file import UnsupportedFormatError
from gridgate.syscalls import create_memory_file, open_without_magic_links, set_child_subreaper

log = logging.getLogger("gridgate.shim")


class _ReaperState(NamedTuple):
    """The reaper's pid, and the descriptors that it keeps open from one shim to the next."""

    pid: int
    lock: int
    listener: int
    exits: int
    backlog: int

    def set_inheritable(self, is_inheritable: bool) -> None:
        for descriptor in (self.lock, self.listener, self.exits, self.backlog):
            os.set_inheritable(descriptor, is_inheritable)


def _create_memory_file() -> int:
    descriptor = create_memory_file("gridgate")
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return descriptor


def _check_kernel() -> None:
    try:
        os.close(open_without_magic_links("/", os.O_PATH))
    except OSError as error:
        sys.exit(f"The system call openat2 failed: {error.strerror}. A node needs Linux 5.6 or newer.")


def _create_listener(spool: Spool) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    with spool.open_socket_address() as address:
        with suppress(FileNotFoundError):
            os.unlink(address)
        listener.bind(address)
    listener.listen()
    return listener


def _daemonize(spool: Spool) -> None:
    """Continue in a child process with its own session, and with the log as its stderr. The parent exits."""
    log_descriptor = os.open(spool.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    if os.fork():
        os._exit(0)
    os.setsid()
    os.dup2(log_descriptor, sys.stderr.fileno())
    os.close(log_descriptor)


def _reset_signals() -> None:
    """Unblock and stop ignoring signals, since commands would inherit that from the process that started the worker."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # Python itself ignores these two, and Popen restores them in each child.
    for signal_number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(signal_number) == signal.SIG_IGN:
            signal.signal(signal_number, signal.SIG_DFL)


def _reset_groups() -> None:
    """Give root's commands the groups of root's account, and not those of the process that started the worker."""
    if os.geteuid() == 0:
        with suppress(KeyError, PermissionError):  # A container may lack the account, or CAP_SETGID.
            account = pwd.getpwuid(0)
            os.initgroups(account.pw_name, account.pw_gid)
            os.setgid(account.pw_gid)


def _execute_reaper(spool: Spool, state: _ReaperState, shim_pid: int) -> NoReturn:
    """Replace this process by a bare interpreter, which needs a fraction of the shim's memory."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The reaper exits with its shim.
    state.set_inheritable(True)
    restart_command = [sys.executable, "-P", "-m", "gridgate.shim", spool.path, *state]
    command = [sys.executable, "-P", "-S", reaper.__file__, shim_pid, state.exits, state.backlog, *restart_command]
    os.execv(sys.executable, list(map(str, command)))


def _load_journal(spool: Spool, backlog_descriptor: int) -> Journal:
    spool.delete_temporary_files()
    try:
        return Journal(spool, backlog_descriptor)
    except UnsupportedFormatError as error:
        sys.exit(str(error))


def _serve(spool: Spool, journal: Journal, state: _ReaperState, code_version: str) -> NoReturn:
    configure_logging(spool.log)
    exit_code = 0
    try:
        listener = socket.socket(fileno=state.listener)
        server = Server(spool, journal, listener, ReaperLink(state.pid, state.exits), code_version)
        with suppress(OSError):
            # The padding overwrites a longer pid without truncation, so this needs no free disk space.
            os.pwrite(state.lock, b"%-10d" % os.getpid(), 0)
        server.run()
    except Exception:
        log.exception("Shim failed: pid=%d", os.getpid())
        exit_code = 1
    logging.shutdown()
    # The interpreter's finalization would remove the SIGTERM handler, and the reaper restarts a shim that is killed.
    os._exit(exit_code)


def start_shim(spool: Spool) -> None:
    _check_kernel()
    spool.create_directories()
    lock_descriptor = os.open(spool.lock, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    with suppress(OSError):
        os.pwrite(lock_descriptor, b" " * 10, 0)  # The previous pid may belong to another process by now.
    exits_descriptor, backlog_descriptor = _create_memory_file(), _create_memory_file()
    journal = _load_journal(spool, backlog_descriptor)
    code_version = compute_code_version()
    listener_descriptor = _create_listener(spool).detach()

    _daemonize(spool)
    _reset_signals()
    _reset_groups()
    set_child_subreaper()
    state = _ReaperState(os.getpid(), lock_descriptor, listener_descriptor, exits_descriptor, backlog_descriptor)
    if shim_pid := os.fork():
        _execute_reaper(spool, state, shim_pid)
    _serve(spool, journal, state, code_version)


def restart_shim(spool: Spool, state: _ReaperState) -> None:
    state.set_inheritable(False)
    _reset_signals()
    if path_exists(spool.status_file):  # Otherwise the spool was deleted, and the reaper exits too.
        _serve(spool, _load_journal(spool, state.backlog), state, compute_code_version())


if __name__ == "__main__":
    if reaper_arguments := sys.argv[2:]:
        restart_shim(Spool(Path(sys.argv[1])), _ReaperState(*map(int, reaper_arguments)))
    else:
        start_shim(Spool(Path(sys.argv[1])))
