"""Flower's credentials. Its API can send tasks, and so run commands, so it always has a password."""

import os
from contextlib import suppress

from gridgate.files import write_file_atomically
from gridgate.settings import Settings


def get_flower_credentials(settings: Settings) -> tuple[str, str]:
    """Return the user name and the password, which is generated on first use."""
    path = settings.home / "flower-password"
    if not path.exists():
        settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):  # Another process has just created it.
            write_file_atomically(path, f"{os.urandom(16).hex()}\n".encode(), overwrite=False)
    return "gridgate", path.read_text().strip()
