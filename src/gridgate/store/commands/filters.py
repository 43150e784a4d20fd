"""Commands that lease and commit batches of filter work, and that keep the filters' own state."""

from msgspec import Struct

from gridgate.model.views import Reason
from gridgate.policy.evaluation import FilterCall
from gridgate.store.commands.base import ConditionalReply, EmptyReply, ReadCommand, WriteCommand
from gridgate.store.commands.jobs import StagedTasks
from gridgate.store.schema.base import Record
from gridgate.store.schema.filters import FilterRequest, FilterStage, QueueKind
from gridgate.store.schema.jobs import JobSettings


class Admission(Record):
    """What the store needs of a job that passed the submission filters."""

    settings: JobSettings
    spec_index: int
    """The one-based index of the job's new description among the blobs."""
    tasks_json: list[str] = []
    staged_tasks: StagedTasks | None = None
    pending_units: int = 0
    hold_until: float | None = None
    added_parents: list[int] = []
    removed_parents: list[int] = []


class ActivationVerdict(Record):
    code: int
    filter: str
    reason: str = ""
    hold_until: float | None = None
    max_units: int | None = None
    failure: str | None = None
    """If the filter did not respond, one of NO_RESPONSE_RESULTS."""
    problem: str | None = None
    """The code of a problem that the filter reports with a HOLD verdict."""
    release_filters: list[str] = []


class FilterResult(Record):
    """The result of one FilterRequest: `admission` or `refusal`, or `verdict`, or for a cleanup call only `calls`."""

    calls: list[FilterCall] = []
    notes: list[str] = []
    admission: Admission | None = None
    refusal: Reason | None = None
    verdict: ActivationVerdict | None = None


class FilterMetricsUpdate(Struct):
    filter: str
    result_counts: dict[str, int] = {}
    microseconds: int = 0
    max_microseconds: int = 0
    responded_to_submission: bool = False
    responded_to_activation: bool = False


class BatchCommit(Record):
    filter_queue: str
    requests: list[FilterRequest]
    results: list[FilterResult]
    """For the first requests. The others stay in their queue."""
    metrics: list[FilterMetricsUpdate]


class LeaseRequest(Record):
    worker_id: str
    policy_digest: str
    lease_seconds: float
    max_batches: int
    batch_sizes: dict[str, int]
    """By filter queue. The default is 1."""


class Batch(Struct):
    filter_queue: str = ""
    """Empty if nothing was leased."""
    requests: list[FilterRequest] = []
    has_other_queues: bool = False
    policy_changed: bool = False

    @property
    def kind(self) -> QueueKind:
        return QueueKind(self.filter_queue.partition(":")[0])

    @property
    def filter_names(self) -> list[str]:
        """The chain of a batch in the activate stage."""
        return self.filter_queue.partition(":")[2].split(",")


class CommitAndLeaseBatch(WriteCommand[Batch]):
    stage: FilterStage
    lease_owner: str
    commit: BatchCommit | None = None
    lease: LeaseRequest | None = None


class WakeJobs(WriteCommand[EmptyReply]):
    job_ids: list[int]


class GetFilterState(ReadCommand[EmptyReply]):
    filter: str
    key: str


class SwapFilterState(WriteCommand[ConditionalReply]):
    filter: str
    key: str


class SetFilterNotes(WriteCommand[EmptyReply]):
    filter: str
    notes_json: str


class FilterMetrics(Struct):
    result_counts: dict[str, int] = {}
    notes: dict[str, str] = {}
    microseconds: int = 0
    max_microseconds: int = 0


class FilterMetricsReply(Struct):
    metrics: dict[str, FilterMetrics] = {}


class GetFilterMetrics(ReadCommand[FilterMetricsReply]):
    filters: list[str]
