"""Derives a job's resource request from its description.

The job gets one request for all its tasks: the largest task sets the allocation step, and a task's exclusivity,
required nodes and node group apply to the whole job.
"""

from msgspec import Struct

from gridgate.model.job import NODE_TASK_TYPES, Dialect, GroupOperator, Job, Unit
from gridgate.scheduling.snapshot import ResourceRequest


class Demand(Struct, frozen=True):
    request: ResourceRequest
    max_units: int | None
    """None means as many units as the job's subjobs can use."""


def build_demand(job: Job, from_admin: bool) -> Demand:
    """Return the demand of `job`, whose template is already applied. Fields that are still None use the defaults."""
    unit = job.unit or Unit.CORE
    tasks = [task for task in job.tasks if task.type not in NODE_TASK_TYPES]
    task_sizes = [task.min_units for task in tasks] or [1]
    allocation_step = max(task_sizes)
    exclusive = bool(job.exclusive)
    groups = list(job.node_groups)
    required_nodes: set[str] = set()
    for task in tasks:
        exclusive |= task.exclusive
        required_nodes.update(task.required_nodes)
        if task.node_group:
            groups.append(task.node_group)
    may_span = job.dialect is Dialect.HPC_PACK or unit is Unit.NODE

    # Units beyond a multiple of allocation_step could run nothing, so round to a multiple within max_units.
    min_units = round_up(max(job.min_units or 1, len(required_nodes)), allocation_step)
    if job.max_units is not None and min_units > job.max_units:
        min_units = max(allocation_step, job.max_units - job.max_units % allocation_step)

    request = ResourceRequest(
        unit=unit,
        min_units=min_units,
        allocation_step=allocation_step,
        may_span=may_span and allocation_step > 1,
        exclusive=exclusive,
        single_node=bool(job.single_node),
        groups=tuple(dict.fromkeys(groups)),
        operator=(job.group_operator if job.node_groups else None) or GroupOperator.INTERSECT,
        requested_nodes=tuple(job.requested_nodes),
        required_nodes=tuple(sorted(required_nodes)),
        min_cores_per_node=job.min_cores_per_node or 0,
        max_cores_per_node=job.max_cores_per_node or 0,
        min_node_memory=job.min_node_memory or 0,
        max_node_memory=job.max_node_memory or 0,
        # The smallest task runs the most subjobs per unit, so it determines the memory.
        memory_per_unit=divide_rounding_up(job.process_memory or 0, min(task_sizes)),
        order_by=tuple(job.order_by),
        from_admin=from_admin,
    )
    return Demand(request, job.max_units)


def round_up(units: int, step: int) -> int:
    """Return the smallest multiple of `step` that is at least `units`."""
    return units + -units % step


def divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
