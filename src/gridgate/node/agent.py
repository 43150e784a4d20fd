"""The event loop behind the `gridgate.execute` task, and the node's heartbeat."""

import logging
import os
import select
import threading
import time
from collections.abc import Callable

from gridgate.errors import Conflict, GridgateError
from gridgate.node.session import NameInUse, Session, SessionExpired
from gridgate.node.startup_checks import check_node_settings
from gridgate.settings import Settings
from gridgate.shim.client import ShimClient, ShimConnectionError, WorkerSuperseded
from gridgate.shim.spool import Spool
from gridgate.store.commands.cluster import GetPolicy
from gridgate.store.commands.nodes import RecordNodeHeartbeat
from gridgate.store.connection import Store
from gridgate.store.durability import check_server
from gridgate.store.schema.nodes import HEARTBEAT_SECONDS
from gridgate.store.subscription import IDLE_TIMEOUT, BackgroundSubscription

log = logging.getLogger(__name__)

_OUTPUT_INTERVAL = 0.3
_HEALTH_CHECK_INTERVAL = 2


class NodeAgent:
    def __init__(self, settings: Settings, on_fatal_error: Callable[[Exception], None]) -> None:
        """`on_fatal_error` must end the process."""
        self._on_fatal_error = on_fatal_error
        self._settings, self._node_name = settings, settings.node.name
        self._start_ns = time.monotonic_ns()
        self._worker_id = os.urandom(8).hex()
        self._stopping = threading.Event()
        self._store = Store(settings.redis_url, settings.redis.prefix, retry_until=self._stopping)
        channel = self._store.names.get_node_channel(self._node_name)
        self._subscription = BackgroundSubscription(self._store, channel, self._request_sync)
        self._loop_lock = threading.Lock()
        self._is_sync_requested = False
        self._wakeup_descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._session: Session | None = None
        self._is_session_expired = False

    def start(self) -> None:
        """Return once the node is registered. A worker without the name must not take messages from its queue."""
        check_node_settings(self._settings)
        check_server(self._store, self._settings.redis.allow_volatile)
        self._open_first_session()
        self._start_event_loop()
        threading.Thread(target=self._send_heartbeats, name="heartbeat", daemon=True).start()

    def _open_first_session(self) -> None:
        while self._session is None:
            try:
                self._replace_session()
            except NameInUse as error:
                log.warning("Waiting for the node's name: node=%s cause=%r", self._node_name, str(error))
                time.sleep(HEARTBEAT_SECONDS)
            except WorkerSuperseded:
                raise self._build_superseded_error() from None
            except SessionExpired, ShimConnectionError:
                self._is_session_expired = True
                return  # The event loop opens the next session.

    def _build_superseded_error(self) -> Conflict:
        return Conflict(f"A newer worker has taken over node {self._node_name} and its spool, so this one exits.")

    def _stop_after_error(self, error: Exception) -> None:
        self.stop()
        self._on_fatal_error(error)

    def stop(self) -> None:
        """Commands keep running under the shim, and the next worker adopts them."""
        self._stopping.set()
        os.eventfd_write(self._wakeup_descriptor, 1)

    def run_until_idle(self) -> dict[int, str]:
        """Run the node's jobs until none is left, and return the names of the first ones by id.

        If another thread is already doing so, only wake it.
        """
        job_names: dict[int, str] = {}
        self._request_sync()
        # The request is checked after each release of the lock, so that one made at the last moment is not lost.
        while self._is_sync_requested and not self._stopping.is_set() and self._loop_lock.acquire(blocking=False):
            try:
                self._is_sync_requested = False
                self._run_session(job_names)
            finally:
                self._subscription.stop()
                self._loop_lock.release()
        return job_names

    def _start_event_loop(self) -> None:
        threading.Thread(target=self.run_until_idle, name="event-loop", daemon=True).start()

    def _request_sync(self) -> None:
        self._is_sync_requested = True
        os.eventfd_write(self._wakeup_descriptor, 1)

    def _run_session(self, job_names: dict[int, str]) -> None:
        """Run the event loop in the current session or a new one. After an error, the session is expired."""
        try:
            session = self._session if self._session and not self._is_session_expired else self._replace_session()
            session.job_names = job_names
            self._run_event_loop(session)
            return
        except SessionExpired:
            self._is_sync_requested = True
        except ShimConnectionError as error:
            log.warning("Lost the connection to the shim: node=%s error=%r", self._node_name, str(error))
            self._is_sync_requested = True
        except WorkerSuperseded:
            self._stop_after_error(self._build_superseded_error())
        except Conflict as error:
            self._stop_after_error(error)
        except (GridgateError, NameInUse, OSError) as error:
            log.error("The node's session failed: node=%s error=%r", self._node_name, str(error))
        except Exception:
            log.exception("The node's session failed: node=%s", self._node_name)
        self._is_session_expired = True

    def _replace_session(self) -> Session:
        if self._session is not None:
            self._session.shim.close()
        self._session, self._is_session_expired = None, False
        shim = ShimClient.connect(
            Spool(self._settings.spool),
            worker_start_ns=self._start_ns,
            cancel_grace=self._settings.node.cancel_grace,
            retention=self._store.execute(GetPolicy()).config.retention,
        )
        try:
            session = self._session = Session(self._store, self._settings, self._worker_id, shim)
        except BaseException:
            shim.close()
            raise
        session.reconcile_assignments()
        return session

    def _run_event_loop(self, session: Session) -> None:
        """Sync with Redis after each report from the shim and each notification, until the node is idle."""
        shim, needs_sync = session.shim, True
        poller = select.poll()
        poller.register(shim.fileno(), select.POLLIN)
        poller.register(self._wakeup_descriptor, select.POLLIN)
        last_sync = last_output_check = last_health_check = time.monotonic()
        while not self._stopping.is_set():
            if self._is_session_expired:
                raise SessionExpired
            reports, now = shim.receive_reports(), time.monotonic()
            if now - last_output_check >= _OUTPUT_INTERVAL:
                last_output_check = now
                needs_sync |= session.collect_running_output()
            # A shim that hangs, as on a dead mount, ends the session here, and the heartbeats stop.
            if now - last_health_check >= _HEALTH_CHECK_INTERVAL:
                last_health_check, had_fault = now, bool(session.fault)
                session.fault = shim.check_health()
                needs_sync |= bool(session.fault) and not had_fault

            if reports or needs_sync or self._is_sync_requested:
                self._is_sync_requested = needs_sync = False
                session.sync_with_redis(reports)
                last_sync, needs_sync = now, session.has_pending_reports
            elif not session.is_busy and not session.fault and now - last_sync >= IDLE_TIMEOUT:
                if shim.is_outdated:
                    raise SessionExpired  # The next connection replaces the shim, which is now idle.
                return

            self._subscription.start()
            ready = poller.poll(0 if needs_sync or shim.has_buffered_reports else IDLE_TIMEOUT * 1000)
            if any(descriptor == self._wakeup_descriptor for descriptor, _ in ready):
                os.eventfd_read(self._wakeup_descriptor)

    def _send_heartbeats(self) -> None:
        while not self._stopping.is_set():
            try:
                if self._send_heartbeat():
                    # Not through a Celery message: Celery's connection may be the last to recover, and another
                    # client may take the messages.
                    self._start_event_loop()
            except GridgateError as error:
                log.error("The heartbeat failed: node=%s error=%r", self._node_name, str(error))
            except Exception:
                log.exception("The heartbeat failed: node=%s", self._node_name)
            self._stopping.wait(HEARTBEAT_SECONDS)

    def _send_heartbeat(self) -> bool:
        """Return True if the event loop must run, for a new session or for work whose notification was lost."""
        session = self._session
        # Without a valid session the node sends no heartbeat, so that it gets no work.
        if session is None or self._is_session_expired:
            return True
        command = RecordNodeHeartbeat(self._node_name, self._worker_id, self._store.library.name, bool(session.fault))
        reply = self._store.execute(command)
        is_valid = not reply.must_register and reply.policy_generation == session.policy_generation
        if not is_valid and session is self._session:
            self._is_session_expired = True
        return not is_valid or reply.has_work
