"""The options of `run` and `submit`, and their conversion to a Job."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO
lazy from json import detect_encoding

import click
from msgspec.structs import replace

from gridgate.cli.arguments import NON_NEGATIVE_INT, POSITIVE_INT, parse_time_argument
from gridgate.cli.terminal import print_note
from gridgate.errors import InvalidInput
from gridgate.model.job import Dialect, Job, Task, TaskType, Unit
from gridgate.model.limits import MAX_FILE_BYTES
from gridgate.model.substitution import ITEM_VARIABLE, has_placeholder
from gridgate.model.text import parse_duration, parse_licenses, parse_priority, parse_sweep
lazy from gridgate.formats.job_xml import read_job_with_notes

_MAX_ITEM_FILE_MB = 64
_MAX_ITEM_FILE_BYTES = _MAX_ITEM_FILE_MB << 20
# Options that are copied unchanged to the field with the same name.
_JOB_FIELDS = ("name", "priority", "template", "project", "runtime", "retries", "shell", "exclusive", "hold_until")
_TASK_FIELDS = ("stdout", "stderr", "max_failures", "rerunnable")

_option = click.option
_MODIFIABLE_OPTIONS = (
    _option("--name", help="The job's name."),
    _option("--priority", type=parse_priority, metavar="P", help="0 to 4000, or a name such as AboveNormal."),
    _option("--template", metavar="NAME", help="The job template."),
    _option("--project", metavar="NAME", help="The project."),
    _option("--runtime", type=parse_duration, metavar="TIME", help="Cancel the job after this run time, such as 15m."),
    _option("--license", "licenses", multiple=True, metavar="NAME:N", help="Licence tokens that the job needs."),
    _option("--node-group", "node_groups", multiple=True, metavar="GROUP", help="Run on nodes of this group."),
)
_SUBMISSION_ONLY_OPTIONS = (
    _option("--key", metavar="K", help="An idempotency key: submitting it again returns the same job."),
    _option("--after", multiple=True, metavar="JOB", help="Start after this job has finished."),
    _option("--hold-until", type=parse_time_argument, metavar="TIME", help="The earliest start time."),
    _option("--sweep", type=parse_sweep, metavar="A-B[:STEP]", help="One subjob per number, substituted for {}."),
    _option(
        "--each",
        type=click.File("rb"),
        metavar="FILE",
        help="One subjob per line, substituted for {}. - is standard input.",
    ),
    _option("-0", "--null", is_flag=True, help="The items of --each are NUL-terminated, as from find -print0."),
    _option("--cores", type=POSITIVE_INT, metavar="N", help="Cores per subjob."),
    _option("--gpus", type=POSITIVE_INT, metavar="N", help="GPUs per subjob, instead of cores."),
    _option("-j", "--at-once", type=POSITIVE_INT, metavar="N", help="Run at most N subjobs concurrently."),
    _option("--exclusive", is_flag=True, default=None, help="Do not share nodes with other jobs."),
    _option("--max-failures", type=POSITIVE_INT, metavar="N", help="Stop after N subjobs have failed."),
    _option("--tolerate", type=NON_NEGATIVE_INT, metavar="N", help="Finish even if N subjobs fail."),
    _option("--retries", type=NON_NEGATIVE_INT, metavar="N", help="Retry a failed subjob up to N times."),
    _option("--rerunnable", is_flag=True, default=None, help="Restart a subjob whose result was lost in a crash."),
    _option("--stdout", metavar="FILE", help="Redirect standard output to FILE, which may contain {}."),
    _option("--stderr", metavar="FILE", help="Redirect standard error to FILE, which may contain {}."),
    _option("--workdir", metavar="DIRECTORY", help="The working directory. Default: the current one."),
    _option("--shell", metavar="PROGRAM", help="Default: sh, or bash for job XML."),
    _option("--env", multiple=True, metavar="NAME=VALUE", help="Set an environment variable."),
    _option("--export", multiple=True, metavar="NAME", help="Copy these environment variables, separated by commas."),
    click.argument("file", nargs=-1),
)


def add_modifiable_options[F: Callable[..., Any]](command: F) -> F:
    """Decorate `command` with the options that `modify` shares with `run` and `submit`."""
    for decorator in reversed(_MODIFIABLE_OPTIONS):
        command = decorator(command)
    return command


def add_job_options[F: Callable[..., Any]](command: F) -> F:
    """Decorate `command` with all options that `build_job` reads."""
    for decorator in reversed(_SUBMISSION_ONLY_OPTIONS):
        command = decorator(command)
    return add_modifiable_options(command)


class JobCommand(click.Command):
    """Passes the arguments after `--` as the parameter `argv`, which click would otherwise merge into `file`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        separator_index = args.index("--") if "--" in args else len(args)
        remaining_args = super().parse_args(ctx, args[:separator_index])
        ctx.params["argv"] = args[separator_index + 1 :]
        return remaining_args

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "(FILE.xml | -- COMMAND...)"]


def resolve_xml_source(path: str) -> str | bytes:
    """Return `path`, or the content of standard input if `path` is `-`."""
    # One byte more than the limit is enough for the XML reader to reject oversized input.
    return sys.stdin.buffer.read(MAX_FILE_BYTES + 1) if path == "-" else path


def read_job_file(path: str) -> tuple[Job, list[str]]:
    """Return the job in the XML file at `path` and its compatibility notes, which are also printed."""
    job, notes = read_job_with_notes(resolve_xml_source(path))
    for note in notes:
        print_note(note)
    return job, notes


def read_items(file: BinaryIO, null_terminated: bool) -> list[str]:
    """Return the items of `--each`: the non-blank lines of `file` (UTF-8 or UTF-16), or its NUL-terminated strings."""
    data = file.read(_MAX_ITEM_FILE_BYTES + 1)
    if len(data) > _MAX_ITEM_FILE_BYTES:
        raise InvalidInput(f"--each: {file.name} is larger than {_MAX_ITEM_FILE_MB} MB. Split it into several jobs.")
    try:
        text = data.decode("utf-8" if null_terminated else detect_encoding(data))
    except UnicodeDecodeError as error:
        item_number = error.object.count(b"\0" if null_terminated else b"\n", 0, error.start) + 1
        raise InvalidInput(
            f"--each: item {item_number} of {file.name} is not valid UTF-8. Save the file as UTF-8."
        ) from None
    if null_terminated:
        items = [item for item in text.split("\0") if item]
    elif "\0" in text:
        raise InvalidInput(f"--each: {file.name} contains NUL characters. If they terminate the items, add -0.")
    else:
        items = [line for line in re.split("[\r\n]", text) if line.strip()]
    if not items:
        raise InvalidInput(f"--each: {file.name} contains no items, so nothing was submitted.")
    return items


def _build_environment(exports: Sequence[str], assignments: Sequence[str]) -> dict[str, str]:
    """Return the variables from the values of `--export` (`exports`) and `--env` (`assignments`)."""
    variables = {}
    for name in (name.strip() for names in exports for name in names.split(",")):
        if name not in os.environ:
            raise InvalidInput(f"--export: {name!r} is not in your environment. To set a value, use --env NAME=VALUE.")
        variables[name] = os.environ[name]
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        if not name or not separator:
            raise InvalidInput(f"--env takes NAME=VALUE, not {assignment!r}. To copy a variable, use --export NAME.")
        variables[name] = value
    return variables


def _build_base_job(paths: Sequence[str], argv: Sequence[str]) -> Job:
    """Return the job for either one job file (`paths`) or a command (`argv`), before options are applied."""
    if argv and not paths:
        return Job(tasks=[Task(argv[0] if len(argv) == 1 else shlex.join(argv))])
    if argv or len(paths) != 1:
        raise click.UsageError("Specify one job file, or a command after --, as in: gridgate run -- echo hello")
    if paths[0] != "-" and not os.path.lexists(paths[0]):
        raise InvalidInput(f"The job file {paths[0]} does not exist. To run a command, put -- before it.")
    job, _ = read_job_file(paths[0])
    return job


def _build_task_overrides(job: Job, options: dict[str, Any]) -> dict[str, Any]:
    """Return the Task fields that `options` override in every task of `job`."""
    overrides = {name: options[name] for name in _TASK_FIELDS if name in options}
    if "workdir" in options:
        overrides["workdir"] = os.path.abspath(options["workdir"])
    if units := options.get("cores") or options.get("gpus"):
        overrides |= {"min_units": units, "max_units": None}
    if "sweep" in options or "each" in options:
        if len(job.tasks) != 1:
            raise click.UsageError(f"--sweep and --each need a job with one task, but this job has {len(job.tasks)}.")
        items = read_items(options["each"], options["null"]) if "each" in options else None
        overrides |= {"type": TaskType.SWEEP, "sweep": options.get("sweep"), "each": items}
    return overrides


def _references_item(task: Task, dialect: Dialect) -> bool:
    return ITEM_VARIABLE in task.command_line or has_placeholder(f"{task.command_line} {task.workdir}", dialect)


def _check_option_combinations(options: dict[str, Any]) -> None:
    for first, second in (("sweep", "each"), ("cores", "gpus")):
        if first in options and second in options:
            raise click.UsageError(f"Specify --{first} or --{second}, not both.")
    if options["null"] and "each" not in options:
        raise click.UsageError("-0 requires --each.")


def _apply_resource_options(job: Job, options: dict[str, Any]) -> None:
    job.licenses = job.licenses | parse_licenses(",".join(options["licenses"]))
    job.node_groups = list(options["node_groups"]) or job.node_groups
    if "gpus" in options or ("cores" in options and job.unit not in (None, Unit.CORE)):
        # The job file's limits may be in another unit, so they are discarded.
        job.unit = Unit.GPU if "gpus" in options else Unit.CORE
        job.min_units = job.max_units = None
    elif "cores" in options:
        job.unit = Unit.CORE
    if "at_once" in options:
        job.max_units = options["at_once"] * max((task.min_units for task in job.tasks), default=1)
        job.min_units = job.min_units and min(job.min_units, job.max_units)


def build_job(parameters: dict[str, Any]) -> Job:
    """Return the job that the parsed `parameters` describe. Options override the values in a job file.

    The caller handles `--after` and `--key`, which need a connection to the cluster.
    """
    options = {name: value for name, value in parameters.items() if value is not None}
    _check_option_combinations(options)
    job_overrides = {name: options[name] for name in _JOB_FIELDS if name in options}
    job = replace(_build_base_job(options["file"], options["argv"]), **job_overrides)
    task_overrides = _build_task_overrides(job, options)
    variables = _build_environment(options["export"], options["env"])
    # A task's variable takes precedence over the job's, so remove those that the options set.
    job.tasks = [
        replace(task, env={name: value for name, value in task.env.items() if name not in variables}, **task_overrides)
        for task in job.tasks
    ]
    if "each" in options and not _references_item(job.tasks[0], job.dialect):
        print_note(f"The command has no placeholder, so the item is available only as ${ITEM_VARIABLE}.")
    job.env = job.env | variables
    job.tolerated_failures = options.get("tolerate", job.tolerated_failures)
    _apply_resource_options(job, options)
    return job
