"""Reserves resources for a job that does not fit yet, so that jobs behind it in the queue cannot delay it.

A timed reservation is that of EASY backfilling: release the allocations of running jobs in order of their declared end
times until the job fits. That time is the reservation's start, and what the job will not need then is its surplus.

If the declared run times never free enough, the reservation is untimed: it reserves what is free now, up to the job's
minimum, and drains as few nodes as possible for the rest.
"""

from collections.abc import Sequence, Set
from functools import cached_property
from math import inf
from operator import itemgetter

from msgspec import Struct

from gridgate.scheduling.demand import divide_rounding_up
from gridgate.scheduling.eligibility import Cluster
from gridgate.scheduling.placement import AvailabilityTracker, JobPlacer
from gridgate.scheduling.pool import Placement, ResourcePool
from gridgate.scheduling.snapshot import Allocation, SchedulerJob

type _Release = tuple[float, int, Sequence[Allocation]]
"""A job's latest end time, its id, and the allocations that it releases then."""


class Reservation(Struct):
    job: SchedulerJob
    nodes: set[int]
    """All nodes that the job could use. Starting another job on any of them is a backfill."""
    surplus: ResourcePool
    """What other jobs may hold on `nodes` indefinitely without delaying the job."""
    start_time: float | None = None
    """None if it depends on jobs without a declared run time."""
    awaited_job_id: int | None = None
    """The job that ends at `start_time`."""


class ReservationPlanner:
    """Creates reservations from the start and end times of the jobs that hold allocations."""

    def __init__(self, cluster: Cluster, allocated_jobs: Sequence[SchedulerJob], now: float) -> None:
        self._cluster = cluster
        self._allocated_jobs = allocated_jobs
        self._now = now

    @cached_property
    def _releases(self) -> list[_Release]:
        now = self._now
        return [
            ((now if job.started is None else job.started) + job.runtime, job.id, job.allocations)
            for job in self._allocated_jobs
            if job.runtime is not None and job.allocation_state != "reserved"
        ]

    def record_grant(self, job: SchedulerJob, allocations: list[Allocation]) -> None:
        if job.runtime is not None:
            start_time = self._now if job.started is None else job.started
            self._releases.append((start_time + job.runtime, job.id, allocations))

    def create_reservation(self, placer: JobPlacer, free: ResourcePool, excluded: Set[int]) -> Reservation | None:
        """Return a reservation outside `excluded`, or None if the job would not fit there even on empty nodes."""
        if not placer.place(self._cluster.total, placer.min_increment, excluded):
            return None
        if reservation := self._create_timed_reservation(placer, free, excluded):
            return reservation
        surplus = free.copy()
        surplus.allocate(self.select_untimed_placements(placer, free, excluded))
        return Reservation(placer.job, set(placer.get_nodes(excluded)), surplus)

    def _create_timed_reservation(
        self, placer: JobPlacer, free: ResourcePool, excluded: Set[int]
    ) -> Reservation | None:
        if not self._releases:
            return None
        self._releases.sort(key=itemgetter(0))
        future_free = free.copy()
        tracker = AvailabilityTracker(placer, future_free, excluded)
        node_indexes, needed_units = self._cluster.node_indexes, placer.min_increment
        start_time, awaited_job_id = inf, None
        for end_time, job_id, allocations in self._releases:
            if end_time > start_time:
                break
            if job_id == placer.job.id:
                continue
            for allocation in allocations:
                node = node_indexes.get(allocation.node, -1)
                if node not in tracker.units_by_node:
                    continue
                available_units = tracker.add_resources(node, allocation.cores, allocation.gpus, allocation.memory)
                if available_units >= needed_units and awaited_job_id is None:
                    start_time, awaited_job_id = max(end_time, self._now), job_id
        if awaited_job_id is None:
            return None
        for node_set in placer.node_sets:
            # Reserving the busiest nodes first leaves the most for other jobs to use immediately.
            busiest_first = sorted(node_set, key=free.cores.__getitem__)
            if placements := placer.place_on_nodes(busiest_first, future_free, needed_units, excluded):
                future_free.allocate(placements)
                return Reservation(placer.job, set(tracker.units_by_node), future_free, start_time, awaited_job_id)
        return None

    def select_untimed_placements(self, placer: JobPlacer, free: ResourcePool, excluded: Set[int]) -> list[Placement]:
        """Return what to reserve for a job when it is unknown which running jobs will end first.

        Free capacity for whole tasks is reserved wherever it is. Smaller fragments are reserved on only as many nodes
        as the job still needs, closest to fitting first, so that one large job does not drain the whole cluster.
        """
        step = placer.min_increment if placer.request.single_node else placer.eligibility.step
        capacities = placer.eligibility.capacities
        reserved_units: dict[int, int] = {}
        for node_set in placer.node_sets:
            nodes = [node for node in node_set if node not in excluded]
            units_by_node = {}
            missing_units = placer.min_increment
            for node in nodes:
                available_units = placer.count_available_units(free, node) if free.cores[node] > 0 else 0
                units_by_node[node] = units = max(0, min(available_units - available_units % step, missing_units))
                missing_units -= units
            if missing_units > 0:
                fragmented_nodes = [
                    node for node in nodes if free.cores[node] > 0 and units_by_node[node] + step <= capacities[node]
                ]
                fragmented_nodes.sort(
                    key=lambda node: _compute_deficit(placer.create_placement(node, units_by_node[node] + step), free)
                )
                for node in self._select_nodes_to_drain(fragmented_nodes, divide_rounding_up(missing_units, step)):
                    units_by_node[node] += step
            for node, units in units_by_node.items():
                if units:
                    reserved_units[node] = max(units, reserved_units.get(node, 0))
        for node in placer.get_missing_required_nodes():
            reserved_units.setdefault(node, step)
        return [placer.create_placement(node, units) for node, units in reserved_units.items()]

    def _select_nodes_to_drain(self, nodes: list[int], count: int) -> list[int]:
        """Return the first `count` of `nodes`, and more if one of those may be held by a job that never ends.

        That is suspected when every job on another node started after the selected node's latest start.
        """
        selected = nodes[:count]
        if len(nodes) > count:
            earliest_starts, latest_starts = self._start_time_ranges
            stalled_since = min(latest_starts[node] for node in selected)
            for node in nodes[count:]:
                if earliest_starts[node] > stalled_since:
                    selected.append(node)
                    stalled_since = latest_starts[node]
        return selected

    @cached_property
    def _start_time_ranges(self) -> tuple[list[float], list[float]]:
        """The earliest and the latest start time of the jobs on each node. Both are `now` for an empty node."""
        earliest = [self._now] * len(self._cluster.nodes)
        latest = [-inf] * len(self._cluster.nodes)
        for job in self._allocated_jobs:
            start_time = job.submitted if job.started is None else job.started
            for allocation in job.allocations:
                if (node := self._cluster.node_indexes.get(allocation.node)) is not None:
                    if start_time < earliest[node]:
                        earliest[node] = start_time
                    if start_time > latest[node]:
                        latest[node] = start_time
        return earliest, [self._now if start_time == -inf else start_time for start_time in latest]


def _compute_deficit(placement: Placement, free: ResourcePool) -> tuple[int, int, int]:
    """Return the GPUs, cores and memory that `free` lacks for `placement`."""
    return (
        max(0, placement.gpus - free.gpus[placement.node]),
        max(0, placement.cores - free.cores[placement.node]),
        max(0, placement.memory - free.memory[placement.node]),
    )
