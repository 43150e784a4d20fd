"""Scheduling decisions: pure functions from a `Snapshot` of the cluster to a `Plan`. No I/O.

Start with `snapshot` (the input and output types) and `planner` (the phases of a scheduling pass). The planner uses:

- `ordering`: the order in which jobs are considered;
- `eligibility`: which nodes a resource request may use;
- `placement`: which nodes a job's next units go on;
- `reservation` and `backfill`: what is reserved for a job that does not fit, and which jobs may overtake it;
- `preemption` and `balance`: which running jobs shrink, and each job's share in balanced mode;
- `plan_builder` and `pool`: the free resources and the decisions made so far.

`demand` and `estimates` prepare a job for the queue when it is admitted. `explain` reports why a job waits.
"""
