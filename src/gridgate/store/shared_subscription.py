"""One pub/sub connection for any number of asyncio tasks that wait for notifications."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import redis.asyncio
from redis.asyncio.client import PubSub

from gridgate.store.connection import CONNECT_TIMEOUT, SOCKET_TIMEOUT

log = logging.getLogger(__name__)

_RECONNECT_INTERVAL = 1


class SharedSubscription:
    """A notification is only a hint to read the stored state. Without a connection, there is one every second."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._events_by_channel: dict[str, set[asyncio.Event]] = {}
        self._channels_changed = asyncio.Event()

    @contextmanager
    def listen(self, channel: str) -> Iterator[asyncio.Event]:
        """Yield an event that each notification on `channel` sets.

        So does Redis's confirmation of the subscription, because a notification before that would have been lost.
        """
        event = asyncio.Event()
        events = self._events_by_channel.setdefault(channel, set())
        events.add(event)
        self._channels_changed.set()
        try:
            yield event
        finally:
            events.remove(event)
            if not events:
                del self._events_by_channel[channel]
                self._channels_changed.set()

    async def run(self) -> None:
        """Deliver notifications until canceled."""
        while True:
            try:
                await self._run_connection()
            except* redis.RedisError, OSError:
                pass  # The listeners' own reads report an outage.
            except* Exception:
                log.exception("Receiving job notifications failed")
            self._notify_listeners(self._events_by_channel)
            await asyncio.sleep(_RECONNECT_INTERVAL)

    async def _run_connection(self) -> None:
        client = redis.asyncio.Redis.from_url(
            self._url,
            protocol=2,
            driver_info=None,
            decode_responses=True,
            socket_timeout=SOCKET_TIMEOUT,
            socket_connect_timeout=CONNECT_TIMEOUT,
        )
        async with client, client.pubsub() as pubsub:
            await pubsub.connect()  # type: ignore[no-untyped-call]
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._update_subscriptions(pubsub))
                tasks.create_task(self._receive_notifications(pubsub))

    async def _update_subscriptions(self, pubsub: PubSub) -> None:
        subscribed_channels: set[str] = set()
        while True:
            self._channels_changed.clear()
            channels = set(self._events_by_channel)
            if added_channels := channels - subscribed_channels:
                await pubsub.subscribe(*added_channels)
            if removed_channels := subscribed_channels - channels:
                await pubsub.unsubscribe(*removed_channels)
            subscribed_channels = channels
            await self._channels_changed.wait()

    async def _receive_notifications(self, pubsub: PubSub) -> None:
        while True:
            if message := await pubsub.get_message(timeout=SOCKET_TIMEOUT):
                self._notify_listeners([message["channel"]])

    def _notify_listeners(self, channels: Iterable[str]) -> None:
        for channel in channels:
            for event in self._events_by_channel.get(channel, ()):
                event.set()
