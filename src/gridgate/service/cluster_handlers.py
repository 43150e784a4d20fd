"""The handlers of the operations on nodes, policy and tokens. Their requests are already validated and authorized."""

import hashlib
import logging
import os
import re
import time
from datetime import UTC, datetime

from gridgate.errors import Conflict, NotFound
from gridgate.model import views
from gridgate.service import operations
from gridgate.service.dispatcher import RequestContext, handles
from gridgate.service.validation import build_argument_error
from gridgate.store.commands import cluster as cluster_commands
from gridgate.store.commands.jobs import RecoverJob
from gridgate.store.connection import Store
from gridgate.store.schema.cluster import TokenRecord
lazy from gridgate.service import cluster_views, policy_files
lazy from gridgate.store.commands import nodes as node_commands

log = logging.getLogger(__name__)

_RECONCILE_TIMEOUT = 60
_RECONCILE_POLL_INTERVAL = 0.2
_TOKEN_ID_LENGTH = 12
_ACCOUNT_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}"


@handles(operations.GetCaller)
def get_caller(context: RequestContext, _: operations.GetCaller) -> views.Caller:
    return context.caller


@handles(operations.GetStatus)
def get_status(context: RequestContext, _: operations.GetStatus) -> views.Status:
    return cluster_views.read_status(context.store)


@handles(operations.ListNodes)
def list_nodes(context: RequestContext, _: operations.ListNodes) -> list[views.NodeView]:
    return cluster_views.list_nodes(context.store)


@handles(operations.GetUsage)
def get_usage(context: RequestContext, _: operations.GetUsage) -> list[views.UsageSample]:
    return [
        views.UsageSample(datetime.fromtimestamp(timestamp, UTC), busy_cores, total_cores)
        for timestamp, busy_cores, total_cores in context.store.execute(cluster_commands.GetUsage()).samples
    ]


def _read_node_view(store: Store, node: str) -> views.NodeView:
    return next(view for view in cluster_views.list_nodes(store) if view.name == node)


@handles(operations.DrainNode)
def drain_node(context: RequestContext, request: operations.DrainNode) -> views.NodeView:
    context.store.execute(node_commands.DrainNode(request.node, context.caller.name))
    return _read_node_view(context.store, request.node)


@handles(operations.ResumeNode)
def resume_node(context: RequestContext, request: operations.ResumeNode) -> views.NodeView:
    context.store.execute(node_commands.ResumeNode(request.node))
    return _read_node_view(context.store, request.node)


def _replay_status_files(store: Store) -> int:
    """Wait until each node that has status files newer than Redis has replayed them, and return their count."""
    deadline = time.monotonic() + _RECONCILE_TIMEOUT
    pending_nodes = store.execute(node_commands.RequestReplay()).names
    node_count = len(pending_nodes)
    while pending_nodes:
        if time.monotonic() > deadline:
            raise Conflict(
                f"{', '.join(pending_nodes)} is still replaying its status files after {_RECONCILE_TIMEOUT} s. "
                "See `gridgate status`."
            )
        time.sleep(_RECONCILE_POLL_INTERVAL)
        pending_nodes = store.execute(node_commands.RequestReplay()).names
    return node_count


@handles(operations.ReconcileNodes)
def reconcile_nodes(context: RequestContext, _: operations.ReconcileNodes) -> operations.Count:
    return operations.Count(_replay_status_files(context.store))


@handles(operations.RecoverJob)
def recover_job(context: RequestContext, request: operations.RecoverJob) -> operations.Count:
    _replay_status_files(context.store)
    return operations.Count(context.store.execute(RecoverJob(request.job_id, context.caller.name)).cleared_count)


@handles(operations.ListFilters)
def list_filters(context: RequestContext, _: operations.ListFilters) -> list[views.FilterView]:
    return cluster_views.list_filters(context.store)


def _read_templates(store: Store) -> list[views.TemplateView]:
    return store.execute(cluster_commands.GetPolicySummary()).templates


@handles(operations.ListTemplates)
def list_templates(context: RequestContext, _: operations.ListTemplates) -> list[views.TemplateView]:
    return _read_templates(context.store)


@handles(operations.ImportTemplate)
def import_template(context: RequestContext, request: operations.ImportTemplate) -> views.TemplateView:
    name = policy_files.import_template(context.store, context.settings, request.xml, request.name)
    return next(template for template in _read_templates(context.store) if template.name.lower() == name.lower())


@handles(operations.ReloadPolicy)
def reload_policy(context: RequestContext, _: operations.ReloadPolicy) -> operations.Digest:
    return operations.Digest(policy_files.reload_policy(context.store, context.settings.home))


def _hash_token(token: str) -> str:
    """A token has 256 random bits, so it needs no slow hash."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _read_tokens(context: RequestContext, token_hash: str | None = None) -> list[TokenRecord]:
    return context.restore_guard.execute_when_confirmed(cluster_commands.ListTokens(token_hash)).tokens


def find_token_user(context: RequestContext, token: str) -> views.Caller | None:
    records = _read_tokens(context, _hash_token(token))
    return views.Caller(records[0].user, records[0].admin) if records else None


@handles(operations.CreateToken)
def create_token(context: RequestContext, request: operations.CreateToken) -> operations.Secret:
    if not re.fullmatch(_ACCOUNT_PATTERN, request.user):
        raise build_argument_error("user", request.user, "an account name has 1 to 64 letters, digits and _ . @ -")
    token = f"gg_{os.urandom(32).hex()}"
    record = TokenRecord(_hash_token(token), request.user, request.admin, time.time())
    context.store.execute(cluster_commands.AddToken(record))
    log.info(
        "Token created: token_id=%s user=%r admin=%s caller=%r",
        record.hash[:_TOKEN_ID_LENGTH],
        record.user,
        record.admin,
        context.caller.name,
    )
    return operations.Secret(token)


@handles(operations.ListTokens)
def list_tokens(context: RequestContext, _: operations.ListTokens) -> list[views.TokenView]:
    records = sorted(_read_tokens(context), key=lambda record: record.created)
    return [
        views.TokenView(
            record.hash[:_TOKEN_ID_LENGTH], record.user, record.admin, datetime.fromtimestamp(record.created, UTC)
        )
        for record in records
    ]


@handles(operations.RevokeToken)
def revoke_token(context: RequestContext, request: operations.RevokeToken) -> None:
    token_hash = _hash_token(request.token_id)
    for record in _read_tokens(context):
        token_id = record.hash[:_TOKEN_ID_LENGTH]
        if request.token_id == token_id or token_hash == record.hash:
            context.restore_guard.revoke_token(record.hash)
            log.info("Token revoked: token_id=%s user=%r caller=%r", token_id, record.user, context.caller.name)
            return
    # The argument may be a whole token, so the message shows only as much as an id has.
    prefix = request.token_id[:_TOKEN_ID_LENGTH]
    raise NotFound(f"There is no such token: token_id={prefix!r}. `gridgate token list` shows the ids.")
