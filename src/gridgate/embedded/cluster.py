"""Starts, replaces and stops the embedded cluster."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime

from gridgate.embedded import liveness, locks, roles
from gridgate.embedded.disk_space import check_disk_space
from gridgate.embedded.liveness import DASHBOARD_ROLES, SUPERVISOR, WORKER_ROLES
from gridgate.embedded.redis_server import find_redis_server
from gridgate.embedded.supervisord import Supervisor
from gridgate.errors import Conflict, GridgateError, Unavailable
from gridgate.files import path_exists, write_file_atomically
from gridgate.model.states import JobState, SubjobState
from gridgate.model.views import JobView, NodeView
from gridgate.service.direct import DirectService
from gridgate.settings import Settings, save_valid_settings
from gridgate.shim.client import stop_shim
from gridgate.shim.process_tracker import MARKER_VARIABLE
from gridgate.shim.spool import Spool
from gridgate.store.connection import Store
from gridgate.store.restore_guard import RestoreGuard

_READY_TIMEOUT_SECONDS = 90
_CRASH_LOOP_START_COUNT = 3
_POLL_SECONDS = 0.1
_IDLE_CONFIRMATION_SECONDS = 0.5
_CANCEL_BATCH_SIZE = 1000


class EmbeddedCluster:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._home = settings.home
        self._supervisor = Supervisor(settings)
        self._service = DirectService(settings)
        self._startup_marker = liveness.get_startup_marker(settings.home)
        self._node_name_path = settings.home / "run" / "node.name"
        self._dashboards_marker = settings.home / "run" / "dashboards"

    def up(self, *, dashboards: bool | None = None, await_beat: bool = True) -> bool:
        """Start the cluster and wait until it is ready. Return False if this installation was already running it.

        The roles of another installation or version are replaced. The shim and its commands keep running.
        `dashboards` starts or stops the web server and Flower. By default they run if they did before.
        """
        with self._hold_cluster_lock():
            if pid := self._find_unsupervised_redis():
                raise Conflict(f"A Redis that `up` did not start serves {self._home}, as process {pid}.")
            check_disk_space(self._home)
            needs_start = self._needs_start()
            if needs_start:
                save_valid_settings(self._home)
                self._start_cluster(before_workers=self._service.reload, await_beat=await_beat)
            else:
                self._supervisor.start_roles(*WORKER_ROLES)
                self._wait_for_workers(previous_last_seen=None, await_beat=await_beat)
            if dashboards:
                self._start_dashboards()
                self._dashboards_marker.touch()
            elif dashboards is None:
                self._restore_dashboards()
            else:
                self._dashboards_marker.unlink(missing_ok=True)
                self._supervisor.stop_roles(*DASHBOARD_ROLES)
            return needs_start

    def down(self, *, wait: bool = False, cancel: bool = False) -> bool:
        """Stop the cluster and its shim. Return False if nothing was running.

        While subjobs run, raise Conflict, unless `wait` lets the jobs finish or `cancel` cancels them.
        """
        if not path_exists(self._home / "run"):
            return False
        with ExitStack() as undo_drain:
            with self._hold_cluster_lock():
                if pid := self._find_unsupervised_redis():
                    raise Conflict(f"`up` did not start this cluster, whose Redis is process {pid}. Stop it manually.")
                if not liveness.has_processes(self._home) and not self._is_shim_running():
                    return False
                if self._needs_start():
                    # Only a complete cluster can report which subjobs run, and collect their results.
                    self._start_cluster(lambda: None if wait else self._drain_node(undo_drain), await_beat=False)
                    self._restore_dashboards()  # The cluster may have to stay up.
            # Without the lock, so that `down --cancel` can interrupt `down --wait`.
            while wait and not self._is_idle():
                time.sleep(2 * _POLL_SECONDS)
            with self._hold_cluster_lock():
                # If Redis is unreachable, the check of the shim below still protects running commands.
                with suppress(Unavailable):
                    self._wait_for_subjobs(undo_drain, refuse_if_busy=not (wait or cancel), cancel=cancel)
                self._supervisor.stop_roles(*WORKER_ROLES)
                undo_drain.close()
                stop_shim(self._get_spool())
                if self._is_shim_running():
                    self._supervisor.start_roles(*WORKER_ROLES)
                    raise Conflict("Commands still run on this node, so the cluster stays up. See `gridgate status`.")
                self._supervisor.shut_down()
        return True

    # State

    @contextmanager
    def _hold_cluster_lock(self) -> Iterator[None]:
        """Exclude every other `up` and `down` in this home directory."""
        roles.create_directories(self._settings)
        with locks.hold_lock(self._home / "run" / "up.lock"):
            yield

    def _find_unsupervised_redis(self) -> int | None:
        """Return the pid of a Redis that serves this home directory and that `up` did not start, or None."""
        if liveness.has_processes(self._home):
            return None
        return locks.get_owner_pid(roles.get_redis_data_lock(self._settings))

    def _needs_start(self) -> bool:
        return (
            not liveness.get_pid(self._home, SUPERVISOR)
            or self._startup_marker.exists()
            or liveness.runs_other_installation(self._home)
        )

    def _get_node_name(self) -> str:
        """Return the node's name at the last start. The settings may have changed since."""
        return self._node_name_path.read_text() if path_exists(self._node_name_path) else self._settings.node.name

    def _get_node(self) -> NodeView | None:
        name = self._get_node_name()
        return next((node for node in self._service.nodes() if node.name == name), None)

    def _get_spool(self) -> Spool:
        return Spool(self._home / "spool" / self._get_node_name())

    def _is_shim_running(self) -> bool:
        return locks.is_flocked(self._get_spool().lock)

    # Starting

    def _start_cluster(self, before_workers: Callable[[], object], await_beat: bool) -> None:
        """Stop the roles that are left, start Redis, call `before_workers`, and start the other roles."""
        if self._settings.embedded:
            find_redis_server()  # In this process, so that the user sees a download and its errors.
        if self._supervisor.filter_running(*DASHBOARD_ROLES):
            self._dashboards_marker.touch()  # Release 0.1.0 writes no marker.
        if liveness.runs_other_installation(self._home):
            self._stop_other_installation()
        shim_was_running = self._is_shim_running()
        # Only a node of the same name adopts a running shim.
        node_name = self._get_node_name() if shim_was_running else self._settings.node.name
        write_file_atomically(self._node_name_path, node_name.encode())
        self._startup_marker.touch()
        try:
            self._supervisor.shut_down()  # A new supervisord could not restart the orphans of a killed one.
            self._supervisor.launch(node_name)
            if self._settings.embedded:
                self._supervisor.start_roles("redis")
                self._wait_until(self._is_redis_ready, ["redis"])
            before_workers()
            RestoreGuard(Store(self._settings.redis_url, self._settings.redis.prefix), self._home).sync_record()
            node = self._get_node()
            self._supervisor.start_roles(*WORKER_ROLES)
            self._startup_marker.unlink()
            self._wait_for_workers(node.last_seen if node else None, await_beat)
        except BaseException:
            self._supervisor.shut_down()
            self._startup_marker.unlink(missing_ok=True)
            if not shim_was_running:
                stop_shim(self._get_spool())
            raise

    def _stop_other_installation(self) -> None:
        """Stop its roles. This must precede the first request to Redis, which may migrate the stored data."""
        cause = f"The cluster in {self._home} was started by another installation or version of gridgate."
        # When a command ends, the shim kills every process that inherited its marker.
        if MARKER_VARIABLE in os.environ:
            raise Conflict(f"{cause} Run `gridgate up` outside a job: roles that a job starts would end with it.")
        print(f"{cause} Restarting its roles; running commands continue.", file=sys.stderr)
        self._supervisor.shut_down()

    def _is_redis_ready(self) -> bool:
        if not liveness.is_redis_listening(self._settings):
            return False
        self._service.nodes()  # Raises Unavailable while Redis loads its data.
        return True

    def _wait_for_workers(self, previous_last_seen: datetime | None, await_beat: bool) -> None:
        def are_workers_ready() -> bool:
            status, node = self._service.status(), self._get_node()
            # Redis reports the node of the previous start as online until it times out, so require a new heartbeat.
            has_joined = node is not None and node.state != "unreachable" and node.last_seen != previous_last_seen
            return has_joined and status.control_workers > 0 and (status.beat or not await_beat)

        self._wait_until(are_workers_ready, [*WORKER_ROLES, "redis"] if self._settings.embedded else WORKER_ROLES)

    def _restore_dashboards(self) -> None:
        """Start the dashboards if they were last requested. Jobs do not need them, so a failure is only printed."""
        if self._dashboards_marker.exists():
            try:
                self._start_dashboards()
            except GridgateError as error:
                print(f"The dashboards were not restarted. {error}", file=sys.stderr)

    def _start_dashboards(self) -> None:
        web, flower = self._settings.web, self._settings.flower
        endpoints = {"web": (web.address, web.port), "flower": (flower.address, flower.port)}
        stopped_roles = [role for role in DASHBOARD_ROLES if not liveness.get_pid(self._home, role)]
        for role in stopped_roles:
            address, port = endpoints[role]
            if liveness.is_port_listening(address, port):
                raise Conflict(f"The cluster is up, but port {port} is in use. Set {role}.port to another.")
        self._supervisor.start_roles(*stopped_roles)
        try:
            self._wait_until(
                lambda: all(liveness.is_port_listening(*endpoints[role]) for role in DASHBOARD_ROLES), DASHBOARD_ROLES
            )
        except Unavailable:
            self._supervisor.stop_roles(*stopped_roles)
            raise

    def _wait_until(self, is_ready: Callable[[], bool], watched_roles: Sequence[str]) -> None:
        """Poll `is_ready`. Raise Unavailable on a timeout, or if one of `watched_roles` is in a crash loop."""
        deadline = time.monotonic() + _READY_TIMEOUT_SECONDS
        start_times: defaultdict[str, set[int]] = defaultdict(set)
        while time.monotonic() < deadline:
            with suppress(Unavailable):
                if is_ready():
                    return
            for role in watched_roles:
                start_times[role].add(self._supervisor.get_start_time(role))
                if len(start_times[role]) >= _CRASH_LOOP_START_COUNT:
                    raise Unavailable(f"The role {role} keeps exiting. {self._supervisor.format_log_tail(role)}")
            time.sleep(_POLL_SECONDS)
        raise Unavailable(f"The cluster is not ready after {_READY_TIMEOUT_SECONDS} s. See {self._home / 'logs'}.")

    # Stopping

    def _drain_node(self, undo_drain: ExitStack) -> None:
        """Keep queued jobs from starting between the last check and the stop. Closing `undo_drain` resumes the node."""
        node = self._get_node()
        if node and node.state == "online":
            undo_drain.callback(self._service.resume, node.name)
            self._service.drain(node.name)

    def _count_busy_cores(self) -> int:
        """Count this node's busy cores, and with the embedded Redis those of all nodes, since they depend on it."""
        name = self._get_node_name()
        nodes = [node for node in self._service.nodes() if node.name == name or self._settings.embedded]
        return sum(node.busy for node in nodes if node.state != "unreachable")

    def _has_active_jobs(self) -> bool:
        return bool(self._count_busy_cores() or self._service.status().jobs.get(JobState.SUBMITTED))

    def _is_idle(self) -> bool:
        if self._has_active_jobs():
            return False
        # The cores are also briefly idle between two jobs.
        time.sleep(_IDLE_CONFIRMATION_SECONDS)
        return not self._has_active_jobs()

    def _list_running_jobs(self) -> list[JobView]:
        """Return running jobs on the nodes that `_count_busy_cores` counts."""
        jobs = self._service.list_jobs([JobState.RUNNING], limit=_CANCEL_BATCH_SIZE)
        if self._settings.embedded:
            return jobs
        name = self._get_node_name()
        return [
            job
            for job in jobs
            if any(subjob.node == name for subjob in self._service.subjobs(job.id, SubjobState.RUNNING))
        ]

    def _wait_for_subjobs(self, undo_drain: ExitStack, *, refuse_if_busy: bool, cancel: bool) -> None:
        """Drain the node, and wait until no subjob runs. With `cancel`, cancel the running jobs."""
        if not refuse_if_busy or not self._count_busy_cores():
            self._drain_node(undo_drain)
        while core_count := self._count_busy_cores():
            if refuse_if_busy:
                raise Conflict(f"Subjobs are running (busy cores: {core_count}). Use `down --wait` or `down --cancel`.")
            if cancel:
                for job in self._list_running_jobs():
                    with suppress(Conflict):
                        self._service.cancel(job.id)
            time.sleep(_POLL_SECONDS)
