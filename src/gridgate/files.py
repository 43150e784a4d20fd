"""File operations whose errors need other handling than the standard library's."""

import os
from contextlib import suppress
from pathlib import Path


def path_exists(path: Path) -> bool:
    """Unlike `Path.exists`, raise on an error such as EIO or EACCES, which does not prove that `path` is absent."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


def inherit_owner(descriptor: int, directory: Path) -> None:
    """As root, give the open file to the owner of `directory`, so that `sudo gridgate` locks no service out of it."""
    if os.geteuid() == 0 and (status := directory.stat()).st_uid != 0:
        os.fchown(descriptor, status.st_uid, status.st_gid)


def create_private_directory(path: Path) -> None:
    """Create `path` with mode 700 unless it exists. Created by root, it gets the owner of its parent."""
    with suppress(FileExistsError):
        path.mkdir(mode=0o700, parents=True)
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            inherit_owner(descriptor, path.parent)
        finally:
            os.close(descriptor)


def write_file_atomically(path: Path, content: bytes, *, overwrite: bool = True) -> None:
    """Write `content` to `path` with mode 600, so that a reader or a crash sees either all of it or the previous file.

    With `overwrite=False`, raise FileExistsError if `path` exists. Written by root, the file gets the owner of its
    directory.
    """
    temporary_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            inherit_owner(file.fileno(), path.parent)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if overwrite:
            os.replace(temporary_path, path)
        else:
            os.link(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


def close_descriptor(descriptor: int) -> None:
    """Close without raising. Linux releases the descriptor even if close reports a deferred write error, as on NFS."""
    with suppress(OSError):
        os.close(descriptor)
