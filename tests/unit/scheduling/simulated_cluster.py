"""An in-memory cluster that creates snapshots and applies plans, as the store does."""

from collections import Counter, defaultdict
from math import gcd

from gridgate.scheduling.explain import explain_waits
from gridgate.scheduling.planner import create_plan
from gridgate.scheduling.snapshot import (
    Allocation,
    Node,
    QueueBlock,
    RequestQueue,
    ResourceRequest,
    SchedulerJob,
    Snapshot,
)


def create_nodes(*cores, **attributes):
    return [Node(name, count, **attributes) for name, count in zip("abcdefghij", cores, strict=False)]


class SimulatedCluster:
    def __init__(self, nodes, **settings):
        self.nodes = nodes
        self.settings = settings
        self.now = 1_000_000.0
        self.jobs = {}
        self.block = None
        self.last_id = 0

    def submit_job(
        self,
        min_units=1,
        requested_units=None,
        *,
        priority=2000,
        runtime=None,
        estimate=None,
        can_shrink=False,
        **request,
    ):
        self.last_id += 1
        job = SchedulerJob(
            self.last_id,
            priority,
            ResourceRequest(min_units=min_units, **request),
            requested_units or min_units,
            self.now,
            runtime,
        )
        job.estimate, job.can_shrink = estimate or runtime, can_shrink
        self.jobs[job.id] = job
        return job

    def start_job(self, *arguments, **options):
        job = self.submit_job(*arguments, **options)
        self.run_until_stable()
        assert job.allocation_state == "running"
        return job

    def set_blocker(self, job, due=False):
        self.block = QueueBlock(job, due)

    def finish_job(self, job):
        del self.jobs[job.id]

    def get_waiting_jobs(self):
        return [job for job in self.jobs.values() if job.allocation_state == "waiting"]

    def get_allocated_jobs(self):
        return [job for job in self.jobs.values() if job.allocation_state != "waiting"]

    def create_snapshot(self):
        jobs_by_request = defaultdict(list)
        for job in self.get_waiting_jobs():
            if not (self.block and self.block.job is job):
                jobs_by_request[job.request].append(job)
        queues = [
            RequestQueue(
                request,
                sorted(jobs, key=lambda job: (-job.priority, job.id)),
                sorted((job for job in jobs if job.estimate), key=lambda job: (-job.priority, job.estimate)),
            )
            for request, jobs in jobs_by_request.items()
        ]
        return Snapshot(self.now, self.nodes, queues, self.get_allocated_jobs(), self.block, **self.settings)

    def create_plan(self):
        return create_plan(self.create_snapshot())

    def explain_wait(self, job):
        return explain_waits(self.create_snapshot(), [job])[0]

    def apply_plan(self, plan):
        for evicted in plan.evictions:
            self.jobs[evicted].allocation_state, self.jobs[evicted].allocations = "waiting", []
        for grant in plan.grants:
            job = self.jobs[grant.job]
            if job.allocation_state == "waiting":
                job.allocation_state, job.started = "running", self.now
            if self.block and self.block.job is job:
                self.block = None
            for granted in grant.allocations:
                allocation = next(
                    (allocation for allocation in job.allocations if allocation.node == granted.node), None
                )
                if allocation is None:
                    job.allocations.append(allocation := Allocation(granted.node, 0, 0))
                allocation.units += granted.units
                allocation.cores += granted.cores
                allocation.gpus += granted.gpus
                allocation.memory += granted.memory
        for change in plan.preemptions:
            next(
                allocation for allocation in self.jobs[change.job].allocations if allocation.node == change.node
            ).target_units = change.target_units

    def run_until_stable(self):
        """Run passes until a plan is empty, and return all grants."""
        grants = []
        for _ in range(20):
            plan = self.create_plan()
            if not (plan.grants or plan.preemptions or plan.evictions):
                return grants
            self.apply_plan(plan)
            grants += plan.grants
        raise AssertionError(f"the passes do not converge: {plan}")

    def end_preempted_subjob(self):
        """Release one subjob's units from a preempted job. Return False if no job is preempted."""
        for job in self.get_allocated_jobs():
            for allocation in job.allocations:
                if allocation.target_units is not None:
                    step = gcd(allocation.units, allocation.target_units, job.request.allocation_step)
                    remaining_units = max(allocation.target_units, allocation.units - step)
                    if not (job.request.exclusive or allocation.node in job.request.required_nodes):
                        allocation.cores = allocation.cores * remaining_units // allocation.units
                    allocation.gpus, allocation.memory = (
                        allocation.gpus * remaining_units // allocation.units,
                        allocation.memory * remaining_units // allocation.units,
                    )
                    allocation.units = remaining_units
                    if remaining_units == allocation.target_units:
                        allocation.target_units = None
                    if not remaining_units:
                        job.allocations.remove(allocation)
                    return True
        return False

    def complete_preemptions(self):
        for _ in range(500):
            self.run_until_stable()
            if not self.end_preempted_subjob():
                return
        raise AssertionError("the preemptions do not converge")

    def get_usage(self, resource):
        total = Counter()
        for job in self.get_allocated_jobs():
            for allocation in job.allocations:
                total[allocation.node] += getattr(allocation, resource)
        return total


def count_units(job):
    return sum(allocation.units for allocation in job.allocations)


def get_units_by_node(job):
    return {allocation.node: allocation.units for allocation in job.allocations}
