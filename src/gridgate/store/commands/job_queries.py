"""Commands that read jobs, their results and their output."""

from msgspec import Struct

from gridgate.model.states import JobState
from gridgate.store.commands.base import EmptyReply, ReadCommand
from gridgate.store.schema.jobs import HistoryRecord, JobRecord, OrdinalRanges, TaskRecord
from gridgate.store.schema.nodes import AssignmentRecord


class JobsReply(Struct):
    jobs: list[JobRecord]


class GetJobs(ReadCommand[JobsReply]):
    job_ids: list[int]
    skip_missing: bool = False


class ListJobs(ReadCommand[JobsReply]):
    limit: int
    states: list[JobState] = []
    owner: str | None = None
    before: int | None = None


class ListQueueHead(ReadCommand[JobsReply]):
    limit: int


class JobIdReply(Struct):
    job_id: int | None = None


class FindJobId(ReadCommand[JobIdReply]):
    owner: str
    key: str | None = None


class ParentSummary(Struct):
    count: int
    first_ids: list[int] = []
    failed_id: int | None = None
    """The first of `first_ids` that is Failed or Canceled."""
    failed_state: JobState | None = None


class ParentsReply(Struct):
    summaries: list[ParentSummary]


class GetUnfinishedParents(ReadCommand[ParentsReply]):
    job_ids: list[int]
    limit: int


class GetJobSpec(ReadCommand[EmptyReply]):
    job_id: int


class GetSpecPart(ReadCommand[EmptyReply]):
    staging_id: str
    part_index: int


class HistoryReply(Struct):
    events: list[HistoryRecord]


class GetHistory(ReadCommand[HistoryReply]):
    job_id: int


class OutputReply(Struct):
    cursor: int
    more: bool
    truncated: bool = False


class GetOutput(ReadCommand[OutputReply]):
    job_id: int
    cursor: int
    last_ordinal: int | None = None


class ResultPageReply(Struct):
    dispatch_closed: bool
    quarantined: bool
    tasks: list[TaskRecord]
    assignments: list[AssignmentRecord]
    retry_ranges: OrdinalRanges
    next_retry_ordinal: int | None
    next_non_normal_page: int | None


class GetResultPage(ReadCommand[ResultPageReply]):
    job_id: int
    page: int
    task_numbers: list[int]
