"""Commands for the cluster as a whole: periodic work, the active policy, status, tokens and migration."""

from msgspec import Struct

from gridgate.model.states import JobState
from gridgate.store.commands.base import EmptyReply, ReadCommand, WriteCommand
from gridgate.store.schema.cluster import ClusterConfig, EventRecord, PolicySummary, TokenRecord


class ControlHeartbeatReply(Struct):
    policy_generation: int


class RecordControlHeartbeat(WriteCommand[ControlHeartbeatReply]):
    worker_id: str
    lease_seconds: float
    lease_owners: list[str]
    library: str


class ReevaluateReply(Struct):
    more: bool
    has_waiting_jobs: bool


class ReevaluateJobs(WriteCommand[ReevaluateReply]):
    pass


class MonitorReply(Struct):
    more: bool
    events: list[EventRecord] = []


class MonitorCluster(WriteCommand[MonitorReply]):
    max_elapsed_seconds: float


class NotifyStage(WriteCommand[EmptyReply]):
    stage: str


class ActivePolicy(Struct):
    config: ClusterConfig
    digest: str | None = None
    generation: int = 0
    """Incremented by each reload."""


class GetPolicy(ReadCommand[ActivePolicy]):
    pass


class GetPolicySummary(ReadCommand[PolicySummary]):
    pass


class SetPolicy(WriteCommand[ActivePolicy]):
    digest: str
    config_json: str
    summary_json: str
    activation_chains: dict[str, str]
    keep_other_policy: bool = False


class StatusReply(Struct):
    job_counts: dict[JobState, int]
    control_worker_count: int
    start_count: int
    wait_ms: int
    reason_counts: dict[str, int] = {}
    seconds_since_monitored: float | None = None
    control_uptime_seconds: float = 0
    """For how long at least one control worker has been alive."""
    unconfirmed_nodes: list[str] = []
    nodes_needing_replay: list[str] = []
    policy_digest: str | None = None


class GetStatus(ReadCommand[StatusReply]):
    pass


class UsageReply(Struct):
    samples: list[tuple[float, int, int]]
    """Time, allocated cores and total cores."""


class GetUsage(ReadCommand[UsageReply]):
    pass


class TokensReply(Struct):
    tokens: list[TokenRecord] = []
    unconfirmed: bool = False


class ListTokens(ReadCommand[TokensReply]):
    hash: str | None = None


class AddToken(WriteCommand[EmptyReply]):
    token: TokenRecord


class RemoveToken(WriteCommand[EmptyReply]):
    hash: str


class ClusterIdReply(Struct):
    cluster_id: str | None = None


class GetClusterId(ReadCommand[ClusterIdReply]):
    pass


class ConfirmReply(Struct):
    cluster_id: str
    last_job_id: int
    unconfirmed: bool
    outdated_job_id: int | None = None
    """The previous `last_job_id`, if this call raised it."""
    revocations_differ: bool = False
    revoked_hashes: set[str] = set()
    """All of them, if `revocations_differ`."""


class ConfirmData(WriteCommand[ConfirmReply]):
    revocation_checksum: int
    last_job_id: int
    may_confirm: bool
    cluster_id: str | None = None


class LibrariesReply(Struct):
    names: list[str] = []


class ListUsedLibraries(WriteCommand[LibrariesReply]):
    max_idle_seconds: float


class MigrationReply(Struct):
    done: bool = False
    old_worker_alive: bool = False


class MigrateData(WriteCommand[MigrationReply]):
    max_records: int
