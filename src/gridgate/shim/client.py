"""The worker's side of the connection to its shim, and starting and stopping the shim process."""

import fcntl
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO, Self

from gridgate.shim import protocol
from gridgate.shim.code_version import compute_code_version
from gridgate.shim.protocol import Handshake, HandshakeReply, Reply, Report, WorkerMessage
from gridgate.shim.spool import Spool

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
_LOCK_POLL_SECONDS = 0.02
_REPLY_READ_BYTES = 256 << 10
_REPORT_READ_BYTES = 64 << 10
_INHERITED_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")
"""The shim gets no other part of the worker's environment, which may hold the Redis password."""


class ShimConnectionError(ConnectionError):
    """The shim has exited or is unresponsive."""


class WorkerSuperseded(Exception):
    """A newer worker has connected to the shim."""


def _start_shim(spool: Spool) -> None:
    process = subprocess.run(
        [sys.executable, "-P", "-m", "gridgate.shim", str(spool.path)],
        env={name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ},
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    )
    if process.returncode:
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(f"Cannot start the shim in {spool.path}. {last_line}")


def _is_locked(lock_file: IO[str]) -> bool:
    try:
        fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def stop_shim(spool: Spool) -> None:
    """Send SIGTERM to the shim of `spool`, if there is one, and wait up to 10 s for its exit.

    A shim with running commands exits only after them, which may be after this function returns.
    """
    deadline, signaled_pid = time.monotonic() + _TIMEOUT_SECONDS, None
    with suppress(FileNotFoundError), open(spool.lock) as lock_file:
        while _is_locked(lock_file) and time.monotonic() < deadline:
            # The pid changes if the reaper is just restarting the shim.
            with suppress(ProcessLookupError, ValueError):
                if (pid := int(spool.lock.read_text())) != signaled_pid:
                    signaled_pid = pid
                    os.kill(pid, signal.SIGTERM)
            time.sleep(_LOCK_POLL_SECONDS)


def _open_connection(spool: Spool) -> socket.socket:
    """Return a socket that is connected to the shim of `spool`. Start a shim if none is listening."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(_TIMEOUT_SECONDS)
        try:
            with spool.open_socket_address() as address:
                connection.connect(address)
            return connection
        except FileNotFoundError, ConnectionRefusedError, BlockingIOError:
            connection.close()
            _start_shim(spool)
    raise ShimConnectionError(f"The shim in {spool.path} accepted no connection within {_TIMEOUT_SECONDS} s.")


class ShimClient:
    """A connection to a shim. Create it with `connect`. It is not thread-safe."""

    def __init__(self, spool: Spool, handshake: Handshake, expected_code_version: str | None) -> None:
        self._expected_code_version = expected_code_version
        self._receive_buffer = bytearray()
        self._buffered_reports: list[Report] = []
        self._connection = _open_connection(spool)
        try:
            self.handshake_reply = self._send_request(handshake, HandshakeReply)
        except BaseException:
            self.close()
            raise

    @classmethod
    def connect(cls, spool: Spool, *, worker_start_ns: int, cancel_grace: float, retention: float) -> Self:
        """Connect to the shim of `spool`. Start one if there is none, or if the present one is outdated and idle."""
        handshake = Handshake(worker_start_ns, cancel_grace, retention)
        client = cls(spool, handshake, compute_code_version())
        if not client.is_outdated or client.handshake_reply.unacknowledged_serials:
            return client
        # The handshake has disconnected any earlier worker, so no assignment can arrive before the shim exits.
        # Its successor reads the same status file, and therefore refuses the same serials.
        client.close()
        log.info("Replacing an outdated shim: spool=%s", spool.path)
        stop_shim(spool)
        # The version is not compared again: if a restart did not change it, more restarts would not either.
        return cls(spool, handshake, expected_code_version=None)

    @property
    def is_outdated(self) -> bool:
        """Whether the shim runs other code than was installed at `connect`. Reconnect when idle to replace it."""
        return self._expected_code_version not in (None, self.handshake_reply.code_version)

    @property
    def has_buffered_reports(self) -> bool:
        """Whether `receive_reports` has reports to return even if the socket is not readable."""
        return bool(self._buffered_reports)

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()

    def send(self, messages: Sequence[WorkerMessage]) -> None:
        try:
            self._connection.sendall(protocol.encode_frame(messages))
        except OSError as error:
            raise ShimConnectionError(f"Cannot send to the shim: {error}") from None

    def receive_reports(self) -> list[Report]:
        """Return the reports that have arrived, oldest first, without blocking."""
        self._read_messages(block=False)
        reports, self._buffered_reports = self._buffered_reports, []
        return reports

    def adopt(self, serials: Sequence[int]) -> list[Report]:
        """Return a report for each of `serials`. None of these assignments starts a further launch.

        The shim permanently refuses those that it has not received.
        """
        reports = self._send_request(protocol.Adopt(list(serials)), Reply).reports
        ended_serials = {report.serial for report in reports if not report.running_attempt}
        self._buffered_reports = [report for report in self._buffered_reports if report.serial not in ended_serials]
        return reports

    def read_archive(self, after_serial: int) -> Iterator[Report]:
        """Yield a report for each assignment with a serial above `after_serial`, acknowledged or not."""
        while page := self._send_request(protocol.ReadArchive(after_serial), Reply).reports:
            yield from page
            after_serial = page[-1].serial

    def check_health(self) -> str:
        """Return why the node cannot launch commands, or an empty string if it can."""
        return self._send_request(protocol.CheckHealth(), Reply).node_error

    def _send_request[T: (HandshakeReply, Reply)](self, request: WorkerMessage, reply_type: type[T]) -> T:
        self.send([request])
        while (reply := self._read_messages(block=True)) is None:
            pass
        assert isinstance(reply, reply_type)
        return reply

    def _read_messages(self, *, block: bool) -> HandshakeReply | Reply | None:
        """Read from the socket once. Buffer the reports, and return the reply if one has arrived."""
        try:
            # A socket with a timeout has a non-blocking descriptor, so os.read returns immediately.
            data = self._connection.recv(_REPLY_READ_BYTES) if block else os.read(self.fileno(), _REPORT_READ_BYTES)
        except BlockingIOError:
            return None
        except OSError as error:
            raise ShimConnectionError(f"Cannot receive from the shim: {error}") from None
        if not data:
            raise ShimConnectionError("The shim closed the connection.")
        self._receive_buffer += data
        reply = None
        for message in protocol.consume_frames(self._receive_buffer, protocol.decode_shim_messages):
            if isinstance(message, protocol.Superseded):
                raise WorkerSuperseded
            if isinstance(message, Report):
                self._buffered_reports.append(message)
            else:
                reply = message
        return reply
