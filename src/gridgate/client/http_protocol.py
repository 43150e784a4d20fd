"""What the HTTP client and server share: where a request's fields go, and how errors are encoded."""

from functools import cache
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import FieldInfo

from gridgate import errors
from gridgate.model.views import Receipt
from gridgate.service.declaration import Operation
from gridgate.service.validation import get_fields

SERVER_KEEP_ALIVE_SECONDS = 5
CLIENT_KEEP_ALIVE_SECONDS = 2
"""Shorter than the server's, so that the client never reuses a connection that the server is closing as idle."""

STATUS_BY_ERROR_TYPE: frozendict[type[errors.GridgateError], int] = frozendict(
    {
        errors.InvalidInput: 400,
        errors.Forbidden: 403,
        errors.NotFound: 404,
        errors.KeyConflict: 409,
        errors.Conflict: 409,
        errors.Refused: 422,
        errors.InternalError: 500,
        errors.Unavailable: 503,
    }
)


class Problem(Struct, omit_defaults=True):
    """The body of an error response."""

    error: str
    """The name of a class of `gridgate.errors`."""
    detail: str
    receipts: list[Receipt] = []
    """The jobs that a submission stored before it failed."""
    code: str | None = None
    """The `code` of an `Unavailable` error."""


class FieldLocations(NamedTuple):
    """An operation's fields, by their location in an HTTP request."""

    path: list[FieldInfo]
    query: list[FieldInfo]
    body_members: list[FieldInfo]
    """The members of a JSON object that is the body."""
    whole_body: FieldInfo | None


@cache
def locate_fields(operation: type[Operation[Any]]) -> FieldLocations:
    route = operation.route
    path, query, body_members, whole_body = [], [], [], None
    for field in get_fields(operation):
        if f"{{{field.encode_name}}}" in route.path:
            path.append(field)
        elif field.name == route.body_field:
            whole_body = field
        elif route.method == "POST" and route.body_field is None:
            body_members.append(field)
        else:
            query.append(field)
    return FieldLocations(path, query, body_members, whole_body)
