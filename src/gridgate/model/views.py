"""The reply types of the producer API. They are also the schemas of `--json` and of the HTTP API."""

from datetime import datetime
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from gridgate.model.states import ExitCode, JobState, SubjobState


class Reason(Struct):
    """A stable `code` for programs, and a `text` for people."""

    code: str
    text: str


class Cause(Struct, omit_defaults=True):
    """One reason why a job waits."""

    code: str
    text: str
    job: int | None = None
    """The id of the job that it waits for."""
    filter: str | None = None
    asked: int | None = None
    """The amount of the resource that the job requests. `free` is the amount available."""
    free: int | None = None
    next_look: float | None = None
    """The Unix time of the next evaluation."""
    expected_start: float | None = None


class Receipt(Struct, gc=False):
    """Confirms that a job is stored."""

    id: int
    created: bool
    """False if a job with the same key existed already."""


class JobView(Struct, kw_only=True):
    id: int
    name: str
    owner: str
    state: JobState
    priority: int
    template: str
    project: str
    key: str | None
    hold_until: datetime | None
    reason: Reason | None
    """Why the job waits, or failed."""
    next_look: datetime | None
    """The next evaluation time: when a hold ends, or a filter is called again."""
    cores: int
    reserved_cores: int
    subjobs: dict[SubjobState, int]
    """The subjob count by state, without zero counts."""
    uncleared: int
    """The count of UNKNOWN subjobs that may still be running."""
    run: int
    """1, plus the number of reruns."""
    submitted: datetime
    started: datetime | None
    ended: datetime | None
    exit_code: ExitCode | None
    """The exit code of `gridgate run`. None until the job has ended."""


class SubjobView(Struct, kw_only=True):
    ordinal: int
    """The subjob's zero-based number in its job, and the cursor for paging."""
    task: int
    """The task's number, from 1."""
    task_name: str
    index: int
    """The sweep's value, or the item's number from 1. 0 for a task that is not a sweep."""
    item: str | None
    state: SubjobState
    cleared: bool
    """For an UNKNOWN subjob: it is proven, or declared, to have stopped."""
    marked: bool
    exit_code: int | None
    attempt: int
    node: str | None
    started: datetime | None
    duration: float | None


class Event(Struct, omit_defaults=True):
    """An entry of a job's history. Repeated events are merged, and counted in `repeats`."""

    time: datetime
    kind: str
    """Such as submitted, queued, filter, revert, started, grew, held, lost, rerun, ended."""
    text: str
    filter: str | None = None
    result: str | None = None
    repeats: int = 1
    last_time: datetime | None = None


class OutputChunk(Struct):
    task: int
    index: int
    attempt: int
    stream: Literal["stdout", "stderr"]
    data: bytes


class OutputPage(Struct):
    chunks: list[OutputChunk]
    cursor: int
    """The `cursor` argument for the next page. A page may be empty while `more` is true."""
    more: bool
    notice: str = ""
    """Set on the last page if output past the job's limit stayed on the nodes."""


class JobOutcome(Struct, omit_defaults=True):
    """The result for one job of an operation on several: `job`, or else `error` and `detail`."""

    id: int
    job: JobView | None = None
    error: str | None = None
    """The name of a class of `gridgate.errors`."""
    detail: str | None = None


class Changes(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The fields that `modify` can change. Once a job has started, only the first four."""

    name: str | UnsetType = UNSET
    project: str | UnsetType = UNSET
    priority: int | UnsetType = UNSET
    runtime: float | UnsetType | None = UNSET
    template: str | UnsetType = UNSET
    licenses: dict[str, int | None] | UnsetType = UNSET
    min_units: int | UnsetType | None = UNSET
    max_units: int | UnsetType | None = UNSET
    node_groups: list[str] | UnsetType = UNSET

    def get_changed_fields(self) -> dict[str, object]:
        return {field: value for field in self.__struct_fields__ if (value := getattr(self, field)) is not UNSET}


class RerunCheck(Struct, kw_only=True):
    """The result of one check of a job by `rerun`."""

    action: Literal["monitor", "watch_live", "report", "nothing_marked", "rerun"]
    """`monitor`: this caller has taken over an interrupted run. `watch_live`: another waiter holds the run.
    `report`: an interrupted run finished by itself. `rerun`: a new run began, or would have, in a dry run."""
    job: JobView
    """The job before any new run began."""
    subjobs: int = 0
    """The count of subjobs in the new run."""
    reported: bool = False
    """The run was seen live, and its waiter has reported its end."""
    monitoring_count: int
    monitoring_interval: float


class RerunReport(Struct, kw_only=True):
    """The final result of `rerun`."""

    exit_code: ExitCode
    text: str
    monitored: JobView
    """The job at the end of monitoring, before any new run."""
    rerun: JobView | None = None
    subjobs: int = 0
    checks: int = 0


class NodeView(Struct, kw_only=True):
    name: str
    state: Literal["online", "draining", "unreachable"]
    cores: int
    busy: int
    """The cores allocated to running jobs."""
    reserved: int
    sockets: int
    gpus: int
    memory: int
    groups: list[str]
    reason: str | None
    """Why the node accepts no work."""
    reason_code: str | None = None
    """The code of `reason`: node-drained, or one of the `node-` codes of `Status.problem_codes`."""
    last_seen: datetime


class UsageSample(Struct, array_like=True):
    time: datetime
    busy: int
    cores: int


class FilterView(Struct, kw_only=True):
    name: str
    kind: Literal["program", "python"]
    enforce: bool
    used_by: list[str]
    """Such as `cluster submission` or `template Render activation`."""
    calls: int
    results: dict[str, int]
    timeouts: int
    seconds: float
    """The total duration of all calls."""
    mean_ms: float
    max_ms: float
    failing: str | None
    """Why calls to the filter fail, if they do."""
    notes: dict[str, str]
    """What the filter publishes about itself, such as tokens booked."""


class TemplateView(Struct):
    name: str
    description: str
    submission_filters: list[str]
    activation_filters: list[str]
    xml: str


class TokenView(Struct):
    id: str
    user: str
    admin: bool
    created: datetime


class Caller(Struct, frozen=True):
    name: str
    admin: bool


class ProblemView(Struct, kw_only=True):
    """A condition that keeps work from progressing."""

    code: str
    subject: str
    """The filter, node or stage that has the problem. Empty if it is the whole cluster."""
    text: str
    since: datetime
    job_count: int
    """The number of affected jobs."""
    job_ids: list[int]
    """The first 10 of them."""


class Status(Struct, kw_only=True):
    problems: list[str]
    """If there are any, `gridgate status` exits 1."""
    problem_codes: list[str] = []
    """The code of each entry of `problems`, in the same order."""
    problem_details: list[ProblemView] = []
    """Each entry of `problems` with its start time and its jobs, in the same order."""
    control_workers: int
    beat: bool
    nodes: dict[str, int]
    """The node count by state."""
    cores: int
    busy: int
    jobs: dict[JobState, int]
    waiting: dict[str, int]
    """Queued jobs by the code of their reason. Those that wait only for their turn count as `resources`."""
    starts: int
    wait_seconds: float
    """From submission to start, summed over `starts`."""
    policy: str | None
    """The digest of the active policy."""
