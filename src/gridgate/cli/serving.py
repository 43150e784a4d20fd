"""Commands that start and stop the cluster's processes."""

import os

import click

from gridgate.cli import terminal
from gridgate.cli.arguments import POSITIVE_INT
from gridgate.errors import InvalidInput
from gridgate.model.text import format_count
from gridgate.settings import Settings, load_last_valid_settings, load_settings
lazy from gridgate.embedded.cluster import EmbeddedCluster
lazy from gridgate.embedded.roles import exec_role
lazy from gridgate.web.flower import get_flower_credentials

ROLES = ("redis", "control", "beat", "node", "flower", "web")


def _print_dashboard_urls(settings: Settings) -> None:
    user, password = get_flower_credentials(settings)
    web, flower = settings.web, settings.flower
    terminal.print_message(
        f"Dashboard: http://{web.address}:{web.port}/ (sign in with a token: `gridgate token create USER`)"
    )
    terminal.print_message(f"Flower:    http://{flower.address}:{flower.port}/ (user {user}, password {password})")


@click.command("up")
@click.option(
    "--dashboards/--no-dashboards",
    default=None,
    help="Start or stop the web server and Flower. By default they run if they did before.",
)
def up_command(dashboards: bool | None) -> None:
    """Start the embedded cluster in the background.

    It returns when the cluster is ready. With redis.url set, the other roles are started against that Redis.
    If another installation or version of gridgate started the cluster, its roles are replaced, and running commands
    continue.
    """
    settings = load_settings()
    if EmbeddedCluster(settings).up(dashboards=dashboards):
        cores = format_count(settings.node.cores, "core")
        terminal.print_message(f"The cluster in {settings.home} is up, with {cores}. `gridgate down` stops it.")
    else:
        terminal.print_message(
            f"The cluster in {settings.home} is already up. `gridgate reload` applies policy changes."
        )
    if os.environ.get("GRIDGATE_URL"):
        terminal.print_message("GRIDGATE_URL is set, so other commands go there.")
    if dashboards:
        _print_dashboard_urls(settings)


@click.command("down")
@click.option("--wait", is_flag=True, help="First wait for the running and runnable jobs.")
@click.option("--cancel", is_flag=True, help="First cancel the running jobs.")
def down_command(wait: bool, cancel: bool) -> None:
    """Stop the embedded cluster.

    It refuses while subjobs run. Queued jobs and results are kept for the next start.
    """
    if wait and cancel:
        raise click.UsageError("Give --wait or --cancel, not both.")
    settings = load_last_valid_settings()
    stopped = EmbeddedCluster(settings).down(wait=wait, cancel=cancel)
    terminal.print_message(f"The cluster in {settings.home} is {'down' if stopped else 'not running'}.")


@click.command("serve")
@click.argument("role", type=click.Choice(ROLES))
@click.option("--url", metavar="URL", help="The cluster's Redis. With a password, prefer GRIDGATE_REDIS_URL.")
@click.option("--name", help="The node's name.")
@click.option("--cores", type=POSITIVE_INT, metavar="N", help="The node's cores.")
def serve_command(role: str, url: str | None, name: str | None, cores: int | None) -> None:
    """Run one role in the foreground."""
    if role != "node" and (name or cores):
        raise click.UsageError("--name and --cores are for `serve node`.")
    if url and url.lower().startswith("http"):
        raise InvalidInput("--url takes the URL of Redis. The HTTP API is only for clients.")
    # Pass these in the environment, because any user can read a process's arguments.
    for setting, value in (("REDIS_URL", url), ("NODE_NAME", name), ("NODE_CORES", cores)):
        if value:
            os.environ[f"GRIDGATE_{setting}"] = str(value)
    exec_role(role, load_settings())
