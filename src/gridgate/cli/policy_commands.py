"""Commands for job files and site policy: validate, filter, template and reload."""

from typing import Literal

import click

from gridgate.cli import terminal
from gridgate.cli.arguments import connect_client, json_option
from gridgate.cli.config_warnings import print_config_warnings
from gridgate.cli.formatting import format_counts, format_digest
from gridgate.cli.job_options import read_job_file, resolve_xml_source
from gridgate.errors import NotFound
from gridgate.model.checks import check_consistency, check_job
from gridgate.model.job import NORMAL_PRIORITY
from gridgate.model.text import format_suggestion, quote_value
from gridgate.model.views import FilterView, TemplateView
lazy from gridgate.formats.template_xml import read_template, write_template
lazy from gridgate.policy.evaluation import FilterCall
lazy from gridgate.policy.trial import run_filter_trial
lazy from gridgate.settings import load_client_settings


@click.command("validate")
@click.argument("file")
@json_option
def validate_command(file: str, as_json: bool) -> None:
    """Validate a job file without a cluster, and show its tasks."""
    job, notes = read_job_file(file)
    check_job(job)
    check_consistency(job)
    priority = NORMAL_PRIORITY if job.priority is None else job.priority
    fields = {"name": job.name, "priority": priority, "template": job.template, "project": job.project}
    if as_json:
        tasks = [
            {"name": task.name, "type": task.type, "command_line": task.command_line, "subjobs": task.subjob_count}
            for task in job.tasks
        ]
        terminal.print_json({**fields, "tasks": tasks, "notes": notes, "description": job})
        return
    terminal.print_fields((name.capitalize(), value) for name, value in fields.items())
    terminal.write_stdout("\n")
    rows = (
        [task_number, task.name, task.type, task.subjob_count, task.command_line]
        for task_number, task in enumerate(job.tasks, 1)
    )
    terminal.print_table(["TASK", "NAME", "TYPE", "SUBJOBS", "COMMAND"], rows, "No tasks.")


@click.group("filter")
def filter_command() -> None:
    """List the filters, or test one."""


def _build_filter_row(view: FilterView) -> list[object]:
    kind = view.kind if view.enforce else f"{view.kind}, not enforced"
    notes = filter(None, [view.failing, *(f"{name}: {text}" for name, text in view.notes.items())])
    metrics = [view.calls, view.timeouts, f"{view.mean_ms:.1f}", f"{view.max_ms:.1f}", format_counts(view.results)]
    return [view.name, kind, ", ".join(view.used_by), *metrics, "; ".join(notes)]


@filter_command.command("list")
@json_option
def list_filters(as_json: bool) -> None:
    """Show each filter's calls, verdicts and latency."""
    filters = connect_client().service.filters()
    if as_json:
        terminal.print_json(filters)
    else:
        headings = ["NAME", "KIND", "USED BY", "CALLS", "TIMEOUTS", "MEAN MS", "MAX MS", "RESULTS", "NOTES"]
        terminal.print_table(headings, map(_build_filter_row, filters), "The active policy has no filters.")


@filter_command.command("test")
@click.argument("name")
@click.argument("file")
@click.option(
    "--stage", type=click.Choice(["submission", "activation"]), help="Default: the stages that use the filter."
)
@json_option
def test_filter(name: str, file: str, stage: Literal["submission", "activation"] | None, as_json: bool) -> int:
    """Run one filter on a job file, without a cluster.

    It exits 0 for any verdict, and 1 if the filter returns no verdict.
    """
    job, _ = read_job_file(file)
    check_job(job)
    trial = run_filter_trial(load_client_settings(), name, job, stage)
    if as_json:
        terminal.print_json(trial)
    else:
        for result in trial.stages:
            heading = f"{result.stage}: {result.verdict} in {result.milliseconds:.1f} ms"
            terminal.print_text("\n".join(filter(None, [heading, result.reason, result.diff])))
            if result.verdict == "change" and not result.diff:
                terminal.print_note(
                    "The job is accepted unchanged. To reject a job, a program must exit with code 2 or higher."
                )
    return 0 if all(FilterCall(name, result.stage, result.verdict, 0).responded for result in trial.stages) else 1


@click.group("template")
def template_command() -> None:
    """List, show and import job templates."""


def _build_template_row(view: TemplateView) -> list[object]:
    return [view.name, ",".join(view.submission_filters), ",".join(view.activation_filters), view.description]


@template_command.command("list")
@json_option
def list_templates(as_json: bool) -> None:
    """List the active templates."""
    templates = connect_client().service.templates()
    if as_json:
        terminal.print_json(templates)
    else:
        headings = ["NAME", "SUBMISSION", "ACTIVATION", "DESCRIPTION"]
        terminal.print_table(headings, map(_build_template_row, templates), "No policy is active yet.")


@template_command.command("show")
@click.argument("name")
@json_option
def show_template(name: str, as_json: bool) -> None:
    """Print a template's XML."""
    templates = connect_client().service.templates()
    match = next((template for template in templates if template.name.lower() == name.lower()), None)
    if match is None:
        suggestion = format_suggestion(name, (template.name for template in templates))
        raise NotFound(f"There is no template {quote_value(name)}.{suggestion} See `gridgate template list`.")
    if as_json:
        terminal.print_json(match)
    else:
        terminal.print_text(match.xml)


@template_command.command("import")
@click.argument("file")
@click.option("--name", help="Override the name in the file.")
@json_option
def import_template(file: str, name: str | None, as_json: bool) -> None:
    """Add or replace a template, and activate it."""
    # Parse on the client first, so that an error message includes the file name.
    template = read_template(resolve_xml_source(file), name)
    imported = connect_client().service.import_template(write_template(template))
    terminal.print_message(f"The template {imported.name} is active.")
    if as_json:
        terminal.print_json(imported)


@click.command("reload")
@json_option
def reload_command(as_json: bool) -> None:
    """Activate the filters and templates in the home directory.

    If they fail to load, the previous policy stays active.
    """
    client = connect_client()
    digest = client.service.reload()
    terminal.print_message(f"Policy {format_digest(digest)} is active.")
    print_config_warnings(client, digest)
    if as_json:
        terminal.print_json({"policy": digest})
