"""Deletes expired archive segments and output files, in steps that are short enough for the shim's event loop."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from gridgate.processes import get_uptime
from gridgate.shim.journal import Journal
from gridgate.shim.spool import STREAMS, Spool

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 3600
_FILES_PER_STEP = 100


class RetentionCleaner:
    def __init__(self, spool: Spool, journal: Journal) -> None:
        self._spool = spool
        self._journal = journal
        self._current_pass: Iterator[None] | None = None
        self.next_step_time = 0.0
        """An uptime. It stays in the past until the current pass is complete."""

    def run_step(self, retention: float) -> None:
        """Start or continue a pass that deletes files older than `retention` seconds."""
        if self._current_pass is None:
            self._current_pass = self._delete_expired_files(time.time() - retention)
        try:
            if len(list(islice(self._current_pass, _FILES_PER_STEP))) == _FILES_PER_STEP:
                return
        except OSError as error:
            log.warning("Cannot delete expired files: error=%s", error)
        self._current_pass = None
        self.next_step_time = get_uptime() + _INTERVAL_SECONDS

    def _delete_expired_files(self, cutoff_time: float) -> Iterator[None]:
        """Delete the files that were last modified before `cutoff_time`. Yield after each output file."""
        self._journal.delete_expired_segments(cutoff_time)
        paths_in_use = self._get_unacknowledged_output_paths()
        for directory in self._spool.output_directory.iterdir():
            for path in directory.iterdir():
                with suppress(FileNotFoundError):
                    if path.stat().st_mtime < cutoff_time and path not in paths_in_use:
                        path.unlink()
                yield
            with suppress(OSError):  # The directory is not empty.
                directory.rmdir()

    def _get_unacknowledged_output_paths(self) -> set[Path]:
        paths: set[Path] = set()
        for state in self._journal.assignments.values():
            report = state.build_report()
            attempts = [(result.ordinal, result.attempt) for result in report.results]
            if report.running_attempt:
                attempts.append(report.running_attempt)
            for ordinal, attempt in attempts:
                paths.update(self._spool.get_output_path(report.job_id, ordinal, attempt, name) for name in STREAMS)
        return paths
