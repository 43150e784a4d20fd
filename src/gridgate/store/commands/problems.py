"""Commands that report, clear and list the problems that `gridgate status` shows."""

from msgspec import Struct

from gridgate.store.commands.base import EmptyReply, ReadCommand, WriteCommand
from gridgate.store.schema.problems import ProblemRecord


class UpdateProblem(WriteCommand[EmptyReply]):
    """Report the problem that `code` and `subject` identify or, without `text`, clear it."""

    code: str
    subject: str
    text: str | None = None
    job_ids: list[int] = []
    ttl_seconds: float | None = None


class RecordSchedulingPass(WriteCommand[EmptyReply]):
    pass


class AffectedJobs(Struct):
    count: int = 0
    first_ids: list[int] = []


class ProblemEntry(Struct):
    record: ProblemRecord
    jobs: AffectedJobs


class ProblemsReply(Struct):
    now: float
    redis_started: float
    waiting_jobs: AffectedJobs
    """Submitted or Queued."""
    startable_jobs: AffectedJobs
    """Queued, and waiting for nothing but resources."""
    overdue_jobs: AffectedJobs
    """Their next evaluation time or their deadline has passed."""
    unfinished_jobs: AffectedJobs
    problems: list[ProblemEntry] = []
    jobs_by_node: dict[str, AffectedJobs] = {}
    """For each node that is stalled or not online, the jobs with an allocation or an unfinished assignment on it."""
    stalled_nodes: dict[str, float] = {}
    """For each node that sends heartbeats but does not sync, the time since which work has waited for it."""
    waiting_since: float | None = None
    """When the first of `waiting_jobs` was submitted."""
    startable_since: float | None = None
    """When the first of `startable_jobs` was submitted."""
    last_monitored: float | None = None
    control_alive_since: float | None = None
    last_lease_expiry: float | None = None
    """Of the control workers' leases."""


class GetProblems(ReadCommand[ProblemsReply]):
    pass
