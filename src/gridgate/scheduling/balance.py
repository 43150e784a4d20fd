"""Each job's share of the cluster in balanced mode, by weighted max-min fairness.

Every job gets its minimum. The remaining cores are divided by weight, which doubles with each priority band. Jobs are
processed by ascending demand per weight, so that what one job cannot use is divided among the others.
"""

from gridgate.scheduling.placement import JobPlacer

PRIORITY_BAND_WIDTH = 1000


def compute_shares(placers: list[JobPlacer], free_cores: int) -> dict[int, int]:
    """Return each job's share in units, by job id, of `free_cores` plus the cores that these jobs hold."""
    shares = {placer.job.id: placer.request.min_units for placer in placers}
    remaining_cores = free_cores + sum(
        placer.held_cores - placer.request.min_units * _get_cores_per_unit(placer) for placer in placers
    )
    remaining_weight = sum(map(_get_weight, placers))
    for placer in sorted(placers, key=lambda placer: (_get_extra_demand(placer) / _get_weight(placer), placer.job.id)):
        weight, cores_per_unit = _get_weight(placer), _get_cores_per_unit(placer)
        cores = min(_get_extra_demand(placer), round(max(0, remaining_cores) * weight / remaining_weight))
        units = cores // cores_per_unit
        units -= units % placer.request.allocation_step
        shares[placer.job.id] += units
        remaining_cores -= units * cores_per_unit
        remaining_weight -= weight
    return shares


def _get_weight(placer: JobPlacer) -> int:
    return 1 << (placer.job.priority // PRIORITY_BAND_WIDTH)


def _get_cores_per_unit(placer: JobPlacer) -> int:
    """Return the size of the job's unit on its preferred node."""
    return placer.eligibility.cores_per_unit[placer.eligibility.nodes[0]]


def _get_extra_demand(placer: JobPlacer) -> int:
    """Return the number of cores above its minimum that the job could use.

    Demand is capped at the capacity of the eligible nodes, so shares stay stable while a large sweep's backlog falls.
    """
    usable_units = min(placer.job.requested_units, sum(placer.eligibility.capacities))
    return max(0, usable_units - placer.request.min_units) * _get_cores_per_unit(placer)
