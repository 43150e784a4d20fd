"""Commands that submit jobs or wait for them: run, submit, wait, rerun and recover."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import click

from gridgate.cli import terminal
from gridgate.cli.arguments import (
    connect_client,
    job_argument,
    jobs_argument,
    json_option,
    print_jobs_json,
    print_settings_error,
    resolve_job_ids,
)
from gridgate.cli.formatting import format_counts, format_summary
from gridgate.cli.job_options import JobCommand, add_job_options, build_job
from gridgate.cli.progress import ProgressReporter, print_history_notes
from gridgate.client.client import Client, JobHandle
from gridgate.embedded import liveness
from gridgate.errors import Conflict, Unavailable, WaitTimeout
from gridgate.model.checks import check_job
from gridgate.model.job import Job
from gridgate.model.states import ExitCode, JobState, SubjobState
from gridgate.model.text import format_count, parse_duration
from gridgate.model.views import JobView
lazy from gridgate.embedded.cluster import EmbeddedCluster

_MAX_FAILURES_SHOWN = 5
_quiet_option = click.option("-q", "--quiet", is_flag=True, help="Do not show the job's output.")


class _Terminated(BaseException):
    """Raised by the SIGTERM handler, as KeyboardInterrupt is by the SIGINT handler."""


def _raise_terminated(*_: object) -> NoReturn:
    raise _Terminated


@contextmanager
def _unwind_on_sigterm() -> Iterator[None]:
    """On SIGTERM, unwind the stack and then terminate with that signal.

    Unwinding releases the run's lease, so that the next waiter can acquire it immediately.
    """
    signal.signal(signal.SIGTERM, _raise_terminated)
    try:
        yield
    except _Terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


@contextmanager
def _block_signals() -> Iterator[None]:
    """Defer SIGINT and SIGTERM until the block exits."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextmanager
def _detach_on_interrupt(job_id: int) -> Iterator[None]:
    """On Ctrl-C, exit with code 1 without canceling the job."""
    try:
        yield
    except KeyboardInterrupt:
        terminal.print_message(f"\nJob {job_id} continues. `gridgate cancel {job_id}` stops it.")
        raise click.exceptions.Exit(1) from None


def _prepare_submission(options: dict[str, Any]) -> tuple[Client, Job]:
    """Return a client and the job for `options`. Start the embedded cluster if needed, but only for a valid job."""
    job = build_job(options)
    check_job(job)
    client = Client()
    needs_cluster = client.embedded and not liveness.is_up(client.settings)
    if needs_cluster and EmbeddedCluster(client.settings).up(await_beat=False):
        terminal.print_message(f"Started a cluster in {client.settings.home}. `gridgate down` stops it.")
    print_settings_error(client)
    job.after = resolve_job_ids(client, options["after"]) or job.after
    return client, job


def _report_result(client: Client, job: JobView) -> int:
    """Print the summary and the first failed subjobs of the ended `job`, and return its exit code."""
    terminal.print_message(format_summary(job))
    if error_count := job.subjobs.get(SubjobState.ERROR):
        with suppress(Unavailable):
            for subjob in client.service.subjobs(job.id, SubjobState.ERROR, limit=_MAX_FAILURES_SHOWN):
                item = f" ({terminal.escape_line(subjob.item)})" if subjob.item else ""
                result = "no exit code" if subjob.exit_code is None else f"exit code {subjob.exit_code}"
                terminal.print_message(f"  task {subjob.task}, index {subjob.index}{item}: {result}")
        if error_count > _MAX_FAILURES_SHOWN:
            terminal.print_message(f"  `gridgate subjobs {job.id} --state ERROR` lists all {error_count}.")
    return job.exit_code or ExitCode.DONE


def _rerun_job(
    client: Client, handle: JobHandle, *, as_json: bool, quiet: bool, rerun_all: bool = False, dry_run: bool = False
) -> int:
    """Rerun the job of `handle`, print the report, and return the exit code."""
    show_output = not (as_json or quiet or dry_run)
    with _detach_on_interrupt(handle.id), ProgressReporter(client.service, show_output=show_output) as reporter:
        reporter.skip_existing_output(handle.id)
        report = handle.rerun(everything=rerun_all, dry_run=dry_run, on_progress=reporter)
    if as_json:
        terminal.print_json(report)
    else:
        for label, job in (("monitored", report.monitored), ("rerun", report.rerun)):
            if job:
                terminal.print_message(f"{label:9}  run {job.run}  {job.state:8}  {format_counts(job.subjobs)}")
    terminal.print_message(report.text)
    return report.exit_code


def _cancel_and_wait(job_id: int, reporter: ProgressReporter) -> JobView:
    terminal.print_message(f"\nCanceling job {job_id}. Press Ctrl-C again to stop waiting.")
    # Use a new connection, because the signal may have interrupted a request on the existing one.
    handle = JobHandle(Client().service, job_id)
    try:
        with suppress(Conflict):
            handle.cancel()
    except Unavailable as error:
        raise Unavailable(f"{error} Job {job_id} is not canceled; run `gridgate cancel {job_id}` later.") from None
    return handle.wait(attend=True, on_progress=reporter)


@click.command("run", cls=JobCommand)
@add_job_options
@click.option("--cancel-on-term", is_flag=True, help="Cancel the job on SIGTERM, as on Ctrl-C.")
@_quiet_option
@json_option
def run_command(cancel_on_term: bool, quiet: bool, as_json: bool, **options: Any) -> int:
    """Submit a job, show its output, and exit with its exit code.

    One argument after -- is a shell command line; several are a program and its arguments. Ctrl-C cancels the job; if
    this command terminates in any other way, the job continues. With --key, a second call returns the stored result,
    or reruns a failed job.
    """
    client, job = _prepare_submission(options)
    handle = None
    reporter = ProgressReporter(client.service, show_output=not (as_json or quiet), show_notes=True)
    with _unwind_on_sigterm(), reporter:
        try:
            # A signal during the request could leave a stored job that cannot be canceled, because its id is unknown.
            with _block_signals():
                handle = client.submit(job, options["key"])
            if handle.created:
                terminal.print_message(f"Job {handle.id} is submitted.")
            elif handle.show().state in (JobState.FINISHED, JobState.CANCELED):
                terminal.print_message(f"The key belongs to job {handle.id}, which has already ended.")
            else:
                return _rerun_job(client, handle, as_json=as_json, quiet=quiet)
            ended_job = handle.wait(attend=True, on_progress=reporter)
        except (KeyboardInterrupt, _Terminated) as interruption:
            cancel_requested = cancel_on_term or isinstance(interruption, KeyboardInterrupt)
            if not (cancel_requested and handle and handle.created):
                raise
            ended_job = _cancel_and_wait(handle.id, reporter)
    if as_json:
        terminal.print_json(ended_job)
    return _report_result(client, ended_job)


@click.command("submit", cls=JobCommand)
@add_job_options
@json_option
def submit_command(as_json: bool, **options: Any) -> int:
    """Submit a job, and print its id.

    It waits for the submission filters' verdict, and exits 60 if they reject the job.
    """
    client, job = _prepare_submission(options)
    handle = client.submit(job, options["key"])
    if not as_json:
        terminal.print_text(str(handle.id))
    try:
        with _detach_on_interrupt(handle.id):
            view = handle.admitted()
            events = handle.history()
    except Unavailable as error:
        terminal.print_message(f"Job {handle.id} is stored, but its verdict is unknown. {error}")
        if as_json:
            terminal.print_json({"id": handle.id})
        return ExitCode.DONE
    print_history_notes(events)
    if as_json:
        terminal.print_json(view)
    # An admitted job may already have failed. That is not a rejection, and `wait` reports it.
    was_admitted = view.started or any(event.kind == "queued" for event in events)
    if view.state == JobState.FAILED and not was_admitted:
        terminal.print_message(format_summary(view))
        return ExitCode.FAILED
    if view.state == JobState.SUBMITTED:
        terminal.print_message(f"Job {view.id} is stored, and will be processed when a control worker is running.")
    elif not handle.created:
        terminal.print_message(f"The key belongs to job {view.id}, which is {view.state}.")
    return ExitCode.DONE


@click.command("wait")
@jobs_argument
@click.option("--timeout", type=parse_duration, metavar="TIME", help="Exit 90 after this time. The jobs continue.")
@json_option
def wait_command(jobs: tuple[str, ...], timeout: float | None, as_json: bool) -> int:
    """Wait for jobs to end, and exit with their highest exit code."""
    client = connect_client()
    deadline = None if timeout is None else time.monotonic() + timeout
    views = []
    exit_code = 0
    for job_id in resolve_job_ids(client, jobs):
        handle = JobHandle(client.service, job_id)
        remaining_seconds = None if deadline is None else max(0, deadline - time.monotonic())
        try:
            with _detach_on_interrupt(job_id), ProgressReporter(client.service, show_output=False) as reporter:
                view = handle.wait(remaining_seconds, on_progress=reporter)
            exit_code = max(exit_code, _report_result(client, view))
        except WaitTimeout:
            view = handle.show()
            terminal.print_message(f"Timed out after {timeout:g} s. {format_summary(view)}")
            exit_code = ExitCode.STILL_RUNNING
        views.append(view)
    if as_json:
        print_jobs_json(jobs, views)
    return exit_code


@click.command("rerun")
@job_argument
@click.option("--all", "rerun_all", is_flag=True, help="Rerun every subjob, not only the failed or marked ones.")
@click.option("--dry-run", is_flag=True, help="Report what would be rerun, without starting anything.")
@_quiet_option
@json_option
def rerun_command(job: str, rerun_all: bool, dry_run: bool, quiet: bool, as_json: bool) -> int:
    """Run a job's failed or marked subjobs again, and wait.

    A job that is still running is monitored first. Exit code 90 means that it may still be running, and 123 that
    another command was waiting for it; in both cases nothing was started.
    """
    client = connect_client()
    with _unwind_on_sigterm():
        return _rerun_job(client, client.get(job), as_json=as_json, quiet=quiet, rerun_all=rerun_all, dry_run=dry_run)


@click.command("recover")
@click.argument("job", required=False)
@click.option("--wait", is_flag=True, help="First monitor the job, as rerun does.")
@json_option
def recover_command(job: str | None, wait: bool, as_json: bool) -> None:
    """Declare that a job's unresponsive nodes are dead.

    Its UNKNOWN subjobs can then be rerun. Without JOB: reconcile the nodes with a Redis that is empty, or older than
    their status files.
    """
    if job is None and wait:
        raise click.UsageError("--wait requires a JOB.")
    client = connect_client()
    if job is None:
        node_count = client.service.recover()
        terminal.print_message(f"Reconciled {format_count(node_count, 'node')}.")
        result = {"reconciled": node_count}
    else:
        handle = client.get(job)
        with ProgressReporter(client.service, show_output=False) as reporter:
            subjob_count = handle.recover(wait, reporter)
        terminal.print_message(f"Cleared {format_count(subjob_count, 'subjob')}. {format_summary(handle.show())}")
        result = {"cleared": subjob_count}
    if as_json:
        terminal.print_json(result)
