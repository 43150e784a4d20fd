"""The shim's event loop, which handles the worker's messages, exits of child processes, and timers."""

import logging
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf

import msgspec

from gridgate.files import path_exists
from gridgate.processes import get_uptime
from gridgate.shim import protocol
from gridgate.shim.inheritance import ReaperLink
from gridgate.shim.journal import Journal
from gridgate.shim.protocol import Reply, Report, ShimMessage, WorkerMessage
from gridgate.shim.retention import RetentionCleaner
from gridgate.shim.runner import Runner
from gridgate.shim.spool import Spool

log = logging.getLogger(__name__)

_IDLE_TIMEOUT_SECONDS = 60
_MAX_POLL_SECONDS = 60
_HEALTH_CHECK_SECONDS = 1
_ERROR_DELAY_SECONDS = 0.1
_REPORT_BATCH_SIZE = 8
_SOCKET_READ_BYTES = 256 << 10
_SIGNAL_READ_BYTES = 4096


@dataclass(slots=True, eq=False)
class _Connection:
    socket: socket.socket
    receive_buffer: bytearray = field(default_factory=bytearray)
    send_buffer: bytearray = field(default_factory=bytearray)
    is_polled_for_write: bool = False


class Server:
    """Serves one worker at a time. It never blocks on the worker, which may be suspended or dead."""

    def __init__(
        self, spool: Spool, journal: Journal, listener: socket.socket, reaper: ReaperLink, code_version: str
    ) -> None:
        self._spool = spool
        self._journal = journal
        self._listener = listener
        self._code_version = code_version
        self._reaper = reaper
        self._runner = Runner(spool, journal, reaper)
        self._next_health_check_time = 0.0
        self._cleaner = RetentionCleaner(spool, journal)
        self._connections: dict[int, _Connection] = {}
        self._worker: _Connection | None = None
        self._last_active_time = get_uptime()
        self._is_stop_requested = False
        self._retention: float | None = None
        """None until the first handshake."""

        self._signal_reader, signal_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(signal_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # Only a signal with a handler is written to the pipe.
        signal.signal(signal.SIGTERM, self._request_stop)
        self._poller = select.poll()
        self._poller.register(self._signal_reader, select.POLLIN)
        self._poller.register(listener, select.POLLIN)
        self._poller.register(self._runner.launcher, select.POLLIN)

    def run(self) -> None:
        """Serve until the shim is no longer needed."""
        runner = self._runner
        log.info(
            "Shim started: pid=%d code_version=%s adopted_attempts=%d",
            os.getpid(),
            self._code_version,
            len(runner.running_assignments),
        )
        runner.adopt_attempts()
        while not (stop_reason := self._run_iteration()):
            pass
        log.info("Shim stopped: pid=%d reason=%s", os.getpid(), stop_reason)

    def _run_iteration(self) -> str | None:
        """Return the reason to stop, if there is one. An error in one step does not prevent the others."""
        now = get_uptime()
        if now >= self._runner.next_poll_time:
            self._run_step(self._runner.poll_assignments)
        if self._runner.unsent_reports:
            self._run_step(self._send_reports)
        if self._retention is not None and now >= self._cleaner.next_step_time:
            self._run_step(self._cleaner.run_step, self._retention)
        if now >= self._next_health_check_time:
            # This notices a disk that is full only for a part of an attempt, and writes the backlog.
            self._next_health_check_time = now + _HEALTH_CHECK_SECONDS
            self._run_step(self._runner.check_health)
        if not (stop_reason := self._get_stop_reason(now)):
            self._run_step(self._handle_events, now)
        return stop_reason

    def _run_step[*Arguments](self, step: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        try:
            step(*arguments)
        except Exception:
            log.exception("Unexpected error in the event loop: step=%s", step.__name__)
            time.sleep(_ERROR_DELAY_SECONDS)
            # The error may have dropped a message or a report. A worker that reconnects asks for all of them again.
            if self._worker and step in (self._handle_events, self._send_reports):
                self._close_connection(self._worker)
            self._runner.next_poll_time = 0
            signal.raise_signal(signal.SIGCHLD)

    def _request_stop(self, *_: object) -> None:
        self._is_stop_requested = True

    def _get_stop_reason(self, now: float) -> str | None:
        # Running commands delay a stop, because their exit codes would be lost.
        if self._runner.running_assignments:
            self._last_active_time = now
            return None
        if self._worker and not self._is_stop_requested and self._reaper.is_alive():
            self._last_active_time = now
            return None
        if self._is_spool_deleted():
            return "spool_deleted"
        if self._journal.file.has_backlog and self._journal.assignments:
            return None  # Some results may exist only in memory.
        if self._is_stop_requested:
            return "sigterm"
        if not self._reaper.is_alive():
            return "reaper_died"  # The worker starts a new shim, with a new reaper.
        if now - self._last_active_time > _IDLE_TIMEOUT_SECONDS:
            return "idle"
        return None

    def _is_spool_deleted(self) -> bool:
        with suppress(OSError):
            return not path_exists(self._spool.status_file)
        return False

    def _handle_events(self, now: float) -> None:
        """Wait for I/O, a signal or the next timer, and handle what is ready."""
        timeout = min(
            self._runner.next_poll_time - now,
            inf if self._retention is None else self._cleaner.next_step_time - now,
            _MAX_POLL_SECONDS if self._worker and not self._runner.running_assignments else _HEALTH_CHECK_SECONDS,
        )
        for descriptor, _ in self._poller.poll(max(0, timeout) * 1000):
            if descriptor == self._signal_reader:
                os.read(descriptor, _SIGNAL_READ_BYTES)
                self._runner.reap_commands()
            elif descriptor in self._connections:
                self._serve_connection(self._connections[descriptor])
            elif descriptor == self._listener.fileno():
                self._run_step(self._accept_connection)
            elif descriptor == self._runner.launcher.fileno():
                self._runner.launcher.receive_messages()

    def _accept_connection(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            client_socket, _ = self._listener.accept()
            client_socket.setblocking(False)
            self._connections[client_socket.fileno()] = _Connection(client_socket)
            self._poller.register(client_socket, select.POLLIN)

    def _close_connection(self, connection: _Connection) -> None:
        if self._connections.pop(connection.socket.fileno(), None):
            self._poller.unregister(connection.socket)
            connection.socket.close()
        if connection is self._worker:
            self._worker = None
            log.info("Worker disconnected: running_attempts=%d", len(self._runner.running_assignments))

    def _send_messages(self, connection: _Connection, messages: Sequence[ShimMessage]) -> None:
        """Add `messages` to the send buffer, and send as much of the buffer as is possible without blocking."""
        if messages:
            connection.send_buffer += protocol.encode_frame(messages)
        try:
            sent_bytes = connection.socket.send(connection.send_buffer)
        except BlockingIOError:
            sent_bytes = 0
        except OSError:
            self._close_connection(connection)
            return
        del connection.send_buffer[:sent_bytes]
        if connection.is_polled_for_write != bool(connection.send_buffer):
            connection.is_polled_for_write = bool(connection.send_buffer)
            self._poller.modify(connection.socket, select.POLLIN | (select.POLLOUT if connection.send_buffer else 0))

    def _send_reports(self) -> None:
        """Send the unsent reports. Without a worker, discard them: the next worker requests them with `Adopt`."""
        reports, self._runner.unsent_reports = self._runner.unsent_reports, []
        if self._worker:
            self._send_messages(self._worker, reports)

    def _send_reply(self, connection: _Connection, reply: Reply) -> None:
        """Send `reply` after the unsent reports, which are older."""
        reports, self._runner.unsent_reports = self._runner.unsent_reports, []
        self._send_messages(connection, [*reports, reply])

    def _serve_connection(self, connection: _Connection) -> None:
        if connection.send_buffer:
            self._send_messages(connection, [])
        try:
            data = connection.socket.recv(_SOCKET_READ_BYTES)
            connection.receive_buffer += data
            messages = protocol.consume_frames(connection.receive_buffer, protocol.decode_worker_messages)
        except BlockingIOError:
            return
        except OSError, msgspec.DecodeError:
            self._close_connection(connection)
            return
        if not data:
            self._close_connection(connection)
            return
        for message in messages:
            if isinstance(message, protocol.Handshake):
                self._handle_handshake(connection, message)
            elif connection is self._worker:
                self._handle_message(connection, message)

    def _handle_handshake(self, connection: _Connection, handshake: protocol.Handshake) -> None:
        journal = self._journal
        if handshake.worker_start_ns < journal.newest_worker_start_ns:
            log.warning("Superseded worker rejected: worker_start_ns=%d", handshake.worker_start_ns)
            self._send_messages(connection, [protocol.Superseded()])
            self._close_connection(connection)
            return
        if previous_connection := self._worker:
            # With an equal start time, the same worker has reconnected.
            if handshake.worker_start_ns > journal.newest_worker_start_ns:
                self._send_messages(previous_connection, [protocol.Superseded()])
            self._close_connection(previous_connection)
        self._worker = connection
        self._runner.cancel_grace = handshake.cancel_grace
        self._retention = handshake.retention
        journal.register_worker(handshake.worker_start_ns)
        log.info(
            "Worker connected: worker_start_ns=%d unacknowledged_assignments=%d",
            handshake.worker_start_ns,
            len(journal.assignments),
        )
        reply = protocol.HandshakeReply(
            spool_id=journal.header.spool_id,
            boot_id=journal.boot_id,
            last_serial=journal.header.last_serial,
            unacknowledged_serials=list(journal.assignments),
            code_version=self._code_version,
        )
        self._send_messages(connection, [reply])

    def _handle_message(self, connection: _Connection, message: WorkerMessage) -> None:
        match message:
            case protocol.Assignment():
                self._runner.accept_assignment(message)
                self._runner.reap_commands()
                # Report during a long series of assignments, so that the next jobs are scheduled meanwhile.
                if len(self._runner.unsent_reports) >= _REPORT_BATCH_SIZE:
                    self._send_reports()
            case protocol.Acknowledge():
                self._journal.acknowledge_assignments(message.serials)
            case protocol.Cancel():
                self._runner.cancel_assignment(message.serial)
            case protocol.UpdateDeadline():
                self._runner.update_deadline(message.serial, message.cancel_after)
            case protocol.Adopt():
                self._send_reply(connection, Reply([self._close_and_report(serial) for serial in message.serials]))
            case protocol.ReadArchive():
                reports = [self._close_and_report(serial) for serial in self._journal.assignments]
                self._send_reply(connection, Reply(self._journal.archive.read_page(message.after_serial, reports)))
            case protocol.CheckHealth():
                # Without its spool this shim cannot launch again. It exits, so that the worker starts a new one.
                if self._is_spool_deleted():
                    self._request_stop()
                self._send_reply(connection, Reply(node_error=self._runner.check_health()))

    def _close_and_report(self, serial: int) -> Report:
        """Ensure that assignment `serial` starts no further launch, even if it arrives later, and return its report."""
        journal = self._journal
        if state := journal.assignments.get(serial):
            self._runner.close_assignment(state)
            return state.build_report()
        if serial <= journal.header.last_serial and (report := journal.archive.find_report(serial)):
            return report
        journal.refuse_assignment(serial)
        return Report(serial, is_known=False, is_remainder_unstarted=serial > journal.header.last_expired_serial)
