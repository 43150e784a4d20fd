"""Subscriptions to pub/sub channels. A notification is only a hint: every subscriber also polls the stored state."""

import logging
import threading
import time
from collections.abc import Callable

import redis

from gridgate.store.connection import SOCKET_TIMEOUT, Store

log = logging.getLogger(__name__)

IDLE_TIMEOUT = 0.2
"""Seconds for which a stage's task waits for more work before it ends. Under load, no Celery message is needed."""

_POLL_INTERVAL = 0.1
_CONNECTION_ERRORS = (redis.RedisError, OSError)


class Subscription:
    """For one thread at a time. A broken connection counts as a notification, since one may have been lost."""

    def __init__(self, store: Store, channel: str) -> None:
        self._pubsub = store.create_pubsub()
        self._channel = channel

    def subscribe(self, *, confirm: bool = False) -> None:
        """Subscribe unless subscribed. With `confirm`, return only once Redis has acknowledged it."""
        if self._pubsub.subscribed:
            return
        try:
            self._pubsub.subscribe(self._channel)
            if confirm:
                self._read_message_type(SOCKET_TIMEOUT)
        except _CONNECTION_ERRORS:
            self.close()

    def unsubscribe(self) -> bool:
        """Return True if a notification arrived that `wait` has not reported, on which the caller must then act."""
        if not self._pubsub.subscribed:
            return False
        notified = False
        try:
            self._pubsub.unsubscribe()  # type: ignore[no-untyped-call]
            while (message_type := self._read_message_type(SOCKET_TIMEOUT)) != "unsubscribe":
                if message_type is None:
                    raise redis.TimeoutError
                notified = notified or message_type == "message"
        except _CONNECTION_ERRORS:
            self.close()
            return True
        return notified

    def wait(self, timeout: float) -> bool:
        """Return True once a notification has arrived, or False after `timeout` seconds."""
        if not self._pubsub.subscribed:
            time.sleep(min(timeout, _POLL_INTERVAL))
            return True
        deadline = time.monotonic() + timeout
        try:
            while (message_type := self._read_message_type(max(0, deadline - time.monotonic()))) != "message":
                if message_type is None:
                    return False
            # One read of the stored state serves all notifications so far.
            while self._read_message_type(0):
                pass
        except _CONNECTION_ERRORS:
            self.close()
        return True

    def close(self) -> None:
        self._pubsub.close()

    def _read_message_type(self, timeout: float) -> str | None:
        message = self._pubsub.get_message(timeout=timeout)
        return message["type"] if message else None


class BackgroundSubscription:
    """Receives notifications on its own thread, for a caller that waits on file descriptors.

    `on_notification` is called on that thread. `start` and `stop` are for one thread at a time.
    """

    def __init__(self, store: Store, channel: str, on_notification: Callable[[], None]) -> None:
        self._pubsub = store.create_pubsub()
        self._channel = channel
        self._on_notification = on_notification
        self._thread: threading.Thread | None = None
        self._unsubscribe_deadline: float | None = None

    def start(self) -> None:
        """Subscribe unless subscribed. If that fails, the store falls back on Celery messages."""
        if self._thread is not None and self._thread.is_alive():
            return
        try:
            self._pubsub.subscribe(self._channel)
        except _CONNECTION_ERRORS:
            self._pubsub.close()
            return
        self._unsubscribe_deadline = None
        self._thread = threading.Thread(target=self._receive_notifications, name="notifications", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Unsubscribe. On return, `on_notification` has been called for every notification."""
        if self._thread is None:
            return
        self._unsubscribe_deadline = time.monotonic() + SOCKET_TIMEOUT
        try:
            self._pubsub.unsubscribe()  # type: ignore[no-untyped-call]
        except _CONNECTION_ERRORS:
            self._unsubscribe_deadline = 0
        self._thread.join()
        self._thread = None

    def _receive_notifications(self) -> None:
        try:
            while self._pubsub.subscribed:
                message = self._pubsub.get_message(timeout=1)
                if message and message["type"] == "message":
                    self._on_notification()
                if self._unsubscribe_deadline is not None and time.monotonic() > self._unsubscribe_deadline:
                    raise redis.TimeoutError
        except Exception as error:
            if not isinstance(error, _CONNECTION_ERRORS):
                log.exception("Receiving notifications failed: channel=%s", self._channel)
            # The next `start` subscribes again.
            self._pubsub.close()
            self._on_notification()
