"""Authenticates requests by a token in the Authorization header or, for the dashboard only, in a cookie."""

import hashlib
import hmac
from typing import Any

from anyio import to_thread
from litestar import Request
from litestar.connection import ASGIConnection
from litestar.di import NamedDependency
from litestar.exceptions import NotAuthorizedException
from litestar.handlers import BaseRouteHandler

from gridgate.errors import Forbidden
from gridgate.service.direct import DirectService

COOKIE_NAME = "gridgate"
AnyConnection = ASGIConnection[Any, Any, Any, Any]
AnyRequest = Request[Any, Any, Any]
CallerService = NamedDependency[DirectService]
"""The service that acts as the token's user, and so enforces that user's permissions."""


async def authenticate_connection(connection: AnyConnection, token: str) -> None:
    """Store the service of the token's user in `connection.state`, or raise a 401 error."""
    server_service: DirectService = connection.app.state.service
    service = await to_thread.run_sync(server_service.authenticate, token) if token else None
    if service is None:
        problem = "The token is unknown, or has been revoked." if token else "A token is required."
        raise NotAuthorizedException(f"{problem} An administrator creates one with `gridgate token create`.")
    connection.state.service = service
    connection.state.token = token


def _get_bearer_token(connection: AnyConnection) -> str:
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


async def require_bearer_token(connection: AnyConnection, _: BaseRouteHandler) -> None:
    """Guard the API. It ignores cookies, which rules out cross-site request forgery."""
    await authenticate_connection(connection, _get_bearer_token(connection))


async def require_login(connection: AnyConnection, _: BaseRouteHandler) -> None:
    await authenticate_connection(connection, _get_bearer_token(connection) or connection.cookies.get(COOKIE_NAME, ""))


def get_caller_service(request: AnyRequest) -> DirectService:
    service: DirectService = request.state.service
    return service


def compute_csrf_token(request: AnyRequest) -> str:
    """Return the secret that the dashboard's forms carry. It derives from the caller's token."""
    return hashlib.sha256(f"form {request.state.token}".encode()).hexdigest()


def check_same_origin(request: AnyRequest, csrf_token: str | None = None) -> None:
    """Raise Forbidden if another origin sent `request`, or if `csrf_token` is given and wrong."""
    is_allowed = request.headers.get("sec-fetch-site", "same-origin") in ("same-origin", "none")
    if is_allowed and csrf_token is not None:
        is_allowed = hmac.compare_digest(csrf_token.encode(), compute_csrf_token(request).encode())
    if not is_allowed:
        raise Forbidden("This request did not come from the dashboard's own page. Reload the page, and retry.")
