"""The assignment journal: rebuilds the shim's state from the status file, appends to that file, and compacts it."""

import logging
import os
from contextlib import suppress

from gridgate.files import path_exists
from gridgate.processes import read_boot_id
from gridgate.shim import status_file
from gridgate.shim.archive import Archive
from gridgate.shim.spool import Spool
from gridgate.shim.state import AssignmentState, Attempt
from gridgate.shim.status_file import FORMAT_VERSION, AssignmentRecord, Record, StatusFile

log = logging.getLogger(__name__)

_COMPACTION_THRESHOLD_BYTES = 1 << 20


class Journal:
    def __init__(self, spool: Spool, backlog_descriptor: int) -> None:
        self.boot_id = read_boot_id()
        self.header = status_file.Header(FORMAT_VERSION)
        self.newest_worker_start_ns = 0
        self.assignments: dict[int, AssignmentState] = {}
        """The unacknowledged assignments, by serial."""
        self.archive = Archive(spool.archive_directory)

        content = spool.status_file.read_bytes() if path_exists(spool.status_file) else b""
        self.file = StatusFile(spool.status_file, backlog_descriptor)
        for record in status_file.parse_records(content + self.file.read_backlog()):
            self._replay_record(record)
        for state in self.assignments.values():
            self._finish_replay(state)
        if not self.header.spool_id:
            # The file is new or has lost its header. A new id tells the worker that earlier records may be missing.
            self.header.spool_id = os.urandom(8).hex()
            self._compact()

    def try_append(self, record: Record, *, sync: bool = False) -> None:
        """Append `record`. After a write error such as a full disk, keep it in the backlog."""
        try:
            self.file.append(record, sync=sync)
        except OSError as error:
            log.warning("Cannot append to the status file: error=%s", error)
            with suppress(OSError):  # A lost record makes a later shim less certain, but never wrong.
                self.file.add_to_backlog(record)

    def register_worker(self, worker_start_ns: int) -> None:
        self.newest_worker_start_ns = worker_start_ns
        self.try_append(status_file.WorkerConnected(self.boot_id, worker_start_ns))

    def acknowledge_assignments(self, serials: list[int]) -> None:
        self.try_append(status_file.Acknowledged(serials))
        self._archive_assignments(serials)
        if self.file.bytes_since_rewrite > _COMPACTION_THRESHOLD_BYTES:
            try:
                self._compact()
            except OSError as error:
                log.warning("Cannot compact the status file: error=%s", error)

    def refuse_assignment(self, serial: int) -> None:
        """Ensure that no assignment up to `serial` is accepted from now on."""
        if serial > self.header.last_serial:
            self.header.last_serial = serial
            self.try_append(status_file.Refused(serial), sync=True)

    def delete_expired_segments(self, cutoff_time: float) -> None:
        """Delete the archive segments that were written before `cutoff_time`, after recording that in the header."""
        if segments := self.archive.find_expired_segments(cutoff_time):
            last_serial = max(segment.last_serial for segment in segments)
            self.header.last_expired_serial = max(self.header.last_expired_serial, last_serial)
            self._compact()
            for segment in segments:
                segment.path.unlink()

    def _compact(self) -> None:
        """Flush the archive, and rewrite the status file without the acknowledged assignments."""
        self.archive.flush()
        records: list[Record] = [self.header, status_file.WorkerConnected(self.boot_id, self.newest_worker_start_ns)]
        for state in self.assignments.values():
            records += state.iter_records()
        self.file.rewrite(records)

    def _archive_assignments(self, serials: list[int]) -> None:
        for serial in serials:
            if serial in self.assignments and not self.assignments[serial].attempt:
                self.archive.add_report(self.assignments.pop(serial).build_report())

    def _replay_record(self, record: Record) -> None:
        match record:
            case status_file.Header():
                self.header = record
            case status_file.WorkerConnected():
                self.newest_worker_start_ns = record.worker_start_ns if record.boot_id == self.boot_id else 0
            case status_file.Acknowledged():
                self._archive_assignments(record.serials)
            case _:
                self.header.last_serial = max(self.header.last_serial, record.serial)
                if isinstance(record, status_file.Accepted):
                    self.assignments[record.serial] = AssignmentState(record)
                elif state := self.assignments.get(record.serial):
                    self._replay_progress(state, record)

    def _replay_progress(self, state: AssignmentState, record: AssignmentRecord) -> None:
        # Ordinals must be consecutive. After a missing record, the state of the remaining launches is unknown.
        next_ordinal = state.results[-1].ordinal + 1 if state.results else None
        match record:
            case status_file.Starting() if state.attempt is None and next_ordinal in (None, record.ordinal):
                state.attempt = Attempt(state.accepted.job_id, record)
            case status_file.Spawned() if state.attempt and not state.attempt.spawned:
                state.attempt.spawned = record
            case status_file.Terminating() if state.attempt:
                state.attempt.pending_outcome, state.attempt.exit_code = record.outcome, record.exit_code
            case status_file.Ended() if next_ordinal is not None and record.result.ordinal < next_ordinal:
                pass  # A duplicate from the backlog.
            case status_file.Ended():
                expected_ordinal = state.attempt.starting.ordinal if state.attempt else next_ordinal
                if expected_ordinal in (None, record.result.ordinal):
                    state.results.append(record.result)
                    state.attempt = None
                else:
                    state.is_remainder_unstarted = False
            case status_file.DeadlineUpdated():
                state.accepted.cancel_deadline = record.cancel_deadline
            case status_file.Closed():
                state.closed = record
                if record.launch_count == len(state.results):
                    state.attempt = None  # If there was one, its spawn failed.

    def _finish_replay(self, state: AssignmentState) -> None:
        """Decide whether the replayed records prove that the remaining launches never started."""
        if state.closed and state.closed.launch_count == state.launch_count:
            return
        state.is_inherited = True
        # Records are missing if the count differs, and unsynced ones may be missing after a reboot.
        if state.closed or state.accepted.boot_id != self.boot_id:
            state.is_remainder_unstarted = False
