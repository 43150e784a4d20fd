"""Determines which nodes a resource request may use, and how many of its units each could hold when empty.

The result depends only on the nodes and the request, not on what is running, so it is cached across passes. Nodes with
identical attributes form one node type, and a request's constraints are tested once per type.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from operator import attrgetter

from msgspec import Struct

from gridgate.model.job import GroupOperator, Unit
from gridgate.scheduling.pool import Placement, ResourcePool
from gridgate.scheduling.snapshot import Allocation, Node, ResourceRequest

MAX_CACHED_REQUESTS = 1024

type NodeConstraint = tuple[str, Callable[[Node], bool]]
"""A description that completes the sentence "no node ...", and the predicate."""


def iter_node_constraints(request: ResourceRequest) -> Iterator[NodeConstraint]:
    """Yield the constraints of `request` on a node's attributes, except its name and state."""
    if request.groups:
        groups = set(request.groups)
        if request.operator is GroupOperator.INTERSECT:
            yield f"is in group {format_groups(request)}", lambda node: groups.issubset(node.groups)
        else:
            yield f"is in group {format_groups(request)}", lambda node: not groups.isdisjoint(node.groups)
    if request.min_cores_per_node:
        yield f"has at least {request.min_cores_per_node} cores", lambda node: node.cores >= request.min_cores_per_node
    if request.max_cores_per_node:
        yield f"has at most {request.max_cores_per_node} cores", lambda node: node.cores <= request.max_cores_per_node
    if request.min_node_memory:
        yield f"has at least {request.min_node_memory} MB", lambda node: node.memory >= request.min_node_memory
    if request.max_node_memory:
        yield f"has at most {request.max_node_memory} MB", lambda node: node.memory <= request.max_node_memory
    if request.unit is Unit.GPU:
        yield "has a GPU", lambda node: node.gpus > 0
    if request.memory_per_unit:
        yield f"has {request.memory_per_unit} MB of memory", lambda node: node.memory >= request.memory_per_unit
    if not request.from_admin:
        yield "can run jobs under their owner's account", lambda node: not node.admins_only


def format_groups(request: ResourceRequest) -> str:
    conjunction = " and " if request.operator is GroupOperator.INTERSECT else " or "
    return conjunction.join(request.groups)


def get_cores_per_unit(node: Node, unit: Unit) -> int:
    if unit is Unit.NODE:
        return max(1, node.cores)
    return max(1, node.cores // max(1, node.sockets)) if unit is Unit.SOCKET else 1


def compute_capacity(node: Node, request: ResourceRequest) -> int:
    """Return the number of units of `request` that `node` holds when it is empty."""
    units = node.cores // get_cores_per_unit(node, request.unit)
    if request.unit is Unit.SOCKET:
        units = min(units, node.sockets)
    elif request.unit is Unit.GPU:
        units = min(units, node.gpus)
    return min(units, node.memory // request.memory_per_unit) if request.memory_per_unit else units


class Eligibility(Struct):
    """Where one resource request can be placed on one cluster. Nodes are given by index."""

    capacities: list[int]
    """By node: the units that it holds when empty, or 0 if it is not eligible."""
    cores_per_unit: list[int]
    """By node."""
    nodes: list[int]
    """The eligible nodes, in order of preference."""
    node_sets: list[list[int]]
    """A job is placed within one of these. Only the Uniform operator produces more than one: a set for each group."""
    required_nodes: list[int]
    spans_nodes: bool
    """A task takes its units from several nodes."""
    step: int
    """On each node, units are allocated in multiples of this: `allocation_step`, or 1 if `spans_nodes`."""
    min_free_cores: int
    """A node with fewer free cores can be skipped without further tests."""
    is_feasible: bool
    """The online nodes could hold `min_units` if they were empty."""


class Cluster:
    """Lookup tables and caches that depend only on the nodes."""

    def __init__(self, nodes: tuple[Node, ...]) -> None:
        self.nodes = nodes
        self.node_indexes = {node.name: index for index, node in enumerate(nodes)}
        self.reachable_names = {node.name for node in nodes if node.state != "unreachable"}
        self.total = ResourcePool(
            [node.cores for node in nodes], [node.gpus for node in nodes], [node.memory for node in nodes]
        )
        """The resources of the empty cluster."""
        get_node_type = attrgetter("cores", "sockets", "gpus", "memory", "groups", "state", "admins_only")
        representatives = {get_node_type(node): node for node in nodes}
        type_indexes = {node_type: index for index, node_type in enumerate(representatives)}
        self._representatives = list(representatives.values())
        """One node of each type."""
        self._type_index_by_node = [type_indexes[get_node_type(node)] for node in nodes]
        self._eligibility_cache: dict[ResourceRequest, Eligibility] = {}
        self._node_order_cache: dict[tuple[str, ...], list[int]] = {}
        self._cores_per_unit_cache: dict[Unit, list[int]] = {}

    def to_placements(self, allocations: list[Allocation]) -> list[Placement]:
        """Convert `allocations`, omitting those on unreachable or removed nodes."""
        indexes = self.node_indexes
        return [
            Placement(indexes[allocation.node], allocation.units, allocation.cores, allocation.gpus, allocation.memory)
            for allocation in allocations
            if allocation.node in self.reachable_names
        ]

    def get_eligibility(self, request: ResourceRequest) -> Eligibility:
        eligibility = self._eligibility_cache.get(request)
        if eligibility is None:
            if len(self._eligibility_cache) >= MAX_CACHED_REQUESTS:
                self._eligibility_cache.clear()
            eligibility = self._eligibility_cache[request] = self._compute_eligibility(request)
        return eligibility

    def _compute_eligibility(self, request: ResourceRequest) -> Eligibility:
        capacities = self._compute_capacities(request)
        required_nodes = [self.node_indexes[name] for name in request.required_nodes if name in self.node_indexes]
        spans_nodes = _should_span_nodes(request, capacities, required_nodes)
        step = 1 if spans_nodes else request.allocation_step
        min_capacity = max(step, request.min_units) if request.single_node else step
        if min_capacity > 1:
            capacities = [units - units % step if units >= min_capacity else 0 for units in capacities]
        nodes = [node for node in self._get_node_order(request.order_by) if capacities[node]]
        if required_nodes:
            nodes.sort(key=lambda node: node not in required_nodes)
            if request.single_node:
                nodes = nodes[:1]

        node_sets = [nodes]
        if request.operator is GroupOperator.UNIFORM and request.groups:
            node_sets = [[node for node in nodes if group in self.nodes[node].groups] for group in request.groups]
        node_sets = [
            node_set
            for node_set in node_sets
            if sum(map(capacities.__getitem__, node_set)) >= request.min_units
            and all(node in node_set for node in required_nodes)
        ]
        if request.exclusive or request.unit is Unit.NODE:
            min_free_cores = min(map(self.total.cores.__getitem__, nodes), default=1)
        else:
            min_free_cores = step
        return Eligibility(
            capacities=capacities,
            cores_per_unit=self._get_cores_per_unit(request.unit),
            nodes=nodes,
            node_sets=node_sets,
            required_nodes=required_nodes,
            spans_nodes=spans_nodes,
            step=step,
            min_free_cores=min_free_cores,
            is_feasible=bool(node_sets) and len(required_nodes) == len(request.required_nodes),
        )

    def _compute_capacities(self, request: ResourceRequest) -> list[int]:
        eligible_types = [(index, node) for index, node in enumerate(self._representatives) if node.state == "online"]
        for _, predicate in iter_node_constraints(request):
            eligible_types = [(index, node) for index, node in eligible_types if predicate(node)]
        capacity_by_type = [0] * len(self._representatives)
        for type_index, node in eligible_types:
            capacity_by_type[type_index] = compute_capacity(node, request)
        capacities = [capacity_by_type[type_index] for type_index in self._type_index_by_node]
        if request.requested_nodes:
            names = set(request.requested_nodes)
            return [units if node.name in names else 0 for node, units in zip(self.nodes, capacities, strict=True)]
        return capacities

    def _get_cores_per_unit(self, unit: Unit) -> list[int]:
        if unit not in self._cores_per_unit_cache:
            self._cores_per_unit_cache[unit] = [get_cores_per_unit(node, unit) for node in self.nodes]
        return self._cores_per_unit_cache[unit]

    def _get_node_order(self, order_by: tuple[str, ...]) -> list[int]:
        if order_by not in self._node_order_cache:
            # Nodes with GPUs come last, so that their cores stay free for jobs that need the GPUs.
            order = sorted(range(len(self.nodes)), key=lambda node: (self.nodes[node].gpus > 0, self.nodes[node].name))
            for sort_key in reversed(order_by):
                amounts = self.total.memory if sort_key.lower().endswith("memory") else self.total.cores
                order.sort(key=amounts.__getitem__, reverse=not sort_key.startswith("-"))
            self._node_order_cache[order_by] = order
        return self._node_order_cache[order_by]


def _should_span_nodes(request: ResourceRequest, capacities: list[int], required_nodes: list[int]) -> bool:
    """Return whether the tasks of `request` may span nodes and cannot be placed otherwise."""
    step = request.allocation_step
    if not request.may_span or step <= 1 or request.single_node:
        return False
    # Every required node must be used, even if it cannot get a whole task.
    return (
        max(capacities, default=0) < step
        or len(required_nodes) * step > request.min_units
        or any(capacities[node] < step for node in required_nodes)
    )


@lru_cache(maxsize=1)
def get_cluster(nodes: tuple[Node, ...]) -> Cluster:
    """Return the `Cluster` for `nodes`. It is cached, because nodes change far less often than passes run."""
    return Cluster(nodes)
