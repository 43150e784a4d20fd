"""Acquires the lock of a role or of the supervisor, then execs it: `python -m gridgate.embedded.launcher NAME`.

The working directory must be the home directory.
"""

import os
import sys
from pathlib import Path

from gridgate.embedded import locks, roles
from gridgate.embedded.liveness import SUPERVISOR, get_lock_path
from gridgate.errors import Conflict, GridgateError
from gridgate.settings import load_role_settings

SUPERVISOR_CONFIG_PATH = "run/supervisord.conf"
LOG_SEPARATOR = "gridgate: starting.\n"
"""Precedes the output of each start in a log file."""


def _exec_process(name: str) -> None:
    print(LOG_SEPARATOR, end="", flush=True)
    if not locks.acquire_until_exit(get_lock_path(Path.cwd(), name)):
        raise Conflict(f"The embedded cluster's {name} is already running.")
    if name == SUPERVISOR:
        config_path = os.path.abspath(SUPERVISOR_CONFIG_PATH)
        os.execv(sys.executable, [sys.executable, "-P", "-m", "gridgate.embedded.supervisord_main", "-c", config_path])
    roles.exec_role(name, load_role_settings())


if __name__ == "__main__":
    try:
        _exec_process(sys.argv[1])
    except (GridgateError, OSError) as error:
        sys.exit(f"gridgate: {error}")
