"""Celery's in-memory beat scheduler, changed to use less CPU and to log a broker outage once."""

import logging
from functools import cached_property
from typing import Any

from celery import beat
from kombu import Connection
from kombu.exceptions import OperationalError

from .reconnection import OutageLog, connect_with_retries

log = logging.getLogger(__name__)


class Scheduler(beat.Scheduler):
    @cached_property
    def _outage_log(self) -> OutageLog:
        return OutageLog()

    def adjust(self, n: float, drift: float = 0) -> float:
        """Return the delay `n` unchanged. Celery subtracts 10 ms and then spins, which costs 1% of a core per tick."""
        return n

    def apply_entry(self, entry: beat.ScheduleEntry, producer: Any = None) -> None:
        """Send the task of `entry`. During an outage Celery would log a traceback for every tick."""
        try:
            self.apply_async(entry, producer=producer, advance=False)
        except beat.SchedulingError as error:
            cause = error.__context__
            broker_errors: Any = (OperationalError, *self.connection.connection_errors, *self.connection.channel_errors)
            if cause and isinstance(cause, broker_errors):
                self._outage_log.record_failure(cause)
            else:
                log.exception("Cannot send a periodic task: task=%s", entry.task)
        else:
            self._outage_log.record_success()

    def _ensure_connected(self) -> Connection:
        """Open the first connection, retrying at a fixed interval in place of Celery's backoff."""
        return connect_with_retries(self.connection)
