"""Reads captured output from the spool, for Redis: all of a short stream, and the head and tail of a long one."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

from gridgate.shim.spool import STREAMS, Spool
from gridgate.store.commands.nodes import ChunkHeader
from gridgate.store.schema.cluster import ClusterConfig

_MAX_TAIL_BYTES = 16 << 10


class OutputTransfer:
    """Collects the chunks for the next sync."""

    def __init__(self, spool: Spool, node_name: str, config: ClusterConfig) -> None:
        self._spool, self._node_name, self._config = spool, node_name, config
        self._next_offsets: dict[Path, int] = {}
        """For each stream of a running attempt, how much has been collected."""
        self._complete_files: list[tuple[int, Path]] = []
        """The job id and path of each ended stream that the chunks cover entirely."""
        self._bytes_by_job: Counter[int] = Counter()
        self.headers: list[ChunkHeader] = []
        self.chunks: list[bytes] = []

    def collect_output(self, job_id: int, submitted: float, ordinal: int, attempt: int, *, has_ended: bool) -> None:
        """Add the attempt's output that has not been collected yet."""
        for stream in STREAMS:
            path = self._spool.get_output_path(job_id, ordinal, attempt, stream)
            next_offset = self._next_offsets.pop(path, 0) if has_ended else self._next_offsets.get(path, 0)
            if self._bytes_by_job[job_id] > self._config.job_output:
                continue
            try:
                segments, is_complete = self._read_segments(path, next_offset, has_ended)
            except OSError:  # The stream is empty, or the command has made its file unreadable.
                continue
            for offset, data in segments:
                if data:
                    self.headers.append(ChunkHeader(job_id, submitted, ordinal, attempt, stream, offset))
                    self.chunks.append(data)
                    self._bytes_by_job[job_id] += len(data)
                    next_offset = offset + len(data)
            if not has_ended:
                self._next_offsets[path] = next_offset
            elif is_complete:
                self._complete_files.append((job_id, path))

    def add_full_spool_notice(self, job_id: int, submitted: float, ordinal: int, attempt: int) -> None:
        """Append a notice to the stderr of an ended attempt, whose output has been collected."""
        offset = 0
        with suppress(OSError):
            offset = self._spool.get_output_path(job_id, ordinal, attempt, "stderr").stat().st_size
        notice = (
            f"\n[gridgate: this output may be incomplete, because the spool's disk on {self._node_name} was full]\n"
        )
        self.headers.append(ChunkHeader(job_id, submitted, ordinal, attempt, "stderr", offset))
        self.chunks.append(notice.encode())

    def _read_segments(self, path: Path, offset: int, has_ended: bool) -> tuple[list[tuple[int, bytes]], bool]:
        """Return the offset and bytes of each segment to send, and whether the file is within `subjob_output`."""
        limit = self._config.subjob_output
        tail_size = min(_MAX_TAIL_BYTES, limit // 2)
        with open(path, "rb") as file:
            file_size = os.fstat(file.fileno()).st_size
            head_size = limit if has_ended and file_size <= limit else limit - tail_size
            segments = [(offset, os.pread(file.fileno(), max(0, min(file_size, head_size) - offset), offset))]
            if has_ended and file_size > limit:
                location = f"All {file_size} bytes are on {self._node_name} in {path}"
                notice = f"\n[gridgate: output truncated. {location}]\n".encode()
                kept_size = max(0, tail_size - len(notice))
                tail = notice + os.pread(file.fileno(), kept_size, file_size - kept_size)
                # Redis would skip a segment that begins inside the head as already stored.
                segments.append((max(head_size, file_size - len(tail)), tail))
            return segments, file_size <= limit

    def confirm_stored(self, truncated_job_ids: list[int]) -> None:
        """Call after a sync. Deletes the files that Redis now holds entirely, except those of `truncated_job_ids`."""
        for job_id, path in self._complete_files:
            if job_id not in truncated_job_ids:
                path.unlink(missing_ok=True)
        self.headers, self.chunks, self._complete_files = [], [], []
        self._bytes_by_job.clear()
