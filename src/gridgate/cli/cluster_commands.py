"""Commands that administer the cluster: status, nodes, drain, resume and token."""

from collections.abc import Sequence

import click

from gridgate.cli import terminal
from gridgate.cli.arguments import connect_client, json_option
from gridgate.cli.config_warnings import print_config_warnings
from gridgate.cli.formatting import format_counts, format_digest, format_timestamp
from gridgate.model.text import format_count
from gridgate.model.views import NodeView, ProblemView

_nodes_argument = click.argument("nodes", nargs=-1, required=True)


def _format_problem(problem: ProblemView) -> str:
    details = f"{problem.code}, since {format_timestamp(problem.since)}"
    if problem.job_count:
        ellipsis = ", ..." if problem.job_count > len(problem.job_ids) else ""
        details += f"; {format_count(problem.job_count, 'job')}: {', '.join(map(str, problem.job_ids))}{ellipsis}"
    return f"{problem.text} ({details})"


@click.command("status")
@json_option
def status_command(as_json: bool) -> int:
    """Show the cluster's health, and exit 1 if it has a problem."""
    client = connect_client()
    status = client.service.status()
    if as_json:
        terminal.print_json(status)
    else:
        fields = {
            "Control workers": status.control_workers,
            "Beat": "running" if status.beat else "not running",
            "Nodes": format_counts(status.nodes) or "none",
            "Cores": f"{status.busy} of {status.cores} busy",
            "Jobs": format_counts(status.jobs) or "none",
            "Waiting": format_counts(status.waiting),
            "Policy": status.policy and format_digest(status.policy),
        }
        # The web server of an earlier release sends no details.
        problems = [_format_problem(problem) for problem in status.problem_details] or status.problems
        terminal.print_fields([*fields.items(), *(("Problem", problem) for problem in problems)])
        print_config_warnings(client, status.policy)
    return 1 if status.problems else 0


def _build_node_row(node: NodeView) -> list[object]:
    resources = [node.cores, node.busy, node.reserved, node.gpus, f"{node.memory} MB"]
    return [node.name, node.state, *resources, ",".join(node.groups), node.reason]


def _print_nodes(nodes: Sequence[NodeView], as_json: bool) -> None:
    if as_json:
        terminal.print_json(nodes)
    else:
        headings = ["NAME", "STATE", "CORES", "BUSY", "RESERVED", "GPUS", "MEMORY", "GROUPS", "REASON"]
        terminal.print_table(headings, map(_build_node_row, nodes), "No nodes.")


@click.command("nodes")
@json_option
def nodes_command(as_json: bool) -> None:
    """List the nodes."""
    _print_nodes(connect_client().service.nodes(), as_json)


@click.command("drain")
@_nodes_argument
@json_option
def drain_command(nodes: tuple[str, ...], as_json: bool) -> None:
    """Stop assigning subjobs to nodes. Running subjobs continue."""
    service = connect_client().service
    _print_nodes([service.drain(name) for name in nodes], as_json)


@click.command("resume")
@_nodes_argument
@json_option
def resume_command(nodes: tuple[str, ...], as_json: bool) -> None:
    """Resume assigning subjobs to drained nodes."""
    service = connect_client().service
    _print_nodes([service.resume(name) for name in nodes], as_json)


@click.group("token")
def token_command() -> None:
    """Create, list and revoke tokens for the HTTP API."""


@token_command.command("create")
@click.argument("user")
@click.option("--admin", is_flag=True, help="Allow every operation, on any user's jobs.")
@json_option
def create_token(user: str, admin: bool, as_json: bool) -> None:
    """Print a new token. It cannot be shown again."""
    token = connect_client().service.create_token(user, admin)
    if as_json:
        terminal.print_json({"token": token, "user": user, "admin": admin})
    else:
        terminal.print_text(token)


@token_command.command("list")
@json_option
def list_tokens(as_json: bool) -> None:
    """List the tokens' ids and users."""
    tokens = connect_client().service.tokens()
    if as_json:
        terminal.print_json(tokens)
    else:
        rows = (
            [token.id, token.user, "yes" if token.admin else "no", format_timestamp(token.created)] for token in tokens
        )
        terminal.print_table(["ID", "USER", "ADMIN", "CREATED"], rows, "No tokens.")


@token_command.command("revoke")
@click.argument("token_id", metavar="ID")
def revoke_token(token_id: str) -> None:
    """Revoke a token, given its id or the token itself."""
    connect_client().service.revoke_token(token_id)
    terminal.print_message("The token is revoked.")
