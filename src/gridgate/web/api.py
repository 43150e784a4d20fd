"""The routes under /api: one for each declared operation, and the submission of a job file."""

from typing import Any

import msgspec
from anyio import CapacityLimiter, to_thread
from litestar import Response, Router, post, route
from litestar.handlers import HTTPRouteHandler

from gridgate.errors import InvalidInput
from gridgate.formats.job_xml import read_job_with_notes
from gridgate.model.codec import decode_job, encode
from gridgate.model.job import Job
from gridgate.service.declaration import Operation
from gridgate.service.interface import Service
from gridgate.service.job_watcher import JobWatcher
from gridgate.service.operations import WatchJobs, list_operations
from gridgate.web.authentication import AnyRequest, CallerService
from gridgate.web.request_decoding import decode_request, get_body_type

_ADMISSION_TIMEOUT = 2
_MAX_NOTES_HEADER_LENGTH = 4000
# Blocking requests have their own thread pool, so that they cannot starve the others. Each thread takes two
# Redis connections.
_BLOCKING_THREADS = CapacityLimiter(32)


def _get_job_watcher(request: AnyRequest) -> JobWatcher:
    job_watcher: JobWatcher = request.app.state.job_watcher
    return job_watcher


def _create_route_handler(operation: type[Operation[Any]]) -> HTTPRouteHandler:
    declared = operation.route
    has_body = get_body_type(operation) is not None

    def execute_request(service: Service, request: AnyRequest, body: bytes) -> bytes:
        reply = service.call(decode_request(operation, request, body, service))
        return b"" if reply is None else encode(reply)

    async def handle_request(service: CallerService, request: AnyRequest) -> Response[bytes]:
        body = await request.body() if has_body else b""
        if operation is WatchJobs:
            watch_request = await to_thread.run_sync(decode_request, operation, request, body, service)
            assert isinstance(watch_request, WatchJobs)
            content = encode(await _get_job_watcher(request).watch_jobs(service, watch_request))
        else:
            limiter = _BLOCKING_THREADS if declared.blocking else None
            content = await to_thread.run_sync(execute_request, service, request, body, limiter=limiter)
        return Response(content, status_code=declared.status, media_type="application/json")

    paths = [path.replace("}", ":str}") for path in (declared.path, declared.alias) if path]
    return route(paths, http_method=declared.method, status_code=200)(handle_request)


def _parse_job_file(body: bytes) -> tuple[Job, list[str]]:
    """Return the job and the parser's notes. The first byte tells JSON from XML: curl's content type does not."""
    if not body.lstrip().startswith((b"{", b"[")):
        return read_job_with_notes(body)
    try:
        return decode_job(body), []
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidInput(f"The JSON is not a job: {error}.") from None


def _store_job_file(service: Service, body: bytes, key: str | None) -> tuple[int, list[str]]:
    """Return the job's id and the parser's notes."""
    job, notes = _parse_job_file(body)
    return service.submit([job], [key])[0].id, notes


@post("/jobs")
async def submit_job_file(service: CallerService, request: AnyRequest) -> Response[bytes]:
    """Combine SubmitJobs and WatchJobs, for clients such as curl."""
    body, key = await request.body(), request.headers.get("Idempotency-Key")
    job_id, notes = await to_thread.run_sync(_store_job_file, service, body, key)
    headers = {"Location": f"/api/jobs/{job_id}"}
    if notes:
        headers["Gridgate-Notes"] = ascii(" ".join(notes))[1:-1][:_MAX_NOTES_HEADER_LENGTH]
    (view,) = await _get_job_watcher(request).watch_jobs(service, WatchJobs([job_id], "admitted", _ADMISSION_TIMEOUT))
    return Response(encode(view), status_code=201, media_type="application/json", headers=headers)


def create_api_router() -> Router:
    return Router("/api", route_handlers=[submit_job_file, *map(_create_route_handler, list_operations())])
