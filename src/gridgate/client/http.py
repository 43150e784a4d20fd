"""The transport that sends requests to the HTTP API.

It uses `httpx.HTTPTransport` without `httpx.Client`, so that the token goes to the given URL only. The client class
would take proxies from the environment, replace the token with a URL's credentials, keep cookies, and log each URL,
which holds a token when one is revoked. Redirects are not followed, and .netrc is not read.
"""

import os
import ssl
import sys
import threading
from typing import Any, cast
from urllib.parse import quote, urlencode, urlsplit

import msgspec

from gridgate.client.http_protocol import CLIENT_KEEP_ALIVE_SECONDS, STATUS_BY_ERROR_TYPE, Problem, locate_fields
from gridgate.errors import Forbidden, GridgateError, InvalidInput, Unavailable
from gridgate.model.codec import decode_extra, encode
from gridgate.model.limits import MAX_FILE_BYTES
from gridgate.model.views import Receipt
from gridgate.service.declaration import Operation
from gridgate.service.interface import Service
from gridgate.service.operations import MAX_PAGE_SIZE, SubmitJobs

# httpx imports its optional command-line client if rich and click are installed, which doubles its import time.
# A None entry makes that import fail, as it does without them.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
import httpx  # noqa: E402

if sys.modules["httpx._main"] is None:
    del sys.modules["httpx._main"]

_CONNECT_TIMEOUT = 3
_ERROR_TYPE_BY_NAME = frozendict({error_type.__name__: error_type for error_type in STATUS_BY_ERROR_TYPE})
_DISCONNECT_ERRORS = (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError)
_CONNECT_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout, UnicodeError)


class _Connection:
    """One thread's keep-alive connection. httpx reopens it if the server has closed it."""

    def __init__(self, ssl_context: ssl.SSLContext) -> None:
        self.pid = os.getpid()
        limits = httpx.Limits(keepalive_expiry=CLIENT_KEEP_ALIVE_SECONDS)
        self.transport = httpx.HTTPTransport(verify=ssl_context, trust_env=False, limits=limits)

    def send(self, request: httpx.Request) -> httpx.Response:
        response = self.transport.handle_request(request)
        try:
            response.read()
        finally:
            response.close()
        return response

    def __del__(self) -> None:
        # After a fork, a thread that no longer exists may hold the transport's lock.
        if self.pid == os.getpid():
            self.transport.close()


def _encode_target(request: Operation[Any]) -> str:
    """Return the path and query string of `request`."""
    locations = locate_fields(type(request))
    path = request.route.path.format_map(
        {field.encode_name: quote(str(getattr(request, field.name)), safe="") for field in locations.path}
    )
    parameters = {field.encode_name: getattr(request, field.name) for field in locations.query}
    query = urlencode({name: value for name, value in parameters.items() if value is not None}, doseq=True)
    return f"{path}?{query}" if query else path


def _encode_body(request: Operation[Any]) -> bytes | None:
    locations = locate_fields(type(request))
    if locations.whole_body:
        value = getattr(request, locations.whole_body.name)
        return value if isinstance(value, bytes) else encode(value)
    if locations.body_members:
        return encode({field.encode_name: getattr(request, field.name) for field in locations.body_members})
    return None


class HttpService(Service):
    """Safe to share between threads, and to use after a fork. It repeats no request that changes anything."""

    def __init__(self, url: str, token: str) -> None:
        try:
            parts = urlsplit(url)
            if not parts.hostname or parts.port == 0:
                raise ValueError("it names no server")
            self._address = parts.netloc.rpartition("@")[2]
            self._base_url = str(httpx.URL(f"{parts.scheme}://{self._address}{parts.path.rstrip('/')}/"))
        except (ValueError, httpx.InvalidURL) as error:
            raise InvalidInput(f"The url of the HTTP API is invalid: {error}.") from None
        self._token = token.strip()
        if not (self._token and self._token.isascii() and self._token.isprintable()):
            raise Forbidden("The HTTP API needs a token. Set GRIDGATE_TOKEN to one from `gridgate token create`.")
        # The default context trusts the system's CAs, SSL_CERT_FILE and SSL_CERT_DIR; httpx's own trusts certifi's.
        # Loading them takes tens of milliseconds, which plain HTTP saves.
        is_https = parts.scheme == "https"
        self._ssl_context = ssl.create_default_context() if is_https else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._thread_state = threading.local()

    def __reduce__(self) -> tuple[type[HttpService], tuple[str, str]]:
        return type(self), (self._base_url, self._token)

    def _execute[Reply](self, request: Operation[Reply]) -> Reply:
        if isinstance(request, SubmitJobs):
            return cast("Reply", self._submit_in_batches(request))
        return self._send(request, _encode_body(request))

    def _submit_in_batches(self, request: SubmitJobs) -> list[Receipt]:
        keys, batch_size = request.get_keys(), MAX_PAGE_SIZE
        receipts: list[Receipt] = []
        while len(receipts) < len(request.jobs):
            window = slice(len(receipts), len(receipts) + batch_size)
            batch = SubmitJobs(request.jobs[window], keys[window])
            body = _encode_body(batch)
            if body and len(body) > MAX_FILE_BYTES and len(batch.jobs) > 1:
                batch_size = len(batch.jobs) // 2
                continue
            try:
                receipts += self._send(batch, body)
            except GridgateError as error:
                error.receipts = [*receipts, *error.receipts]
                raise
        return receipts

    def _get_connection(self) -> _Connection:
        connection: _Connection | None = getattr(self._thread_state, "connection", None)
        if connection is None or connection.pid != os.getpid():
            connection = self._thread_state.connection = _Connection(self._ssl_context)
        return connection

    def _send[Reply](self, request: Operation[Reply], body: bytes | None) -> Reply:
        route = request.route
        http_request = httpx.Request(
            route.method,
            f"{self._base_url}api{_encode_target(request)}",
            headers={"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"},
            content=body,
            extensions={"timeout": httpx.Timeout(route.timeout, connect=_CONNECT_TIMEOUT).as_dict()},
        )
        is_repeatable = route.method == "GET" or route.read_only
        connection = self._get_connection()
        try:
            try:
                response = connection.send(http_request)
            except _DISCONNECT_ERRORS:
                # The server, or a proxy, may have closed the connection while the request was in transit.
                if not is_repeatable:
                    raise
                response = connection.send(http_request)
        except (httpx.RequestError, UnicodeError) as error:
            message = f"Cannot reach the HTTP API at {self._address}: {str(error).rstrip('.')}."
            if not is_repeatable and not isinstance(error, _CONNECT_ERRORS):
                message += " The request may have taken effect."
            raise Unavailable(message) from None
        return cast("Reply", self._decode_response(response, request.get_reply_type()))

    def _decode_response(self, response: httpx.Response, reply_type: Any) -> object:
        try:
            if response.is_success:
                return msgspec.json.decode(response.content or b"null", type=reply_type, dec_hook=decode_extra)
            problem = msgspec.json.decode(response.content, type=Problem)
        except msgspec.DecodeError, UnicodeDecodeError:
            status = f"{response.status_code} {response.reason_phrase}"
            raise Unavailable(f"{self._address} responded {status}, and not as gridgate's HTTP API does.") from None
        error = _ERROR_TYPE_BY_NAME.get(problem.error, Unavailable)(problem.detail)
        error.receipts = problem.receipts
        if isinstance(error, Unavailable):
            error.code = problem.code
        raise error
