"""Celery's `worker` and `beat` commands: python -m gridgate.tasks.celery_compat.cli -A APP worker|beat [OPTIONS]

The `celery` command imports all its subcommands and plugins, including Flower, which costs 15 MB in each process.
"""

import click
from celery.app.utils import find_app
from celery.bin.base import CLIContext
from celery.bin.beat import beat
from celery.bin.worker import worker


@click.group(commands=[worker, beat])
@click.option("-A", "app_name", required=True)
@click.pass_context
def main(context: click.Context, app_name: str) -> None:
    # `quiet` omits Celery's banner, which is not in the log format.
    context.obj = CLIContext(app=find_app(app_name), no_color=False, workdir=None, quiet=True)


if __name__ == "__main__":
    main()
