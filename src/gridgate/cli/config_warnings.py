"""Warnings about configuration in a control host's home directory that is invalid or not yet applied."""

from collections.abc import Iterator

from gridgate.cli import terminal
from gridgate.errors import InvalidInput
from gridgate.host_resources import count_usable_cores
lazy from gridgate.client.client import Client
lazy from gridgate.policy.policy import load_policy
lazy from gridgate.policy.process_manager import FilterProcessManager
lazy from gridgate.settings import PartialSettings, Settings


def _find_policy_warnings(settings: Settings, active_digest: str | None) -> Iterator[str]:
    try:
        policy = load_policy(settings)
    except InvalidInput as error:
        yield f"The policy in {settings.home} is invalid. {error}"
        return
    if active_digest not in (None, policy.digest):
        yield (
            f"The filters, templates or access rules in {settings.home} differ from the active policy. "
            "Apply them with `gridgate reload`."
        )
    process_manager = FilterProcessManager(settings.home, settings.scheduler.backfill)
    for name, definition in policy.filters.items():
        for argv in (definition.program, definition.revert, definition.release):
            if argv and not process_manager.is_executable(argv[0]):
                yield f"Filter {name} needs {argv[0]}, which is missing or not executable."


def _find_node_warnings(client: Client) -> Iterator[str]:
    expected = client.settings.node
    # The default core count depends on CPU affinity and cgroup, so this process's default may differ from the node's.
    has_default_cores = expected.cores == count_usable_cores()
    for node in client.service.nodes():
        size_differs = node.gpus != expected.gpus or (node.cores != expected.cores and not has_default_cores)
        if node.name == expected.name and size_differs:
            yield "The node's size differs from its settings, which apply after `gridgate down` and `gridgate up`."


def print_config_warnings(client: Client, active_digest: str | None) -> None:
    """Compare the local configuration with the running cluster, whose active policy has `active_digest`."""
    if isinstance(client.settings, PartialSettings):
        return  # `connect_client` has printed the error.
    warnings: list[str] = []
    # A home directory with neither an embedded cluster nor filters belongs to a client host, which has no policy.
    if client.embedded or client.settings.filter:
        warnings += _find_policy_warnings(client.settings, active_digest)
    if client.embedded:
        warnings += _find_node_warnings(client)
    for warning in warnings:
        terminal.print_note(warning)
