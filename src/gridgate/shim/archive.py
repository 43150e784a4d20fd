"""The archive of acknowledged assignments, from which a node replays results if Redis is restored from a backup."""

import zlib
from collections.abc import Iterable
from functools import lru_cache
from math import inf
from pathlib import Path
from typing import NamedTuple

import msgspec

from gridgate.files import write_file_atomically
from gridgate.shim.protocol import Report

_SEGMENT_SUFFIX = ".json.gz"
_GZIP_WBITS = 16 + zlib.MAX_WBITS


class Segment(NamedTuple):
    """One file of the archive: a gzipped JSON array of reports, named by its lowest and highest serial."""

    first_serial: int
    last_serial: int
    path: Path


@lru_cache(1)
def _read_segment(path: Path) -> list[Report]:
    return msgspec.json.decode(zlib.decompress(path.read_bytes(), _GZIP_WBITS), type=list[Report])


class Archive:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._unflushed_reports: dict[int, Report] = {}
        """By serial. Their records are still in the status file."""

    def add_report(self, report: Report) -> None:
        self._unflushed_reports[report.serial] = report

    def flush(self) -> None:
        """Write the reports that were added since the last flush to a new segment."""
        if reports := self._unflushed_reports:
            content = zlib.compress(msgspec.json.encode(list(reports.values())), zlib.Z_BEST_SPEED, _GZIP_WBITS)
            write_file_atomically(self._directory / f"{min(reports)}-{max(reports)}{_SEGMENT_SUFFIX}", content)
            self._unflushed_reports = {}
            _read_segment.cache_clear()

    def find_report(self, serial: int) -> Report | None:
        if serial in self._unflushed_reports:
            return self._unflushed_reports[serial]
        for segment in self._list_segments():
            if segment.first_serial <= serial <= segment.last_serial:
                for report in _read_segment(segment.path):
                    if report.serial == serial:
                        return report
        return None

    def read_page(self, after_serial: int, unacknowledged_reports: Iterable[Report]) -> list[Report]:
        """Return about one segment of reports after `after_serial`, in order, merged with `unacknowledged_reports`."""
        segments = [segment for segment in self._list_segments() if segment.last_serial > after_serial]
        page_end = min((segment.last_serial for segment in segments), default=inf)
        reports: list[Report] = []
        for segment in segments:
            if segment.first_serial <= page_end:  # The ranges of segments can overlap.
                reports += _read_segment(segment.path)
        reports += (*self._unflushed_reports.values(), *unacknowledged_reports)
        by_serial = {report.serial: report for report in reports}
        return [by_serial[serial] for serial in sorted(by_serial) if after_serial < serial <= page_end]

    def find_expired_segments(self, cutoff_time: float) -> list[Segment]:
        """Return the segments that were written before `cutoff_time`, in seconds since the epoch."""
        return [segment for segment in self._list_segments() if segment.path.stat().st_mtime < cutoff_time]

    def _list_segments(self) -> list[Segment]:
        segments = []
        for path in self._directory.glob(f"*-*{_SEGMENT_SUFFIX}"):
            first_serial, _, last_serial = path.name.removesuffix(_SEGMENT_SUFFIX).partition("-")
            segments.append(Segment(int(first_serial), int(last_serial), path))
        return sorted(segments)
