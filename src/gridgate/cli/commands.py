"""The top-level command group, which imports only the module of the command that is invoked."""

from collections.abc import Callable, Mapping
lazy from difflib import get_close_matches

import click

lazy from gridgate.cli import cluster_commands, job_commands, policy_commands, query_commands, run_commands, serving

_SHORT_HELP_WIDTH = 66

# Each key is a heading in `gridgate --help`. The lambdas defer the lazy imports until a command is looked up.
_SECTIONS: Mapping[str, Mapping[str, Callable[[], click.Command]]] = frozendict(
    {
        "Run jobs": {
            "run": lambda: run_commands.run_command,
            "submit": lambda: run_commands.submit_command,
            "wait": lambda: run_commands.wait_command,
            "rerun": lambda: run_commands.rerun_command,
            "recover": lambda: run_commands.recover_command,
        },
        "Query jobs": {
            "list": lambda: query_commands.list_command,
            "show": lambda: query_commands.show_command,
            "subjobs": lambda: query_commands.subjobs_command,
            "history": lambda: query_commands.history_command,
            "logs": lambda: query_commands.logs_command,
            "why": lambda: query_commands.why_command,
        },
        "Modify jobs": {
            "cancel": lambda: job_commands.cancel_command,
            "hold": lambda: job_commands.hold_command,
            "release": lambda: job_commands.release_command,
            "modify": lambda: job_commands.modify_command,
            "mark": lambda: job_commands.mark_command,
        },
        "Job files and policy": {
            "validate": lambda: policy_commands.validate_command,
            "filter": lambda: policy_commands.filter_command,
            "template": lambda: policy_commands.template_command,
            "reload": lambda: policy_commands.reload_command,
        },
        "Administer the cluster": {
            "status": lambda: cluster_commands.status_command,
            "nodes": lambda: cluster_commands.nodes_command,
            "drain": lambda: cluster_commands.drain_command,
            "resume": lambda: cluster_commands.resume_command,
            "token": lambda: cluster_commands.token_command,
        },
        "Start and stop": {
            "up": lambda: serving.up_command,
            "down": lambda: serving.down_command,
            "serve": lambda: serving.serve_command,
        },
    }
)
_LOADERS = frozendict({name: loader for loaders in _SECTIONS.values() for name, loader in loaders.items()})


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_LOADERS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in _LOADERS:
            matches = get_close_matches(cmd_name, _LOADERS, n=1)
            suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
            ctx.fail(f"No such command {cmd_name!r}.{suggestion}")
        return _LOADERS[cmd_name]()

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, loaders in _SECTIONS.items():
            rows = [(name, load().get_short_help_str(_SHORT_HELP_WIDTH)) for name, load in loaders.items()]
            with formatter.section(heading):
                formatter.write_dl(rows)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="gridgate")
def gridgate() -> None:
    """A batch job scheduler with site policy filters and crash recovery.

    \b
      gridgate run --sweep 1-10 -- 'echo frame {}'
      gridgate run job.xml

    JOB is an id, `last` or `key:K`. JOBS may also be a list such as 1,3,5-8.
    """
