"""Authorizes a validated request, and calls the handler that is registered for its operation."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from gridgate.errors import Forbidden
from gridgate.model.views import Caller
from gridgate.service.declaration import Operation, Permission
from gridgate.service.operations import JobOperation
from gridgate.settings import Settings
from gridgate.store.connection import Store
from gridgate.store.job_reads import read_record
from gridgate.store.restore_guard import RestoreGuard
from gridgate.store.schema.jobs import JobRecord


class RequestContext(Struct, frozen=True):
    store: Store
    settings: Settings
    caller: Caller

    @property
    def restore_guard(self) -> RestoreGuard:
        return RestoreGuard(self.store, self.settings.home)


type Handler[Reply] = Callable[[RequestContext, Any], Reply]

_handlers: dict[type[Operation[Any]], Handler[Any]] = {}


def handles[Reply](operation: type[Operation[Reply]]) -> Callable[[Handler[Reply]], Handler[Reply]]:
    """Register the decorated function as the handler of `operation`. mypy checks its reply type."""

    def register(handler: Handler[Reply]) -> Handler[Reply]:
        _handlers[operation] = handler
        return handler

    return register


def find_ownership_error(caller: Caller, job: JobRecord, permission: Permission) -> Forbidden | None:
    if caller.admin or job.owner == caller.name:
        return None
    return Forbidden(
        f"Job {job.id} belongs to {job.owner}. Only its owner or an administrator may {permission.action}."
    )


def _authorize(context: RequestContext, request: Operation[Any]) -> None:
    permission = request.permission
    if context.caller.admin or permission.role == "user":
        return
    if permission.role == "admin" or not isinstance(request, JobOperation):
        raise Forbidden(f"Only an administrator may {permission.action}.")
    if error := find_ownership_error(context.caller, read_record(context.store, request.job_id), permission):
        raise error


def dispatch_request[Reply](context: RequestContext, request: Operation[Reply]) -> Reply:
    _authorize(context, request)
    handler: Handler[Reply] = _handlers[type(request)]
    return handler(context, request)
