"""A job's description. None or an empty value means unset: the job's template sets the field at submission."""

from collections.abc import Sequence
from datetime import datetime
from os import PathLike

from msgspec import Struct

from gridgate.model.job_constants import (
    DEFAULT_TEMPLATE,
    HIGHEST_PRIORITY,
    NODE_TASK_TYPES,
    NORMAL_PRIORITY,
    Dialect,
    GroupOperator,
    TaskType,
    Unit,
)
lazy from gridgate.model.xml_reader import ParsedJob, parse_job_xml

__all__ = [
    "DEFAULT_TEMPLATE",
    "HIGHEST_PRIORITY",
    "NODE_TASK_TYPES",
    "NORMAL_PRIORITY",
    "Dialect",
    "GroupOperator",
    "Job",
    "Task",
    "TaskType",
    "Unit",
    "create_job",
]


class Task(Struct, omit_defaults=True, forbid_unknown_fields=True):
    command_line: str
    name: str = ""
    type: TaskType = TaskType.BASIC
    """Changes from BASIC to SWEEP when `sweep` or `each` is given."""
    sweep: range | None = None
    each: Sequence[str] | None = None
    min_units: int = 1
    """The size of one subjob, in the job's unit."""
    max_units: int | None = None
    runtime: float | None = None
    """The time limit of one subjob, in seconds."""
    exclusive: bool = False
    rerunnable: bool | None = None
    """True restarts a subjob whose result was lost. False also prevents `rerun` from marking it."""
    workdir: str = ""
    stdin: str = ""
    stdout: str = ""
    stderr: str = ""
    required_nodes: list[str] = []
    node_group: str = ""
    depends_on: list[str] = []
    group: str = ""
    valid_exit_codes: str = ""
    """For example `0,3..5`. Replaces the job's list."""
    warning_threshold: int | None = None
    error_threshold: int | None = None
    max_failures: int | None = None
    """The job stops once this many of the task's subjobs have failed."""
    env: dict[str, str] = {}
    properties: dict[str, str] = {}

    def __post_init__(self) -> None:
        if self.sweep is not None and not isinstance(self.sweep, range):
            raise TypeError("`sweep` takes a range; for a list of values, use `each`")
        if self.each is not None:
            if isinstance(self.each, str):
                raise TypeError("`each` takes a list of items, not one string")
            self.each = [str(item) for item in self.each]
        if self.type == TaskType.BASIC and (self.sweep is not None or self.each is not None):
            self.type = TaskType.SWEEP

    @property
    def subjob_count(self) -> int:
        values = self.each if self.each is not None else self.sweep
        return 1 if values is None else len(values)


class Job(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    name: str = ""
    tasks: list[Task] = []
    project: str = ""
    template: str = DEFAULT_TEMPLATE
    priority: int | None = None
    unit: Unit | None = None
    min_units: int | None = None
    """None means calculated from the tasks, as for `max_units`."""
    max_units: int | None = None
    runtime: float | None = None
    """Seconds from the job's start, after which it is canceled."""
    exclusive: bool | None = None
    single_node: bool | None = None
    run_until_canceled: bool | None = None
    fail_on_task_failure: bool | None = None
    fail_dependent_tasks: bool | None = None
    """None means the dialect's default."""
    preemptable: bool | None = None
    retries: int | None = None
    tolerated_failures: int = 0
    valid_exit_codes: str = ""
    licenses: dict[str, int | None] = {}
    """Tokens by feature. None means one token for each unit that the job holds (`name:*`)."""
    node_groups: list[str] = []
    group_operator: GroupOperator | None = None
    requested_nodes: list[str] = []
    min_cores_per_node: int | None = None
    max_cores_per_node: int | None = None
    min_node_memory: int | None = None
    """MB. Selects nodes by their hardware, as does `max_node_memory`."""
    max_node_memory: int | None = None
    process_memory: int | None = None
    """MB that one subjob is expected to use."""
    order_by: list[str] = []
    """Up to two of Memory, -Memory, Cores and -Cores."""
    hold_until: datetime | None = None
    after: list[int] = []
    """Ids of jobs that must finish first."""
    task_groups: dict[str, list[str]] = {}
    """Each group of tasks, with the groups that depend on it. Ungrouped tasks belong to the first."""
    env: dict[str, str] = {}
    properties: dict[str, str] = {}
    dialect: Dialect = Dialect.UNIX
    shell: str = ""

    # Set by the scheduler, for filters to read. Values that a producer or a filter sets here are discarded.
    id: int = 0
    owner: str = ""
    state: str = ""

    @staticmethod
    def from_xml(source: str | PathLike[str] | bytes) -> Job:
        """Read HPC Pack job XML from a path or from bytes."""
        return create_job(parse_job_xml(source))


def create_job(parsed: ParsedJob) -> Job:
    return Job(tasks=[Task(**fields) for fields in parsed.task_fields], **parsed.job_fields)
