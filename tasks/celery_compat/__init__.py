"""Every use of Celery's and kombu's internals, each with its reason. tests/contract/test_celery_*.py pin them.

`beat`, `consumer` and `cli` are separate modules so that each role imports only the part of Celery that it runs.

One dependency lies outside this package: the store's Lua code builds task messages in the format of Celery's protocol 2
and kombu's Redis transport, so that a state change and its notification are one atomic step.
"""

from typing import Any

from kombu.transport import TRANSPORT_ALIASES

CONSUMER_CLASS = f"{__name__}.consumer:Consumer"
SCHEDULER_CLASS = f"{__name__}.beat:Scheduler"


def register_transport() -> None:
    """Make this process use `transport.Transport`. kombu ignores `broker_transport` for a `redis+socket` URL."""
    TRANSPORT_ALIASES.update(dict.fromkeys(("redis", "rediss"), f"{__name__}.transport:Transport"))


def build_channel_options(prefix: str, tick_queue: str | None = None) -> dict[str, Any]:
    """Return transport options that set attributes of kombu's Redis channel, for a cluster with the key `prefix`."""
    return {
        # Keep no copy of a delivered message: it costs two fsyncs, and Celery 5.7.0 crashes if it reconnects while
        # restoring one. The monitor sends a new notification for work whose message was lost.
        "ack_emulation": False,
        # One Redis list for each queue, named as the queue. The store pushes to that list.
        "priority_steps": [0],
        "tick_queue": tick_queue,
        # kombu's default key names would be shared by all clusters on the server.
        **{option: f"{prefix}.{option}" for option in ("unacked_key", "unacked_index_key", "unacked_mutex_key")},
    }
