"""Records of the whole cluster: counters, configuration, the active policy, tokens and the event log."""

from enum import StrEnum
from typing import Self

from msgspec import Struct

from gridgate.model.views import TemplateView
from gridgate.scheduling.snapshot import Mode, Order
from gridgate.settings import (
    ChainSettings,
    MonitoringSettings,
    RerunPolicy,
    RetentionSettings,
    SchedulerSettings,
    Settings,
)
from gridgate.store.schema.base import Record


class MetaRecord(Record):
    """The fields of the `meta` hash. Redis stores each as text."""

    format: str
    cluster_id: str
    redis_run_id: str = ""
    """Changes when Redis restarts, which is when it may have loaded older data."""
    confirmed_run_id: str | None = None
    """The `redis_run_id` in which `confirm_data` last compared the data with a host's record."""
    revocation_checksum: int = 0
    last_job_id: int = 0
    last_lost_job_id: int = 0
    """The highest id that a restore may have lost."""
    last_evaluation_id: int = 0
    last_allocation_id: int = 0
    fencing_token: int = 0
    """A plan is committed only if this has not changed since its snapshot."""
    pass_count: int = 0
    start_count: int = 0
    wait_ms: int = 0
    monitor_uptime: float = 0
    """A clock that runs only while the monitor does, so that an outage does not count towards `node_timeout`."""
    last_monitored: float | None = None
    control_alive_since: float | None = None
    """Since when at least one control worker has been alive."""
    last_sampled: int = 0
    last_scheduled: float | None = None
    """When a scheduling pass last completed, or no job waited for one."""


class ClusterConfig(Struct, frozen=True, kw_only=True):
    """The control workers' settings on which Lua commands and nodes act, so that all hosts use the same."""

    mode: Mode
    order: Order
    backfill: bool
    default_hold_duration: float
    reevaluate_interval: float
    activation_timeout: float
    submission_timeout: float
    node_timeout: float
    give_up_after: float
    forced_rerun: RerunPolicy
    node_failure_rerun: RerunPolicy
    retention: float
    subjob_output: int
    job_output: int

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls.from_sections(settings.scheduler, settings.filters, settings.monitoring, settings.retention)

    @classmethod
    def from_sections(
        cls,
        scheduler: SchedulerSettings,
        filters: ChainSettings,
        monitoring: MonitoringSettings,
        retention: RetentionSettings,
    ) -> Self:
        return cls(
            mode=scheduler.mode,
            order=scheduler.order,
            backfill=scheduler.backfill,
            default_hold_duration=scheduler.default_hold_duration,
            reevaluate_interval=scheduler.reevaluate_interval,
            activation_timeout=filters.activation_timeout,
            submission_timeout=filters.submission_timeout,
            node_timeout=monitoring.node_timeout,
            give_up_after=monitoring.give_up_after,
            forced_rerun=monitoring.forced_rerun,
            node_failure_rerun=monitoring.node_failure_rerun,
            retention=retention.ended_jobs,
            subjob_output=retention.subjob_output,
            job_output=retention.job_output,
        )


DEFAULT_CONFIG = ClusterConfig.from_sections(
    SchedulerSettings(), ChainSettings(), MonitoringSettings(), RetentionSettings()
)
"""Applies until a control worker has stored its own."""


class FilterSummary(Struct):
    name: str
    python: bool
    enforce: bool
    used_by: list[str]


class PolicySummary(Struct):
    """Describes the active policy to producers on hosts that do not have its files."""

    templates: list[TemplateView] = []
    filters: list[FilterSummary] = []


class TokenRecord(Record):
    hash: str
    user: str
    admin: bool
    created: float


class EventType(StrEnum):
    JOB_FAILED = "job_failed"
    JOB_TIMED_OUT = "job_timed_out"
    JOB_CORRECTED = "job_corrected"
    JOB_RERUN = "job_rerun"
    NODE_REGISTERED = "node_registered"
    NODE_STATE_CHANGED = "node_state_changed"
    SUBJOBS_LOST = "subjobs_lost"
    SUBJOBS_FOUND = "subjobs_found"
    SUBJOBS_ABANDONED = "subjobs_abandoned"
    SUBJOBS_CLEARED = "subjobs_cleared"
    SUBJOB_RESTARTED = "subjob_restarted"
    LEASE_EXPIRED = "lease_expired"


class EventRecord(Record):
    """An event for the operator's log. Any command may record one; a control worker writes it to its log."""

    time: float
    type: EventType
    fields: dict[str, str | int]
