"""Detects a full disk, on which the embedded Redis exits at its first write."""

import errno
import os
import tempfile
import time
from pathlib import Path

from gridgate.errors import Unavailable

_MIN_FREE_BYTES = 1 << 20
_POLL_SECONDS = 0.5


def is_disk_full(directory: Path) -> bool:
    """Return whether a small file cannot be allocated. Unlike statvfs, this accounts for quotas and reserved blocks."""
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            os.posix_fallocate(file.fileno(), 0, _MIN_FREE_BYTES)
    except OSError as error:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return False


def check_disk_space(home: Path) -> None:
    """Raise Unavailable if the disk of `home`, or of its Redis data, is full."""
    for directory in (home, home / "redis"):
        if is_disk_full(directory):
            raise Unavailable(
                f"The disk of {directory} is full. Free some space; job output is in {home / 'spool'}. "
                "A cluster that was up then resumes by itself."
            )


def wait_for_disk_space(directory: Path) -> None:
    if is_disk_full(directory):
        print(f"gridgate: the disk of {directory} is full. Redis starts when space is free.", flush=True)
    while is_disk_full(directory):
        time.sleep(_POLL_SECONDS)
