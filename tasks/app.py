"""The Celery configuration of both apps. A message is only a notification: it may be lost or repeated."""

import gc
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from celery import Celery, signals
from kombu import Queue

from gridgate.errors import GridgateError
from gridgate.logs import configure_logging, log_role_start
from gridgate.settings import Settings, load_role_settings
from gridgate.store.broker import build_broker_options, get_names
from gridgate.store.connection import SOCKET_TIMEOUT, Store
from gridgate.store.restore_guard import RestoreGuard

from . import celery_compat
lazy from .celery_compat.consumer import request_shutdown  # Beat never loads it.

log = logging.getLogger(__name__)

_MAX_JOBS_IN_RESULT = 20
_GC_THRESHOLD = 20_000


def _report_fatal_error(error: Exception) -> int:
    """Print `error`, with a traceback only if it is unexpected, and return the exit code."""
    if isinstance(error, GridgateError | OSError):
        message = str(error)
    else:
        log.critical("Exiting after an unexpected error", exc_info=error)
        message = f"Unexpected {type(error).__name__}: {error}"
    print(f"gridgate: {message}", file=sys.stderr)
    return error.exit_code if isinstance(error, GridgateError) else 1


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Exit after any error during start-up. Celery would ignore an Exception from a signal's receiver."""
    try:
        yield
    except Exception as error:
        raise SystemExit(_report_fatal_error(error)) from None


def stop_worker(error: Exception) -> None:
    """Shut the running worker down because of `error`, with a non-zero exit code. Any thread may call this."""
    request_shutdown(_report_fatal_error(error))


with exit_on_error():
    settings: Settings = load_role_settings()


def create_app(queue_names: list[str], thread_count: int) -> Celery:
    """Return an app whose worker consumes `queue_names` with `thread_count` threads. The first queue is the default."""
    prefix = settings.redis.prefix
    broker_url, tls_options = build_broker_options(settings.redis_url)
    celery_compat.register_transport()
    app = Celery("gridgate", set_as_current=True)
    options: dict[str, Any] = {
        "broker_url": broker_url,
        "broker_use_ssl": tls_options,
        "broker_transport_options": {
            "socket_timeout": 3 * SOCKET_TIMEOUT,
            "socket_connect_timeout": 2,
            "socket_keepalive": True,
            "health_check_interval": 5,
            **celery_compat.build_channel_options(prefix, get_names(settings).tick_queue),
        },
        "broker_connection_max_retries": None,
        "broker_connection_retry_on_startup": True,
        "broker_channel_error_retry": True,
        "beat_scheduler": celery_compat.SCHEDULER_CLASS,
        "control_exchange": f"{prefix}.remote",
        "event_exchange": f"{prefix}.events",
        "event_queue_prefix": f"{prefix}.events",
        "task_queues": [Queue(name, routing_key=name) for name in queue_names],
        "task_default_queue": queue_names[0],
        "task_ignore_result": True,
        "task_publish_retry": False,
        "worker_pool": "threads",
        "worker_concurrency": thread_count,
        "worker_prefetch_multiplier": 0,
        "worker_send_task_events": True,
        "worker_disable_rate_limits": True,
        "worker_consumer": celery_compat.CONSUMER_CLASS,
        "worker_cancel_long_running_tasks_on_connection_loss": True,
    }
    app.conf.update(options)
    return app


def start_role_logging(role: str) -> None:
    """Log to standard error, beginning with the start of `role`."""
    configure_logging(None)
    log_role_start(role, settings.node.name, settings.redis_url)


@signals.setup_logging.connect
def _apply_logging_options(loglevel: int, logfile: str | None, **_: Any) -> None:
    """Replace Celery's logging setup. Its `--logfile` option still applies, and `--loglevel` applies to libraries."""
    configure_logging(Path(logfile) if logfile else None)
    logging.getLogger().setLevel(loglevel)


@signals.celeryd_after_setup.connect
def _start_restore_guard(**_: Any) -> None:
    store = Store(settings.redis_url, settings.redis.prefix, retry_until=threading.Event())
    RestoreGuard(store, settings.home).start_syncing()


@signals.worker_ready.connect
def _tune_garbage_collector(**_: Any) -> None:
    """Exclude Celery's objects from collection. Scanning them would pause every stage for tens of milliseconds."""
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)


def format_task_result(job_names: dict[int, str]) -> str:
    """Return the result that Flower shows for a task that processed `job_names`, which maps job ids to names."""
    labels = [f"job {job_id} {name}".rstrip() for job_id, name in islice(job_names.items(), _MAX_JOBS_IN_RESULT)]
    return ", ".join(labels) + (", and more" if len(job_names) > len(labels) else "")
