"""Checks of whether the embedded cluster is running. Every `submit` calls one, so this module has few imports."""

import socket
from pathlib import Path

from gridgate.embedded import locks
from gridgate.embedded.installation import is_recorded_installation
from gridgate.errors import Unavailable
from gridgate.settings import Settings
lazy from gridgate.embedded.disk_space import check_disk_space

SUPERVISOR = "supervisor"
WORKER_ROLES = ("control", "beat", "node")
DASHBOARD_ROLES = ("flower", "web")
ALL_ROLES = ("redis", *WORKER_ROLES, *DASHBOARD_ROLES)

_CONNECT_TIMEOUT_SECONDS = 2


def get_lock_path(home: Path, name: str) -> Path:
    """Return the path of the lock that the process `name` holds. `name` is a role or SUPERVISOR."""
    return home / "run" / f"{name}.lock"


def get_pid(home: Path, name: str) -> int | None:
    """Return the pid of the process `name` that `up` started in `home`, or None if it is not running."""
    return locks.get_owner_pid(get_lock_path(home, name))


def has_processes(home: Path) -> bool:
    """Return whether any process that `up` started in `home` is running. The shim does not count."""
    return any(get_pid(home, name) for name in (SUPERVISOR, *ALL_ROLES))


def get_startup_marker(home: Path) -> Path:
    """Return the path of a file that exists until `up` has started the workers, and remains if `up` is killed first."""
    return home / "run" / "starting"


def is_redis_listening(settings: Settings) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(_CONNECT_TIMEOUT_SECONDS)
        return probe.connect_ex(str(settings.redis_socket)) == 0


def is_port_listening(address: str, port: int) -> bool:
    try:
        socket.create_connection((address, port), timeout=_CONNECT_TIMEOUT_SECONDS).close()
    except OSError:
        return False
    return True


def runs_other_installation(home: Path) -> bool:
    """Return whether another installation or version of gridgate started the cluster that is running in `home`.

    Send no request to such a cluster: the first one may migrate Redis to a format that its workers refuse.
    """
    return has_processes(home) and not is_recorded_installation(home, get_pid(home, SUPERVISOR))


def is_up(settings: Settings) -> bool:
    """Return whether the cluster can take requests. If not, `EmbeddedCluster.up` starts or replaces it."""
    return (
        is_redis_listening(settings)
        and not get_startup_marker(settings.home).exists()
        and not runs_other_installation(settings.home)
    )


def is_down(settings: Settings) -> bool:
    """Return whether the cluster cannot take requests until the next `up`. A restart of Redis does not count."""
    is_stopped = not is_redis_listening(settings) and not get_pid(settings.home, SUPERVISOR)
    return is_stopped or runs_other_installation(settings.home)


def check_not_down(settings: Settings) -> None:
    """Raise Unavailable, with the cause and the remedy, if `is_down` or if a full disk has stopped Redis."""
    if not is_redis_listening(settings):
        check_disk_space(settings.home)
    if not is_down(settings):
        return
    if runs_other_installation(settings.home):
        raise Unavailable(
            f"The cluster in {settings.home} was started by another installation or version of gridgate. "
            "`gridgate up` restarts it with this one, and running commands continue."
        )
    raise Unavailable(f"The cluster in {settings.home} is not running. Start it with `gridgate up`.")
