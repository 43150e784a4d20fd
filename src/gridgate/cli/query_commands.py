"""Read-only commands for jobs: list, show, subjobs, history, logs and why."""

from collections.abc import Callable, Iterator
from functools import partial

import click
from msgspec.structs import asdict

from gridgate.cli import terminal
from gridgate.cli.arguments import (
    POSITIVE_INT,
    apply_to_jobs,
    build_enum_choice,
    connect_client,
    job_argument,
    jobs_argument,
    json_option,
    print_jobs_json,
)
from gridgate.cli.formatting import (
    count_subjobs,
    format_counts,
    format_duration,
    format_elapsed_time,
    format_reason,
    format_summary,
    format_timestamp,
)
from gridgate.client.client import JobHandle
from gridgate.client.waiting import retry_while_unavailable
from gridgate.model.states import JobState, SubjobState
from gridgate.model.views import Event, JobView, OutputChunk, SubjobView
from gridgate.service.interface import Service
lazy from gridgate.cli.progress import OutputPrinter

_PAGE_SIZE = 1000
_DEFAULT_TABLE_LIMIT = 50
_FOLLOW_INTERVAL_SECONDS = 0.3


def _fetch_pages[T](fetch_page: Callable[[T | None, int], list[T]], limit: int | None) -> Iterator[list[T]]:
    """Yield pages from `fetch_page(last_item, page_size)`, with at most `limit` items in total."""
    last_item = None
    while limit is None or limit > 0:
        page_size = _PAGE_SIZE if limit is None else min(_PAGE_SIZE, limit)
        page = fetch_page(last_item, page_size)
        yield page
        if len(page) < page_size:
            return
        last_item = page[-1]
        if limit is not None:
            limit -= page_size


def _build_job_row(job: JobView) -> list[object]:
    progress = "{}/{}".format(*count_subjobs(job)) if job.started or not job.state.ended else ""
    elapsed_time = format_elapsed_time(job)
    return [job.id, job.name, job.owner, job.state, job.priority, job.cores, progress, elapsed_time, format_reason(job)]


@click.command("list")
@click.option("--state", "states", type=build_enum_choice(JobState), multiple=True, help="Only jobs in this state.")
@click.option("--owner", metavar="USER", help="Only this user's jobs.")
@click.option("--before", type=POSITIVE_INT, metavar="ID", help="Only jobs older than this one.")
@click.option(
    "-n",
    "--limit",
    type=POSITIVE_INT,
    metavar="N",
    help=f"Default: {_DEFAULT_TABLE_LIMIT}, or {_PAGE_SIZE} with --json.",
)
@click.option("-a", "--all", "list_all", is_flag=True, help="No limit.")
@json_option
def list_command(
    states: tuple[str, ...], owner: str | None, before: int | None, limit: int | None, list_all: bool, as_json: bool
) -> None:
    """List jobs, newest first."""
    service = connect_client().service
    job_states = [JobState(state) for state in states]
    uses_default_limit = limit is None and not list_all
    if list_all:
        limit = None
    elif uses_default_limit:
        limit = _PAGE_SIZE if as_json else _DEFAULT_TABLE_LIMIT

    def fetch_page(last_job: JobView | None, page_size: int) -> list[JobView]:
        page = service.list_jobs(job_states, owner, last_job.id if last_job else before, page_size)
        if uses_default_limit and len(page) == limit and service.list_jobs(job_states, owner, page[-1].id, 1):
            terminal.print_message(f"Showing the newest {limit} jobs. Use --all to list all jobs.")
        return page

    pages = _fetch_pages(fetch_page, limit)
    if as_json:
        terminal.print_json_pages(pages)
    else:
        headings = ["ID", "NAME", "OWNER", "STATE", "PRIORITY", "CORES", "DONE", "TIME", "REASON"]
        terminal.print_table_pages(headings, (map(_build_job_row, page) for page in pages), "No jobs.")


def _print_job(job: JobView) -> None:
    fields = {
        "Job": job.id,
        "Name": job.name,
        "State": job.state,
        "Reason": format_reason(job),
        "Subjobs": format_counts(job.subjobs),
        "Possibly running": job.uncleared or None,
        "Cores": f"{job.cores} allocated, {job.reserved_cores} reserved" if job.reserved_cores else job.cores,
        "Owner": job.owner,
        "Priority": job.priority,
        "Template": job.template,
        "Project": job.project,
        "Key": job.key,
        "Run": job.run if job.run > 1 else None,
        "Held until": format_timestamp(job.hold_until),
        "Next evaluation": format_timestamp(job.next_look),
        "Submitted": format_timestamp(job.submitted),
        "Started": format_timestamp(job.started),
        "Ended": format_timestamp(job.ended),
        "Time": format_elapsed_time(job),
        "Exit code": job.exit_code,
    }
    terminal.print_fields(fields.items())


@click.command("show")
@jobs_argument
@json_option
def show_command(jobs: tuple[str, ...], as_json: bool) -> int:
    """Show a job's state, and why it is waiting or failed."""
    views, exit_code = apply_to_jobs(jobs, JobHandle.show)
    if not as_json:
        for index, view in enumerate(views):
            if index > 0:
                terminal.write_stdout("\n")
            _print_job(view)
    elif views:
        print_jobs_json(jobs, views)
    return exit_code


def _build_subjob_row(subjob: SubjobView) -> list[object]:
    flags = [name for name, is_set in (("cleared", subjob.cleared), ("marked", subjob.marked)) if is_set]
    task = f"{subjob.task} {subjob.task_name}".rstrip()
    result = [subjob.state, subjob.exit_code, subjob.attempt, subjob.node, format_duration(subjob.duration)]
    return [task, subjob.index, *result, ", ".join(flags), subjob.item]


@click.command("subjobs")
@job_argument
@click.option("--state", type=build_enum_choice(SubjobState), help="Only subjobs in this state.")
@click.option("-n", "--limit", type=POSITIVE_INT, metavar="N", help="Only the first N.")
@json_option
def subjobs_command(job: str, state: str | None, limit: int | None, as_json: bool) -> None:
    """List a job's subjobs, with their results."""
    service = connect_client().service
    job_id = service.find(job)
    subjob_state = SubjobState(state) if state else None

    def fetch_page(last_subjob: SubjobView | None, page_size: int) -> list[SubjobView]:
        return service.subjobs(job_id, subjob_state, last_subjob.ordinal + 1 if last_subjob else 0, page_size)

    pages = _fetch_pages(fetch_page, limit)
    if as_json:
        terminal.print_json_pages(pages)
    else:
        headings = ["TASK", "INDEX", "STATE", "EXIT", "ATTEMPT", "NODE", "TIME", "NOTE", "ITEM"]
        terminal.print_table_pages(headings, (map(_build_subjob_row, page) for page in pages), "No matching subjobs.")


def _build_event_row(event: Event) -> list[object]:
    repeats = f" ({event.repeats} times, until {format_timestamp(event.last_time)})" if event.repeats > 1 else ""
    return [format_timestamp(event.time), event.kind, event.text + repeats]


@click.command("history")
@job_argument
@json_option
def history_command(job: str, as_json: bool) -> None:
    """List a job's events, including each filter's verdict."""
    service = connect_client().service
    events = service.history(service.find(job))
    if as_json:
        terminal.print_json(events)
    else:
        terminal.print_table(["TIME", "EVENT", "MESSAGE"], map(_build_event_row, events), "No events.")


def _read_output(service: Service, job_id: int, index: int | None, task: int | None) -> Iterator[list[OutputChunk]]:
    """Yield pages of the output stored so far, restricted to `index` and `task` unless they are None."""
    cursor, has_more = 0, True
    while has_more:
        page = service.output(job_id, cursor, index, task)
        yield page.chunks
        cursor, has_more = page.cursor, page.more
    if page.notice:
        terminal.print_message(page.notice)


def _follow_output(service: Service, job_id: int, index: int | None, task: int | None) -> Iterator[list[OutputChunk]]:
    """Yield pages like `_read_output`, and keep polling for new output until the job has ended."""
    cursor, has_more, has_ended = 0, True, False
    while has_more or not has_ended:
        if not has_more:
            (job,) = retry_while_unavailable(lambda: service.watch([job_id], "ended", _FOLLOW_INTERVAL_SECONDS))
            has_ended = job.state.ended
        page = retry_while_unavailable(partial(service.output, job_id, cursor))
        yield [chunk for chunk in page.chunks if index in (None, chunk.index) and task in (None, chunk.task)]
        cursor, has_more = page.cursor, page.more
    if page.notice:
        terminal.print_message(page.notice)


def _decode_chunk(chunk: OutputChunk) -> dict[str, object]:
    return asdict(chunk) | {"data": chunk.data.decode(errors="replace")}


@click.command("logs")
@job_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing new output until the job ends.")
@click.option("--index", type=int, metavar="N", help="Only the subjob with this index.")
@click.option("--task", type=POSITIVE_INT, metavar="N", help="Only this task, counted from 1.")
@json_option
def logs_command(job: str, follow: bool, index: int | None, task: int | None, as_json: bool) -> None:
    """Print a job's captured output."""
    service = connect_client().service
    read_pages = _follow_output if follow else _read_output
    pages = read_pages(service, service.find(job), index, task)
    if as_json:
        terminal.print_json_pages(list(map(_decode_chunk, chunks)) for chunks in pages)
        return
    printer = OutputPrinter()
    for chunks in pages:
        printer.print_chunks(chunks)


@click.command("why")
@job_argument
@json_option
def why_command(job: str, as_json: bool) -> None:
    """List every reason why a job is waiting."""
    handle = connect_client().get(job)
    causes = handle.why()
    if as_json:
        terminal.print_json(causes)
        return
    view = handle.show()
    lines = [f"Job {view.id} is {view.state}." if causes else format_summary(view)]
    for cause in causes:
        lines.append(f"- {terminal.escape_line(cause.text)}")
        timestamps = {"Next evaluation": cause.next_look, "Expected start": cause.expected_start}
        lines += [f"  {label}: {format_timestamp(timestamp)}" for label, timestamp in timestamps.items() if timestamp]
    terminal.print_text("\n".join(lines))
