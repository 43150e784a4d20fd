"""Configures and controls the supervisord that restarts the embedded cluster's roles and rotates their logs."""

import subprocess
import sys
import time
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from xmlrpc.client import Fault, ServerProxy

lazy from supervisor.xmlrpc import SupervisorTransport  # type: ignore[import-untyped]

from gridgate import logs
from gridgate.embedded import locks, roles
from gridgate.embedded.installation import record_installation
from gridgate.embedded.launcher import LOG_SEPARATOR, SUPERVISOR_CONFIG_PATH
from gridgate.embedded.liveness import ALL_ROLES, DASHBOARD_ROLES, SUPERVISOR, WORKER_ROLES, get_lock_path, get_pid
from gridgate.errors import Unavailable
from gridgate.settings import SUPERVISED_VARIABLE, Settings

_STOP_TIMEOUT_SECONDS = 10
_START_TIMEOUT_SECONDS = 30
_POLL_SECONDS = 0.02
_LOG_TAIL_LINES = 5

# Paths are relative to the home directory or come from the environment, so that none needs escaping.
_GLOBAL_SECTIONS = f"""\
[supervisord]
nodaemon = true
silent = true
logfile = logs/supervisor.log
logfile_maxbytes = {logs.MAX_FILE_BYTES}
logfile_backups = {logs.BACKUP_COUNT}
pidfile = run/supervisor.pid
childlogdir = logs

[unix_http_server]
file = %(ENV_SUPERVISOR_SOCKET)s
chmod = 0600

[rpcinterface:supervisor]
supervisor.rpcinterface_factory = supervisor.rpcinterface:make_main_rpcinterface
"""


def _format_program_section(role: str) -> str:
    # With startsecs = 0 no start counts as failed, so supervisord restarts a role without backoff or limit.
    return f"""
[program:{role}]
command = "%(ENV_SUPERVISOR_PYTHON)s" -P -m gridgate.embedded.launcher {role}
autostart = false
autorestart = true
startsecs = 0
stopwaitsecs = {_STOP_TIMEOUT_SECONDS}
redirect_stderr = true
stdout_logfile = logs/{role}.log
stdout_logfile_maxbytes = {logs.MAX_FILE_BYTES}
stdout_logfile_backups = {logs.BACKUP_COUNT}
"""


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._home = settings.home
        self._socket_path = settings.redis_socket.with_suffix(".ctl")

    def launch(self, node_name: str) -> None:
        """Start supervisord, but no role yet. Its node will be named `node_name`."""
        config = _GLOBAL_SECTIONS + "".join(map(_format_program_section, ALL_ROLES))
        (self._home / SUPERVISOR_CONFIG_PATH).write_text(config)
        self._socket_path.unlink(missing_ok=True)
        environment = roles.build_environment(self._settings)
        environment |= {"SUPERVISOR_SOCKET": str(self._socket_path), "SUPERVISOR_PYTHON": sys.executable}
        environment[SUPERVISED_VARIABLE] = "1"
        if node_name != self._settings.node.name:
            environment["GRIDGATE_NODE_NAME"] = node_name
        with (self._home / "logs" / f"{SUPERVISOR}.log").open("ab") as log_file:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gridgate.embedded.launcher", SUPERVISOR],
                cwd=self._home,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )
        try:
            record_installation(self._home, process.pid)
            self._wait_for_rpc_interface(process)
        except BaseException:
            process.kill()  # It may not hold its lock yet, so `shut_down` might not find it.
            process.wait()
            raise

    def shut_down(self) -> None:
        """Stop all roles and supervisord, also if another installation started them. The shim keeps running."""
        self.stop_roles(*WORKER_ROLES, *DASHBOARD_ROLES)
        self.stop_roles("redis")  # After the workers, which release their leases as they stop.
        self._terminate_processes(SUPERVISOR)

    def start_roles(self, *role_names: str) -> None:
        """Request the start of each role, without waiting for it."""
        for role in role_names:
            with suppress(Fault):  # It is already running. Any other failure surfaces when the caller waits for it.
                self._call_rpc("startProcess", role, False)

    def stop_roles(self, *role_names: str) -> None:
        """Stop each role and wait for its exit, also if supervisord is dead."""
        for role in role_names:
            with suppress(Fault, OSError, HTTPException):  # The role or supervisord has already stopped.
                self._call_rpc("stopProcess", role, False)
        # Wait before signaling, because Celery may treat a second SIGTERM as a request for a cold shutdown.
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        while get_pid(self._home, SUPERVISOR) and self.filter_running(*role_names) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        self._terminate_processes(*role_names)

    def filter_running(self, *role_names: str) -> list[str]:
        """Return those of `role_names` that are running."""
        return [role for role in role_names if get_pid(self._home, role)]

    def get_start_time(self, role: str) -> int:
        """Return the Unix time of the latest start of `role`, in whole seconds."""
        return int(self._call_rpc("getProcessInfo", role)["start"])

    def format_log_tail(self, name: str) -> str:
        """Return the last lines that the process `name` wrote before it exited, for an error message."""
        path = self._home / "logs" / f"{name}.log"
        outputs = (path.read_text(errors="replace") if path.exists() else "").split(LOG_SEPARATOR)
        # A role has been restarted since it exited, and its latest start may not have failed yet.
        output = outputs[-2] if name != SUPERVISOR and len(outputs) > 1 else outputs[-1]
        lines = [line for line in output.splitlines() if line.strip()]
        return "\n  ".join([f"From {path}:", *lines[-_LOG_TAIL_LINES:]])

    def _wait_for_rpc_interface(self, process: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError, HTTPException):
                self._call_rpc("getState")
                return
            time.sleep(_POLL_SECONDS)
        raise Unavailable(f"The supervisor did not start. {self.format_log_tail(SUPERVISOR)}")

    def _call_rpc(self, method: str, *arguments: object) -> Any:
        transport = SupervisorTransport(None, None, f"unix://{self._socket_path}")
        with ServerProxy("http://localhost", transport) as proxy:
            return getattr(proxy.supervisor, method)(*arguments)

    def _terminate_processes(self, *names: str) -> None:
        locks.terminate_owners([get_lock_path(self._home, name) for name in names], _STOP_TIMEOUT_SECONDS)
