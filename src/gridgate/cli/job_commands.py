"""Commands that modify jobs: cancel, hold, release, modify and mark."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

import click

from gridgate import errors
from gridgate.cli import terminal
from gridgate.cli.arguments import (
    POSITIVE_INT,
    apply_to_jobs,
    connect_client,
    job_argument,
    jobs_argument,
    json_option,
    parse_time_argument,
    print_jobs_json,
    resolve_job_ids,
)
from gridgate.cli.formatting import format_summary
from gridgate.cli.job_options import add_modifiable_options
from gridgate.client.client import JobHandle
from gridgate.model.text import format_count, parse_licenses
from gridgate.model.views import JobView


def _update_jobs(jobs: Sequence[str], as_json: bool, update: Callable[[JobHandle], JobView]) -> int:
    """Call `update` for each of `jobs`, print each result, and return the exit code."""

    def update_and_print(handle: JobHandle) -> JobView:
        view = update(handle)
        terminal.print_message(format_summary(view))
        return view

    views, exit_code = apply_to_jobs(jobs, update_and_print)
    if as_json and views:
        print_jobs_json(jobs, views)
    return exit_code


@click.command("cancel")
@jobs_argument
@json_option
def cancel_command(jobs: tuple[str, ...], as_json: bool) -> int:
    """Cancel jobs, and terminate their processes."""
    client = connect_client()
    views, exit_code = [], 0
    for outcome in client.service.cancel_many(resolve_job_ids(client, jobs)):
        if outcome.job:
            views.append(outcome.job)
            terminal.print_message(format_summary(outcome.job))
        else:
            terminal.print_error(outcome.detail)
            exit_code = max(exit_code, getattr(errors, outcome.error or "", errors.GridgateError).exit_code)
    if as_json and views:
        print_jobs_json(jobs, views)
    return exit_code


@click.command("hold")
@jobs_argument
@click.option(
    "--until",
    type=parse_time_argument,
    metavar="TIME",
    help="Such as 15m, 18:30 or 2030-01-31T08:00. Default: until `gridgate release`.",
)
@json_option
def hold_command(jobs: tuple[str, ...], until: datetime | None, as_json: bool) -> int:
    """Prevent queued jobs from starting."""
    return _update_jobs(jobs, as_json, lambda handle: handle.hold(until))


@click.command("release")
@jobs_argument
@json_option
def release_command(jobs: tuple[str, ...], as_json: bool) -> int:
    """Release held jobs."""
    return _update_jobs(jobs, as_json, JobHandle.release)


@click.command("modify")
@jobs_argument
@add_modifiable_options
@click.option("--min-units", type=POSITIVE_INT, metavar="N", help="The minimum number of cores (or other units).")
@click.option("--max-units", type=POSITIVE_INT, metavar="N", help="The maximum number of cores (or other units).")
@json_option
def modify_command(jobs: tuple[str, ...], as_json: bool, **options: Any) -> int:
    """Modify jobs, if the filters and the template allow it.

    Once a job has started, only its name, project, priority and run time can change.
    """
    options["licenses"] = parse_licenses(",".join(options["licenses"])) if options["licenses"] else None
    options["node_groups"] = list(options["node_groups"]) or None
    changes = {name: value for name, value in options.items() if value is not None}
    if not changes:
        raise click.UsageError("Specify at least one change, such as --priority 3000.")
    return _update_jobs(jobs, as_json, lambda handle: handle.modify(**changes))


@click.command("mark")
@job_argument
@click.argument("subjobs")
@click.option("--unset", is_flag=True, help="Remove the marks.")
@json_option
def mark_command(job: str, subjobs: str, unset: bool, as_json: bool) -> None:
    """Select subjobs for the next rerun.

    SUBJOBS are indexes such as 1,3,5-8, or 2:5-8 for those of task 2.
    """
    subjob_count = connect_client().get(job).mark(subjobs, unset)
    terminal.print_message(f"{'Unmarked' if unset else 'Marked'} {format_count(subjob_count, 'subjob')}.")
    if as_json:
        terminal.print_json({"unmarked" if unset else "marked": subjob_count})
