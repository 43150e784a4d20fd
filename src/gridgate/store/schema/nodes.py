"""The records of a node: the node itself, the jobs' allocations on it, and the subjobs assigned to it."""

from typing import Literal

from gridgate.store.schema.base import Record

HEARTBEAT_SECONDS = 1.0
HEARTBEAT_TIMEOUT = 3 * HEARTBEAT_SECONDS
"""After this many seconds without a heartbeat, `recover` treats a node as unresponsive."""

AssignmentState = Literal["running", "dead_unconfirmed", "lost", "abandoned", "cleared"]
"""
running           The node runs the subjobs.
dead_unconfirmed  The command is dead, but `monitoring.node_failure_rerun` keeps it RUNNING until `recover`.
lost              The subjobs are UNKNOWN, and the job waits for their results.
abandoned         The subjobs are UNKNOWN, and the job no longer waits for them.
cleared           `recover` declared the subjobs dead. The record stays so that a late result can correct theirs.
"""


class NodeRegistration(Record, kw_only=True):
    """The fields that a node's worker sets when it registers."""

    name: str
    worker_id: str
    """Identifies the worker process. Commands of an earlier worker are refused."""
    cores: int
    sockets: int
    gpus: int
    memory: int
    boot_id: str
    spool_id: str
    groups: list[str] = []
    admins_only: bool = False


class RefusedHost(Record):
    """A host that tried to register with a name that another host held. See lua/lib/node_names.lua."""

    host_id: str
    time: float


class FailedJob(Record):
    id: int
    owner: str


class LaunchFailures(Record):
    """The failed launches on a node since its last successful one. See lua/lib/launch_failures.lua."""

    jobs: list[FailedJob]
    first_serial: int
    expires: float
    running_serial: int | None = None
    """A later assignment that was reported as running at `running_since`. Its launch may still fail."""
    running_since: float | None = None


class NodeRecord(NodeRegistration, kw_only=True):
    """A scheduling pass decodes the same JSON as a `scheduling.snapshot.Node`."""

    number: int
    """The node's position in the list of node names, from 1. Subjob results store it in place of the name."""
    last_serial: int
    """The serial of the node's latest assignment."""
    last_seen: float
    last_seen_monitor_uptime: float
    redis_run_id: str
    """The `run_id` of the Redis server with which the worker registered."""

    state: Literal["online", "draining", "unreachable"]
    """Derived from the fields below."""
    state_since: float | None = None
    unreachable: bool = False
    work_waiting_since: float | None = None
    """The time of the first heartbeat since the last sync that found jobs to sync."""
    heartbeat_late: bool = False
    drained_by: str | None = None
    fault: str | None = None
    """Why the node cannot launch commands, such as a full spool."""
    launch_failures: LaunchFailures | None = None
    launch_retry_time: float | None = None
    """The node is drained until this time, because of `launch_failures`."""
    needs_replay: bool = False
    """The node's status files hold assignments that Redis does not: Redis was emptied, or restored from a backup."""
    cluster_mismatch: bool = False
    """The status files were written for another cluster id."""
    replay_requested: bool = False
    is_placeholder: bool = False
    """This record replaces a damaged one, and the worker has yet to register again."""
    refused_hosts: list[RefusedHost] = []
    displaced_host_id: str | None = None
    """The host that lost this name while it may have been running subjobs."""


class Resources(Record):
    """An amount of one node's resources."""

    node: str
    units: int
    cores: int
    gpus: int = 0
    memory: int = 0


class AllocationRecord(Resources, kw_only=True):
    """The resources of one node that one job has."""

    job: int
    id: int = 0
    provisional: bool = False
    """Part of the job's ProvisionalAllocation."""
    busy_units: int = 0
    target_units: int | None = None
    """Set by preemption: the job releases the units above this number as their subjobs end."""
    releasing: bool = False
    """The job releases all units as their subjobs end."""
    has_run_assignment: bool = False
    """At least one assignment has run here."""
    runs_node_task: bool = False
    """The job's prolog (NodePrep) or epilog (NodeRelease) is running, and occupies the whole allocation."""
    prolog_done: bool = False
    epilog_started: bool = False


class Slot(Resources, kw_only=True):
    """The part of one allocation that an assignment occupies."""

    allocation_id: int | None = None


class AssignmentRecord(Record, kw_only=True):
    """Consecutive subjobs of one task, which one node runs one after another on the same slots. It never expires."""

    node: str
    serial: int
    """Unique on the node, and increasing."""
    job: int
    task: int
    first_ordinal: int
    count: int
    done_count: int
    state: AssignmentState
    slots: list[Slot]
    """The first is on `node`. Others belong to a subjob that spans nodes."""
    boot_id: str
    spool_id: str
    attempts: list[int] = []
    """Each subjob's attempt number. Empty if all are 1."""
    failure_count: int = 0
    """Failed attempts of each subjob in this run of the job."""
    restart_count: int = 0
    """Attempts of each subjob in this run whose result was lost."""
    occupies_slots: bool = False
    is_node_task: bool = False
    correction_only: bool = False
    """The job has continued without these subjobs, so their results only correct the stored ones."""
    lost_at: float | None = None
    """The monitor uptime at which the assignment became lost."""

    def get_attempt(self, position: int) -> int:
        """Return the attempt number of the subjob at the zero-based `position`."""
        return self.attempts[position] if self.attempts else 1
