"""The rights that gridgate needs of a Redis ACL user. docs/several-hosts.md gives the same rules.

They are checked before the first write, because a right that is missing in the middle of a Lua command leaves its
earlier writes in place.
"""

from gridgate.errors import Unavailable
from gridgate.store.names import Names

type Request = tuple[str, ...]

_COMMAND_RULES = (
    "+@read +@write +@pubsub +@scripting +@transaction +@connection -@dangerous +info +time +config|get +bgrewriteaof"
)
_KEY_COMMANDS_BY_ARGUMENT_COUNT = frozendict(
    {
        1: "DEL EXISTS GET HGETALL HKEYS HLEN HRANDFIELD HVALS INCR LLEN LPOP SCARD SMEMBERS SPOP SRANDMEMBER STRLEN "
        "PERSIST TYPE UNLINK ZCARD ZPOPMIN",
        2: "EXPIRE HDEL HEXISTS HGET HMGET HSCAN LINDEX LPOS LPUSH RENAME RPUSH SADD SET SISMEMBER SREM SSCAN ZRANK "
        "ZMSCORE ZREM ZSCORE",
        3: "GETRANGE HINCRBY HSET HSETNX LRANGE LSET LTRIM SETRANGE ZADD ZCOUNT ZRANGE ZREMRANGEBYRANK "
        "ZREMRANGEBYSCORE",
    }
)


def _get_control_exchange(names: Names) -> str:
    return f"{names.prefix}.remote.pidbox"


def _list_celery_channels(names: Names) -> tuple[str, str]:
    """Return the patterns to which kombu subscribes. Redis requires the same patterns, literally, in the ACL."""
    return f"/{names.database}.{_get_control_exchange(names)}", f"/{names.database}.{names.prefix}.events/*"


def build_acl_rules(names: Names) -> str:
    """Return the rules of `ACL SETUSER` that suffice for every role and client."""
    keys = [f"{names.prefix}[:.]*", f"*.{_get_control_exchange(names)}*", "_kombu.binding*"]
    channels = [f"{names.prefix}:*", *_list_celery_channels(names)]
    return " ".join([*(f"~{key}" for key in keys), *(f"&{channel}" for channel in channels), _COMMAND_RULES])


def list_store_requests(names: Names) -> list[Request]:
    """Return a sample request for each command that the store sends, from Python or Lua."""
    key, channel = f"{names.prefix}:meta", names.get_job_channel(1)
    requests: list[Request] = [
        (command, *[key] * argument_count)
        for argument_count, commands in _KEY_COMMANDS_BY_ARGUMENT_COUNT.items()
        for command in commands.split()
    ]
    requests += [("INFO",), ("TIME",), ("SCAN", "0"), ("LPUSH", names.control_queue, "message")]
    return [*requests, ("PUBLISH", channel, "message"), ("SUBSCRIBE", channel), ("PUBSUB", "NUMSUB")]


def list_broker_requests(names: Names) -> list[Request]:
    """Return samples of the further requests that a Celery worker sends."""
    control_channel, event_channels = _list_celery_channels(names)
    return [
        ("PING",),
        ("MULTI",),
        ("EXEC",),
        ("EVAL", "script", "0"),
        ("EVALSHA", "digest", "0"),
        ("BRPOP", names.control_queue, "1"),
        ("SADD", f"_kombu.binding.{names.control_queue}", "member"),
        ("LLEN", f"worker.{_get_control_exchange(names)}"),
        ("PSUBSCRIBE", control_channel),
        ("PUBLISH", event_channels.replace("*", "worker.heartbeat"), "message"),
        ("PUBSUB", "CHANNELS"),
    ]


def build_permission_error(address: str, names: Names, denied: str) -> Unavailable:
    """`denied` names what Redis refuses."""
    return Unavailable(
        f"Redis at {address} denies gridgate's user {denied} (redis-permission-denied). "
        f"Grant it these rules with ACL SETUSER: {build_acl_rules(names)}",
        code="redis-permission-denied",
    )
