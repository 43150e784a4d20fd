"""Runs assignments: launches their commands sequentially, enforces their deadlines and records their results."""

import logging
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from math import inf

from gridgate.processes import ProcessSnapshot, get_uptime
from gridgate.shim import status_file
from gridgate.shim.capture import (
    CapturePool,
    create_output_directory,
    delete_capture,
    keep_nonempty_output,
    publish_output,
)
from gridgate.shim.disk_space import DiskSpaceMonitor
from gridgate.shim.inheritance import ReaperLink, set_launch_tag
from gridgate.shim.journal import Journal
from gridgate.shim.launcher import Launcher
from gridgate.shim.process_tracker import MARKER_VARIABLE, ProcessTracker
from gridgate.shim.protocol import Assignment, Launch, Outcome, Report, Result
from gridgate.shim.spawn import NOT_LAUNCHED_EXIT_CODE, LaunchError, describe_launch_failure, write_launch_failure
from gridgate.shim.spool import Spool
from gridgate.shim.state import AssignmentState, Attempt

log = logging.getLogger(__name__)

_TERMINATION_POLL_SECONDS = 0.03
_INHERITED_POLL_SECONDS = 0.2
_RETRY_SECONDS = 0.2
_DESCRIPTORS_PER_OPEN_CAPTURE = 16
"""An open capture has three descriptors, so open captures use less than a fifth of the limit."""


class Runner:
    def __init__(self, spool: Spool, journal: Journal, reaper: ReaperLink) -> None:
        self._spool = spool
        self._journal = journal
        self._reaper = reaper
        self.launcher = Launcher()
        self._disk_space = DiskSpaceMonitor(spool)
        self._capture_pool = CapturePool(spool)
        self._max_open_captures = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS_PER_OPEN_CAPTURE
        self.running_assignments = {state for state in journal.assignments.values() if state.attempt}
        self._tracker = ProcessTracker(journal.header.spool_id, self.running_assignments)
        self.unsent_reports: list[Report] = []
        self.cancel_grace = 5.0
        self.next_poll_time = 0.0
        """The uptime at which `poll_assignments` is due."""

    def adopt_attempts(self) -> None:
        """Take over the attempts that a previous shim left running. Call this once, before any other method."""
        reaper_children = self._reaper.list_children() if self.running_assignments else []
        for state in list(self.running_assignments):
            attempt = state.attempt
            assert attempt
            self._publish_output(attempt)
            if state.accepted.boot_id != self._journal.boot_id:
                known_outcome = None if attempt.exit_code is None else attempt.pending_outcome
                self._finish_attempt(state, attempt, known_outcome or "vanished")
            elif not self._reaper.identify_command(attempt, self._tracker.get_marker(attempt), reaper_children):
                log.info("Launch returned, because its shim died before the spawn: %s", attempt)
                state.attempt, state.closed = None, status_file.Closed(state.accepted.serial, len(state.results))
                self._journal.try_append(state.closed)
                self._advance_assignment(state)
        for path in self._spool.capture_directory.iterdir():
            with suppress(OSError):
                path.unlink()

    def check_health(self) -> str:
        """Return why the node cannot launch commands, or an empty string if it can."""
        if node_error := self._disk_space.check_space():
            return node_error
        try:
            if self._journal.file.has_backlog:
                self._journal.file.flush_backlog()
        except OSError as error:
            return f"cannot write its status file: {error.strerror}."
        return ""

    def accept_assignment(self, assignment: Assignment) -> None:
        """Start the first launch of `assignment`, unless its serial was already accepted or refused."""
        journal, now = self._journal, get_uptime()
        if assignment.serial <= journal.header.last_serial:
            return
        journal.header.last_serial = assignment.serial
        accepted = status_file.Accepted(
            serial=assignment.serial,
            job_id=assignment.job_id,
            metadata=assignment.metadata,
            boot_id=journal.boot_id,
            time_limit=assignment.time_limit,
            cancel_deadline=None if assignment.cancel_after is None else now + assignment.cancel_after,
        )
        state = journal.assignments[assignment.serial] = AssignmentState(accepted)
        state.assignment = assignment
        state.pending_launches = assignment.launches[::-1]
        state.start_deadline = now + assignment.start_within
        create_output_directory(self._spool, assignment.job_id)
        node_error = self.check_health()
        try:
            journal.file.append(accepted)
        except OSError as error:
            node_error = f"cannot write its status file: {error.strerror}."
        if node_error:
            self._set_node_error(state, node_error)
        self._advance_assignment(state)

    def cancel_assignment(self, serial: int) -> None:
        if (state := self._journal.assignments.get(serial)) and state.attempt:
            state.pending_launches = []
            self._terminate_attempt(state.attempt, "canceled", "Attempt canceled: %s")

    def update_deadline(self, serial: int, cancel_after: float | None) -> None:
        if state := self._journal.assignments.get(serial):
            state.accepted.cancel_deadline = None if cancel_after is None else get_uptime() + cancel_after
            self.next_poll_time = 0
            self._journal.try_append(status_file.DeadlineUpdated(serial, state.accepted.cancel_deadline))

    def close_assignment(self, state: AssignmentState) -> None:
        """Drop the pending launches, which the worker then requeues, and publish the running attempt's output."""
        state.pending_launches = []
        if not state.closed and not state.is_inherited:
            state.closed = status_file.Closed(state.accepted.serial, state.launch_count)
            self._journal.try_append(state.closed)
        if state.attempt and state.attempt.capture:
            self._publish_output(state.attempt)

    def reap_commands(self) -> None:
        """Record the result of each command that has exited, and start the next launch of its assignment."""
        self._tracker.reap_children(self._record_exit)

    def _record_exit(self, state: AssignmentState, pid: int, exit_code: int) -> None:
        attempt = state.attempt
        assert attempt
        attempt.exit_code = exit_code
        try:
            if exit_code == NOT_LAUNCHED_EXIT_CODE and (reason := self.launcher.pop_failure_reason(pid)):
                log.warning("Launch failed: %s reason=%r", attempt, reason)
                attempt.pending_outcome = attempt.pending_outcome or "not_launched"
            if not self._tracker.has_orphans(attempt, pid):
                self._finish_attempt(state, attempt, attempt.pending_outcome or "exited")
                return
            # They have no allocation, and could overlap with the subjob's next attempt.
            if not attempt.pending_outcome:
                log.info("Terminating the orphans of an exited command: %s", attempt)
        except Exception:
            log.exception("Cannot finish an attempt, and will retry: %s", attempt)
        self.next_poll_time = 0
        if state.attempt is attempt:
            self._set_pending_outcome(attempt, attempt.pending_outcome or "exited")

    def poll_assignments(self) -> None:
        """Enforce deadlines, and check the attempts whose end SIGCHLD does not signal."""
        now, get_snapshot = get_uptime(), cache(lambda: ProcessSnapshot(MARKER_VARIABLE))
        self._collect_inherited_exit_codes()
        next_poll_time = inf
        for state in list(self.running_assignments):
            try:
                self._poll_assignment(state, now, get_snapshot)
                if state.attempt:
                    next_poll_time = min(next_poll_time, self._get_next_poll_time(state, state.attempt))
            except Exception:
                log.exception("Cannot check an assignment, and will retry: job_id=%d", state.accepted.job_id)
                next_poll_time = min(next_poll_time, now + _RETRY_SECONDS)
        self.next_poll_time = next_poll_time

    def _collect_inherited_exit_codes(self) -> None:
        attempts = [state.attempt for state in self.running_assignments if state.attempt and not state.attempt.is_child]
        if not attempts:
            self._reaper.clear_records()
            return
        if not self._reaper.is_alive():
            for attempt in attempts:
                attempt.is_reaper_child = False
        self._reaper.collect_exit_codes(attempts)

    def _poll_assignment(self, state: AssignmentState, now: float, get_snapshot: Callable[[], ProcessSnapshot]) -> None:
        attempt = state.attempt
        if attempt is None:  # An error interrupted the step from one launch to the next.
            self._advance_assignment(state)
            return
        self._enforce_deadlines(state, attempt, now)
        needs_snapshot = attempt.pending_outcome or not (attempt.is_child or attempt.is_reaper_child)
        if needs_snapshot and (outcome := self._tracker.poll_attempt(attempt, get_snapshot(), now, self.cancel_grace)):
            self._finish_attempt(state, attempt, outcome)

    def _enforce_deadlines(self, state: AssignmentState, attempt: Attempt, now: float) -> None:
        accepted = state.accepted
        if now >= state.start_deadline and not state.closed and not state.is_inherited:
            self.close_assignment(state)
            self.unsent_reports.append(state.build_report())
        if accepted.cancel_deadline and now >= accepted.cancel_deadline:
            state.pending_launches = []
            self._terminate_attempt(attempt, "canceled", "Attempt canceled because its job timed out: %s")
        elif accepted.time_limit and now >= attempt.starting.uptime + accepted.time_limit:
            self._terminate_attempt(attempt, "timed_out", "Attempt timed out: %s")

    def _get_next_poll_time(self, state: AssignmentState, attempt: Attempt) -> float:
        if attempt.pending_outcome:
            return get_uptime() + _TERMINATION_POLL_SECONDS
        if not attempt.is_child:
            return get_uptime() + _INHERITED_POLL_SECONDS
        return min(
            inf if state.closed else state.start_deadline,
            state.accepted.cancel_deadline or inf,
            attempt.starting.uptime + (state.accepted.time_limit or inf),
        )

    def _advance_assignment(self, state: AssignmentState) -> None:
        """Start the next pending launch. If there is none, close the assignment and report it."""
        self.running_assignments.add(state)
        while state.pending_launches and not state.attempt:
            try:
                self._start_attempt(state, state.pending_launches.pop())
            except Exception as error:
                if state.attempt and state.attempt.spawned:
                    log.exception("Unexpected error after a spawn: %s", state.attempt)
                    break
                state.attempt = None
                reason = error.strerror if isinstance(error, OSError) else repr(error)
                self._set_node_error(state, f"cannot launch commands: {reason}.")
        if state.attempt:
            self.next_poll_time = min(self.next_poll_time, self._get_next_poll_time(state, state.attempt))
        else:
            self.close_assignment(state)
            self.unsent_reports.append(state.build_report())
            self.running_assignments.discard(state)

    def _set_node_error(self, state: AssignmentState, node_error: str) -> None:
        state.node_error = node_error
        state.pending_launches = []
        log.error("Assignment returned after a node error: job_id=%d error=%r", state.accepted.job_id, node_error)

    def _start_attempt(self, state: AssignmentState, launch: Launch) -> None:
        """Journal and spawn `launch`. Raise OSError if the node, and not the job, is the cause of a failure."""
        assert state.assignment
        serial = state.accepted.serial
        capture = state.next_capture or self._capture_pool.acquire(state.assignment.account)
        state.next_capture = None
        starting = status_file.Starting(serial, launch.ordinal, launch.attempt, capture.name, time.time(), get_uptime())
        attempt = state.attempt = Attempt(state.accepted.job_id, starting, capture=capture, is_child=True)
        try:
            capture_descriptors = capture.open()
            self._journal.file.append(starting)
            pid = self._spawn_command(state, launch, capture_descriptors)
        except Exception:
            self._capture_pool.release_if_unchanged(capture)
            raise
        if pid is None:
            attempt.exit_code = NOT_LAUNCHED_EXIT_CODE
            self._record_result(state, attempt, "not_launched")
            return
        attempt.spawned = status_file.Spawned(serial, pid, get_uptime())
        self._tracker.add_command(pid, state)
        self._journal.try_append(attempt.spawned)
        if not state.pending_launches or len(self.running_assignments) > self._max_open_captures:
            capture.close()

    def _spawn_command(self, state: AssignmentState, launch: Launch, capture_descriptors: list[int]) -> int | None:
        """Return the pid, or None with the reason in the captured stderr. Only a node error raises OSError."""
        assert state.attempt
        try:
            marker = self._tracker.get_marker(state.attempt)
            set_launch_tag(marker)
            return self.launcher.start_command(state, launch, capture_descriptors, {MARKER_VARIABLE: marker})
        except OSError:
            raise
        except Exception as error:
            reason = describe_launch_failure(error)
            log.warning(
                "Launch failed: %s reason=%r", state.attempt, reason, exc_info=not isinstance(error, LaunchError)
            )
        write_launch_failure(capture_descriptors[2], reason)
        return None

    def _terminate_attempt(self, attempt: Attempt, outcome: Outcome, log_format: str) -> None:
        """Make the next poll signal the processes of `attempt`. Only the first call for an attempt has an effect."""
        if attempt.pending_outcome is None:
            self._set_pending_outcome(attempt, outcome)
            self.next_poll_time = 0
            log.info(log_format, attempt)

    def _set_pending_outcome(self, attempt: Attempt, outcome: Outcome) -> None:
        attempt.pending_outcome = outcome
        self._journal.try_append(status_file.Terminating(attempt.starting.serial, outcome, attempt.exit_code))

    def _finish_attempt(self, state: AssignmentState, attempt: Attempt, outcome: Outcome) -> None:
        if outcome == "vanished":
            log.warning("Attempt lost, with no exit code, after a reboot or the reaper's death: %s", attempt)
        self._record_result(state, attempt, outcome)
        self._advance_assignment(state)

    def _record_result(self, state: AssignmentState, attempt: Attempt, outcome: Outcome) -> None:
        starting, capture, now = attempt.starting, attempt.capture, get_uptime()
        stop_on_failure = state.assignment is not None and state.assignment.stop_on_failure
        if now > state.start_deadline or outcome == "canceled" or (stop_on_failure and attempt.exit_code != 0):
            state.pending_launches = []

        has_output, was_spool_full = False, self._disk_space.was_full_since(starting.uptime)
        if state.pending_launches and capture and capture.is_open_and_empty():
            state.next_capture = capture
        elif not (capture and self._capture_pool.release_if_unchanged(capture)):
            self._publish_output(attempt)
            has_output = keep_nonempty_output(self._spool, attempt.job_id, starting.ordinal, starting.attempt)
            if was_spool_full:
                delete_capture(self._spool, starting.capture_name)

        duration = 0 if outcome == "vanished" else round(now - starting.uptime, 6)
        result = Result(
            starting.ordinal, starting.attempt, outcome, attempt.exit_code, starting.started_at, duration, has_output
        )
        if was_spool_full:
            result.was_spool_full = True
            log.warning("Output may be incomplete, because the spool's disk was full: %s", attempt)
        self._journal.try_append(status_file.Ended(starting.serial, result))
        state.results.append(result)
        state.attempt = None
        self._tracker.remove_attempt(attempt)

    def _publish_output(self, attempt: Attempt) -> None:
        starting = attempt.starting
        publish_output(self._spool, starting.capture_name, attempt.job_id, starting.ordinal, starting.attempt)
        if attempt.capture:
            attempt.capture.close()
            attempt.capture = None
