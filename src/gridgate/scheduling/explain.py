"""Explains why jobs wait for resources.

The explanation comes from a real scheduling pass over the snapshot, whose plan is discarded, so it cannot disagree
with the planner. Each job is compared with the resources that were free before that pass, and with the grants,
reservations and preemptions that the pass made.
"""

from collections import Counter
from collections.abc import Sequence

from gridgate.model.job import Unit
from gridgate.model.views import Cause
from gridgate.scheduling.eligibility import format_groups
from gridgate.scheduling.infeasibility import explain_infeasibility, format_units
from gridgate.scheduling.ordering import is_blocked
from gridgate.scheduling.placement import JobPlacer
from gridgate.scheduling.planner import SchedulingPass
from gridgate.scheduling.snapshot import ResourceRequest, SchedulerJob, Snapshot


def explain_waits(snapshot: Snapshot, jobs: Sequence[SchedulerJob]) -> list[list[Cause]]:
    """Return the causes for each of `jobs`, the most significant first. A job that requests nothing more has none."""
    explainer = _Explainer(snapshot)
    return [explainer.explain_job(job) for job in jobs]


class _Availability:
    """The state of one job's eligible nodes before the pass. Jobs with equivalent requests share an instance."""

    def __init__(self, explainer: _Explainer, placer: JobPlacer) -> None:
        free = explainer.initially_free
        self.nodes = set(placer.get_nodes())
        self.is_feasible = bool(placer.place(placer.cluster.total, placer.min_increment))
        self.fits_now = bool(placer.place(free, placer.min_increment))
        self.free_units = 0
        for node_set in placer.node_sets:
            units = [placer.count_available_units(free, node) for node in node_set]
            self.free_units = max(self.free_units, max(units, default=0) if placer.request.single_node else sum(units))
        self.free_cores = sum(max(0, free.cores[node]) for node in self.nodes)
        self.reserved_cores: Counter[int] = Counter()
        """By job id: the cores held under a RESERVE verdict."""
        for node in self.nodes & explainer.reserved_cores.keys():
            self.reserved_cores.update(explainer.reserved_cores[node])
        largest = [explainer.largest_allocations[node] for node in self.nodes & explainer.largest_allocations.keys()]
        self.allocated_job_ids = [job_id for _, job_id in sorted(largest, reverse=True)]
        """The job with the largest allocation on each node, largest first."""
        self.granted_job_ids = [
            job_id for job_id, nodes in explainer.granted_nodes.items() if not self.nodes.isdisjoint(nodes)
        ]


class _Explainer:
    def __init__(self, snapshot: Snapshot) -> None:
        scheduling_pass = SchedulingPass(snapshot)
        self._snapshot = snapshot
        self._order = scheduling_pass.order
        self._builder = builder = scheduling_pass.builder
        self.initially_free = builder.free.copy()
        scheduling_pass.run()

        self.granted_nodes = {
            job_id: [builder.cluster.node_indexes[allocation.node] for allocation in grant.allocations]
            for job_id, grant in builder.grants.items()
        }
        """By job id: the nodes of its grant or pending grant."""
        for job_id, placements in builder.pending_grants.items():
            self.granted_nodes[job_id] = [placement.node for placement in placements]
        self.reserved_cores: dict[int, dict[int, int]] = {}
        """By node, then job id: the cores held under a RESERVE verdict."""
        self.largest_allocations: dict[int, tuple[int, int]] = {}
        """By node: the cores and the job id of its largest other allocation."""
        for job in snapshot.allocated_jobs:
            for placement in builder.cluster.to_placements(job.allocations):
                if job.allocation_state == "reserved":
                    self.reserved_cores.setdefault(placement.node, {})[job.id] = placement.cores
                elif placement.cores > self.largest_allocations.get(placement.node, (0, 0))[0]:
                    self.largest_allocations[placement.node] = placement.cores, job.id
        self._availability_cache: dict[tuple[ResourceRequest, tuple[str, ...], int], _Availability] = {}
        self._infeasibility_cache: dict[tuple[ResourceRequest, tuple[str, ...]], Cause] = {}

    def explain_job(self, job: SchedulerJob) -> list[Cause]:
        placer = JobPlacer(self._builder.cluster, job)
        if not _is_waiting_for_units(placer):
            return []
        if job.id in self._builder.grants:
            return [Cause("next-pass", "its resources are free, and the next scheduling pass allocates them")]
        availability = self._get_availability(placer)
        is_infeasible = not availability.is_feasible and placer.is_below_minimum
        causes = [self._explain_infeasibility(job)] if is_infeasible else []
        if (block := self._snapshot.block) and is_blocked(job, block):
            text = f"a filter makes job {block.job.id} wait, and no job of equal or lower priority starts before it"
            causes.append(Cause("blocked", text, block.job.id))
        if not is_infeasible:
            if not availability.fits_now:
                causes += self._explain_shortage(placer, availability)
            causes += self._explain_earlier_reservations(placer, availability)
            causes = causes or self._explain_earlier_grants(placer, availability)
        if not causes and job.allocation_state == "waiting":
            causes.append(Cause("next-pass", "its resources are free, and a later scheduling pass will reach it"))
        return causes

    def _get_availability(self, placer: JobPlacer) -> _Availability:
        if placer.held_units and not placer.depends_only_on_request:
            return _Availability(self, placer)
        key = placer.request, placer.job.excluded_nodes + placer.job.avoided_nodes, placer.min_increment
        if key not in self._availability_cache:
            self._availability_cache[key] = _Availability(self, placer)
        return self._availability_cache[key]

    def _explain_infeasibility(self, job: SchedulerJob) -> Cause:
        key = job.request, job.excluded_nodes
        if key not in self._infeasibility_cache:
            self._infeasibility_cache[key] = explain_infeasibility(self._snapshot.nodes, job)
        return self._infeasibility_cache[key]

    def _explain_shortage(self, placer: JobPlacer, availability: _Availability) -> list[Cause]:
        """Return the cause "resources", and "reserved" if jobs hold cores on these nodes under a RESERVE verdict."""
        shortage = self._create_resources_cause(placer, availability)
        if not availability.reserved_cores:
            return [shortage]
        total_cores = availability.reserved_cores.total()
        job_id, cores = availability.reserved_cores.most_common(1)[0]
        text = f"job {job_id} keeps {format_units(cores, Unit.CORE)} reserved while a filter makes it wait"
        if total_cores > cores:
            text += f", and other such jobs keep {total_cores - cores}"
        reserved = Cause("reserved", text, job_id, asked=shortage.asked, free=availability.free_units)
        needed_cores = placer.min_increment * placer.eligibility.cores_per_unit[min(availability.nodes)]
        would_fit_without_them = availability.free_cores + total_cores >= needed_cores
        return [reserved, shortage] if would_fit_without_them else [shortage, reserved]

    def _create_resources_cause(self, placer: JobPlacer, availability: _Availability) -> Cause:
        job, builder = placer.job, self._builder
        if placer.is_below_minimum:
            verb, units = "needs", placer.min_increment
        else:
            verb, units = "could use", placer.get_max_increment(job.requested_units)
        text = f"{verb} {format_units(units, placer.request.unit)}{' more' if placer.held_units else ''}"
        text += f"{_format_constraints(placer)}; {availability.free_units} free"
        if availability.free_cores > availability.free_units and placer.request.unit is Unit.CORE:
            text += f" under these constraints, of {format_units(availability.free_cores, Unit.CORE)} idle"
        competing_job_id = next((job_id for job_id in availability.allocated_job_ids if job_id != job.id), None)
        cause = Cause("resources", text, competing_job_id, asked=units, free=availability.free_units)
        for reservation in builder.reservations:
            if reservation.job.id == job.id and reservation.start_time is not None:
                cause.job, cause.expected_start = reservation.awaited_job_id, reservation.start_time
                cause.text += f"; it can start when job {reservation.awaited_job_id} ends"
        if pending_nodes := {placement.node for placement in builder.pending_grants.get(job.id, ())}:
            for victim in builder.preemption.victims.values():
                if not pending_nodes.isdisjoint(victim.allocations):
                    cause.job = victim.job.id
                    cause.text += f"; job {victim.job.id} is preempted as its running subjobs end"
                    break
        return cause

    def _explain_earlier_reservations(self, placer: JobPlacer, availability: _Availability) -> list[Cause]:
        job, get_rank = placer.job, self._order.get_rank
        causes = []
        for reservation in self._builder.reservations:
            other = reservation.job
            if get_rank(other) < get_rank(job) and not availability.nodes.isdisjoint(reservation.nodes):
                text = f"job {other.id} is ahead in the queue, and resources are reserved for it as they become free"
                if availability.fits_now and job.allocation_state == "waiting":
                    text += f"; {self._explain_no_backfill(job, reservation.start_time)}"
                causes.append(Cause("behind", text, other.id, asked=placer.min_increment, free=availability.free_units))
        return causes

    def _explain_earlier_grants(self, placer: JobPlacer, availability: _Availability) -> list[Cause]:
        other_id = next((job_id for job_id in availability.granted_job_ids if job_id != placer.job.id), None)
        if other_id is None or placer.place(self._builder.free, placer.min_increment):
            return []
        text = f"the free resources go to job {other_id} and others ahead in the queue"
        return [Cause("behind", text, other_id, asked=placer.min_increment, free=availability.free_units)]

    def _explain_no_backfill(self, job: SchedulerJob, reservation_start: float | None) -> str:
        now = self._snapshot.now
        if not self._snapshot.backfill:
            return "backfill is off"
        if job.backfill_after > now:
            return "a filter refused this job a backfill"
        if reservation_start is None:
            return "nothing can backfill, because that job waits for jobs with no declared run time"
        window = f"{reservation_start - now:.0f} s"
        if job.runtime is None:
            return f"with a declared run time of {window} or less, this job could backfill"
        if now + job.runtime > reservation_start:
            return f"this job's run time of {job.runtime:.0f} s is more than the {window} until that job starts"
        return "other jobs backfill first"


def _is_waiting_for_units(placer: JobPlacer) -> bool:
    job = placer.job
    if job.allocation_state == "running":
        return bool(job.requested_units) and placer.get_max_increment(job.requested_units) > 0
    return job.allocation_state == "waiting"


def _format_constraints(placer: JobPlacer) -> str:
    """Return the text that follows "needs 4 cores"."""
    request, step = placer.request, placer.eligibility.step
    text = ""
    if request.single_node or 1 < step == request.min_units:
        text += " on one node"
    elif step > 1:
        text += f" in sets of {step} on a node"
    if request.groups:
        text += f" in group {format_groups(request)}"
    if request.requested_nodes:
        text += f" among {', '.join(request.requested_nodes)}"
    if request.memory_per_unit:
        text += f", with {request.memory_per_unit} MB each"
    if request.required_nodes:
        text += f", with all of {', '.join(request.required_nodes)}"
    if request.exclusive:
        text += ", with exclusive use of its nodes"
    return text
