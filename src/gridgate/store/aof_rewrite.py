"""Makes a Redis server that has just started rewrite its append-only file (AOF), before the store writes to it.

With `aof-load-truncated yes`, a server that crashed while writing a transaction keeps the start of it in the file. The
next EXEC that is appended commits that part at the following start. No client can see whether this is the case, but a
rewrite directs all further writes to a new file and then replaces the old one.
"""

import logging
from contextlib import suppress
from typing import Any

import redis

log = logging.getLogger(__name__)


def _send_command(connection: Any, *arguments: str) -> Any:
    connection.send_command(*arguments, check_health=False)
    return connection.read_response()


def _may_hold_partial_transaction(connection: Any) -> bool:
    persistence = _send_command(connection, "INFO", "persistence").split()
    # While it loads, the server reports that the AOF is disabled.
    if b"loading:1" in persistence:
        raise redis.BusyLoadingError("Redis is loading the dataset in memory", status_code="LOADING")
    if b"aof_enabled:1" not in persistence or b"aof_rewrites:0" not in persistence:
        return False
    with suppress(redis.ResponseError):  # Hosted servers disable CONFIG.
        return b"no" not in _send_command(connection, "CONFIG", "GET", "aof-load-truncated")
    return True


def initialize_connection(connection: Any) -> None:
    """Do redis-py's handshake, and start a rewrite if one is due. After a restart, every connection is a new one."""
    connection.on_connect()
    try:
        if _may_hold_partial_transaction(connection):
            _send_command(connection, "BGREWRITEAOF")
    except redis.ResponseError as error:
        if str(error).startswith("BUSY"):
            raise
        if "already in progress" not in str(error):
            log.warning(
                "Cannot rewrite the append-only file. Allow BGREWRITEAOF, or set `aof-load-truncated no`: error=%r",
                str(error),
            )
