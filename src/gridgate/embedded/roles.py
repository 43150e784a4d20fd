"""Builds the command line and environment of each role, and replaces the current process with it."""

import os
import sys
from importlib import resources
from pathlib import Path
from typing import NoReturn

from gridgate.embedded import locks
from gridgate.embedded.aof_repair import truncate_incomplete_write
from gridgate.embedded.disk_space import wait_for_disk_space
from gridgate.embedded.redis_server import find_redis_server
from gridgate.errors import Conflict, InvalidInput
from gridgate.settings import Settings

_CELERY = ("-m", "gridgate.tasks.celery_compat.cli")
_WORKER_OPTIONS = ("--without-gossip", "--without-mingle")
_CLIENT_VARIABLES = ("GRIDGATE_URL", "GRIDGATE_TOKEN")


def create_directories(settings: Settings) -> None:
    home = settings.home
    for directory in (home, home / "run", home / "logs", settings.redis_socket.parent):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)


def get_redis_data_lock(settings: Settings) -> Path:
    """Return the path of the lock that the Redis server of this home directory holds, however it was started."""
    return settings.home / "redis" / "lock"


def build_environment(settings: Settings) -> dict[str, str]:
    """Return this process's environment without client credentials, or CELERY_* variables meant for another app."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in _CLIENT_VARIABLES and not name.startswith("CELERY_")
    }
    # C_FORCE_ROOT lets Celery run as root, which a node needs in order to run commands as their owners.
    return inherited | {"GRIDGATE_HOME": str(settings.home.absolute()), "C_FORCE_ROOT": "1"}


def build_python_arguments(role: str, settings: Settings) -> list[str]:
    """Return the interpreter's arguments for `role`, which is any role but redis. They match the Procfile."""
    control_app = [*_CELERY, "-A", "gridgate.tasks.control"]
    node_app = [*_CELERY, "-A", "gridgate.tasks.node"]
    return {
        "control": [*control_app, "worker", "-n", f"control-{os.getpid()}@%h", *_WORKER_OPTIONS],
        "beat": [*control_app, "beat"],
        "node": [*node_app, "worker", "-n", f"node-{settings.node.name}@%h", *_WORKER_OPTIONS],
        "flower": ["-m", "gridgate.tasks.flower"],
        "web": ["-m", "gridgate.web"],
    }[role]


def _exec_redis(settings: Settings) -> NoReturn:
    if not settings.embedded:
        raise InvalidInput("redis.url is set, so there is no embedded Redis to serve. Start only the other roles.")
    executable = find_redis_server()
    lock_path = get_redis_data_lock(settings)
    data_directory = lock_path.parent
    data_directory.mkdir(mode=0o700, exist_ok=True)
    # A second server would take over the socket, and write to the first one's append-only file.
    if not locks.acquire_until_exit(lock_path):
        raise Conflict(f"A Redis already serves {settings.home}, as process {locks.get_owner_pid(lock_path)}.")
    wait_for_disk_space(data_directory)
    if byte_count := truncate_incomplete_write(data_directory):
        print(f"gridgate: removed an incomplete write of {byte_count} bytes from the append-only file.", flush=True)
    config_path = str(resources.files("gridgate.config") / "redis.conf")
    options = ["--dir", str(data_directory), "--unixsocket", str(settings.redis_socket)]
    os.execve(executable, [executable, config_path, *options], {})


def exec_role(role: str, settings: Settings) -> NoReturn:
    """Replace this process with `role`."""
    create_directories(settings)
    if role == "redis":
        _exec_redis(settings)
    argv = [sys.executable, "-P", *build_python_arguments(role, settings)]
    os.execve(sys.executable, argv, build_environment(settings))
