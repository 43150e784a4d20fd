"""The status file's records, one JSON array on each line, and reading and writing them. See docs/status-files.md.

Tags and field order are the stored format. An `uptime` is a time in seconds since the boot.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from gridgate.files import close_descriptor, write_file_atomically
from gridgate.shim.protocol import Outcome, Result

FORMAT_VERSION = 1


class _BaseRecord(Struct, array_like=True, tag=str.lower):
    pass


class Header(_BaseRecord):
    format_version: int
    spool_id: str = ""
    last_serial: int = 0
    last_expired_serial: int = 0
    """Assignments up to this serial may have expired from the archive."""


class WorkerConnected(_BaseRecord, tag="worker"):
    boot_id: str
    worker_start_ns: int


class Accepted(_BaseRecord):
    serial: int
    job_id: int
    metadata: str
    boot_id: str
    time_limit: float | None
    cancel_deadline: float | None
    """An uptime."""


class Starting(_BaseRecord):
    serial: int
    ordinal: int
    attempt: int
    capture_name: str
    started_at: float
    """Seconds since the epoch."""
    uptime: float


class Spawned(_BaseRecord):
    serial: int
    pid: int
    uptime: float


class Terminating(_BaseRecord):
    """The running attempt will end with `outcome`, once its remaining processes are gone."""

    serial: int
    outcome: Outcome
    exit_code: int | None


class Ended(_BaseRecord):
    serial: int
    result: Result


class Closed(_BaseRecord):
    """The assignment started `launch_count` launches, and will start no more."""

    serial: int
    launch_count: int


class DeadlineUpdated(_BaseRecord, tag="retimed"):
    serial: int
    cancel_deadline: float | None


class Refused(_BaseRecord):
    """No assignment up to this serial will be accepted."""

    serial: int


class Acknowledged(_BaseRecord):
    serials: list[int]


type AssignmentRecord = Accepted | Starting | Spawned | Terminating | Ended | Closed | DeadlineUpdated | Refused
type Record = Header | WorkerConnected | Acknowledged | AssignmentRecord

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Record).decode


class UnsupportedFormatError(Exception):
    """A later release wrote the status file."""


def parse_records(content: bytes) -> Iterator[Record]:
    """Yield the valid records in `content`. A crash can truncate a line, and a power failure can leave garbage."""
    for line in content.replace(b"\0", b"\n").splitlines():
        try:
            record: Record = _decode(line)
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
            continue
        if isinstance(record, Header) and record.format_version > FORMAT_VERSION:
            raise UnsupportedFormatError(
                f"The status file has format {record.format_version}, and this release reads format {FORMAT_VERSION}. "
                "Upgrade gridgate."
            )
        yield record


def _encode_line(record: Record) -> bytes:
    return _encode(record) + b"\n"


class StatusFile:
    """Writes the status file.

    Appends are not synced by default: the page cache survives the death of a process, and after a reboot the absence
    of a record is not used as evidence.

    Records that the disk does not accept wait in the backlog, a memory file that the reaper keeps for the next shim.
    """

    def __init__(self, path: Path, backlog_descriptor: int) -> None:
        self._path = path
        self._backlog_descriptor = backlog_descriptor
        self._descriptor: int | None = None
        self._may_end_mid_line = True
        self.has_backlog = bool(self.read_backlog())
        self.bytes_since_rewrite = os.fstat(self._open_for_append()).st_size

    def _open_for_append(self) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        return self._descriptor

    def append(self, record: Record, *, sync: bool = False) -> None:
        """Write the backlog and then `record`, or raise OSError."""
        if self.has_backlog:
            self.flush_backlog()
        self._write_lines(_encode_line(record))
        if sync:
            os.fsync(self._open_for_append())

    def _write_lines(self, lines: bytes) -> None:
        descriptor = self._open_for_append()
        if self._may_end_mid_line:
            lines = b"\n" + lines
        self._may_end_mid_line = True
        written_bytes = os.write(descriptor, lines)
        while written_bytes < len(lines):
            written_bytes += os.write(descriptor, lines[written_bytes:])
        self._may_end_mid_line = False
        self.bytes_since_rewrite += written_bytes

    def add_to_backlog(self, record: Record) -> None:
        self.has_backlog = True
        os.write(self._backlog_descriptor, b"\n" + _encode_line(record))

    def read_backlog(self) -> bytes:
        return os.pread(self._backlog_descriptor, os.fstat(self._backlog_descriptor).st_size, 0)

    def flush_backlog(self) -> None:
        """Move the backlog to the file. After an error or a kill, some records may be in both."""
        self._write_lines(self.read_backlog())
        self._clear_backlog()

    def _clear_backlog(self) -> None:
        os.ftruncate(self._backlog_descriptor, 0)
        self.has_backlog = False

    def rewrite(self, records: Iterable[Record]) -> None:
        """Atomically replace the file's content and the backlog with `records`."""
        # The file may be replaced even if an error follows, so the next append must open it again.
        if self._descriptor is not None:
            close_descriptor(self._descriptor)
        self._descriptor, self.bytes_since_rewrite = None, 0
        write_file_atomically(self._path, b"".join(map(_encode_line, records)))
        self._clear_backlog()
        self._open_for_append()
