"""Commands that store and change jobs for a producer."""

from typing import Literal

from msgspec import Struct

from gridgate.model.states import SubjobState
from gridgate.store.commands.base import ConditionalReply, EmptyReply, EnqueueCommand, WriteCommand
from gridgate.store.schema.base import Record
from gridgate.store.schema.jobs import OrdinalRanges, PendingChange


class NewJob(Record, gc=False):
    """The first fields of a JobRecord."""

    template: str
    priority: int
    subjob_counts: dict[SubjobState, int]
    name: str = ""
    project: str = ""
    key: str | None = None
    spec_digest: str | None = None
    batch_cost: int = 0


class SubmitReply(Struct):
    unconfirmed: bool = False
    """Nothing was stored. See store/restore_guard.py."""
    cluster_id: str = ""
    ids: list[int] = []
    existing_indexes: frozenset[int] = frozenset()
    """The zero-based indexes of the jobs that their key had already identified."""


class StageSpecPart(EnqueueCommand[EmptyReply]):
    staging_id: str


class SubmitJobs(EnqueueCommand[SubmitReply]):
    owner: str
    jobs: list[NewJob]
    from_non_admin: bool = False
    more_batches_follow: bool = False


class JobFailure(Struct):
    job_id: int
    code: Literal["not-found", "conflict"]
    text: str


class CancelReply(Struct):
    handled_count: int
    failures: list[JobFailure] = []


class CancelJobs(WriteCommand[CancelReply]):
    job_ids: list[int]
    user: str


class HoldJob(WriteCommand[EmptyReply]):
    job_id: int
    user: str
    is_admin: bool
    hold_until: float | None = None


class ReleaseJob(WriteCommand[EmptyReply]):
    job_id: int
    user: str
    is_admin: bool


class RequestChange(WriteCommand[EmptyReply]):
    job_id: int
    change: PendingChange


class WithdrawChange(WriteCommand[EmptyReply]):
    job_id: int
    change_id: str


class ReplaceMarks(WriteCommand[ConditionalReply]):
    job_id: int
    expected_json: str
    marks_json: str
    history_text: str


class WaiterLeaseReply(Struct):
    held: bool
    """False if another waiter holds the lease."""


class UpdateWaiterLease(WriteCommand[WaiterLeaseReply]):
    job_id: int
    waiter: str
    leave: Literal["reported", "gone"] | None = None
    history_text: str | None = None


class StagedTasks(Struct):
    staging_id: str
    count: int


class StageTaskRecords(EnqueueCommand[EmptyReply]):
    staging_id: str
    first_number: int


class StageRetryRanges(EnqueueCommand[EmptyReply]):
    staging_id: str
    ranges: OrdinalRanges


class RerunJob(EnqueueCommand[ConditionalReply]):
    job_id: int
    revision: int
    user: str
    subjob_count: int
    subjob_counts: dict[SubjobState, int]
    pending_units: int
    staging_id: str
    range_count: int
    tasks_json: list[str] = []
    staged_tasks: StagedTasks | None = None


class RecoverReply(Struct):
    cleared_count: int


class RecoverJob(WriteCommand[RecoverReply]):
    job_id: int
    user: str
    steps_only: bool = False
