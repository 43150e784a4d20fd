"""Celery's consumer, changed to reconnect promptly."""

from celery.worker import consumer, state
from kombu import Connection

from .reconnection import connect_with_retries


class Consumer(consumer.Consumer):
    def ensure_connected(self, conn: Connection) -> Connection:
        """Retry at a fixed interval in place of Celery's backoff, until connected or asked to shut down."""
        self.first_connection_attempt = False
        return connect_with_retries(conn, before_retry=state.maybe_shutdown)


def request_shutdown(exit_code: int) -> None:
    """Start a warm shutdown, as SIGTERM does. After that signal, Celery's exit code would be 0."""
    state.should_stop = exit_code  # type: ignore[assignment]
