"""One control worker: its stages, its periodic tasks and its heartbeat. tasks/control.py calls these."""

import logging
import os
import re
import threading
from collections.abc import Callable

from gridgate.control.filter_stage import LEASE_SECONDS, FilterStageRunner
from gridgate.control.monitor import Monitor
from gridgate.control.policy_loader import PolicyLoader
from gridgate.control.scheduler import Scheduler
from gridgate.errors import GridgateError
from gridgate.model.job import Job
from gridgate.service.direct import DirectService
from gridgate.service.operations import SubmitJobs
from gridgate.settings import Settings
from gridgate.store.commands.cluster import RecordControlHeartbeat, ReevaluateJobs
from gridgate.store.connection import Store
from gridgate.store.durability import check_server
from gridgate.store.restore_guard import RestoreGuard
from gridgate.store.submission import submit_jobs

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = LEASE_SECONDS / 3


def _run_unless_running(lock: threading.Lock, function: Callable[[], None]) -> None:
    """During an outage of Redis a periodic task waits for it, and later ones must not each occupy a thread."""
    if lock.acquire(blocking=False):
        try:
            function()
        finally:
            lock.release()


class ControlWorker:
    def __init__(self, settings: Settings, tick_seconds: float, on_fatal_error: Callable[[Exception], None]) -> None:
        """`tick_seconds` is the longest interval between two of beat's `monitor` tasks.

        `on_fatal_error` must end the process.
        """
        self._on_fatal_error = on_fatal_error
        self._id = f"{os.uname().nodename}:{os.getpid()}:{os.urandom(4).hex()}"
        self._stopping = threading.Event()
        self._store = Store(settings.redis_url, settings.redis.prefix, retry_until=self._stopping)
        check_server(self._store, settings.redis.allow_volatile)
        self._policy_loader = PolicyLoader(self._store, settings, self._stop_after_error)
        self._service = DirectService(settings, self._store)
        self._restore_guard = RestoreGuard(self._store, settings.home)
        self._monitor = Monitor(self._store, tick_seconds)
        self._reevaluate_lock, self._monitor_lock = threading.Lock(), threading.Lock()

        self.submit_stage = FilterStageRunner("submit", self._store, self._policy_loader, self._id, self._stopping)
        self.schedule_stage = Scheduler(self._store, self._stopping)
        self.activate_stage = FilterStageRunner("activate", self._store, self._policy_loader, self._id, self._stopping)

    def start(self) -> None:
        # Ticks that accumulated while no worker ran are obsolete.
        self._store.send("DEL", self._store.names.tick_queue)
        threading.Thread(target=self._send_heartbeats, name="heartbeat", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def _stop_after_error(self, error: Exception) -> None:
        if not self._stopping.is_set():
            self.stop()
            self._on_fatal_error(error)

    def close(self) -> None:
        self._policy_loader.close()

    def submit_xml(self, xml: str, key: str | None) -> dict[int, str]:
        """Store a job from a plain Celery producer, and return its name by its id."""
        # The XML is already decoded, so the encoding that it declares no longer applies.
        job = Job.from_xml(re.sub(r"\A\W*<\?xml.*?\?>", "", xml).encode())
        request = SubmitJobs([job], [key]).validate()
        # The message is already consumed, so this skips the service's check for a full disk, which would lose the job.
        (receipt,) = submit_jobs(self._restore_guard, self._service.whoami(), request.jobs, request.get_keys())
        return {receipt.id: job.name}

    def reevaluate_jobs(self) -> None:
        _run_unless_running(self._reevaluate_lock, self._reevaluate_due_jobs)

    def monitor_cluster(self) -> None:
        _run_unless_running(self._monitor_lock, self._monitor.check_cluster)

    def _reevaluate_due_jobs(self) -> None:
        while (reply := self._store.execute(ReevaluateJobs())).more:
            pass
        if reply.has_waiting_jobs:
            self.schedule_stage.run_passes()

    def _send_heartbeats(self) -> None:
        while not self._stopping.is_set():
            self._send_heartbeat(LEASE_SECONDS)
            self._stopping.wait(_HEARTBEAT_SECONDS)
        self._send_heartbeat(lease_seconds=0)

    def _send_heartbeat(self, lease_seconds: float) -> None:
        lease_owners = [*self.submit_stage.lease_owners.copy(), *self.activate_stage.lease_owners.copy()]
        try:
            command = RecordControlHeartbeat(self._id, lease_seconds, lease_owners, self._store.library.name)
            if self._store.execute(command).policy_generation != self._policy_loader.generation and lease_seconds:
                self._policy_loader.load_if_changed()
        except GridgateError as error:
            log.warning("The heartbeat failed: error=%r", str(error))
        except Exception:
            log.exception("The heartbeat failed")
