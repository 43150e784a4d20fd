"""Refuses a Redis server on which a worker cannot run, or which could lose writes that it has acknowledged."""

from contextlib import suppress

import redis

from gridgate.errors import InvalidInput
from gridgate.store.connection import Store
from gridgate.store.permissions import list_broker_requests

_REQUIRED_CONFIG = frozendict({"appendonly": "yes", "appendfsync": "always", "no-appendfsync-on-rewrite": "no"})


def _is_rewrite_refused(store: Store, info: dict[str, str]) -> bool:
    """Return whether the server refuses the BGREWRITEAOF that aof_rewrite.py sends after each start."""
    if info.get("aof_rewrites") != "0":
        return False
    try:
        store.send("BGREWRITEAOF")
    except redis.ResponseError as error:
        return "already in progress" not in str(error)
    return False


def check_server(store: Store, allow_volatile: bool) -> None:
    """Raise InvalidInput if the server is unsupported or, unless `allow_volatile`, is not configured for durability.

    Raise Unavailable if its ACL denies a right that a worker needs.
    """
    store.check_permissions(list_broker_requests(store.names))
    info = dict(line.split(":", 1) for line in store.send("INFO").decode().splitlines() if ":" in line)
    if int(info["redis_version"].split(".")[0]) < 7 or info.get("cluster_enabled") == "1":
        raise InvalidInput(f"Redis at {store.address} must be version 7.0 or newer, and not a Redis Cluster.")
    if allow_volatile:
        return

    config = {"appendonly": "yes" if info.get("aof_enabled") == "1" else "no"}
    # Hosted servers disable CONFIG, in which case only INFO is checked.
    with suppress(redis.ResponseError):
        reply = [text.decode() for text in store.send("CONFIG", "GET", *_REQUIRED_CONFIG, "aof-load-truncated")]
        config.update(zip(reply[::2], reply[1::2], strict=True))
    changes = [f"{name} {value}" for name, value in _REQUIRED_CONFIG.items() if config.get(name, value) != value]
    if config["appendonly"] == config.get("aof-load-truncated") == "yes" and _is_rewrite_refused(store, info):
        changes.append("# or allow BGREWRITEAOF in place of the next line\n  aof-load-truncated no")
    if info.get("maxmemory_policy", "noeviction") != "noeviction":
        changes.append("maxmemory-policy noeviction")
    if store.send("PUBSUB", "CHANNELS", "__sentinel__:hello"):
        changes.append("# and take the server out of Sentinel, whose failover can lose writes")
    if changes:
        raise InvalidInput(
            f"Redis at {store.address} could lose jobs that it has acknowledged. Put this in its redis.conf, "
            "or accept the risk with redis.allow_volatile = true:\n  " + "\n  ".join(changes)
        )
