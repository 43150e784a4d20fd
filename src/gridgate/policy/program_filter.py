"""Calls a filter that is an external program, using HPC Pack's arguments and exit codes."""

import os
import select
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from gridgate.errors import InvalidInput
from gridgate.formats.job_xml import read_job, write_job
from gridgate.model.verdict import VerdictCode
from gridgate.policy.messages import SUBMISSION_METHODS, Method, NoResponseError, Reply, Request
from gridgate.policy.output_buffer import OutputBuffer
from gridgate.policy.process_manager import FilterProcessManager, ManagedProcess
from gridgate.settings import FilterSettings
from gridgate.syscalls import open_pidfd

_SLOW_CALL_SECONDS = 0.05
_EXIT_ACCEPTED = 0
_EXIT_CHANGED = 1


def _format_file_error(error: InvalidInput, job_path: str) -> str:
    """Return the message of `error` without the temporary path, which means nothing to the job's owner."""
    return str(error).replace(job_path, "job.xml")


def _format_exit_code(exit_code: int, last_line: str) -> str:
    return f"{last_line} (exit code {exit_code})" if last_line else f"exit code {exit_code}"


def _build_submission_reply(exit_code: int, last_line: str, job_path: str) -> Reply:
    if exit_code == _EXIT_ACCEPTED:
        return Reply("accept", last_line)
    if exit_code != _EXIT_CHANGED:
        return Reply("reject", last_line or f"exit code {exit_code}")
    try:
        return Reply("change", last_line, job=read_job(job_path))
    except InvalidInput as error:
        return Reply("unreadable", _format_file_error(error, job_path))


def _build_activation_reply(exit_code: int, last_line: str, job_path: str) -> Reply:
    if exit_code > VerdictCode.FAIL:
        return Reply("crash", _format_exit_code(exit_code, last_line))
    if exit_code != VerdictCode.HOLD:
        return Reply(VerdictCode(exit_code).name.lower(), last_line)
    try:
        hold_until = read_job(job_path).hold_until
    except InvalidInput as error:
        message = _format_file_error(error, job_path)
        return Reply("hold", f"{last_line} ({message})", ignored_error=message)
    return Reply("hold", last_line, until=hold_until.timestamp() if hold_until else None)


def _read_until_exit(process: ManagedProcess, timeout: float) -> OutputBuffer:
    """Return the output of `process` once it exits. Raise NoResponseError after `timeout` seconds."""
    # Wait on a pidfd and not for end of file, because a background process can keep the pipe open indefinitely.
    output = OutputBuffer()
    output_descriptor = process.output_descriptor
    deadline = time.monotonic() + timeout
    poller = select.poll()
    pidfd = open_pidfd(process.popen.pid)
    try:
        poller.register(output_descriptor, select.POLLIN)
        poller.register(pidfd, select.POLLIN)
        while True:
            ready = dict(poller.poll(max(0, deadline - time.monotonic()) * 1000))
            if pidfd in ready and output_descriptor not in ready:
                return output
            if time.monotonic() > deadline:
                raise NoResponseError("timeout", f"it timed out after {timeout:g} s")
            if output_descriptor in ready and not output.read_chunk(output_descriptor):
                poller.unregister(output_descriptor)
    finally:
        os.close(pidfd)


class ProgramFilter:
    """Starts one process for each call."""

    def __init__(self, name: str, settings: FilterSettings, process_manager: FilterProcessManager) -> None:
        self._name = name
        self._process_manager = process_manager
        self._call_lock = threading.Lock()
        self._commands: dict[Method, list[str]] = {
            "filter_submission": settings.program,
            "filter_activation": settings.program,
            "revert_submission": settings.revert,
            "revert_activation": settings.revert,
            "release": settings.release,
        }

    def has_method(self, method: Method) -> bool:
        return bool(self._commands[method])

    def may_check_license(self, license_name: str) -> bool:
        """Return True, because a program cannot declare which licences it checks."""
        return True

    def close(self) -> None:
        """Do nothing, because no process outlives its call."""

    def call_batch(self, method: Method, requests: Sequence[Request], timeout: float) -> list[Reply]:
        """Return the replies to `requests` in order, up to the first call that is slow or that ends the batch."""
        replies = []
        for request in requests:
            with self._call_lock:
                start_time = time.perf_counter()
                try:
                    reply = self._call_program(method, request, timeout)
                except NoResponseError as error:
                    reply = Reply(error.result, error.reason)
                except OSError as error:
                    reply = Reply("crash", f"it cannot be called: {error.strerror}")
                reply.seconds = time.perf_counter() - start_time
            replies.append(reply)
            if reply.ends_batch(request) or reply.seconds > _SLOW_CALL_SECONDS:
                break
        return replies

    def _call_program(self, method: Method, request: Request, timeout: float) -> Reply:
        job_path = f"{self._process_manager.ensure_temporary_directory()}/{self._name}.xml"
        try:
            with open(job_path, "wb") as file:
                file.write(write_job(request.job))
            argv = self._build_argv(method, request, job_path)
            exit_code, last_line = self._run_process(argv, request.evaluation_id, timeout)
            if method == "filter_submission":
                return _build_submission_reply(exit_code, last_line, job_path)
            if method == "filter_activation":
                return _build_activation_reply(exit_code, last_line, job_path)
            return Reply("crash", _format_exit_code(exit_code, last_line)) if exit_code else Reply("done", last_line)
        finally:
            with suppress(OSError):
                os.unlink(job_path)

    def _build_argv(self, method: Method, request: Request, job_path: str) -> list[str]:
        argv = [*self._commands[method], job_path]
        if method not in SUBMISSION_METHODS:
            backfill = str(request.backfill).lower()
            argv += [str(request.scheduler_pass), str(request.position), backfill, str(request.resource_count)]
        return argv

    def _run_process(self, argv: list[str], evaluation_id: int, timeout: float) -> tuple[int, str]:
        """Return the exit code of `argv` and its last line of output, or raise NoResponseError."""
        try:
            process = self._process_manager.start_process(argv, {"GRIDGATE_CHAIN_RUN": str(evaluation_id)})
        except OSError as error:
            reason = f"{argv[0]}: {error.strerror}."
            if (self._process_manager.filter_directory / argv[0]).exists():
                reason += " Check that it is executable, begins with #! and has Unix line endings."
            raise NoResponseError("not-found", reason) from None
        exited_normally = False
        try:
            output = _read_until_exit(process, timeout)
            # WNOWAIT: until it is reaped, its pid cannot be reused, so its process group can be killed safely.
            status = os.waitid(os.P_PID, process.popen.pid, os.WEXITED | os.WNOWAIT)
            exited_normally = status is not None and status.si_code == os.CLD_EXITED
        finally:
            exit_code = process.kill_and_wait(include_detached=not exited_normally)
        if exit_code < 0:
            raise NoResponseError("crash", f"it was terminated by a signal ({signal.strsignal(-exit_code)})")
        return exit_code, output.last_line
