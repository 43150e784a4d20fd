"""Identifies the code that a shim runs, so that a worker can detect a shim that predates an upgrade."""

import os
import sys
import zlib
from pathlib import Path

import msgspec

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_SHARED_MODULES = ("__init__.py", "files.py", "logs.py", "processes.py", "syscalls.py")


def list_source_files() -> list[Path]:
    """Return the gridgate source files that a shim loads."""
    shim_files = sorted(_PACKAGE_DIRECTORY.glob("shim/[!.]*.py"))
    return shim_files + [_PACKAGE_DIRECTORY / name for name in _SHARED_MODULES]


def compute_code_version() -> str:
    """Return a checksum of the interpreter's path and version, msgspec's version and the source files on disk."""
    # CRC-32 suffices to detect a change, and hashlib would load OpenSSL into the shim.
    checksum = zlib.crc32(os.fsencode(f"{os.path.realpath(sys.executable)} {sys.version} {msgspec.__version__}"))
    for path in list_source_files():
        checksum = zlib.crc32(path.read_bytes(), checksum)
    return f"{checksum:08x}"
