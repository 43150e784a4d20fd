"""Runs commands on Redis, with one connection for each thread and requests that are safe to repeat."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

import msgspec
import redis
from redis.client import PubSub
from redis.connection import AbstractConnection

from gridgate.errors import (
    Conflict,
    Forbidden,
    GridgateError,
    InternalError,
    InvalidInput,
    KeyConflict,
    NotFound,
    Unavailable,
)
from gridgate.store import outages, permissions
from gridgate.store.aof_rewrite import initialize_connection
from gridgate.store.commands.base import Command, EnqueueCommand, ReadCommand, get_signature
from gridgate.store.commands.cluster import MigrateData
from gridgate.store.library import Library, get_library
from gridgate.store.lua_schema import REPLY_TTL_SECONDS
from gridgate.store.names import Names
lazy from gridgate.store.quarantine import quarantine_damaged_records

log = logging.getLogger(__name__)

SOCKET_TIMEOUT = 4
CONNECT_TIMEOUT = 2
MIGRATION_STEP_RECORDS = 500
_PRODUCER_RETRY_SECONDS = 3
_PRODUCER_REFUSAL_RETRY_SECONDS = 10
"""Longer, because a server that refuses a request is running, but below the HTTP client's timeout."""
_MAX_LISTED_REQUESTS = 3
_RETRY_INTERVAL = 0.1
_MAX_REPEAT_SECONDS = REPLY_TTL_SECONDS / 2
_OLD_WORKER_TIMEOUT = 5
"""Longer than a control worker's lease, so that a worker that has just been killed does not prevent a migration."""


class _MigrationRequired(Exception):
    """Redis holds data of an earlier format."""


class _DamagedRecord(Exception):
    """A command stopped at a record that Lua cannot decode. It is safe to call again."""


_ERROR_TYPES: frozendict[str, type[Exception]] = frozendict(
    {
        "not-found": NotFound,
        "conflict": Conflict,
        "forbidden": Forbidden,
        "invalid": InvalidInput,
        "key-conflict": KeyConflict,
        "unavailable": Unavailable,
        "migration-required": _MigrationRequired,
        "damaged-record": _DamagedRecord,
    }
)


class _ErrorDetail(msgspec.Struct):
    code: str
    text: str


class _ErrorReply(msgspec.Struct):
    error: _ErrorDetail


_encode = msgspec.json.Encoder().encode


class _Session:
    """One thread's connection. Redis keeps the last reply for `caller_id`, and returns it for a repeated request."""

    def __init__(self, connection: AbstractConnection) -> None:
        self.connection = connection
        self.pid = os.getpid()
        self.caller_id = os.urandom(8).hex()
        self.request_number = 0


class Store:
    def __init__(
        self,
        url: str,
        prefix: str,
        *,
        retry_until: threading.Event | None = None,
        outage_hint: str = "",
        clock: Callable[[], float] | None = None,
        strict: bool = False,
    ) -> None:
        """Create a store, which connects on first use.

        With `retry_until`, as in workers, a request is retried through any outage until that event is set.
        `outage_hint` is appended to the error when Redis is unreachable.
        `clock` replaces Redis's clock, and `strict` checks Lua's record fields against the schema. Both are for tests.
        """
        try:
            self._pool = redis.ConnectionPool.from_url(
                url,
                protocol=2,
                driver_info=None,
                redis_connect_func=initialize_connection,
                socket_timeout=SOCKET_TIMEOUT,
                socket_connect_timeout=CONNECT_TIMEOUT,
                max_connections=2**31,
            )
        except ValueError as error:
            raise InvalidInput(f"The Redis URL is invalid: {error}") from None
        url_parts = urlsplit(url)
        self.address = url_parts.netloc.rpartition("@")[2] or url_parts.path
        self.parameters: dict[str, Any] = self._pool.connection_kwargs
        self.names = Names(prefix, int(self.parameters.get("db", 0)))
        self._retry_until = retry_until
        self._outage_hint = outage_hint
        self._clock = clock
        self._strict = strict
        self._thread_state = threading.local()
        self._outage_lock = threading.Lock()
        self._outage_started: float | None = None
        self._logged_outage_codes: set[str] = set()
        self._has_permissions = False

    @property
    def library(self) -> Library:
        return get_library(self.names, strict=self._strict)

    def create_pubsub(self) -> PubSub:
        return PubSub(self._pool)

    def execute[Reply](self, command: Command[Reply], blobs: Sequence[bytes] = ()) -> Reply:
        """Run `command` atomically and return its reply. `blobs` are the binary values that its Lua header lists."""
        return self.execute_with_blobs(command, blobs)[0]

    def execute_with_blobs[Reply](
        self, command: Command[Reply], blobs: Sequence[bytes] = ()
    ) -> tuple[Reply, list[bytes]]:
        """Like `execute`, and also return the binary values that follow the reply."""
        try:
            return self._execute_once(command, blobs)
        except InternalError as error:
            quarantine_damaged_records(self._execute_once)
            # Any other write may have had an effect, which a second call would repeat.
            if not isinstance(command, ReadCommand) and not isinstance(error.__cause__, _DamagedRecord):
                raise
        return self._execute_once(command, blobs)

    def _execute_once[Reply](self, command: Command[Reply], blobs: Sequence[bytes] = ()) -> tuple[Reply, list[bytes]]:
        signature = get_signature(type(command))
        try:
            reply_json, *reply_blobs = self._call_after_migration(command, blobs)
            return signature.decode_reply(reply_json), reply_blobs
        except (_DamagedRecord, msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InternalError(f"The store command {signature.name} met damaged data: {error}") from error

    def _call_after_migration(self, command: Command[Any], blobs: Sequence[bytes]) -> list[bytes]:
        try:
            return self._call_command(command, blobs)
        except _MigrationRequired:
            self._migrate_data()
            return self._call_command(command, blobs)

    def check_permissions(self, further_requests: Sequence[permissions.Request] = ()) -> None:
        """Raise Unavailable if the ACL denies a command of the store, or one of `further_requests`."""
        requests = [*permissions.list_store_requests(self.names), *further_requests]
        indexes = self._call_function(("FCALL", f"{self.library.name}_find_denied", 0, _encode(requests)))
        if denied := [" ".join(requests[int(index)][:2]) for index in indexes]:
            listed = ", ".join(denied[:_MAX_LISTED_REQUESTS]) + (" and more" if denied[_MAX_LISTED_REQUESTS:] else "")
            raise permissions.build_permission_error(self.address, self.names, listed)
        self._has_permissions = True

    def find_write_outage(self) -> Unavailable | None:
        """Return the error with which Redis refuses writes although it serves reads, or None if it accepts them.

        If it refuses reads too, raise that error without a retry.
        """
        connection, key = self._get_session().connection, f"{self.names.prefix}:probe"
        try:
            # Redis treats the second as a write that needs memory, but it changes nothing.
            for request in (("EXISTS", key), ("SETRANGE", key, 0, "")):
                connection.send_command(*request)  # type: ignore[no-untyped-call]
                connection.read_response()
        except redis.RedisError as error:
            outage = outages.classify_error(error)
            # A broken connection may only be stale. The next request finds out.
            if outage is None or outage is outages.UNREACHABLE:
                return None
            if outage.allows_reads:
                return outage.build_error(self.address)
            connection.disconnect()  # type: ignore[no-untyped-call]
            raise outage.build_error(self.address) from None
        return None

    def _call_command(self, command: Command[Any], blobs: Sequence[bytes]) -> list[bytes]:
        if not self._has_permissions and not isinstance(command, ReadCommand):
            self.check_permissions()
        session, name = self._get_session(), get_signature(type(command)).name
        session.request_number += 1
        now = f"{self._clock():.3f}" if self._clock else ""
        function = f"{self.library.name}_{command.entry_point}"
        request = ("FCALL", function, 0, name, session.caller_id, session.request_number, now, _encode(command), *blobs)
        try:
            reply = self._call_function(request)
        except InternalError as error:
            # In Lua, a missing right is an error like any other. It may have been revoked since the last check.
            self._has_permissions = False
            self.check_permissions()
            raise InternalError(f"The store command {name} failed: {error}") from None
        if reply[0].startswith(b'{"error":'):
            detail = msgspec.json.decode(reply[0], type=_ErrorReply).error
            raise _ERROR_TYPES[detail.code](detail.text)
        return reply

    def _call_function(self, request: Sequence[object]) -> list[bytes]:
        """Send an FCALL request, and load the library if the server lacks it."""
        must_load = False
        while True:
            try:
                if must_load:
                    self.send("FUNCTION", "LOAD", "REPLACE", self.library.build_source())
                reply: list[bytes] = self.send(*request)
                return reply
            except redis.ResponseError as error:
                # Redis gives this error no code of its own.
                if str(error) != "Function not found":
                    raise self._convert_error(error) from None
            must_load = True

    def _convert_error(self, error: redis.ResponseError) -> GridgateError:
        if isinstance(error, redis.exceptions.NoPermissionError):
            return permissions.build_permission_error(self.address, self.names, "FCALL or FUNCTION LOAD")
        if str(error).startswith("unknown command"):
            return Unavailable(f"Redis at {self.address} must be 7.0 or newer, with the commands FCALL and FUNCTION.")
        return InternalError(self.library.locate_error(str(error)))

    def _migrate_data(self) -> None:
        """Convert the data to this release's format. Any number of processes may do so at once, or after a crash."""
        log.info("Migrating the data in Redis to the current format: address=%s", self.address)
        started = time.monotonic()
        while not (reply := self.execute(MigrateData(MIGRATION_STEP_RECORDS))).done:
            if not reply.old_worker_alive:
                continue
            if time.monotonic() - started > _OLD_WORKER_TIMEOUT:
                raise Unavailable(
                    f"Redis at {self.address} is in use by a control worker of an earlier release. "
                    "Stop that worker, and this release migrates the data by itself."
                )
            time.sleep(_RETRY_INTERVAL)
        log.info("Migrated the data in Redis: seconds=%.1f", time.monotonic() - started)

    def send(self, *arguments: Any) -> Any:
        """Send a plain Redis command and return its reply, retrying during an outage."""
        connection = self._get_session().connection
        started, is_retry, may_have_run = time.monotonic(), False, False
        # By the wall clock, since the monotonic one stops while the host is suspended.
        first_sent: float | None = None
        while True:
            try:
                if is_retry:
                    self._check_reply_is_cached(first_sent)
                    connection.connect()  # type: ignore[no-untyped-call]
                first_sent = first_sent or time.time()
                connection.send_command(*arguments, check_health=False)  # type: ignore[no-untyped-call]
                reply = connection.read_response()
            except redis.AuthenticationError:
                raise Unavailable(f"Redis at {self.address} refuses the password. Check redis.url.") from None
            except redis.RedisError as error:
                outage = outages.classify_error(error)
                if outage is None:
                    raise
                if outage is outages.OUT_OF_MEMORY and not self._waits_for_memory(arguments):
                    raise outage.build_error(self.address, "Nothing was stored.") from None
                connection.disconnect()  # type: ignore[no-untyped-call]
                may_have_run = may_have_run or outage is outages.UNREACHABLE
                first_sent = first_sent if may_have_run else None
                # The first failure may be only a stale connection, so the first retry is immediate.
                if is_retry:
                    self._wait_before_retry(outage, error, started)
                is_retry = True
            else:
                if self._outage_started is not None:
                    self._log_outage_end()
                return reply

    def _waits_for_memory(self, request: Sequence[object]) -> bool:
        """A worker waits, except with new work, which could occupy the threads that must free the memory."""
        adds_work = request[:2] == ("FCALL", f"{self.library.name}_{EnqueueCommand.entry_point}")
        return self._retry_until is not None and not adds_work

    def _check_reply_is_cached(self, first_sent: float | None) -> None:
        """Raise Unavailable if Redis may have expired the reply that makes a repeated request harmless."""
        if first_sent is not None and (elapsed := time.time() - first_sent) > _MAX_REPEAT_SECONDS:
            raise Unavailable(
                f"Redis at {self.address} was unreachable for {elapsed:.0f} s (limit {_MAX_REPEAT_SECONDS:.0f} s), "
                "so the outcome of the request is unknown.",
                code=outages.UNREACHABLE.code,
            )

    def _wait_before_retry(self, outage: outages.Outage, error: Exception, request_started: float) -> None:
        """Sleep for one retry interval, or raise Unavailable if the request is not to be retried."""
        is_unreachable = outage is outages.UNREACHABLE
        detail = f"{str(error).rstrip('.')}. {self._outage_hint}" if is_unreachable else ""
        if self._retry_until is None:
            timeout = _PRODUCER_RETRY_SECONDS if is_unreachable else _PRODUCER_REFUSAL_RETRY_SECONDS
            if time.monotonic() - request_started > timeout:
                raise outage.build_error(self.address, detail) from None
            time.sleep(_RETRY_INTERVAL)
            return
        with self._outage_lock:
            self._outage_started = self._outage_started or request_started
            if outage.code not in self._logged_outage_codes:
                self._logged_outage_codes.add(outage.code)
                log.warning(
                    "Redis is unavailable, retrying: address=%s code=%s error=%r", self.address, outage.code, str(error)
                )
        if self._retry_until.wait(_RETRY_INTERVAL):
            raise outage.build_error(self.address, detail) from None

    def _log_outage_end(self) -> None:
        with self._outage_lock:
            started, self._outage_started = self._outage_started, None
            self._logged_outage_codes.clear()
        if started is not None:
            log.info("Reconnected to Redis: address=%s outage_seconds=%.1f", self.address, time.monotonic() - started)

    def _get_session(self) -> _Session:
        session: _Session | None = getattr(self._thread_state, "session", None)
        if session is None or session.pid != os.getpid():
            session = self._thread_state.session = _Session(self._pool.connection_class(**self.parameters))
        return session
