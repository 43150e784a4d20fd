"""Selects the running jobs that shrink so that another job can start or grow.

Preemption kills nothing. It sets a `target_units` on an allocation, and the victim releases the units above that
target as its subjobs end. `PreemptionPlanner.preempt_for` works in three steps:

1. Collect candidate reductions until they would free enough. Victims go by lowest priority, then latest start. All
   are first reduced to their minimum, and only then to zero.
2. Place the job as if all candidates were applied. If it does not fit, nothing is preempted.
3. Apply the candidates, one allocation step at a time, only as far as that placement needs them.

Each pass computes the targets from scratch, and reports only how they differ from the active ones.
"""

from collections.abc import Callable, Iterator, Set
from functools import cached_property
from math import inf

from gridgate.scheduling.demand import round_up
from gridgate.scheduling.eligibility import Cluster
from gridgate.scheduling.placement import AvailabilityTracker, JobPlacer
from gridgate.scheduling.pool import Placement, ResourcePool
from gridgate.scheduling.snapshot import Allocation, Preemption, SchedulerJob

type LowerBoundFunction = Callable[[SchedulerJob], int | None]
"""Returns the fewest units that a job must keep, or None if it must not be preempted."""

type _Reduction = tuple[Victim, int, int]
"""A victim, a node index, and the lowest target for the victim's allocation on that node."""


class Victim:
    """A preemptable job, with the number of units that this pass leaves it on each node."""

    def __init__(self, cluster: Cluster, job: SchedulerJob) -> None:
        self.job = job
        self._cluster = cluster
        # Allocations that are already shrinking come first, so that consecutive passes select the same ones.
        allocations = sorted(job.allocations, key=lambda allocation: allocation.target_units is None)
        self.allocations = {
            cluster.node_indexes[allocation.node]: allocation
            for allocation in allocations
            if allocation.node in cluster.reachable_names
        }
        self.targets = {node: allocation.units for node, allocation in self.allocations.items()}

    @property
    def step(self) -> int:
        return self._cluster.get_eligibility(self.job.request).step

    def compute_released_resources(self, node: int, old_units: int, new_units: int) -> tuple[int, int, int]:
        """Return the cores, GPUs and memory that are released if the allocation on `node` changes size."""
        allocation = self.allocations[node]
        old, new = self._compute_usage(allocation, old_units), self._compute_usage(allocation, new_units)
        return old[0] - new[0], old[1] - new[1], old[2] - new[2]

    def _compute_usage(self, allocation: Allocation, units: int) -> tuple[int, int, int]:
        if not units:
            return 0, 0, 0
        holds_whole_node = self.job.request.exclusive or allocation.node in self.job.request.required_nodes
        cores = allocation.cores if holds_whole_node else allocation.cores * units // allocation.units
        return cores, allocation.gpus * units // allocation.units, allocation.memory * units // allocation.units


class PreemptionPlanner:
    """The preemptions of one pass."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.preemptable_jobs: list[SchedulerJob] = []
        """Filled by the caller before any method is used."""
        self.victims: dict[int, Victim] = {}
        """By job id: the jobs that this pass shrinks."""

    @cached_property
    def lowest_priority(self) -> float:
        return min((job.priority for job in self.preemptable_jobs), default=inf)

    @cached_property
    def _released(self) -> ResourcePool:
        """What the preemptions of this pass will release."""
        node_count = len(self._cluster.nodes)
        return ResourcePool([0] * node_count, [0] * node_count, [0] * node_count)

    @cached_property
    def _possible_victims(self) -> list[Victim]:
        jobs = sorted(self.preemptable_jobs, key=lambda job: (job.priority, -(job.started or 0), -job.id))
        return [Victim(self._cluster, job) for job in jobs]

    def preempt_for(
        self,
        placer: JobPlacer,
        max_units: int,
        free: ResourcePool,
        excluded: Set[int],
        get_lower_bound: LowerBoundFunction,
    ) -> list[Placement]:
        """Preempt so that the job can get up to `max_units` more units, and return their future placements."""
        lower_bounds = [
            (victim, lower_bound)
            for victim in self._possible_victims
            if victim.job is not placer.job and (lower_bound := get_lower_bound(victim.job)) is not None
        ]
        if not lower_bounds:
            return []
        future_free = free + self._released
        placements = placer.place(future_free, max_units, excluded)
        if sum(placement.units for placement in placements) >= max_units:
            return placements

        tracker = AvailabilityTracker(placer, future_free.copy(), excluded)
        reductions = _collect_reductions(lower_bounds, tracker, max_units)
        placements = placer.place(tracker.pool, max_units, excluded)
        future_free.allocate(placements)
        if placer.needs_gpus:
            # Victims with GPUs go first: each GPU is released with a core, which no other job then has to release.
            reductions.sort(key=lambda reduction: not reduction[0].allocations[reduction[1]].gpus)
        self._apply_reductions(reductions, {placement.node for placement in placements}, future_free)
        return placements

    def _apply_reductions(self, reductions: list[_Reduction], nodes: Set[int], future_free: ResourcePool) -> None:
        """Apply `reductions` step by step, until `future_free` has no negative amount on `nodes`."""
        for victim, node, min_target in reductions:
            if node not in nodes:
                continue
            while victim.targets[node] > min_target and _holds_overcommitted_resource(victim, node, future_free):
                self._set_target(victim, node, max(min_target, victim.targets[node] - victim.step), future_free)
                if sum(victim.targets.values()) < victim.job.request.min_units:
                    self._release_unusable_units(victim, future_free)
        for victim, _, _ in reductions:
            if victim.job.id in self.victims:
                self._release_unusable_units(victim, future_free)

    def _set_target(self, victim: Victim, node: int, target_units: int, future_free: ResourcePool) -> None:
        released = victim.compute_released_resources(node, victim.targets[node], target_units)
        future_free.add(node, *released)
        self._released.add(node, *released)
        victim.targets[node] = target_units
        self.victims[victim.job.id] = victim

    def _release_unusable_units(self, victim: Victim, future_free: ResourcePool) -> None:
        """Round the victim down to whole allocation steps, or to zero if it lost its minimum or a required node."""
        request = victim.job.request
        total_units = sum(victim.targets.values())
        excess_units = total_units % request.allocation_step
        if total_units - excess_units < request.min_units or any(
            not victim.targets.get(self._cluster.node_indexes.get(name, -1)) for name in request.required_nodes
        ):
            excess_units = total_units
        for node in sorted(victim.targets, key=lambda node: victim.allocations[node].node in request.required_nodes):
            if excess_units and (units := victim.targets[node]):
                self._set_target(victim, node, max(0, units - excess_units), future_free)
                excess_units -= min(units, excess_units)

    def get_changes(self, shrinking_jobs: list[SchedulerJob], granted_job_ids: Set[int]) -> list[Preemption]:
        """Return the targets that differ from the snapshot's, and cancel unneeded ones of `shrinking_jobs`."""
        changes = []
        for victim in self.victims.values():
            for node, allocation in victim.allocations.items():
                target_units = victim.targets[node] if victim.targets[node] < allocation.units else None
                if target_units != allocation.target_units:
                    changes.append(Preemption(victim.job.id, allocation.node, target_units))
        for job in shrinking_jobs:
            if job.id in self.victims:
                continue
            # A job that is already below its minimum continues to shrink to zero, unless a grant restores it.
            if job.id in granted_job_ids or not JobPlacer(self._cluster, job).is_below_minimum:
                changes += [
                    Preemption(job.id, allocation.node, None)
                    for allocation in job.allocations
                    if allocation.target_units is not None
                ]
        return changes


def _collect_reductions(
    lower_bounds: list[tuple[Victim, int]], tracker: AvailabilityTracker, max_units: int
) -> list[_Reduction]:
    """Add what victims could release to `tracker` until it has `max_units`, and return those reductions."""
    collected_targets: dict[tuple[Victim, int], int] = {}
    reductions: list[_Reduction] = []
    for victim, node, target, releases_all in _iter_possible_reductions(lower_bounds, tracker):
        old_target = collected_targets.get((victim, node), victim.targets[node])
        is_enough = (
            tracker.add_resources(node, *victim.compute_released_resources(node, old_target, target)) >= max_units
        )
        # The last reduction may release more than is needed, so raise its target while the job still fits.
        while is_enough and (higher_target := target + victim.step) < old_target:
            if tracker.add_resources(node, *victim.compute_released_resources(node, target, higher_target)) < max_units:
                tracker.add_resources(node, *victim.compute_released_resources(node, higher_target, target))
                break
            target = higher_target
        collected_targets[victim, node] = target
        # A job that releases everything may free enough by itself, so its reduction is applied first.
        reductions.insert(0 if releases_all else len(reductions), (victim, node, target))
        if is_enough:
            break
    return reductions


def _iter_possible_reductions(
    lower_bounds: list[tuple[Victim, int]], tracker: AvailabilityTracker
) -> Iterator[tuple[Victim, int, int, bool]]:
    """Yield (victim, node, target, releases_all): first all reductions to a minimum, then those to zero."""
    usable_nodes = tracker.units_by_node
    for victim, lower_bound in lower_bounds:
        request = victim.job.request
        kept_units = round_up(max(lower_bound, request.min_units), request.allocation_step)
        surplus_units = sum(victim.targets.values()) - kept_units
        for node, units in victim.targets.items():
            if surplus_units <= 0:
                break
            if units and node in usable_nodes and victim.allocations[node].node not in request.required_nodes:
                yield victim, node, max(0, units - surplus_units), False
                surplus_units -= units
    for victim, lower_bound in lower_bounds:
        if lower_bound == 0:
            for node, units in victim.targets.items():
                if units and node in usable_nodes:
                    yield victim, node, 0, True


def _holds_overcommitted_resource(victim: Victim, node: int, pool: ResourcePool) -> bool:
    """Return whether `victim` holds a resource on `node` whose amount in `pool` is negative."""
    allocation = victim.allocations[node]
    amounts = (allocation.cores, pool.cores), (allocation.gpus, pool.gpus), (allocation.memory, pool.memory)
    return any(held and free[node] < 0 for held, free in amounts)
