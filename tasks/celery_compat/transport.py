"""kombu's Redis transport, changed to work at `maxmemory`, to bound beat's queue and to discard invalid messages."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty
from typing import Any

import redis
from kombu.transport import redis as redis_transport
from kombu.utils.json import dumps

log = logging.getLogger(__name__)

MAX_QUEUED_TICKS = 8

# Ticks cause the expiry that frees memory, so they are exempt from `maxmemory`. The oldest ones are dropped.
_PUSH_TICK_SCRIPT = f"""#!lua flags=allow-oom
if redis.call('LPUSH', KEYS[1], ARGV[1]) > {MAX_QUEUED_TICKS} then
  redis.call('LTRIM', KEYS[1], 0, {MAX_QUEUED_TICKS - 1})
end"""

_KombuChannel: Any = redis_transport.Channel


@contextmanager
def _discard_invalid_message() -> Iterator[None]:
    """Any client can push to a queue or publish on a channel, and kombu lets a decoding error end the worker."""
    try:
        yield
    except Empty, redis.RedisError, OSError:
        raise
    except Exception as error:
        log.warning("Discarded an invalid message: error=%r", error)
        raise Empty from None


class _Client(redis.Redis):
    def pipeline(self, transaction: bool = False, shard_hint: Any = None) -> redis.client.Pipeline:
        """Default to no MULTI, inside which a full Redis refuses even the LLEN that declares a queue."""
        return super().pipeline(transaction, shard_hint)


class Channel(_KombuChannel):  # type: ignore[misc]
    tick_queue: str | None = None
    from_transport_options = (*_KombuChannel.from_transport_options, "tick_queue")

    def _get_client(self) -> Any:
        client_class = super()._get_client()
        return _Client if client_class is redis.Redis else client_class

    def _put(self, queue: str, message: dict[str, Any], **options: Any) -> None:
        if queue == self.tick_queue:
            with self.conn_or_acquire() as client:
                client.eval(_PUSH_TICK_SCRIPT, 1, queue, dumps(message))
        else:
            super()._put(queue, message, **options)

    def _brpop_read(self, **options: Any) -> Any:
        with _discard_invalid_message():
            return super()._brpop_read(**options)

    def _receive_one(self, subscriber: Any) -> Any:
        with _discard_invalid_message():
            return super()._receive_one(subscriber)

    def _queue_bind(self, *arguments: Any) -> None:
        """A worker needs no stored binding: tasks are pushed to a queue by its name, and broadcasts use pub/sub."""
        with suppress(redis.OutOfMemoryError):
            super()._queue_bind(*arguments)

    def maybe_refresh_binding_expiry(self) -> None:
        with suppress(redis.OutOfMemoryError):
            super().maybe_refresh_binding_expiry()


class Transport(redis_transport.Transport):
    Channel = Channel
