"""Parameter types and parsers shared by the commands, and the resolution of JOB and JOBS arguments."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from enum import StrEnum

import click

from gridgate.cli import terminal
from gridgate.errors import Conflict, Forbidden, InvalidInput, NotFound, Refused
from gridgate.model.text import parse_duration, parse_time
lazy from gridgate.client.client import Client, JobHandle
lazy from gridgate.embedded.liveness import check_not_down
lazy from gridgate.model.views import JobView
lazy from gridgate.settings import PartialSettings

_MAX_INT32 = 2**31 - 1
_MAX_RANGE_LENGTH = 100_000

NON_NEGATIVE_INT = click.IntRange(0, _MAX_INT32)
POSITIVE_INT = click.IntRange(1, _MAX_INT32)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
job_argument = click.argument("job")
jobs_argument = click.argument("jobs", nargs=-1, required=True)


def parse_time_argument(text: str) -> datetime:
    """Parse `text` as a time of day (its next occurrence), a duration from now, or a date and time."""
    now = datetime.now()
    if match := re.fullmatch(r"([01]?[0-9]|2[0-3]):([0-5][0-9])(?::([0-5][0-9]))?", text.strip()):
        today = now.replace(hour=int(match[1]), minute=int(match[2]), second=int(match[3] or 0), microsecond=0)
        return (today if today > now else today + timedelta(days=1)).astimezone()
    with suppress(InvalidInput, OverflowError):
        return now.astimezone() + timedelta(seconds=parse_duration(text.removeprefix("+")))
    return parse_time(text)


def build_enum_choice(enum_type: type[StrEnum]) -> click.Choice[str]:
    """Return a case-insensitive parameter type that accepts the values of `enum_type`."""
    return click.Choice([member.value for member in enum_type], case_sensitive=False)


def print_settings_error(client: Client) -> None:
    if isinstance(client.settings, PartialSettings):
        terminal.print_note(client.settings.error)


def connect_client() -> Client:
    """Return a client, or raise Unavailable if the embedded cluster is down. Only `run` and `submit` start it."""
    client = Client()
    if client.embedded:
        check_not_down(client.settings)
    print_settings_error(client)
    return client


def _expand_job_references(argument: str) -> Iterator[str]:
    """Yield one reference for each job in `argument`, expanding lists and ranges such as `1,3,5-8`."""
    if argument.startswith("key:"):
        yield argument
        return
    for part in map(str.strip, argument.split(",")):
        if bounds := re.fullmatch(r"([0-9]{1,13})-([0-9]{1,13})", part):
            job_ids = range(int(bounds[1]), int(bounds[2]) + 1)
            if not 0 < len(job_ids) <= _MAX_RANGE_LENGTH:
                raise InvalidInput(f"The range {part} must be ascending and contain at most {_MAX_RANGE_LENGTH} jobs.")
            yield from map(str, job_ids)
        elif part:
            yield part


def _resolve_reference(client: Client, reference: str) -> int:
    # A plain id needs no request, which matters for a long range over HTTP.
    return int(reference) if re.fullmatch(r"[0-9]{1,13}", reference) else client.service.find(reference)


def resolve_job_ids(client: Client, arguments: Sequence[str]) -> list[int]:
    """Return the ids of the jobs in `arguments`, in order and without duplicates."""
    references = (reference for argument in arguments for reference in _expand_job_references(argument))
    job_ids = list(dict.fromkeys(_resolve_reference(client, reference) for reference in references))
    if arguments and not job_ids:
        raise InvalidInput("The job list is empty. Specify an id, `last` or `key:K`.")
    return job_ids


def apply_to_jobs[T](arguments: Sequence[str], action: Callable[[JobHandle], T]) -> tuple[list[T], int]:
    """Call `action` for each job in `arguments`. Return the results and the highest exit code of any error.

    An error that concerns one job is printed, and the remaining jobs are still processed.
    """
    client = connect_client()
    results = []
    exit_code = 0
    for job_id in resolve_job_ids(client, arguments):
        try:
            results.append(action(JobHandle(client.service, job_id)))
        except (NotFound, Conflict, Forbidden, Refused) as error:
            terminal.print_error(error)
            exit_code = max(exit_code, error.exit_code)
    return results, exit_code


def print_jobs_json(arguments: Sequence[str], views: Sequence[JobView]) -> None:
    """Print `views` as an object if `arguments` is a single reference, and otherwise as an array.

    The syntax of `arguments` decides, not the number of views, so a script that passes a list always gets an array.
    """
    is_single_reference = len(arguments) == 1 and list(_expand_job_references(arguments[0])) == [arguments[0]]
    terminal.print_json(views[0] if is_single_reference else views)
