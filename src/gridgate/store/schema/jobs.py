"""The records of a job: the job itself, its tasks and its history."""

from typing import Annotated, Literal

from msgspec import Struct

from gridgate.model.states import JobState, SubjobState
from gridgate.model.views import Reason
from gridgate.scheduling.snapshot import ResourceRequest
from gridgate.store.schema.base import Record
from gridgate.store.schema.nodes import AllocationRecord

MAX_BATCH_BYTES = 4 << 20
"""The most that the jobs of a batch may cost, unless it has only one. Tasks and parents count besides the spec."""

SPEC_REFERENCE_PREFIX = "@"
"""Begins a stored spec that is not JSON, but the staging id of its parts."""

PER_RUN = "per-run"
"""Marks a field of JobRecord that `rerun` resets."""

OrdinalRanges = list[tuple[int, int]]
"""Pairs of a first ordinal and a count."""


class Hold(Record):
    code: str
    text: str
    filter: str | None = None
    wakeable: bool = False
    """The filter that set the hold may end it early."""
    admin_only: bool = False
    """Only an administrator may release or replace the hold."""


class Block(Record):
    """A BLOCK verdict: no job of equal or lower priority starts before this job."""

    filter: str
    reason: Reason
    since: float | None = None
    """The time of the first of the job's consecutive BLOCK verdicts."""


class JobProblem(Record):
    """Identifies the ProblemRecord that lists a waiting job as affected."""

    code: str
    subject: str
    reported_by_filter: bool = False


class StopRequest(Record):
    """The state and reason with which the job ends once its running subjobs have been canceled."""

    state: JobState
    reason: Reason


class PendingChange(Record):
    """A `modify` that the submission filters have yet to evaluate."""

    id: str
    changes: str
    """`model.views.Changes` as JSON, which Lua does not decode."""
    field_names: str
    by_admin: bool = False


class ChangeResult(Record):
    id: str
    refusal: str | None = None


class ProvisionalAllocation(Record, kw_only=True):
    """The resources that the scheduler granted to a job, kept for it until its activation filters have decided."""

    allocations: list[AllocationRecord]
    units: int
    cores: int
    chain: str
    """The names of the activation filters, separated by commas."""
    scheduler_pass: int
    position: int | None = None
    """The job's position in the queue, from 1, at the time of the grant."""
    backfill: bool = False
    growth: bool = False
    """The job is running, and would add these resources to those that it has."""
    spans_nodes: bool = False

    activation_id: int | None = None
    """Identifies the latest request for a verdict, so that the verdict of an earlier one is ignored."""
    filter_queue: str | None = None
    """Set while a verdict is pending."""
    woken: bool = False
    """A filter requested another evaluation while the verdict was pending, so a HOLD verdict takes no effect."""
    reserved: bool = False
    """Kept after a RESERVE verdict, or for an unresponsive filter."""
    unresponsive_filter: str | None = None
    passed_evaluation_id: int | None = None
    """Set once the filters have returned START."""
    release_filters: list[str] = []
    waits_for_earlier_verdicts: bool = False


class MutableSettings(Record, kw_only=True):
    """The fields that admission derives from a job's description, and that `modify` may change while the job runs."""

    priority: int
    rank: str = ""
    """The job's score in the queue. Text, because cjson rounds numbers to 14 digits."""
    name: str = ""
    project: str = ""
    runtime: float | None = None
    estimate: float | None = None
    """The estimated run time, which orders backfill and the small-first queue."""
    estimate_rank: str | None = None
    """The job's score in the order by `estimate`."""
    retries: int = 0
    tolerated_failures: int = 0
    fail_fast: bool = False
    fail_dependents: bool = False
    preemptable: bool = False


class JobSettings(MutableSettings, kw_only=True):
    """All fields that admission derives from a job's description. `modify` replaces them while the job is queued."""

    template: str
    request: ResourceRequest | None = None
    """None until the job has been admitted."""
    request_id: str = ""
    """A digest of `request`. Jobs with the same one share a request queue."""
    max_units: int | None = None
    until_canceled: bool = False
    ordinal_count: int = 0
    prolog_task: int | None = None
    """The number of the NodePrep task."""
    epilog_task: int | None = None
    """The number of the NodeRelease task."""
    end_task: int | None = None


class JobRecord(JobSettings, kw_only=True):
    """A scheduling pass decodes the same JSON as a `scheduling.snapshot.SchedulerJob`."""

    id: int
    owner: str
    state: JobState
    """Changed only by `jobs.set_state` in Lua."""
    submitted: float
    revision: int
    """Incremented by every command that edits the record."""
    from_non_admin: bool = False
    """Submitted with the token of a user who is not an administrator."""
    key: str | None = None
    spec_digest: str | None = None
    """Set for a job with a key, to detect a repeated submission with another description."""
    batch_cost: int = 0
    """What the job counts towards MAX_BATCH_BYTES, if that is enough to limit a batch."""
    has_spec_parts: bool = False
    quarantined: bool = False
    """This record replaces a damaged one: see lua/lib/quarantine.lua."""
    serials_to_cancel: dict[str, list[int]] = {}
    """By node, the assignments that a quarantined job had."""
    run: int = 1
    requeued: float | None = None
    started: Annotated[float | None, PER_RUN] = None
    ended: Annotated[float | None, PER_RUN] = None
    reported: Annotated[bool, PER_RUN] = False
    """A waiter has reported the end of this run."""
    has_unfinished_parents: bool = False
    missing_parent: int | None = None
    """A parent job that does not exist, or that expired without finishing."""
    pending_change: PendingChange | None = None
    last_change: ChangeResult | None = None
    may_repeat_events: Annotated[bool, PER_RUN] = False
    """Set by a verdict or a retry, after which equal events can follow. Adding an event then searches the history."""

    # Why the job waits, or why it failed.
    reason: Annotated[Reason | None, PER_RUN] = None
    reason_filter: str | None = None
    next_evaluation: float | None = None
    """When a hold ends, or the activation filters are called again."""
    in_queue: bool = False
    hold: Hold | None = None
    hold_until: float | None = None
    block: Block | None = None
    backfill_after: Annotated[float, PER_RUN] = 0
    grow_after: float = 0

    # Activation.
    provisional: ProvisionalAllocation | None = None
    passed_evaluation_id: Annotated[int | None, PER_RUN] = None
    release_filters: list[str] = []
    """The filters whose `release` is called when the job shrinks or ends."""
    filter_failure_count: Annotated[int, PER_RUN] = 0
    """Consecutive evaluations of this job to which a filter did not respond."""
    problem: JobProblem | None = None

    # Allocated resources, summed over the job's nodes.
    units: int = 0
    cores: int = 0
    busy_units: int = 0
    core_seconds: Annotated[float, PER_RUN] = 0
    core_seconds_updated: float | None = None
    spans_nodes: Annotated[bool, PER_RUN] = False
    excluded_nodes: Annotated[list[str], PER_RUN] = []
    unlaunched_ordinals: Annotated[dict[str, int], PER_RUN] = {}
    """By node, the subjob whose failed launch made the job leave it."""
    avoided_nodes: Annotated[list[str], PER_RUN] = []
    """Those of these nodes whose subjob has not failed on the other nodes too."""
    deadline: float | None = None
    deadline_changed: Annotated[bool, PER_RUN] = False

    # Progress of the subjobs.
    subjob_counts: dict[SubjobState, int]
    task_count: int = 0
    """Includes the barriers between groups of tasks."""
    has_task_hash: bool = False
    """Its task records were staged, and so are in a hash of their own."""
    propagation_pending: bool = False
    """Some tasks have yet to be updated: see lua/lib/task_graph.lua."""
    next_unscanned_task: int | None = None
    """At the start of a run, the first task that has yet to be checked for parents."""
    pending_units: int = 0
    """The units that the subjobs which may start now could use together."""
    active_assignments: int = 0
    """Assignments whose subjobs count as RUNNING."""
    lost_assignments: int = 0
    """Assignments on unresponsive nodes for which the job still waits."""
    uncleared: int = 0
    """UNKNOWN subjobs that may still be running."""
    ignored_failures: int = 0
    """Failures of NodePrep, NodeRelease and Service subjobs, which do not fail the job."""
    step_failed: Annotated[bool, PER_RUN] = False
    first_failure: Annotated[str | None, PER_RUN] = None
    dispatch_closed: Annotated[bool, PER_RUN] = False
    """No further subjob starts."""
    stop_request: Annotated[StopRequest | None, PER_RUN] = None
    output_bytes: Annotated[int, PER_RUN] = 0
    output_truncated: Annotated[bool, PER_RUN] = False

    # Derived from the other fields at each write, for the scheduler. See SchedulerJob.
    allocation_state: Literal["provisional", "reserved", "running"] | None = None
    requested_units: int
    can_shrink: bool = False
    growth_pending: bool = False


class TaskRecord(Record, kw_only=True):
    """The progress of one task. A record without subjobs is a barrier between groups of tasks.

    The task's pending subjobs are those from `next_ordinal` on, and those in the job's retry ranges.
    """

    number: int
    """The task's index in its job, from 0."""
    type: str
    """A TaskType, or empty for a barrier."""
    first_ordinal: int
    count: int
    next_ordinal: int
    pending_count: int
    unfinished_count: int
    min_units: int
    max_units: int
    job: int = 0
    children: list[int] = []
    unfinished_parents: int = 0
    rerunnable: bool = False
    max_failures: int | None = None

    runnable: bool = False
    """All its parents have ended, so its subjobs may start."""
    complete: bool = False
    """All its subjobs have ended, and its children have been updated."""
    updated_child_count: int = 0
    """Set while only some of its children have been updated."""
    failed: bool = False
    failure_count: int = 0
    parent_failed: bool = False
    skipped: bool = False
    """Its subjobs are NOEXEC because of an earlier failure."""
    estimated_duration: float | None = None
    duration_samples: int = 0


class HistoryRecord(Struct, array_like=True):
    time: float
    kind: str
    text: str
    filter: str
    result: str
    repeats: int = 1
    last_time: float | None = None


class ChunkIndexRecord(Record):
    """Locates the output of one subjob's latest attempt in the job's list of chunks."""

    attempt: int
    sizes: tuple[int, int]
    """The bytes received of standard output and standard error."""
    positions: list[int]
