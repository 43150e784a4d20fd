"""The web server's application: the HTTP API, metrics and the dashboard."""

import logging
import os
from pathlib import Path

from litestar import Litestar, Response, Router, get
from litestar.datastructures import State
from litestar.di import Provide
from litestar.exceptions import HTTPException
from litestar.static_files import create_static_files_router

from gridgate.client.http_protocol import STATUS_BY_ERROR_TYPE, Problem
from gridgate.errors import GridgateError
from gridgate.model.limits import MAX_FILE_BYTES
from gridgate.service.direct import DirectService
from gridgate.service.job_watcher import JobWatcher
from gridgate.settings import Settings
from gridgate.web.api import create_api_router
from gridgate.web.authentication import AnyRequest, get_caller_service, require_bearer_token
from gridgate.web.dashboard import Dashboard, log_in
from gridgate.web.metrics import get_metrics
from gridgate.web.openapi import get_openapi_document
from gridgate.web.pages import render_page

log = logging.getLogger(__name__)

_MAX_FORM_BYTES = 4096
_ERROR_NAME_BY_STATUS = frozendict({401: "Forbidden", 404: "NotFound"})
_SECURITY_HEADERS = frozendict(
    {
        "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; form-action 'self'; base-uri 'none'",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
)


def _convert_error(error: Exception) -> tuple[int, Problem]:
    """Return the HTTP status and the response body for `error`."""
    if isinstance(error, GridgateError):
        problem = Problem(type(error).__name__, str(error), list(error.receipts), getattr(error, "code", None))
        return STATUS_BY_ERROR_TYPE.get(type(error), 400), problem
    if isinstance(error, HTTPException) and error.status_code < 500:
        # Litestar lists the invalid parameters of a dashboard page in `extra`.
        causes = [f"{item.get('key')}: {item.get('message')}." for item in error.extra or () if isinstance(item, dict)]
        detail = " ".join(["The request is invalid.", *causes]) if causes else error.detail
        return error.status_code, Problem(_ERROR_NAME_BY_STATUS.get(error.status_code, "InvalidInput"), detail)
    return 500, Problem("Unavailable", "The server failed. Its log has the cause.")


def _report_error(request: AnyRequest, error: Exception) -> tuple[int, Problem]:
    """Return the HTTP status and the response body for `error`, and log it if it is a server error."""
    status, problem = _convert_error(error)
    problem.detail = problem.detail.encode(errors="replace").decode()
    if status >= 500:
        # The route's template is logged in place of the path, which holds a token when one is revoked.
        log.error(
            "Request failed: method=%s route=%s status=%d error=%r",
            request.method,
            request.scope.get("path_template"),
            status,
            str(error),
            exc_info=None if isinstance(error, GridgateError) else error,
        )
    return status, problem


def _build_json_error_response(request: AnyRequest, error: Exception) -> Response[Problem]:
    status, problem = _report_error(request, error)
    headers = dict(_SECURITY_HEADERS)
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return Response(problem, status_code=status, media_type="application/json", headers=headers)


def _build_html_error_response(request: AnyRequest, error: Exception) -> Response[str]:
    status, problem = _report_error(request, error)
    response = render_page(request, "login" if status == 401 else "error", status, text=problem.detail)
    response.headers.update(_SECURITY_HEADERS)
    return response


@get("/healthz", sync_to_thread=True)
def check_health(state: State) -> dict[str, str]:
    """Succeed if Redis is reachable. A token lookup is the cheapest call to it."""
    state.service.authenticate("health")
    return {"status": "ok"}


def create_app(settings: Settings) -> Litestar:
    def log_start() -> None:
        log.info("Web server starting: address=%s port=%d pid=%d", settings.web.address, settings.web.port, os.getpid())

    def log_stop() -> None:
        log.info("Web server stopped: pid=%d", os.getpid())

    api = Router(
        "/", route_handlers=[create_api_router(), get_metrics, get_openapi_document], guards=[require_bearer_token]
    )
    pages = Router(
        "/",
        route_handlers=[Dashboard, log_in],
        exception_handlers={Exception: _build_html_error_response},
        request_max_body_size=_MAX_FORM_BYTES,
    )
    static_files = create_static_files_router("/static", [Path(__file__).with_name("static")])
    job_watcher = JobWatcher(settings)
    return Litestar(
        [api, pages, static_files, check_health],
        state=State({"service": DirectService(settings), "job_watcher": job_watcher}),
        dependencies={"service": Provide(get_caller_service, sync_to_thread=False)},
        exception_handlers={Exception: _build_json_error_response},
        response_headers=dict(_SECURITY_HEADERS),
        request_max_body_size=MAX_FILE_BYTES,
        lifespan=[job_watcher.receive_notifications()],
        on_startup=[log_start],
        on_shutdown=[log_stop],
        logging_config=None,
        openapi_config=None,
    )
