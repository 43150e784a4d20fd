"""The work behind beat's `monitor` task, which also writes the cluster's events to this worker's log."""

import logging
import time

from gridgate.store.commands.cluster import MonitorCluster
from gridgate.store.connection import Store
from gridgate.store.library_cleanup import unload_unused_libraries
from gridgate.store.schema.cluster import EventRecord, EventType

log = logging.getLogger(__name__)

_TICK_TOLERANCE = 1.2
"""A tick that comes later than this multiple of its interval is taken to follow an outage."""
_LIBRARY_CLEANUP_SECONDS = 600
_LEADING_FIELDS = ("job_id", "node", "ordinal", "attempt")
_USER_TEXT_FIELDS = ("reason", "cause", "filter_queue")

_EVENT_MESSAGES = frozendict(
    {
        EventType.JOB_FAILED: (logging.WARNING, "Job failed"),
        EventType.JOB_TIMED_OUT: (logging.WARNING, "Job reached its run time"),
        EventType.JOB_CORRECTED: (logging.INFO, "A late result changed a job's state"),
        EventType.JOB_RERUN: (logging.INFO, "Job queued for a rerun"),
        EventType.NODE_REGISTERED: (logging.INFO, "Node registered"),
        EventType.NODE_STATE_CHANGED: (logging.INFO, "Node changed its state"),
        EventType.SUBJOBS_LOST: (logging.WARNING, "Subjobs on an unresponsive node are UNKNOWN"),
        EventType.SUBJOBS_FOUND: (logging.INFO, "A node returned and reported on UNKNOWN subjobs"),
        EventType.SUBJOBS_ABANDONED: (logging.WARNING, "Stopped waiting for UNKNOWN subjobs"),
        EventType.SUBJOBS_CLEARED: (logging.WARNING, "UNKNOWN subjobs were declared dead"),
        EventType.SUBJOB_RESTARTED: (logging.WARNING, "Restarting a subjob whose result was lost"),
        EventType.LEASE_EXPIRED: (logging.WARNING, "A batch's lease expired, so its filters are reverted"),
    }
)


def log_event(event: EventRecord) -> None:
    level, message = _EVENT_MESSAGES[event.type]
    names = [name for name in _LEADING_FIELDS if name in event.fields]
    names += sorted(event.fields.keys() - _LEADING_FIELDS)
    # The rate limiter groups messages by format string, so each type of event gets its own.
    placeholders = " ".join(f"{name}={'%r' if name in _USER_TEXT_FIELDS else '%s'}" for name in names)
    arguments = tuple(event.fields[name] for name in names)
    record = log.makeRecord(log.name, level, __file__, 0, f"{message}: {placeholders}", arguments, None)
    record.created = event.time
    if log.isEnabledFor(level):
        log.handle(record)


class Monitor:
    def __init__(self, store: Store, tick_seconds: float) -> None:
        self._store = store
        self._command = MonitorCluster(max_elapsed_seconds=_TICK_TOLERANCE * tick_seconds)
        self._next_library_cleanup = time.monotonic()

    def check_cluster(self) -> None:
        more = True
        while more:
            reply = self._store.execute(self._command)
            for event in reply.events:
                log_event(event)
            more = reply.more
        if time.monotonic() >= self._next_library_cleanup:
            self._next_library_cleanup = time.monotonic() + _LIBRARY_CLEANUP_SECONDS
            unload_unused_libraries(self._store, max_idle_seconds=_LIBRARY_CLEANUP_SECONDS)
