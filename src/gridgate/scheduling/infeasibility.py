"""Explains why a job would not fit even on an empty cluster.

The job's node constraints are applied one at a time, and the first that leaves no node is reported. If nodes remain,
their capacities are compared with the job's minimum.
"""

from collections.abc import Sequence

from gridgate.model.job import GroupOperator, Unit
from gridgate.model.text import format_count
from gridgate.model.views import Cause
from gridgate.scheduling.eligibility import NodeConstraint, compute_capacity, iter_node_constraints
from gridgate.scheduling.snapshot import Node, ResourceRequest, SchedulerJob

_UNIT_NAMES = frozendict({Unit.CORE: "core", Unit.SOCKET: "socket", Unit.NODE: "node", Unit.GPU: "GPU"})


def format_units(count: int, unit: Unit) -> str:
    return format_count(count, _UNIT_NAMES[unit])


def explain_infeasibility(all_nodes: Sequence[Node], job: SchedulerJob) -> Cause:
    request = job.request
    if not any(node.state == "online" for node in all_nodes):
        states = " or ".join(sorted({node.state for node in all_nodes}))
        return Cause("no-nodes", f"every node is {states}" if all_nodes else "no node has joined the cluster")
    if unknown_names := set(request.required_nodes) - {node.name for node in all_nodes}:
        return _create_cause(request, f"it requires node {min(unknown_names)}, which is not in the cluster")

    nodes = list(all_nodes)
    satisfied: list[str] = []
    for description, predicate in _list_constraints(job):
        for node in nodes:
            if node.name in request.required_nodes and not predicate(node):
                text = f"it requires node {node.name}, but can only use a node that {description}"
                return _create_cause(request, text)
        nodes = [node for node in nodes if predicate(node)]
        if not nodes:
            qualifier = f"that {' and '.join(satisfied)} " if satisfied else ""
            return _create_cause(request, f"no node {qualifier}{description}")
        satisfied.append(description)
    return _explain_insufficient_capacity(nodes, request)


def _create_cause(request: ResourceRequest, text: str, free_units: int = 0) -> Cause:
    return Cause("no-node-fits", text, asked=request.min_units, free=free_units)


def _list_constraints(job: SchedulerJob) -> list[NodeConstraint]:
    constraints: list[NodeConstraint] = []
    if names := job.request.requested_nodes:
        constraints.append((f"is named {' or '.join(names)}", lambda node: node.name in names))
    constraints += iter_node_constraints(job.request)
    if excluded := job.excluded_nodes:
        constraints.append(
            ("is left on which its NodePrep task has not failed", lambda node: node.name not in excluded)
        )
    constraints.append(("is online", lambda node: node.state == "online"))
    return constraints


def _explain_insufficient_capacity(nodes: list[Node], request: ResourceRequest) -> Cause:
    capacities = [compute_capacity(node, request) for node in nodes]
    memory = f" with {request.memory_per_unit} MB each" if request.memory_per_unit else ""
    step = 1 if request.may_span else request.allocation_step
    units_on_one_node = request.min_units if request.single_node else step
    if (largest := max(capacities)) < units_on_one_node:
        need = f"it needs {format_units(units_on_one_node, request.unit)}{memory} on one node"
        return _create_cause(request, f"{need}, and the largest that it may use has {largest}", largest)

    total = sum(units - units % units_on_one_node for units in capacities)
    need = f"it needs {format_units(request.min_units, request.unit)}{memory}"
    if total < request.min_units:
        return _create_cause(request, f"{need}, and the online nodes that it may use have capacity for {total}", total)
    if request.required_nodes:
        text = f"{need}, and its tasks do not fit the nodes that it requires: {', '.join(request.required_nodes)}"
    elif request.operator is GroupOperator.UNIFORM and request.groups:
        text = f"{need} within one group, and none of {', '.join(request.groups)} has that many"
    else:
        text = f"{need}, and the nodes that it may use cannot hold its tasks of {request.allocation_step}"
    return _create_cause(request, text)
