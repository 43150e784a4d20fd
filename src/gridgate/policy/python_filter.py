"""Calls a Python filter in its own process, which is killed after a timeout and restarted by the next call."""

import logging
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from gridgate.model.codec import decode_extra, encode
from gridgate.model.limits import MAX_FILE_BYTES
from gridgate.policy import messages
from gridgate.policy.messages import FilterLoaded, LoadFilter, Method, NoResponseError, Reply, Request, StateReply
from gridgate.policy.output_buffer import READ_SIZE, OutputBuffer
from gridgate.policy.process_manager import FilterProcessManager
from gridgate.policy.shared_state import SharedState

log = logging.getLogger(__name__)

_LOAD_TIMEOUT_SECONDS = 20
_UNLOAD_TIMEOUT_SECONDS = 2
_MAX_MESSAGE_BYTES = 2 * MAX_FILE_BYTES
# At most this much of each state request counts towards the filter's timeout, so a Redis outage does not cause one.
_MAX_CHARGED_STATE_SECONDS = 0.05
_DEFAULT_RESULTS: frozendict[str, str] = frozendict(filter_submission="accept", filter_activation="start")
_decode_message = msgspec.json.Decoder(messages.FilterMessage, dec_hook=decode_extra).decode


class _FilterProcess:
    """One process of a filter, and the control worker's end of its socket."""

    def __init__(self, name: str, process_manager: FilterProcessManager, state: SharedState) -> None:
        self._name = name
        self._state = state
        self._socket, child_socket = socket.socketpair()
        with child_socket:
            argv = [sys.executable, "-P", "-B", "-u", "-m", "gridgate.policy.filter_main", str(child_socket.fileno())]
            self._process = process_manager.start_process(argv, {}, pass_fds=(child_socket.fileno(),))
        log.info("Filter process started: filter=%s pid=%d", name, self._process.popen.pid)
        self._socket.settimeout(_LOAD_TIMEOUT_SECONDS)
        self._output_descriptor = self._process.output_descriptor
        self._receive_buffer = bytearray()
        self._poller = select.poll()
        self._poller.register(self._output_descriptor, select.POLLIN)
        self._poller.register(self._socket, select.POLLIN)

    def is_disconnected(self) -> bool:
        events = dict(self._poller.poll(0))
        return bool(events.get(self._socket.fileno(), 0) & select.POLLHUP)

    def send_message(self, message: messages.WorkerMessage) -> None:
        # If the process has exited, `receive_response` reports that, with its last output.
        with suppress(OSError):
            self._socket.sendall(encode(message) + b"\n")

    def receive_response(self, timeout: float) -> Reply | FilterLoaded:
        """Return the next response, executing the state requests that precede it, or raise NoResponseError."""
        deadline = time.monotonic() + timeout
        output = OutputBuffer()
        try:
            while (line := self._read_line(deadline, output)) is not None:
                message = _decode_message(line)
                if isinstance(message, Reply | FilterLoaded):
                    return message
                start_time = time.monotonic()
                if start_time > deadline:
                    break
                self._execute_state_request(message)
                deadline += max(0, time.monotonic() - start_time - _MAX_CHARGED_STATE_SECONDS)
            raise NoResponseError("timeout", f"it timed out after {timeout:g} s")
        except msgspec.DecodeError as error:
            raise NoResponseError("crash", f"its reply cannot be decoded: {error}") from None
        finally:
            if output.tail:
                # Not %r: `gridgate filter test` shows this record to the filter's author, and it may hold a traceback.
                text = output.tail.decode(errors="replace").rstrip()
                log.warning("Filter wrote output: filter=%s output=%s", self._name, text)

    def _read_line(self, deadline: float, output: OutputBuffer) -> bytearray | None:
        """Return the next line from the socket, or None at `deadline`. Meanwhile, drain the pipe into `output`."""
        searched_length = 0
        while (line_end := self._receive_buffer.find(b"\n", searched_length)) < 0:
            searched_length = len(self._receive_buffer)
            if searched_length > _MAX_MESSAGE_BYTES:
                raise NoResponseError("crash", f"its reply is larger than {_MAX_MESSAGE_BYTES} bytes")
            ready = dict(self._poller.poll(max(0, deadline - time.monotonic()) * 1000))
            if self._output_descriptor in ready and not output.read_chunk(self._output_descriptor):
                self._poller.unregister(self._output_descriptor)
            if self._socket.fileno() in ready:
                with suppress(ConnectionError):
                    self._receive_buffer += self._socket.recv(READ_SIZE)
                if len(self._receive_buffer) == searched_length:
                    raise NoResponseError("crash", f"its process exited. {output.last_line}")
            elif time.monotonic() >= deadline:
                return None
        line = self._receive_buffer[:line_end]
        del self._receive_buffer[: line_end + 1]
        return line

    def _execute_state_request(self, request: messages.StateRequest) -> None:
        match request:
            case messages.ReadValue():
                self.send_message(StateReply(value=self._state.read_value(self._name, request.key)))
            case messages.CompareAndSwap():
                swapped = self._state.compare_and_swap(self._name, request.key, request.expected, request.value)
                self.send_message(StateReply(swapped=swapped))
            case messages.WakeJobs():
                self._state.wake_jobs(request.job_ids)
            case messages.PublishNotes():
                self._state.publish_notes(self._name, request.notes)

    def stop(self, cause: str, grace_seconds: float, log_level: int) -> None:
        """Close the socket, wait up to `grace_seconds` for the exit, and kill the process and its descendants."""
        was_connected = not self.is_disconnected()
        self._socket.close()
        if grace_seconds:
            with suppress(subprocess.TimeoutExpired):
                self._process.popen.wait(grace_seconds)
        exit_code = self._process.kill_and_wait(include_detached=True)
        pid = self._process.popen.pid
        if was_connected and exit_code == -signal.SIGKILL:
            log.log(log_level, "Filter process killed: filter=%s pid=%d cause=%s", self._name, pid, cause)
        else:
            log.log(log_level, "Filter process exited: filter=%s pid=%d exit_code=%d", self._name, pid, exit_code)


class PythonFilter:
    """Keeps one process for all calls, and starts it on demand."""

    def __init__(self, load_message: LoadFilter, process_manager: FilterProcessManager, state: SharedState) -> None:
        self._load_message = load_message
        self._process_manager = process_manager
        self._state = state
        self._call_lock = threading.RLock()
        self._process: _FilterProcess | None = None
        self._capabilities: FilterLoaded | None = None
        """From the last successful load. It remains valid when the process is restarted."""

    def ensure_loaded(self) -> FilterLoaded:
        """Start the process unless it is running, and return the filter's capabilities, or raise NoResponseError."""
        with self._call_lock:
            if self._process and self._process.is_disconnected():
                # The process exited between calls, so no failed call reports it.
                self._stop_process("disconnected", log_level=logging.WARNING)
            if self._process is None or self._capabilities is None:
                try:
                    self._capabilities = self._start_process()
                except BaseException:
                    self._stop_process("load-failed")
                    raise
            return self._capabilities

    def _start_process(self) -> FilterLoaded:
        try:
            self._process = _FilterProcess(self._load_message.name, self._process_manager, self._state)
            self._process.send_message(self._load_message)
            response = self._process.receive_response(_LOAD_TIMEOUT_SECONDS)
        except OSError as error:
            raise NoResponseError("crash", f"its process cannot be started: {error.strerror}") from None
        if isinstance(response, Reply):
            raise NoResponseError(response.result, response.reason)
        return response

    def _get_capabilities(self) -> FilterLoaded | None:
        """Return the filter's capabilities, loading it if necessary, or None if it fails to load."""
        try:
            return self._capabilities or self.ensure_loaded()
        except NoResponseError:
            return None

    def has_method(self, method: Method) -> bool:
        """Return whether to call `method`. A filter that fails to load has every method, so that no job passes it."""
        if self._capabilities is None and method in messages.DECISION_METHODS:
            return True
        capabilities = self._get_capabilities()
        return capabilities is None or method in capabilities.methods

    def may_check_license(self, license_name: str) -> bool:
        capabilities = self._get_capabilities()
        if capabilities is None or capabilities.licenses_checked is None:
            return True
        return license_name.lower() in map(str.lower, capabilities.licenses_checked)

    def call_batch(self, method: Method, requests: Sequence[Request], timeout: float) -> list[Reply]:
        """Return the replies to `requests` in order, up to the first that ends the batch. `timeout` is per request."""
        replies: list[Reply] = []
        with self._call_lock:
            start_time = time.perf_counter()
            try:
                if method not in self.ensure_loaded().methods:
                    return [Reply(_DEFAULT_RESULTS.get(method, "done")) for _ in requests]
                assert self._process
                self._process.send_message(messages.CallBatch(method, list(requests)))
                for request in requests:
                    reply = self._process.receive_response(timeout)
                    assert isinstance(reply, Reply)
                    replies.append(reply)
                    if reply.ends_batch(request):
                        break
            except NoResponseError as error:
                self._stop_process(error.result)
                replies.append(Reply(error.result, error.reason, time.perf_counter() - start_time))
            except BaseException:
                # The process is in the middle of a batch, and its remaining replies would be read as the next batch's.
                self._stop_process("interrupted")
                raise
        return replies

    def _stop_process(self, cause: str, grace_seconds: float = 0, log_level: int = logging.INFO) -> None:
        """Stop the process if there is one. `cause` is logged if it has to be killed."""
        if self._process:
            self._process.stop(cause, grace_seconds, log_level)
            self._process = None

    def close(self) -> None:
        with self._call_lock:
            self._stop_process("unload-timeout", _UNLOAD_TIMEOUT_SECONDS)
