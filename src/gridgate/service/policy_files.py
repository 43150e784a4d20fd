"""Activates the filters and templates of a home directory, and keeps a copy of the active policy there."""

from pathlib import Path

import msgspec

from gridgate.errors import Conflict
from gridgate.files import create_private_directory, path_exists, write_file_atomically
from gridgate.formats.template_xml import read_template, write_template
from gridgate.model.views import TemplateView
from gridgate.policy.engine import verify_policy
from gridgate.policy.policy import Policy, find_template_files, load_policy
from gridgate.settings import Settings, load_settings, save_valid_settings
from gridgate.store.commands.cluster import ActivePolicy, GetPolicy, SetPolicy
from gridgate.store.connection import Store
from gridgate.store.durability import check_server
from gridgate.store.schema.cluster import ClusterConfig, FilterSummary, PolicySummary


def _get_saved_policy_path(settings: Settings) -> Path:
    return settings.home / "run" / "policy.json"


def _write_file(path: Path, content: bytes) -> None:
    create_private_directory(path.parent)
    write_file_atomically(path, content)


def load_saved_policy(settings: Settings, digest: str | None) -> Policy | None:
    """Return the saved policy if it has `digest`. A restart uses it, and ignores edits that were never reloaded."""
    try:
        policy = msgspec.json.decode(_get_saved_policy_path(settings).read_bytes(), type=Policy)
    except FileNotFoundError, PermissionError, msgspec.DecodeError:
        return None
    return policy if policy.digest == digest else None


def _summarize_policy(policy: Policy) -> PolicySummary:
    used_by: dict[str, list[str]] = {name: [] for name in policy.filters}
    chains = [("cluster", policy.chains.submission, policy.chains.activation)]
    for template in policy.templates.values():
        chains.append((f"template {template.name}", template.submission_filters, template.activation_filters))
    for scope, submission, activation in chains:
        for stage, chain in (("submission", submission), ("activation", activation)):
            for name in chain:
                used_by[name].append(f"{scope} {stage}")
    templates = [
        TemplateView(
            name=template.name,
            description=template.description,
            submission_filters=list(template.submission_filters),
            activation_filters=list(template.activation_filters),
            xml=write_template(template).decode("utf-8-sig"),
        )
        for template in policy.templates.values()
    ]
    filters = [
        FilterSummary(name, bool(definition.python), definition.enforce, used_by[name])
        for name, definition in policy.filters.items()
    ]
    return PolicySummary(templates, filters)


def activate_policy(
    store: Store, settings: Settings, policy: Policy, *, keep_other_policy: bool = False
) -> ActivePolicy:
    """Make `policy` active, unless `keep_other_policy` is set and another one is. Return the active policy."""
    command = SetPolicy(
        digest=policy.digest,
        config_json=msgspec.json.encode(ClusterConfig.from_settings(settings)).decode(),
        summary_json=msgspec.json.encode(_summarize_policy(policy)).decode(),
        activation_chains={name: ",".join(policy.get_activation_chain(name)) for name in policy.templates},
        keep_other_policy=keep_other_policy,
    )
    active_policy = store.execute(command)
    if active_policy.digest == policy.digest:
        _write_file(_get_saved_policy_path(settings), msgspec.json.encode(policy))
    return active_policy


def _check_is_control_host(store: Store, settings: Settings) -> None:
    """A reload from a producer's empty home directory would deactivate all the site's filters."""
    active_policy = store.execute(GetPolicy())
    has_policy = _get_saved_policy_path(settings).exists() or any(
        (settings.home / name).exists() for name in ("templates", "filters")
    )
    if active_policy.digest and not (has_policy or settings.embedded or settings.filter):
        raise Conflict(f"{settings.home} holds no filters or templates. Run this on the control host.")


def reload_policy(store: Store, home: Path) -> str:
    """Load, verify and activate the policy in `home`, and return its digest."""
    settings = load_settings(home)
    policy = load_policy(settings)
    verify_policy(policy, settings)
    check_server(store, settings.redis.allow_volatile)
    _check_is_control_host(store, settings)
    activate_policy(store, settings, policy)
    save_valid_settings(home)
    return policy.digest


def import_template(store: Store, settings: Settings, xml: bytes, name: str | None) -> str:
    """Write a template, reload the policy, and return the template's name. A failed reload restores the file."""
    template = read_template(xml, name)
    _check_is_control_host(store, settings)
    existing_files = find_template_files(settings.home).get(template.name.lower())
    path = existing_files[0] if existing_files else settings.home / "templates" / f"{template.name}.xml"
    if not existing_files and path_exists(path):
        raise Conflict(f"{path} holds a template of another name. Rename that file first.")
    previous_content = path.read_bytes() if path_exists(path) else None
    _write_file(path, write_template(template))
    try:
        reload_policy(store, settings.home)
    except BaseException:
        if previous_content is None:
            path.unlink()
        else:
            _write_file(path, previous_content)
        raise
    return template.name
