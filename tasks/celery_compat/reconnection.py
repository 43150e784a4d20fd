"""Reconnection to the broker, for the consumer and for beat."""

import logging
import time
from collections.abc import Callable
from typing import Any

from kombu import Connection

log = logging.getLogger(__name__)

RETRY_INTERVAL_SECONDS = 0.25
_RETRY_POLICY: frozendict[str, Any] = frozendict(
    max_retries=None, interval_start=RETRY_INTERVAL_SECONDS, interval_step=0, interval_max=RETRY_INTERVAL_SECONDS
)


class OutageLog:
    """Logs one line when the broker becomes unreachable, and one when it is reachable again."""

    def __init__(self) -> None:
        self._failed_at: float | None = None

    def record_failure(self, error: BaseException) -> None:
        if self._failed_at is None:
            self._failed_at = time.monotonic()
            log.warning("Broker is unreachable, retrying: error=%r", str(error))

    def record_success(self) -> None:
        if self._failed_at is not None:
            log.info("Broker is reachable again: outage_seconds=%.1f", time.monotonic() - self._failed_at)
            self._failed_at = None


def connect_with_retries(connection: Connection, before_retry: Callable[[], None] | None = None) -> Connection:
    """Open `connection`, retrying at a fixed interval without limit. `before_retry` may raise to stop the retries.

    Celery waits 2 s, 4 s and so on up to 30 s, logs an error each time, and has no setting for either.
    """
    outage_log = OutageLog()
    connection.ensure_connection(
        errback=lambda error, _interval: outage_log.record_failure(error), callback=before_retry, **_RETRY_POLICY
    )
    outage_log.record_success()
    return connection
