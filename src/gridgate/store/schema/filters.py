"""The records of filter work: queued requests, leased batches, and the filters' health."""

from enum import StrEnum
from typing import Literal

from gridgate.store.schema.base import Record

FilterStage = Literal["submit", "activate"]


class QueueKind(StrEnum):
    """A filter queue is named `<kind>:<chain>`. Each chain has its own, so a slow filter delays only its own jobs.

    `<chain>` is a template's name in the submit stage, and filter names separated by commas in the activate stage.
    """

    SUBMISSION = "submission"
    REVERT_SUBMISSION = "revert_submission"
    ACTIVATION = "activation"
    REVERT_ACTIVATION = "revert_activation"
    RELEASE = "release"


STAGE_BY_QUEUE_KIND: frozendict[QueueKind, FilterStage] = frozendict(
    {
        QueueKind.SUBMISSION: "submit",
        QueueKind.REVERT_SUBMISSION: "submit",
        QueueKind.ACTIVATION: "activate",
        QueueKind.REVERT_ACTIVATION: "activate",
        QueueKind.RELEASE: "activate",
    }
)


class FilterRequest(Record, kw_only=True):
    """The input for one evaluation of a chain, or for a cleanup call (a revert or a release)."""

    job: int
    evaluation_id: int
    """Ties a revert or a release to the evaluation that it concerns. Later evaluations have higher ids."""
    state: str
    owner: str = ""
    hold_until: float | None = None

    # Submission.
    from_non_admin: bool = False
    change_id: str | None = None
    changes: str | None = None
    change_by_admin: bool = False
    recent_runtimes: list[float] = []

    # Activation and release.
    activation_id: int | None = None
    scheduler_pass: int = 0
    position: int = 0
    backfill: bool = False
    resource_count: int = 0
    cores: int = 0
    core_seconds: float = 0

    # Cleanup calls.
    sequence: int | None = None
    """Orders the call in its queue, and makes it a unique member."""
    retry_count: int = 0
    member: str | None = None
    """In a leased batch, the queue member to remove when the call is committed."""


class BatchRecord(Record):
    """Requests that a control worker has leased. They stay in their queue until committed, so a crash loses none."""

    worker_id: str
    lease_owner: str
    expires: float
    requests: list[FilterRequest]


class CleanupRetry(Record):
    """A cleanup call to which a filter did not respond, waiting for its backoff."""

    filter_queue: str
    request: FilterRequest


class FilterFailure(Record):
    """An activation filter that has failed to respond, to all calls or on certain jobs."""

    filter: str
    failure_count: int
    """The jobs on which it has failed for the first time since it last responded."""
    retry_at: float
    """The earliest time of the next probe."""
    code: str
    """The reason code of the jobs that wait for it."""
    text: str
    since: float | None = None
    responding: bool = False
    """It has responded since it last failed on a new job."""
    slow: bool = False
    """Its latest failure was slow, so evaluations are throttled. See lua/lib/filter_failures.lua."""
    deferral_incomplete: bool = False
    """Throttled jobs with a pending verdict remain, because there were too many to defer in one call."""
    probe_job: int | None = None
    preferred_job: int | None = None
    """The job that has precedence as the next probe."""
