"""The commands of a scheduling pass."""

from msgspec import Struct

from gridgate.scheduling.snapshot import Node, Plan, SchedulerJob
from gridgate.store.commands.base import ReadCommand, WriteCommand
from gridgate.store.schema.cluster import ClusterConfig
from gridgate.store.schema.nodes import AllocationRecord


class QueueHead(Struct):
    by_rank: list[SchedulerJob]
    by_estimate: list[SchedulerJob]


class QueuePage(Struct):
    heads: list[QueueHead]
    last_rank: str | None
    """The score of the last queue's first job, if more queues follow."""


class SnapshotReply(Struct):
    now: float
    fencing_token: int
    config: ClusterConfig
    nodes: list[Node]
    allocations: list[AllocationRecord]
    allocated_jobs: list[SchedulerJob]
    free_cores: int
    queue_page: QueuePage
    blocker: SchedulerJob | None
    blocker_due: bool


class GetSnapshot(ReadCommand[SnapshotReply]):
    pass


class GetQueuePage(ReadCommand[QueuePage]):
    free_cores: int
    after_rank: str


class CommitPlanReply(Struct):
    outdated: bool = False
    grant_count: int = 0
    more: bool = False
    """Some grants took effect, and other jobs still wait."""


class CommitPlan(WriteCommand[CommitPlanReply]):
    fencing_token: int
    plan: Plan
