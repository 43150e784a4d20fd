"""The main module of a Python filter's process. It loads the filter and serves the protocol in `messages`.

Usage: python -m gridgate.policy.filter_main SOCKET_DESCRIPTOR
"""

import math
import os
import re
import socket
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from gridgate.model.codec import decode_extra, decode_job, encode
from gridgate.model.job import Job
from gridgate.model.verdict import Verdict, VerdictCode
from gridgate.policy import filter_loader, messages
from gridgate.policy.api import Context, Reject
from gridgate.policy.messages import Method, Reply, Request, StateReply

_MAX_TRACEBACK_FRAMES = 10
_MAX_HOLD_TIMESTAMP = 1e10  # In the year 2286, which `datetime` can still represent.
_PROBLEM_CODE_PATTERN = re.compile(r"[a-z0-9-]{1,64}")
_decode_message = msgspec.json.Decoder(messages.WorkerMessage, dec_hook=decode_extra).decode


class _WorkerConnection:
    """The socket to the control worker. It implements `SharedState` by forwarding each call to the worker."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._reader = self._socket.makefile("rb")

    def send_message(self, message: messages.FilterMessage) -> None:
        self._socket.sendall(encode(message) + b"\n")

    def receive_message(self) -> Any:
        """Return the next message, or None if the worker has closed the connection."""
        line = self._reader.readline()
        return _decode_message(line) if line else None

    def _request_state(self, request: messages.StateRequest) -> StateReply:
        self.send_message(request)
        reply: StateReply = self.receive_message()
        return reply

    def read_value(self, filter_name: str, key: str) -> bytes | None:
        return self._request_state(messages.ReadValue(key)).value

    def compare_and_swap(self, filter_name: str, key: str, expected: bytes | None, value: bytes | None) -> bool:
        return self._request_state(messages.CompareAndSwap(key, expected, value)).swapped

    def wake_jobs(self, job_ids: Sequence[int]) -> None:
        self.send_message(messages.WakeJobs(list(job_ids)))

    def publish_notes(self, filter_name: str, notes: Mapping[str, str]) -> None:
        self.send_message(messages.PublishNotes({str(name): str(text) for name, text in notes.items()}))


def _report_crash(error: Exception) -> Reply:
    """Print the traceback of `error`, which the worker logs, and return a reply that summarizes it."""
    traceback.print_exception(error, limit=-_MAX_TRACEBACK_FRAMES)
    reason = f"{type(error).__name__}: {error}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    # The message of a SyntaxError already contains its location.
    if frame.filename not in (__file__, filter_loader.__file__) and not isinstance(error, SyntaxError):
        reason += f" ({os.path.basename(frame.filename)}, line {frame.lineno})"
    # Replace lone surrogates, which JSON encoding rejects.
    return Reply("crash", reason.encode(errors="replace").decode())


def _build_submission_reply(return_value: object) -> Reply:
    if return_value is None:
        return Reply("accept")
    if not isinstance(return_value, Job):
        raise TypeError(f"filter_submission must return None or a Job, not {type(return_value).__name__}")
    # The JSON round trip checks the types of the fields that the filter assigned.
    return Reply("change", job=decode_job(encode(return_value)))


def _build_activation_reply(verdict: object) -> Reply:
    if not isinstance(verdict, Verdict):
        raise TypeError(f"filter_activation must return a Verdict, not {type(verdict).__name__}")
    reply = Reply(VerdictCode(verdict.code).name.lower(), str(verdict.reason))
    if verdict.until is not None and math.isfinite(verdict.until):
        reply.until = min(float(verdict.until), _MAX_HOLD_TIMESTAMP)
    if verdict.units is not None:
        reply.units = int(verdict.units)
    if verdict.problem is not None:
        if not _PROBLEM_CODE_PATTERN.fullmatch(verdict.problem):
            raise ValueError(f"problem={verdict.problem!r} must have 1 to 64 lower-case letters, digits and hyphens")
        reply.problem = verdict.problem
    return reply


def _build_context(request: Request, connection: _WorkerConnection, filter_name: str) -> Context:
    return Context(
        run=request.evaluation_id,
        scheduler_pass=request.scheduler_pass,
        position=request.position,
        backfill=request.backfill,
        backfill_enabled=request.backfill_enabled,
        resource_count=request.resource_count,
        cores=request.cores,
        core_seconds=request.core_seconds,
        _state=connection,
        _filter_name=filter_name,
    )


def _call_method(instance: Any, method: Method, job: Job, context: Context) -> Reply:
    start_time = time.perf_counter()
    try:
        return_value = getattr(instance, method)(job, context)
        match method:
            case "filter_submission":
                reply = _build_submission_reply(return_value)
            case "filter_activation":
                reply = _build_activation_reply(return_value)
            case _:
                reply = Reply("done")
    except Reject as rejection:
        reply = Reply("fail" if method == "filter_activation" else "reject", str(rejection))
    except Exception as error:
        reply = _report_crash(error)
    reply.seconds = time.perf_counter() - start_time
    return reply


def main(connection: _WorkerConnection) -> None:
    load_message = connection.receive_message()
    try:
        instance = filter_loader.load_filter(load_message)
    except filter_loader.FilterNotFoundError as error:
        connection.send_message(Reply("not-found", str(error)))
        return
    except Exception as error:
        connection.send_message(_report_crash(error))
        return
    methods = filter_loader.list_implemented_methods(type(instance))
    licenses = getattr(instance, "licenses_checked", None)
    connection.send_message(messages.FilterLoaded(methods, None if licenses is None else list(licenses)))

    while batch := connection.receive_message():
        for request in batch.requests:
            context = _build_context(request, connection, load_message.name)
            reply = _call_method(instance, batch.method, request.job, context)
            connection.send_message(reply)
            if reply.ends_batch(request):
                break
    if hasattr(instance, "unload"):
        instance.unload()


if __name__ == "__main__":
    main(_WorkerConnection(int(sys.argv[1])))
