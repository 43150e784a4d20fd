"""One scheduling pass: `create_plan` turns a snapshot into a plan in four phases.

1. Queue order. Waiting and underallocated jobs are considered by rank (see `ordering`). Each is granted free units on
   nodes that no earlier job has reserved, then preempts other jobs if it may, and gets a reservation if it is still
   below its minimum. In queued mode a job takes all its `requested_units` here, in balanced mode only its minimum.
2. Balancing, in balanced mode only. Jobs grow to their shares (see `balance`), and preempt jobs that are above theirs.
3. Growth. Jobs that have their minimum take what is still free, unless that would delay a reservation or a job of
   higher priority needs it.
4. Backfill. Jobs that did not get their minimum in phase 1 get it if that delays no reservation (see `backfill`).

The blocker is the job for which an activation filter has blocked the queue (see `QueueBlock`). It ranks first in its
priority, and its minimum is set aside until the filter is evaluated again.
"""

from collections.abc import Iterator, Set

from gridgate.scheduling.backfill import backfill_waiting_jobs
from gridgate.scheduling.balance import compute_shares
from gridgate.scheduling.ordering import QueueOrder, is_blocked, merge_job_lists, rank_as_blocker, rank_by_submission
from gridgate.scheduling.placement import NO_NODES, JobPlacer
from gridgate.scheduling.plan_builder import PlanBuilder
from gridgate.scheduling.pool import Placement, ResourcePool
from gridgate.scheduling.preemption import LowerBoundFunction
from gridgate.scheduling.snapshot import Plan, ResourceRequest, SchedulerJob, Snapshot

MAX_PREEMPTION_SEARCHES = 20
"""Each search visits every node. Jobs further back in the queue preempt in a later pass."""


def create_plan(snapshot: Snapshot) -> Plan:
    return SchedulingPass(snapshot).run()


class SchedulingPass:
    def __init__(self, snapshot: Snapshot) -> None:
        self.builder = PlanBuilder(snapshot)
        self.order = QueueOrder(snapshot, self.builder.cluster)
        self._snapshot = snapshot
        self._blocker = snapshot.block.job if snapshot.block else None
        self._is_balanced = snapshot.mode == "balanced"
        self._unplaced: list[JobPlacer] = []
        """Jobs that did not get their minimum in phase 1. Of the waiting jobs with one request, only the first."""
        self._growable: list[JobPlacer] = []
        """Jobs that have their minimum after phase 1, and request more."""
        self._preemption_search_count = 0
        self._failed_growth_searches: set[tuple[ResourceRequest, int, int, int, int]] = set()
        """The inputs of searches that found nothing, so that equivalent jobs do not repeat them."""

    def run(self) -> Plan:
        self._schedule_in_queue_order()
        if self._is_balanced:
            self._balance_jobs()
        for placer in self._growable:
            self._grow_job(placer, placer.job.requested_units)
        if self._unplaced and self.builder.reserved_nodes and self.builder.free.has_cores():
            self._backfill_jobs()
        return self.builder.build()

    def _can_receive_grant(self, job: SchedulerJob) -> bool:
        if job.allocation_state == "waiting":
            if self._is_balanced and job.id in self.builder.grants:
                return False  # It starts with its minimum, which is also all that a RESERVE verdict may keep.
            block = self._snapshot.block
            return block is None or block.due or job is not block.job
        return job.allocation_state == "running" and job.grow_after <= self.builder.now and not job.growth_pending

    # Phase 1: queue order

    def _schedule_in_queue_order(self) -> None:
        builder, block = self.builder, self._snapshot.block
        job_lists = self.order.get_job_lists(self._snapshot.queues)
        if builder.underallocated_jobs:
            job_lists.append((sorted(builder.underallocated_jobs, key=rank_by_submission), rank_by_submission))
        if block:
            job_lists.append(([block.job], rank_as_blocker))
        skipped_requests: set[ResourceRequest] = set()
        for job in merge_job_lists(job_lists, skipped_requests, self._blocker):
            if builder.is_full():
                return
            if is_blocked(job, block):
                skipped_requests.add(job.request)
                continue
            if job.requested_units <= 0 or job.id in builder.preemption.victims or self._is_growth_refused(job):
                continue
            has_minimum = self._schedule_job(JobPlacer(builder.cluster, job))
            # Later jobs with this request cannot fit either, unless this one failed because of its excluded nodes.
            if not has_minimum and job.allocation_state == "waiting" and not job.excluded_nodes:
                skipped_requests.add(job.request)

    def _is_growth_refused(self, job: SchedulerJob) -> bool:
        return job.allocation_state == "running" and job.grow_after > self.builder.now and not job.growth_pending

    def _schedule_job(self, placer: JobPlacer) -> bool:
        """Grant, preempt and reserve for one job, outside the reserved nodes. Return whether it has its minimum."""
        builder, job = self.builder, placer.job
        if not placer.node_sets:
            return False
        is_blocker = job is self._blocker
        can_receive_grant = self._can_receive_grant(job)
        is_idle_blocker = is_blocker and not can_receive_grant
        target_units = placer.request.min_units if self._is_balanced or is_idle_blocker else job.requested_units
        max_units = placer.get_max_increment(target_units)
        if max_units > 0:
            if is_blocker and can_receive_grant:
                self._evict_for_blocker(placer)
            has_unreserved_nodes = len(builder.reserved_nodes) < len(builder.cluster.nodes)
            placements = placer.place(builder.free, max_units, builder.reserved_nodes) if has_unreserved_nodes else []
            if placements and can_receive_grant:
                builder.add_grant(placer, placements)
            elif is_blocker:
                builder.add_pending_grant(placer, placements)
            if builder.preemption.preemptable_jobs and not is_idle_blocker:
                self._preempt_in_queue_order(placer, target_units)
            if placer.is_below_minimum and has_unreserved_nodes:
                builder.add_reservation(placer)
        if placer.is_below_minimum:
            self._unplaced.append(placer)
            return False
        if placer.held_units < job.requested_units:
            self._growable.append(placer)
        return True

    def _evict_for_blocker(self, blocker: JobPlacer) -> None:
        """Evict as few jobs with a RESERVE verdict as lets `blocker` fit, preferring those last in the queue."""
        builder = self.builder
        reserved_jobs = [
            job
            for job in self._snapshot.allocated_jobs
            if job.allocation_state == "reserved" and job.priority <= blocker.job.priority
        ]
        pool = builder.free.copy()
        for job in reserved_jobs:
            pool.release(builder.cluster.to_placements(job.allocations))
        if not blocker.place(pool, blocker.min_increment, builder.reserved_nodes):
            return
        for job in sorted(reserved_jobs, key=rank_by_submission):
            placements = builder.cluster.to_placements(job.allocations)
            pool.allocate(placements)
            if not blocker.place(pool, blocker.min_increment, builder.reserved_nodes):
                pool.release(placements)
                builder.add_eviction(job)

    def _preempt_in_queue_order(self, placer: JobPlacer, target_units: int) -> None:
        """Preempt jobs of lower priority and, in balanced mode, any job that is above its minimum."""
        builder, job = self.builder, placer.job
        if not self._is_balanced and job.priority <= builder.preemption.lowest_priority:
            return

        def get_lower_bound(victim: SchedulerJob) -> int | None:
            if victim.priority < job.priority:
                return 0
            return victim.request.min_units if self._is_balanced else None

        pool, excluded = builder.free, builder.reserved_nodes
        if excluded and self._snapshot.backfill and job.backfill_after <= builder.now and not placer.needs_gpus:
            pool, excluded = builder.relax_gpu_reservations()
        if len(excluded) < len(builder.reserved_nodes):
            # Use the free cores on the nodes that this made available, before preempting for more.
            max_units = placer.get_max_increment(target_units)
            if max_units > 0 and self._can_receive_grant(job):
                placements = self._place_growth(placer, max_units, excluded)
                builder.add_grant(placer, placements, backfill=job.allocation_state == "waiting")
                pool, excluded = builder.relax_gpu_reservations()
        self._preempt_for_job(placer, target_units, pool, excluded, get_lower_bound)

    def _preempt_for_job(
        self,
        placer: JobPlacer,
        target_units: int,
        pool: ResourcePool,
        excluded: Set[int],
        get_lower_bound: LowerBoundFunction,
    ) -> None:
        builder, max_units = self.builder, placer.get_max_increment(target_units)
        if max_units <= 0 or len(excluded) >= len(builder.cluster.nodes):
            return
        if self._preemption_search_count < MAX_PREEMPTION_SEARCHES:
            self._preemption_search_count += 1
            placements = builder.preemption.preempt_for(placer, max_units, pool, excluded, get_lower_bound)
            builder.add_pending_grant(placer, placements)

    # Phase 2: balancing

    def _balance_jobs(self) -> None:
        if not self._growable:
            return
        builder, victims = self.builder, self.builder.preemption.victims
        shares = self._compute_shares()
        self._growable = [placer for placer in self._growable if placer.job.id not in victims]
        for placer in self._growable:
            self._grow_job(placer, shares[placer.job.id], allow_pending=True)
        for placer in self._growable:
            if placer.job.id not in victims:
                self._preempt_for_job(
                    placer, shares[placer.job.id], builder.free, builder.reserved_nodes, lambda job: shares.get(job.id)
                )

    def _compute_shares(self) -> dict[int, int]:
        """Return the share in units, by job id, of every job that can grow or shrink."""
        builder = self.builder
        placers = {placer.job.id: placer for placer in self._growable}
        for job in builder.preemption.preemptable_jobs:
            if job.id not in placers:
                placer = JobPlacer(builder.cluster, job)
                if placer.node_sets and not placer.is_below_minimum:
                    placers[job.id] = placer
        nodes_by_request = {placer.request: placer.eligibility.nodes for placer in placers.values()}
        usable_nodes = {*nodes for nodes in nodes_by_request.values()}
        # Pending grants make these amounts negative, which offsets the units that their victims still hold.
        free_cores = sum(builder.free.cores[node] for node in usable_nodes)
        return compute_shares(list(placers.values()), free_cores)

    # Phase 3: growth

    def _grow_job(self, placer: JobPlacer, target_units: int, allow_pending: bool = False) -> None:
        """Grant free units up to `target_units`. With `allow_pending`, set them aside if a grant is not possible."""
        builder, job = self.builder, placer.job
        max_units = placer.get_max_increment(target_units)
        if max_units <= 0 or builder.is_full() or job.id in builder.preemption.victims:
            return
        can_receive_grant = self._can_receive_grant(job) and job.id not in builder.pending_grants
        if not (can_receive_grant or allow_pending):
            return
        min_units = placer.min_increment
        search_key = (
            job.request,
            job.priority,
            min_units,
            min(max_units, min_units + job.request.allocation_step),
            len(builder.get_reservations_after(job)),
        )
        if search_key in self._failed_growth_searches and placer.depends_only_on_request:
            return
        placements = self._place_growth(placer, max_units)
        if not placements and placer.depends_only_on_request:
            self._failed_growth_searches.add(search_key)
        if can_receive_grant:
            builder.add_grant(placer, placements)
        else:
            builder.add_pending_grant(placer, placements)

    def _place_growth(self, placer: JobPlacer, max_units: int, excluded: Set[int] = NO_NODES) -> list[Placement]:
        """Return placements that delay no reservation, and use nothing that a protected job needs, however briefly."""
        builder, job = self.builder, placer.job
        backfill_pool = builder.get_backfill_pool(builder.get_reservations_after(job))
        if not placer.place(backfill_pool, placer.min_increment, excluded):
            return []
        pool = builder.get_growth_pool(job.priority, self._iter_protected_jobs(job.priority))
        if not placer.place(pool, placer.min_increment, excluded):
            return []
        if backfill_pool is not builder.free:
            pool = backfill_pool.intersection(pool)
        return placer.place(pool, max_units, excluded)

    def _iter_protected_jobs(self, priority: int) -> Iterator[JobPlacer]:
        """Yield the unplaced jobs that take precedence over growth at `priority`."""
        for placer in self._unplaced:
            if placer.job.priority > priority or (placer.job is self._blocker and placer.job.priority == priority):
                yield placer

    # Phase 4: backfill

    def _backfill_jobs(self) -> None:
        # A running job is below its minimum after it was preempted or lost a node.
        for placer in self._unplaced:
            if placer.job.allocation_state == "running":
                self._grow_job(placer, placer.request.min_units if self._is_balanced else placer.job.requested_units)
        if self._snapshot.backfill:
            backfill_waiting_jobs(self._snapshot, self.builder)
