"""Classifies the errors of Redis that end without any change to gridgate or its settings."""

from typing import NamedTuple

import redis

from gridgate.errors import Unavailable


class Outage(NamedTuple):
    code: str
    description: str
    """Completes the sentence "Redis at ADDRESS ..."."""
    allows_reads: bool = False

    def build_error(self, address: str, detail: str = "") -> Unavailable:
        return Unavailable(f"Redis at {address} {self.description} ({self.code}). {detail}".rstrip(), code=self.code)


UNREACHABLE = Outage("redis-unreachable", "is unreachable")
"""Unlike after the other outages, which are refusals, the request may have been executed."""
OUT_OF_MEMORY = Outage(
    "redis-out-of-memory",
    "is out of memory, and takes no new work until maxmemory is raised or ended jobs expire",
    allows_reads=True,
)
_MAX_CLIENTS = Outage("redis-max-clients", "has reached maxclients, and accepts no further connection")
_TRY_AGAIN = Outage("redis-try-again", "is being reconfigured")

_OUTAGE_BY_REPLY_CODE = frozendict(
    LOADING=Outage("redis-loading", "is loading its data"),
    BUSY=Outage("redis-busy", "is busy with a script or a module's command"),
    MASTERDOWN=Outage("redis-primary-down", "is a replica that has lost its primary"),
    TRYAGAIN=_TRY_AGAIN,
    CLUSTERDOWN=_TRY_AGAIN,
    OOM=OUT_OF_MEMORY,
    MISCONF=Outage("redis-cannot-persist", "refuses writes because it cannot write to its disk", allows_reads=True),
    READONLY=Outage("redis-read-only", "refuses writes because it is a replica", allows_reads=True),
    NOREPLICAS=Outage(
        "redis-no-replicas",
        "refuses writes because it has fewer replicas than min-replicas-to-write",
        allows_reads=True,
    ),
)


def classify_error(error: redis.RedisError) -> Outage | None:
    """Return the outage that `error` shows, or None if a retry of the request would not help."""
    if error.status_code in _OUTAGE_BY_REPLY_CODE:
        return _OUTAGE_BY_REPLY_CODE[error.status_code]
    if isinstance(error, redis.exceptions.MaxClientsReachedError):
        return _MAX_CLIENTS
    is_connection_error = isinstance(error, redis.ConnectionError | redis.TimeoutError | redis.InvalidResponse)
    return UNREACHABLE if is_connection_error and not isinstance(error, redis.AuthenticationError) else None
