"""The enumerations and constants of a job's description, shared by `job` and the parsers that it depends on."""

from enum import StrEnum

DEFAULT_TEMPLATE = "Default"
NORMAL_PRIORITY = 2000
HIGHEST_PRIORITY = 4000


class TaskType(StrEnum):
    BASIC = "Basic"
    SWEEP = "ParametricSweep"
    NODE_PREP = "NodePrep"
    NODE_RELEASE = "NodeRelease"
    SERVICE = "Service"
    START_STEP = "GridStart"
    END_STEP = "GridEnd"


NODE_TASK_TYPES = (TaskType.NODE_PREP, TaskType.NODE_RELEASE)
"""The prolog and the epilog, which run once on each node that the job uses."""


class Unit(StrEnum):
    CORE = "Core"
    SOCKET = "Socket"
    NODE = "Node"
    GPU = "Gpu"


class GroupOperator(StrEnum):
    INTERSECT = "Intersect"
    UNIFORM = "Uniform"
    UNION = "Union"


class Dialect(StrEnum):
    """Selects a job's placeholder syntax, its default shell, and whether dependents of a failed task run."""

    UNIX = "Unix"
    HPC_PACK = "HpcPack"
