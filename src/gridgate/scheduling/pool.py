"""Amounts of cores, GPUs and memory on each node. A node is identified by its index in `Snapshot.nodes`."""

from collections.abc import Callable, Iterable
from operator import add

from msgspec import Struct


class Placement(Struct, gc=False):
    """Resources for one job on one node: an `Allocation` with the node's index instead of its name."""

    node: int
    units: int
    cores: int
    gpus: int
    memory: int


class ResourcePool(Struct):
    """Amounts by node index. An amount is negative where more is set aside for jobs than is free yet."""

    cores: list[int]
    gpus: list[int]
    memory: list[int]

    def copy(self) -> ResourcePool:
        return ResourcePool(self.cores[:], self.gpus[:], self.memory[:])

    def allocate(self, placements: Iterable[Placement]) -> None:
        for placement in placements:
            self.add(placement.node, -placement.cores, -placement.gpus, -placement.memory)

    def release(self, placements: Iterable[Placement]) -> None:
        for placement in placements:
            self.add(placement.node, placement.cores, placement.gpus, placement.memory)

    def add(self, node: int, cores: int, gpus: int, memory: int) -> None:
        self.cores[node] += cores
        self.gpus[node] += gpus
        self.memory[node] += memory

    def __add__(self, other: ResourcePool) -> ResourcePool:
        return self._combine(add, other)

    def intersection(self, other: ResourcePool) -> ResourcePool:
        """Return a new pool with the smaller of the two pools' amounts on each node."""
        return self._combine(min, other)

    def _combine(self, operator: Callable[[int, int], int], other: ResourcePool) -> ResourcePool:
        return ResourcePool(
            list(map(operator, self.cores, other.cores, strict=True)),
            list(map(operator, self.gpus, other.gpus, strict=True)),
            list(map(operator, self.memory, other.memory, strict=True)),
        )

    def copy_nodes_from(self, other: ResourcePool, nodes: Iterable[int]) -> None:
        for node in nodes:
            self.cores[node] = other.cores[node]
            self.gpus[node] = other.gpus[node]
            self.memory[node] = other.memory[node]

    def clamp_node(self, node: int, limit: ResourcePool) -> None:
        """Reduce the amounts of `node` to at most those in `limit`."""
        self.cores[node] = min(self.cores[node], limit.cores[node])
        self.gpus[node] = min(self.gpus[node], limit.gpus[node])
        self.memory[node] = min(self.memory[node], limit.memory[node])

    def has_cores(self) -> bool:
        return max(self.cores, default=0) > 0
