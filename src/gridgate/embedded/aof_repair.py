"""Removes an incomplete last write from Redis's append-only file (AOF) before the server starts.

Redis removes only an incomplete last command. If that was part of a transaction, the start of the transaction stays in
the file, and a later start applies it when it reads the next transaction's EXEC.
"""

import os
import re
from mmap import ACCESS_READ, mmap
from pathlib import Path

_BLOCK_BYTES = 1 << 16


def _find_last_file(data_directory: Path) -> Path | None:
    """Return the last incremental file, which is the only one that a crash can leave incomplete."""
    directory = data_directory / "appendonlydir"
    try:
        manifest = (directory / "appendonly.aof.manifest").read_text(errors="replace")
    except FileNotFoundError:
        return None
    names: list[str] = re.findall(r"^file (\S+) seq \d+ type i\b", manifest, re.MULTILINE)
    return directory / names[-1] if names else None


def _find_data_end(content: mmap) -> int:
    """Return the length without trailing NUL bytes, which a power loss leaves where a write did not reach the disk."""
    for end in range(len(content), 0, -_BLOCK_BYTES):
        start = max(0, end - _BLOCK_BYTES)
        if block := content[start:end].rstrip(b"\0"):
            return start + len(block)
    return 0


def _read_length(content: mmap, marker: bytes, end: int) -> int:
    line = content.readline()
    if content.tell() > end or not line.endswith(b"\n"):
        raise EOFError
    if not line.startswith(marker) or (length := int(line[1:])) < 0:
        raise ValueError(line)
    return length


def _read_command_name(content: mmap, end: int) -> bytes:
    """Skip one command. Raise EOFError if it extends beyond the offset `end`, or ValueError if it is malformed."""
    name = b""
    for index in range(_read_length(content, b"*", end)):
        length = _read_length(content, b"$", end)
        start = content.tell()
        if start + length + 2 > end:
            raise EOFError
        if index == 0:
            name = content[start : start + length].upper()
        content.seek(start + length + 2)
    return name


def _find_complete_length(content: mmap) -> int:
    """Return the offset after the last complete transaction, or complete command outside a transaction."""
    end = _find_data_end(content)
    complete_length, is_in_transaction = 0, False
    try:
        while True:
            name = _read_command_name(content, end)
            is_in_transaction = name == b"MULTI" or (is_in_transaction and name != b"EXEC")
            if not is_in_transaction:
                complete_length = content.tell()
    except EOFError:
        return complete_length
    except ValueError:
        # Acknowledged writes may follow the corruption, so nothing is removed. Redis reports it.
        return len(content)


def truncate_incomplete_write(data_directory: Path) -> int:
    """Return the number of bytes removed. Redis never acknowledged them, because it syncs each write first."""
    path = _find_last_file(data_directory)
    if path is None or not path.exists() or not (size := path.stat().st_size):
        return 0
    with path.open("r+b") as file:
        with mmap(file.fileno(), 0, access=ACCESS_READ) as content:
            complete_length = _find_complete_length(content)
        if complete_length < size:
            file.truncate(complete_length)
            os.fsync(file.fileno())
    return size - complete_length
