"""The shim's in-memory state of an assignment and of its running attempt. All deadlines are uptimes."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from gridgate.processes import ProcessIdentity
from gridgate.shim.capture import Capture
from gridgate.shim.protocol import Assignment, Launch, Outcome, Report, Result
from gridgate.shim.spawn import Spawner
from gridgate.shim.status_file import Accepted, Closed, Ended, Record, Spawned, Starting, Terminating


@dataclass(slots=True, eq=False)
class Attempt:
    """A launch that has started and has no result yet."""

    job_id: int
    starting: Starting
    spawned: Spawned | None = None
    capture: Capture | None = None
    """None once the output is published."""
    is_child: bool = False
    """False if a previous shim spawned the command."""
    is_reaper_child: bool = False
    """Whether the reaper has inherited the command, and therefore records its exit code."""
    exit_code: int | None = None
    pending_outcome: Outcome | None = None
    """Set when the shim decides to terminate the processes."""
    sigterm_time: float | None = None
    """The uptime at which this shim sent SIGTERM."""
    is_killed: bool = False
    known_processes: set[ProcessIdentity] = field(default_factory=set)
    """The attempt's processes in the latest snapshot."""
    empty_since: float | None = None
    """The uptime since which no snapshot has shown a process of the attempt."""

    def __str__(self) -> str:
        """Return the attempt's log fields."""
        return f"job_id={self.job_id} ordinal={self.starting.ordinal} attempt={self.starting.attempt}"


@dataclass(slots=True, eq=False)
class AssignmentState:
    """An accepted assignment that is not yet acknowledged. The fields that `Report` shares are documented there."""

    accepted: Accepted
    results: list[Result] = field(default_factory=list)
    attempt: Attempt | None = None
    closed: Closed | None = None
    is_inherited: bool = False
    is_remainder_unstarted: bool = True
    node_error: str = ""
    assignment: Assignment | None = None
    """None if a previous shim accepted it."""
    pending_launches: list[Launch] = field(default_factory=list)
    """In reverse order."""
    start_deadline: float = 0
    """When the pending launches are returned to the worker."""
    spawner: Spawner | None = None
    next_capture: Capture | None = None
    """The previous launch's capture, if it is still open and empty, for the launch that follows immediately."""

    @property
    def launch_count(self) -> int:
        """The number of launches that have started."""
        return len(self.results) + (self.attempt is not None)

    def build_report(self) -> Report:
        attempt = self.attempt
        return Report(
            serial=self.accepted.serial,
            job_id=self.accepted.job_id,
            metadata=self.accepted.metadata,
            results=self.results,
            running_attempt=(attempt.starting.ordinal, attempt.starting.attempt) if attempt else None,
            is_remainder_unstarted=self.is_remainder_unstarted,
            is_inherited=self.is_inherited,
            node_error=self.node_error,
        )

    def iter_records(self) -> Iterator[Record]:
        """Yield the records from which `Journal` rebuilds this state."""
        yield self.accepted
        for result in self.results:
            yield Ended(self.accepted.serial, result)
        if self.attempt:
            yield self.attempt.starting
            if self.attempt.spawned:
                yield self.attempt.spawned
            if self.attempt.pending_outcome:
                yield Terminating(self.accepted.serial, self.attempt.pending_outcome, self.attempt.exit_code)
        if self.closed:
            yield self.closed
