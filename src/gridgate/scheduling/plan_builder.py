"""The mutable state of one scheduling pass: the free resources, and the decisions made so far.

A pass commits resources to a job in one of three ways:

- A grant allocates units that are free now. Grants are the output of the pass.
- A pending grant sets specific units aside for a job that cannot receive them yet, because a victim still holds them
  or an activation filter must answer first. They are subtracted from `free`, so no other job gets them.
- A reservation protects a job that does not fit (see `reservation`). It subtracts nothing from `free`, and instead
  limits what later jobs may use on its nodes.

Pending grants and reservations are not stored: the next pass computes them again.
"""

from collections.abc import Iterable, Sequence

from gridgate.model.job import Unit
from gridgate.scheduling.eligibility import get_cluster
from gridgate.scheduling.placement import NO_NODES, JobPlacer
from gridgate.scheduling.pool import Placement, ResourcePool
from gridgate.scheduling.preemption import PreemptionPlanner
from gridgate.scheduling.reservation import Reservation, ReservationPlanner
from gridgate.scheduling.snapshot import Allocation, Grant, Plan, SchedulerJob, Snapshot

MAX_GRANTS_PER_PASS = 1000
"""Bounds the duration of a pass. Another pass follows while jobs wait and cores are free."""


class PlanBuilder:
    def __init__(self, snapshot: Snapshot) -> None:
        self.now = snapshot.now
        self.cluster = get_cluster(tuple(snapshot.nodes))
        self.free = self.cluster.total.copy()
        self.underallocated_jobs: list[SchedulerJob] = []
        """Allocated jobs that hold fewer than their `requested_units`."""
        self.grants: dict[int, Grant] = {}
        """By job id, as is `pending_grants`."""
        self.pending_grants: dict[int, list[Placement]] = {}
        self.reservations: list[Reservation] = []
        self.reserved_nodes: set[int] = set()
        """The nodes of all reservations. No node belongs to two."""
        self.preemption = PreemptionPlanner(self.cluster)
        self._reservation_planner = ReservationPlanner(self.cluster, snapshot.allocated_jobs, snapshot.now)
        self._has_unseen_jobs = snapshot.last_seen_job is not None
        self._shrinking_jobs: list[SchedulerJob] = []
        """Jobs that an earlier pass preempted, and that have not reached their targets."""
        self._evictions: list[int] = []
        self._growth_pools: dict[int, ResourcePool] = {}
        """By priority: see `get_growth_pool`."""
        self._surplus_cache: ResourcePool | None = None
        self._load_allocations(snapshot.allocated_jobs)

    def _load_allocations(self, allocated_jobs: Sequence[SchedulerJob]) -> None:
        """Subtract the jobs' allocations from `free`, and classify the jobs, in one loop for speed."""
        node_indexes, reachable_names = self.cluster.node_indexes, self.cluster.reachable_names
        cores, gpus, memory = self.free.cores, self.free.gpus, self.free.memory
        for job in allocated_jobs:
            held_units = 0
            is_shrinking = False
            for allocation in job.allocations:
                if allocation.node in reachable_names:
                    node = node_indexes[allocation.node]
                    held_units += allocation.units
                    cores[node] -= allocation.cores
                    if allocation.gpus or allocation.memory:
                        gpus[node] -= allocation.gpus
                        memory[node] -= allocation.memory
                    if allocation.target_units is not None:
                        is_shrinking = True
            if job.requested_units > held_units and job.allocation_state != "reserved":
                self.underallocated_jobs.append(job)
            if job.can_shrink and held_units and job.allocation_state == "running":
                self.preemption.preemptable_jobs.append(job)
            if is_shrinking:
                self._shrinking_jobs.append(job)

    def is_full(self) -> bool:
        return len(self.grants) >= MAX_GRANTS_PER_PASS

    def build(self) -> Plan:
        # A pass that has not seen every job that an active preemption may be for cancels none.
        cancelable_jobs = [] if self.is_full() or self._has_unseen_jobs else self._shrinking_jobs
        preemptions = self.preemption.get_changes(cancelable_jobs, self.grants.keys())
        return Plan(list(self.grants.values()), preemptions, self._evictions)

    def add_eviction(self, job: SchedulerJob) -> None:
        self.free.release(self.cluster.to_placements(job.allocations))
        self._evictions.append(job.id)
        self._surplus_cache = None

    def add_grant(self, placer: JobPlacer, placements: list[Placement], backfill: bool = False) -> None:
        if not placements:
            return
        job, nodes = placer.job, self.cluster.nodes
        allocations = [
            Allocation(nodes[placement.node].name, placement.units, placement.cores, placement.gpus, placement.memory)
            for placement in placements
        ]
        self._allocate(job, placements)
        self._reservation_planner.record_grant(job, allocations)
        placer.add_placements(placements)
        if existing_grant := self.grants.get(job.id):
            existing_grant.allocations = _merge_allocations(existing_grant.allocations + allocations)
        else:
            self.grants[job.id] = Grant(job.id, allocations, backfill, placer.eligibility.spans_nodes)

    def add_pending_grant(self, placer: JobPlacer, placements: list[Placement]) -> None:
        if placements:
            self._allocate(placer.job, placements)
            placer.add_placements(placements)
            self.pending_grants.setdefault(placer.job.id, []).extend(placements)

    def add_reservation(self, placer: JobPlacer) -> None:
        """Reserve resources for the job, if it can fit on nodes that are not reserved yet."""
        if reservation := self._reservation_planner.create_reservation(placer, self.free, self.reserved_nodes):
            self.reservations.append(reservation)
            self.reserved_nodes.update(reservation.nodes)
            self._surplus_cache = None

    def get_reservations_after(self, job: SchedulerJob) -> list[Reservation]:
        """Return the reservations that start no earlier than the declared end of `job`, which cannot delay them."""
        if job.runtime is None:
            return []
        end_time = (self.now if job.started is None else job.started) + job.runtime
        return [
            reservation
            for reservation in self.reservations
            if reservation.start_time is not None and end_time <= reservation.start_time
        ]

    def get_backfill_pool(self, later_reservations: list[Reservation]) -> ResourcePool:
        """Return what a job may use without delaying a reservation, if it ends before `later_reservations` start."""
        if len(later_reservations) == len(self.reservations):
            return self.free
        if not later_reservations:
            return self._get_surplus()
        pool = self._get_surplus().copy()
        for reservation in later_reservations:
            pool.copy_nodes_from(self.free, reservation.nodes)
        return pool

    def get_growth_pool(self, priority: int, protected_jobs: Iterable[JobPlacer]) -> ResourcePool:
        """Return the free resources that none of `protected_jobs` needs for its minimum.

        The pool is computed once for each `priority`, and then updated by every allocation.
        """
        if priority not in self._growth_pools:
            pool = self._growth_pools[priority] = self.free.copy()
            for placer in protected_jobs:
                if not (placer.is_below_minimum and pool.has_cores()):
                    continue
                if placer.place(self.cluster.total, placer.min_increment):
                    pool.allocate(self._reservation_planner.select_untimed_placements(placer, pool, NO_NODES))
        return self._growth_pools[priority]

    def relax_gpu_reservations(self) -> tuple[ResourcePool, set[int]]:
        """Return `free` and `reserved_nodes` as if a job that waits for GPUs reserved only its own cores and memory.

        Such a job needs one core for each GPU, so other jobs may preempt for the remaining cores of its nodes.
        """
        pool, excluded = self.free, self.reserved_nodes
        for reservation in self.reservations:
            request = reservation.job.request
            if request.unit is Unit.GPU and not (request.exclusive or request.required_nodes):
                pool, excluded = pool.copy(), excluded - reservation.nodes
                for node in reservation.nodes:
                    units = min(request.min_units, self.cluster.total.gpus[node])
                    pool.add(node, -units, 0, -units * request.memory_per_unit)
        return pool, excluded

    def _get_surplus(self) -> ResourcePool:
        """Return the free resources that can be held indefinitely without delaying a reservation."""
        if self._surplus_cache is None:
            limit = self.free.copy()
            for reservation in self.reservations:
                limit.copy_nodes_from(reservation.surplus, reservation.nodes)
            self._surplus_cache = limit.intersection(self.free)
        return self._surplus_cache

    def _allocate(self, job: SchedulerJob, placements: list[Placement]) -> None:
        """Subtract `placements` from `free` and from every pool that is derived from it."""
        for pool in (self.free, *self._growth_pools.values()):
            pool.allocate(placements)
        if not self.reservations:
            return
        later_reservations = self.get_reservations_after(job)
        for reservation in self.reservations:
            if not any(reservation is later for later in later_reservations):
                reservation.surplus.allocate(placements)
        if self._surplus_cache is not None:
            for placement in placements:
                self._surplus_cache.clamp_node(placement.node, self.free)
                for reservation in self.reservations:
                    if placement.node in reservation.nodes:
                        self._surplus_cache.clamp_node(placement.node, reservation.surplus)


def _merge_allocations(allocations: list[Allocation]) -> list[Allocation]:
    """Return one allocation for each node, with the sums of `allocations` on it."""
    by_node: dict[str, Allocation] = {}
    for allocation in allocations:
        total = by_node.setdefault(allocation.node, Allocation(allocation.node, 0, 0))
        total.units += allocation.units
        total.cores += allocation.cores
        total.gpus += allocation.gpus
        total.memory += allocation.memory
    return list(by_node.values())
