"""The commands of a node's worker, and an administrator's commands for nodes."""

from typing import Literal

from msgspec import Struct

from gridgate.model.states import SubjobState
from gridgate.store.commands.base import EmptyReply, ReadCommand, WriteCommand
from gridgate.store.schema.base import Record
from gridgate.store.schema.binary import Stream
from gridgate.store.schema.cluster import DEFAULT_CONFIG, ClusterConfig
from gridgate.store.schema.nodes import AllocationRecord, AssignmentRecord, NodeRecord, NodeRegistration, Slot


class RegisterReply(Struct):
    name_in_use: str | None = None
    """Why the name cannot be taken yet. If it is set, nothing was registered and no other field is."""
    cluster_id: str = ""
    config: ClusterConfig = DEFAULT_CONFIG
    policy_generation: int = 0
    assignments: list[AssignmentRecord] = []
    needs_replay: bool = False
    replay_after_serial: int | None = None
    """Set if `recover` has requested a replay of the assignments with higher serials."""


class RegisterNode(WriteCommand[RegisterReply]):
    node: NodeRegistration
    last_serial: int
    cluster_id: str | None = None
    replayed: bool = False


class NodeHeartbeatReply(Struct):
    must_register: bool = False
    policy_generation: int = 0
    has_work: bool = False


class RecordNodeHeartbeat(WriteCommand[NodeHeartbeatReply]):
    node: str
    worker_id: str
    library: str
    has_fault: bool = False


class AttemptResult(Record):
    state: SubjobState
    attempt: int
    exit_code: int | None = None
    started: float = 0
    duration: float = 0
    failure: str | None = None
    """Completes the sentence "Task N ...", for the reason of a failed job."""
    not_launched: bool = False
    """The command never started, as with a missing working directory or account."""


class AssignmentReport(Record):
    """All results of an assignment so far, then `open_count` subjobs that stay assigned. The rest never started."""

    serial: int
    job: int
    submitted: float
    """Together with `job`, identifies the job even if its id was issued again after Redis lost data."""
    results: list[AttemptResult] = []
    open_count: int = 0
    state: Literal["running", "dead_unconfirmed", "lost"] = "running"


class ChunkHeader(Struct):
    job: int
    submitted: float
    ordinal: int
    attempt: int
    stream: Stream
    offset: int
    """The position of the chunk's first byte in its stream."""


class JobMetadata(Struct):
    id: int
    submitted: float
    owner: str
    seconds_left: float | None = None
    spec_index: int | None = None
    """The one-based index of the job's description among the blobs. Sent with its first assignment on the node."""


class DeadlineUpdate(Struct):
    serial: int
    seconds_left: float | None = None


class SyncReply(Struct):
    must_register: bool = False
    assignments: list[AssignmentRecord] = []
    jobs: list[JobMetadata] = []
    canceled_serials: list[int] = []
    deadline_updates: list[DeadlineUpdate] = []
    truncated_job_ids: list[int] = []


class SyncNode(WriteCommand[SyncReply]):
    node: str
    worker_id: str
    reports: list[AssignmentReport] = []
    chunks: list[ChunkHeader] = []
    fault: str | None = None
    reconciled: bool = False


class ReplayedAssignment(Record, kw_only=True):
    """An assignment in the node's status files that Redis may not have."""

    serial: int
    job: int
    submitted: float
    task: int
    first_ordinal: int
    attempts: list[int]
    slot: Slot
    results: list[AttemptResult]
    running: bool


class ReplayReply(Struct):
    retry: bool = False


class ReplayAssignments(WriteCommand[ReplayReply]):
    node: str
    worker_id: str
    assignments: list[ReplayedAssignment]


class NodeNamesReply(Struct):
    names: list[str] = []


class RequestReplay(WriteCommand[NodeNamesReply]):
    pass


class DrainNode(WriteCommand[EmptyReply]):
    node: str
    user: str


class ResumeNode(WriteCommand[EmptyReply]):
    node: str


class NodesReply(Struct):
    nodes: list[NodeRecord]
    allocations: list[AllocationRecord]


class ListNodes(ReadCommand[NodesReply]):
    pass


class ListNodeNames(ReadCommand[NodeNamesReply]):
    pass
