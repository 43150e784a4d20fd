"""Starts commands without letting an account lookup or a hung mount block the shim.

The shim spawns a command directly if its account is cached and its paths are local. Otherwise it forks a launch
process, which does whatever may block and then becomes the command. That costs more than a direct spawn, but a launch
process is canceled, timed out and inherited like any command. Once it has verified an assignment's paths, the later
launches go through env(1), which is cheaper than a fork of the shim.
"""

import gc
import os
import signal
import socket
from contextlib import suppress
from math import inf
from typing import NoReturn
from weakref import WeakValueDictionary

import msgspec
from msgspec import Struct

from gridgate.files import close_descriptor
from gridgate.processes import get_uptime
from gridgate.shim.accounts import Account, look_up_account
from gridgate.shim.mounts import MountTable
from gridgate.shim.protocol import Assignment, Launch
from gridgate.shim.spawn import (
    NOT_LAUNCHED_EXIT_CODE,
    LaunchError,
    Spawner,
    can_env_change_directory,
    describe_launch_failure,
    write_launch_failure,
)
from gridgate.shim.state import AssignmentState

_ACCOUNT_CACHE_SECONDS = 2
_MAX_MESSAGE_BYTES = 64 << 10
_MAX_REASON_LENGTH = 8000


class _AccountFound(Struct, tag=True):
    name: str | None
    account: Account


class _PathsVerified(Struct, tag=True):
    serial: int
    workdir: str
    shell: bytes


class _LaunchFailed(Struct, tag=True):
    serial: int
    pid: int
    reason: str


type _Message = _AccountFound | _PathsVerified | _LaunchFailed
_decode_message = msgspec.msgpack.Decoder(_Message).decode


class Launcher:
    def __init__(self) -> None:
        self._mounts = MountTable()
        self._accounts: dict[str | None, tuple[Account, float]] = {}
        """By name, each account and the uptime at which it expires. The shim's own never does."""
        self._failure_reasons: dict[int, str] = {}
        self._spawners: WeakValueDictionary[int, Spawner] = WeakValueDictionary()
        """By serial, those that have needed a launch process. Empty if env(1) cannot replace one."""
        self._can_use_env = can_env_change_directory()
        self._receiver, self._sender = socket.socketpair(type=socket.SOCK_DGRAM)
        self._receiver.setblocking(False)

    def fileno(self) -> int:
        """Return the descriptor that is readable when `receive_messages` is due."""
        return self._receiver.fileno()

    def receive_messages(self) -> None:
        """Process what the launch processes have sent."""
        with suppress(BlockingIOError):
            while True:
                match _decode_message(self._receiver.recv(_MAX_MESSAGE_BYTES)):
                    case _AccountFound(name, account):
                        self._accounts[name] = account, get_uptime() + _ACCOUNT_CACHE_SECONDS if name else inf
                    case _PathsVerified(serial, workdir, shell):
                        if spawner := self._spawners.get(serial):
                            spawner.verified_paths = workdir, os.fsdecode(shell)
                    case _LaunchFailed(serial, pid, reason):
                        self._failure_reasons[pid] = reason
                        if spawner := self._spawners.get(serial):
                            spawner.verified_paths = None

    def pop_failure_reason(self, pid: int) -> str | None:
        """Return why the exited process `pid` did not become its command, or None if it did."""
        self.receive_messages()
        return self._failure_reasons.pop(pid, None)

    def start_command(
        self, state: AssignmentState, launch: Launch, capture_descriptors: list[int], marker_env: dict[str, str]
    ) -> int:
        """Return the pid of the command, or of its launch process."""
        assert state.assignment
        if not state.spawner:
            account, expiry = self._accounts.get(state.assignment.account, (None, 0))
            if account and get_uptime() < expiry:
                state.spawner = Spawner(state.assignment, account)
        if state.spawner and not state.spawner.may_block(launch, self._mounts):
            return state.spawner.spawn_command(launch, capture_descriptors, marker_env)
        if state.spawner and self._can_use_env and state.assignment.forbids_env is not True:
            self._spawners[state.accepted.serial] = state.spawner
            self.receive_messages()
            if pid := state.spawner.spawn_through_env(launch, capture_descriptors, marker_env):
                return pid

        # The shim's handler must not consume a SIGTERM that is meant for the child.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            return os.fork() or self._run_launch_process(state, launch, capture_descriptors, marker_env)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})

    def _run_launch_process(
        self, state: AssignmentState, launch: Launch, capture_descriptors: list[int], marker_env: dict[str, str]
    ) -> NoReturn:
        serial = state.accepted.serial

        def report_shell(shell: str) -> None:
            self._send_message(_PathsVerified(serial, launch.workdir, os.fsencode(shell)))

        try:
            assert state.assignment
            _detach_from_shim({*capture_descriptors, self._sender.fileno()})
            spawner = state.spawner or Spawner(state.assignment, self._look_up_account(state.assignment))
            spawner.execute_command(launch, capture_descriptors, marker_env, report_shell)
        except Exception as error:
            reason = describe_launch_failure(error)
            with suppress(OSError):
                write_launch_failure(capture_descriptors[2], reason)
            self._send_message(
                _LaunchFailed(serial, os.getpid(), reason[:_MAX_REASON_LENGTH].encode(errors="replace").decode())
            )
        finally:
            os._exit(NOT_LAUNCHED_EXIT_CODE)

    def _look_up_account(self, assignment: Assignment) -> Account:
        try:
            account = look_up_account(assignment.account)
        except KeyError:
            raise LaunchError(f"this node has no account {assignment.account or os.geteuid()!r}") from None
        self._send_message(_AccountFound(assignment.account, account))
        return account

    def _send_message(self, message: _Message) -> None:
        content = msgspec.msgpack.encode(message)
        if len(content) <= _MAX_MESSAGE_BYTES:  # An account with too many groups is not cached.
            with suppress(OSError):  # The shim has been killed.
                self._sender.send(content, socket.MSG_NOSIGNAL)


def _detach_from_shim(kept_descriptors: set[int]) -> None:
    """Give a forked child its own session and default signal handling, and close the shim's lock and sockets in it."""
    os.setsid()
    gc.disable()  # A finalizer could close a descriptor whose number has been reused.
    os.close(signal.set_wakeup_fd(-1))  # This also frees a descriptor for the listing below.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor not in kept_descriptors:
            close_descriptor(descriptor)
