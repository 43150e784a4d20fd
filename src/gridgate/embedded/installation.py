"""Identifies the installed code, and records which code started the embedded cluster's supervisor."""

import os
import zlib
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from gridgate.files import write_file_atomically

# In an editable installation, the subpackages listed here are outside the directory of `gridgate`.
_PACKAGES = ("gridgate", "gridgate.tasks", "gridgate.filters")
_SOURCE_SUFFIXES = (".py", ".lua")


def _scan_source_files(directory: str) -> Iterator[str]:
    for entry in os.scandir(directory):
        if entry.name.endswith(_SOURCE_SUFFIXES):
            yield entry.path
        elif entry.is_dir() and not entry.name.startswith((".", "__pycache__")):
            yield from _scan_source_files(entry.path)


def _list_source_files() -> set[str]:
    paths: set[str] = set()
    for package in _PACKAGES:
        spec = find_spec(package)
        assert spec and spec.origin
        paths.update(_scan_source_files(os.path.dirname(spec.origin)))
    return paths


def compute_content_checksum() -> int:
    """Return a checksum of gridgate's source files, which is equal for all installations of the same code.

    The version number would not do: `git pull` changes an editable installation without changing its version.
    """
    return sum(zlib.crc32(Path(path).read_bytes()) for path in _list_source_files())


def _compute_metadata_checksum() -> int:
    """Return a checksum of the files' paths and modification times. It is faster than reading their content."""
    return sum(zlib.crc32(os.fsencode(f"{path} {os.stat(path).st_mtime_ns}")) for path in _list_source_files())


def _get_record_path(home: Path) -> Path:
    return home / "run" / "installation"


def record_installation(home: Path, supervisor_pid: int) -> None:
    """Record that this installation started the supervisor `supervisor_pid` in `home`."""
    record = f"{supervisor_pid} {_compute_metadata_checksum()} {compute_content_checksum()}\n"
    write_file_atomically(_get_record_path(home), record.encode())


def is_recorded_installation(home: Path, supervisor_pid: int | None) -> bool:
    """Return whether this code started the supervisor `supervisor_pid`, or the last one if that is None.

    Release 0.1.0 neither writes nor deletes the record, so only the pid shows that it started a later supervisor.
    """
    try:
        recorded_pid, metadata_checksum, content_checksum = map(int, _get_record_path(home).read_text().split())
    except FileNotFoundError, ValueError:
        return False
    return supervisor_pid in (None, recorded_pid) and (
        metadata_checksum == _compute_metadata_checksum() or content_checksum == compute_content_checksum()
    )
