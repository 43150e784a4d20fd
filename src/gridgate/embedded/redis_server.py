"""Finds a Redis server executable, and downloads one if the host has none."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
lazy import asyncio

lazy import rattler

from gridgate.embedded import locks
from gridgate.errors import Unavailable

_MIN_MAJOR_VERSION = 7


def _has_supported_version(executable: str) -> bool:
    try:
        banner = subprocess.run([executable, "--version"], capture_output=True, text=True, check=False).stdout
    except OSError:
        return False
    version = re.search(r"\bv=(\d+)\.", banner)
    return version is not None and int(version[1]) >= _MIN_MAJOR_VERSION


async def _install_from_conda_forge(prefix: Path) -> None:
    download_directory = prefix.with_name("downloads")
    records = await rattler.solve(
        ["conda-forge"],
        [f"redis-server >={_MIN_MAJOR_VERSION}"],
        gateway=rattler.Gateway(cache_dir=download_directory),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=download_directory, show_progress=False)


def _install_in_subprocess(prefix: Path) -> None:
    """Install Redis into `prefix`. A subprocess does it, so that rattler leaves no threads in a caller that execs."""
    print(f"Redis {_MIN_MAJOR_VERSION} or newer is not on PATH. Fetching it, once, into {prefix}", file=sys.stderr)
    shutil.rmtree(prefix, ignore_errors=True)
    result = subprocess.run([sys.executable, "-P", "-m", __name__, prefix], capture_output=True, text=True)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise Unavailable(
            f"Cannot fetch Redis from conda-forge: {cause}\n"
            "Install redis-server or valkey-server with your package manager, or set redis.url."
        )
    shutil.rmtree(prefix.with_name("downloads"), ignore_errors=True)


def find_redis_server() -> str:
    """Return the path of a supported Redis or Valkey server: from PATH, or else from the user's cache directory."""
    for name in ("redis-server", "valkey-server"):
        if (executable := shutil.which(name)) and _has_supported_version(executable):
            return os.path.abspath(executable)

    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "gridgate"
    cache_directory.mkdir(parents=True, exist_ok=True)
    prefix = cache_directory / "redis"
    with locks.hold_lock(cache_directory / "redis.lock"):
        if not (prefix / "complete").exists():
            _install_in_subprocess(prefix)
            (prefix / "complete").touch()
    return str(prefix / "bin" / "redis-server")


if __name__ == "__main__":
    asyncio.run(_install_from_conda_forge(Path(sys.argv[1])))
    # rattler's threads can crash the interpreter during finalization.
    os._exit(0)
