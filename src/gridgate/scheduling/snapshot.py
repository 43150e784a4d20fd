"""The input (`Snapshot`) and the output (`Plan`) of a scheduling pass.

Times are seconds since the epoch, and memory is in MB. A unit is what a job counts its size in: a core, a socket, a
node or a GPU.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from gridgate.model.job import GroupOperator, Unit

Mode = Literal["queued", "balanced"]
Order = Literal["submitted", "small-first"]


class Node(Struct, frozen=True):
    name: str
    cores: int
    sockets: int = 1
    gpus: int = 0
    memory: int = 0
    groups: tuple[str, ...] = ()
    state: Literal["online", "draining", "unreachable"] = "online"
    admins_only: bool = False
    """The node cannot switch accounts, so it runs no job that was submitted with an ordinary user's token."""


class ResourceRequest(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """Everything that determines whether a job fits.

    Jobs with equal requests share a queue: if the first does not fit, the others need not be tried.
    """

    unit: Unit = Unit.CORE
    min_units: int = 1
    """Units needed to start. At least `allocation_step`."""
    allocation_step: int = 1
    """The size of the largest task. Each node's units are a multiple of it, so that every task fits."""
    may_span: bool = False
    """If no eligible node is as large as `allocation_step`, a task may take its units from several nodes."""
    exclusive: bool = False
    single_node: bool = False
    groups: tuple[str, ...] = ()
    operator: GroupOperator = GroupOperator.INTERSECT
    requested_nodes: tuple[str, ...] = ()
    required_nodes: tuple[str, ...] = ()
    """The job needs exclusive use of all of these."""
    min_cores_per_node: int = 0
    max_cores_per_node: int = 0
    """0 means no limit, here and for `max_node_memory`."""
    min_node_memory: int = 0
    max_node_memory: int = 0
    memory_per_unit: int = 0
    order_by: tuple[str, ...] = ()
    from_admin: bool = True


class Allocation(Struct, omit_defaults=True):
    """The resources of one job on one node: in use, provisional, or held under a RESERVE verdict."""

    node: str
    units: int
    cores: int
    gpus: int = 0
    memory: int = 0
    busy_units: int = 0
    """Units on which subjobs run now."""
    target_units: int | None = None
    """Set while the job is preempted: it releases the units above this number as their subjobs end."""


class SchedulerJob(Struct):
    """The scheduler's view of a waiting or running job."""

    id: int
    priority: int
    request: ResourceRequest
    requested_units: int
    """Units that the job could use now, including those that it holds. Already capped by its maximum."""
    submitted: float
    runtime: float | None = None
    """The declared run time, which is enforced as a limit."""
    estimate: float | None = None
    """The estimated run time, used only for sorting: see `estimates`."""
    backfill_after: float = 0
    """A filter refused a backfill, so none is granted before this time."""

    # The remaining fields apply to jobs that have allocations or have started.
    allocation_state: Literal["waiting", "provisional", "reserved", "running"] = "waiting"
    """`provisional`: the allocation awaits the activation verdict. `reserved`: the verdict was RESERVE."""
    allocations: list[Allocation] = []
    """Includes provisional allocations for growth."""
    started: float | None = None
    grow_after: float = 0
    """No growth before this time: a filter refused it, or is evaluating it."""
    can_shrink: bool = False
    """The job is preemptable and has subjobs yet to start, so it can release units between subjobs."""
    excluded_nodes: tuple[str, ...] = ()
    """The nodes on which the job's NodePrep task failed."""
    avoided_nodes: tuple[str, ...] = ()
    """The nodes on which a launch failed. They are used only if the job cannot run without them."""
    growth_pending: bool = False
    """A verdict on growth is pending, so preemptions for this job stay active despite `grow_after`."""


class RequestQueue(Struct):
    """The waiting jobs with one resource request that may start now. A snapshot may hold only the head of each list."""

    request: ResourceRequest
    by_rank: Sequence[SchedulerJob]
    """Sorted by descending priority, then id."""
    by_estimate: Sequence[SchedulerJob] = ()
    """The jobs that have an estimate, sorted by descending priority, then estimate."""


class QueueBlock(Struct):
    """The blocker: the first job in the queue with a BLOCK verdict. No other job of equal or lower priority starts."""

    job: SchedulerJob
    due: bool
    """The filter is due for evaluation, so the job gets a grant if it fits. The job is in no `RequestQueue`."""


class Snapshot(Struct):
    now: float
    nodes: Sequence[Node]
    queues: Sequence[RequestQueue]
    allocated_jobs: Sequence[SchedulerJob] = ()
    """Jobs with allocations, and running jobs that have none because they were preempted or lost their node."""
    block: QueueBlock | None = None
    mode: Mode = "queued"
    order: Order = "submitted"
    backfill: bool = True
    last_seen_job: SchedulerJob | None = None
    """Set if some request queues are missing. All their jobs rank after this one."""


class Grant(Struct, omit_defaults=True):
    """A provisional allocation that starts or grows a job. `allocations` are added to those that it holds."""

    job: int
    allocations: list[Allocation]
    backfill: bool = False
    spans_nodes: bool = False
    """The job's tasks take their units from several nodes."""


class Preemption(Struct):
    job: int
    node: str
    target_units: int | None
    """None cancels an earlier preemption."""


class Plan(Struct):
    """The changes to make. A pass over a snapshot that already reflects the last plan returns an empty plan."""

    grants: list[Grant] = []
    """In the order in which they must be applied."""
    preemptions: list[Preemption] = []
    evictions: list[int] = []
    """Ids of jobs with a RESERVE verdict that lose their allocations to the blocker. Applied before the grants."""
