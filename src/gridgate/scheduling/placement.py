"""Chooses the nodes for a job's next units, by first fit.

`JobPlacer.place` tries each of the job's node sets in turn. Within a set it takes the required nodes, then the nodes
that the job holds exclusively, then the others in order of preference, until it has enough units. The result is all
or nothing: it brings the job to at least its minimum, in whole allocation steps. Placing changes no state.
"""

from collections.abc import Set

from gridgate.model.job import Unit
from gridgate.scheduling.demand import round_up
from gridgate.scheduling.eligibility import Cluster
from gridgate.scheduling.pool import Placement, ResourcePool
from gridgate.scheduling.snapshot import SchedulerJob

NO_NODES: Set[int] = frozenset()


class JobPlacer:
    """Tracks the units that one job holds during a pass, and finds placements for more."""

    __slots__ = (
        "cluster",
        "eligibility",
        "held_cores",
        "held_units",
        "held_units_by_node",
        "job",
        "needs_gpus",
        "needs_whole_nodes",
        "node_sets",
        "request",
    )

    def __init__(self, cluster: Cluster, job: SchedulerJob) -> None:
        self.cluster = cluster
        self.job = job
        self.request = request = job.request
        self.eligibility = cluster.get_eligibility(request)
        self.needs_gpus = request.unit is Unit.GPU
        self.needs_whole_nodes = request.exclusive or request.unit is Unit.NODE
        self.node_sets = self.eligibility.node_sets if self.eligibility.is_feasible else []
        """The request's node sets, narrowed by this job's excluded nodes and current allocations."""
        self.held_units = self.held_cores = 0
        self.held_units_by_node: dict[int, int] = {}
        if job.excluded_nodes:
            excluded = {cluster.node_indexes.get(name) for name in job.excluded_nodes}
            self.node_sets = [[node for node in node_set if node not in excluded] for node_set in self.node_sets]
        if job.avoided_nodes:
            self.node_sets = self._remove_avoided_nodes() or self.node_sets
        if job.allocations:
            self.add_placements(cluster.to_placements(job.allocations))

    def _remove_avoided_nodes(self) -> list[list[int]]:
        """Return the node sets that can hold the job without its avoided nodes."""
        avoided = {self.cluster.node_indexes.get(name) for name in self.job.avoided_nodes}
        if not avoided.isdisjoint(self.eligibility.required_nodes):
            return []
        node_sets = [[node for node in node_set if node not in avoided] for node_set in self.node_sets]
        capacities = self.eligibility.capacities
        return [nodes for nodes in node_sets if sum(capacities[node] for node in nodes) >= self.request.min_units]

    def add_placements(self, placements: list[Placement]) -> None:
        """Count `placements` as held. A single-node or Uniform job is then confined to its node or group."""
        held_by_node = self.held_units_by_node
        for placement in placements:
            held_by_node[placement.node] = held_by_node.get(placement.node, 0) + placement.units
            self.held_units += placement.units
            self.held_cores += placement.cores
        if not self.held_units:
            return
        if self.request.single_node:
            self.node_sets = [[node for node in held_by_node if node in node_set] for node_set in self.node_sets]
        elif len(self.eligibility.node_sets) > 1:
            held_nodes = {node for node in held_by_node if self.eligibility.capacities[node]}
            self.node_sets = [node_set for node_set in self.node_sets if held_nodes.issubset(node_set)]

    @property
    def is_below_minimum(self) -> bool:
        return self.held_units < self.request.min_units

    @property
    def depends_only_on_request(self) -> bool:
        """Whether the job's available units are the same as those of any other job with this request."""
        eligibility = self.eligibility
        return self.node_sets is eligibility.node_sets and not (self.needs_whole_nodes or eligibility.required_nodes)

    @property
    def min_increment(self) -> int:
        """The smallest useful number of additional units: up to `min_units`, or else to the next allocation step."""
        total_units = round_up(max(self.request.min_units, self.held_units + 1), self.request.allocation_step)
        return total_units - self.held_units

    def get_max_increment(self, target_units: int) -> int:
        """Return the most units that can be added without exceeding `target_units`, but enough to reach `min_units`."""
        increment = target_units - target_units % self.request.allocation_step - self.held_units
        return max(increment, self.min_increment) if self.is_below_minimum else increment

    def get_nodes(self, excluded: Set[int] = NO_NODES) -> list[int]:
        """Return the nodes of all the job's node sets, except `excluded`."""
        if len(self.node_sets) == 1:
            return [node for node in self.node_sets[0] if node not in excluded] if excluded else self.node_sets[0]
        return list(dict.fromkeys(node for node_set in self.node_sets for node in node_set if node not in excluded))

    def get_missing_required_nodes(self) -> list[int]:
        return [node for node in self.eligibility.required_nodes if node not in self.held_units_by_node]

    def count_available_units(self, pool: ResourcePool, node: int) -> int:
        """Return the number of additional units that the job can get from `pool` on `node`."""
        eligibility = self.eligibility
        units = eligibility.capacities[node]
        if not (self.needs_whole_nodes or node in eligibility.required_nodes):
            units = min(units, pool.cores[node] // eligibility.cores_per_unit[node])
        elif node in self.held_units_by_node:
            units -= self.held_units_by_node[node]
        elif pool.cores[node] < self.cluster.total.cores[node]:
            return 0
        if self.needs_gpus:
            units = min(units, pool.gpus[node])
        if self.request.memory_per_unit:
            units = min(units, pool.memory[node] // self.request.memory_per_unit)
        return units - units % eligibility.step if units > 0 else 0

    def create_placement(self, node: int, units: int) -> Placement:
        if self._needs_whole_node(node):
            # The first placement on the node takes all its cores, so later ones take none.
            cores = 0 if node in self.held_units_by_node else self.cluster.total.cores[node]
        else:
            cores = units * self.eligibility.cores_per_unit[node]
        return Placement(node, units, cores, units if self.needs_gpus else 0, units * self.request.memory_per_unit)

    def place(self, pool: ResourcePool, max_units: int, excluded: Set[int] = NO_NODES) -> list[Placement]:
        """Return placements of `min_increment` to `max_units` units outside `excluded`, or [] if `pool` has too few."""
        for node_set in self.node_sets:
            if placements := self.place_on_nodes(node_set, pool, max_units, excluded):
                return placements
        return []

    def place_on_nodes(
        self, nodes: list[int], pool: ResourcePool, max_units: int, excluded: Set[int] = NO_NODES
    ) -> list[Placement]:
        """Like `place`, but use only `nodes`, in the given order."""
        eligibility = self.eligibility
        step = eligibility.step
        required = self.get_missing_required_nodes() if eligibility.required_nodes else eligibility.required_nodes
        if required:
            for node in required:
                if node in excluded or node not in nodes or not self.count_available_units(pool, node):
                    return []
            max_units = max(max_units, round_up(len(required) * step, self.request.allocation_step))
        available_by_node = self._find_available_units(nodes, pool, max_units, excluded, required)
        total_units = min(max_units, sum(available_by_node.values()))
        if eligibility.spans_nodes:
            total_units -= (self.held_units + total_units) % self.request.allocation_step
        else:
            total_units -= total_units % step
        if total_units < self.min_increment:
            return []

        # Each required node gets one step. The remaining units fill the nodes in order.
        placements = []
        remaining_units = total_units - len(required) * step
        for node, available_units in available_by_node.items():
            guaranteed_units = step if node in required else 0
            units = min(available_units, remaining_units + guaranteed_units)
            if units > 0:
                placements.append(self.create_placement(node, units))
                remaining_units -= units - guaranteed_units
        return placements

    def _needs_whole_node(self, node: int) -> bool:
        return self.needs_whole_nodes or node in self.eligibility.required_nodes

    def _find_available_units(
        self, nodes: list[int], pool: ResourcePool, max_units: int, excluded: Set[int], required: list[int]
    ) -> dict[int, int]:
        """Return the available units by node, in fill order, stopping once they add up to `max_units`."""
        available = {node: self.count_available_units(pool, node) for node in required} if required else {}
        if self.held_units_by_node and (self.needs_whole_nodes or self.eligibility.required_nodes):
            # A node that the job holds exclusively has no free cores in `pool`, but may have unused units.
            for node in self.held_units_by_node.keys() & nodes:
                if self._needs_whole_node(node):
                    available[node] = self.count_available_units(pool, node)
        total_units = sum(available.values())
        if total_units >= max_units:
            return available

        # This loop dominates a pass on a large cluster, so two comparisons reject full nodes before any call.
        cores, min_cores = pool.cores, self.eligibility.min_free_cores
        if self.needs_gpus:
            bottleneck, min_amount = pool.gpus, self.eligibility.step
        elif self.request.memory_per_unit:
            bottleneck, min_amount = pool.memory, self.eligibility.step * self.request.memory_per_unit
        else:
            bottleneck, min_amount = cores, min_cores
        for node in nodes:
            if cores[node] < min_cores or bottleneck[node] < min_amount or node in excluded or node in available:
                continue
            units = self.count_available_units(pool, node)
            if not self.request.single_node:
                available[node] = units
                total_units += units
            elif units > total_units:
                available, total_units = {node: units}, units
            if total_units >= max_units:
                break
        return available


class AvailabilityTracker:
    """Counts a job's available units incrementally while a pool changes one node at a time."""

    def __init__(self, placer: JobPlacer, pool: ResourcePool, excluded: Set[int]) -> None:
        self.pool = pool
        self.units_by_node = {node: placer.count_available_units(pool, node) for node in placer.get_nodes(excluded)}
        self._placer = placer
        self._required_nodes = placer.get_missing_required_nodes()
        self._node_sets = [self.units_by_node.keys() & node_set for node_set in placer.node_sets]
        self._set_totals = [sum(map(self.units_by_node.__getitem__, node_set)) for node_set in self._node_sets]

    def add_resources(self, node: int, cores: int, gpus: int, memory: int) -> int:
        """Add the amounts to the pool, and return the most units that a placement including `node` can now have."""
        self.pool.add(node, cores, gpus, memory)
        units = self._placer.count_available_units(self.pool, node)
        delta = units - self.units_by_node[node]
        self.units_by_node[node] = units
        largest_total = 0
        for set_index, node_set in enumerate(self._node_sets):
            if node in node_set:
                self._set_totals[set_index] += delta
                largest_total = max(largest_total, self._set_totals[set_index])
        if self._required_nodes and not all(map(self.units_by_node.get, self._required_nodes)):
            return 0
        return units if self._placer.request.single_node else largest_total
