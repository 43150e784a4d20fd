"""Records the resources that a filter has booked for each job.

Bookings are keyed by evaluation id, so a late revert or release cannot remove the booking of a later evaluation.
"""

from gridgate import Context, Job

type Amounts = dict[str, int]
"""Amounts by resource name."""
type Bookings = dict[int, dict[int, Amounts]]
"""Amounts by job id, and then by evaluation id."""


def get_job_amount(bookings: Bookings, job_id: int, resource: str) -> int:
    """Return the largest of the job's bookings of `resource`, because each one covers its total requirement."""
    return max((amounts.get(resource, 0) for amounts in bookings.get(job_id, {}).values()), default=0)


def get_total_amount(bookings: Bookings, resource: str, *, excluded_job_id: int | None = None) -> int:
    return sum(get_job_amount(bookings, job_id, resource) for job_id in bookings if job_id != excluded_job_id)


def add_booking(bookings: Bookings, job: Job, context: Context, amounts: Amounts) -> None:
    bookings.setdefault(job.id, {})[context.run] = amounts


def _replace_bookings(bookings: Bookings, job: Job, amounts_by_evaluation: dict[int, Amounts]) -> None:
    if amounts_by_evaluation:
        bookings[job.id] = amounts_by_evaluation
    else:
        bookings.pop(job.id, None)


def revert_booking(bookings: Bookings, job: Job, context: Context) -> None:
    """Remove the booking of the evaluation `context.run`."""
    job_bookings = bookings.get(job.id, {})
    job_bookings.pop(context.run, None)
    _replace_bookings(bookings, job, job_bookings)


def release_bookings(bookings: Bookings, job: Job, context: Context, remaining_amounts: Amounts) -> None:
    """Remove the bookings up to the evaluation `context.run`. A running job keeps `remaining_amounts` instead."""
    job_bookings = bookings.get(job.id, {})
    kept = {evaluation_id: amounts for evaluation_id, amounts in job_bookings.items() if evaluation_id > context.run}
    if job.state == "Running" and len(kept) < len(job_bookings):
        kept = {context.run: remaining_amounts} | kept
    _replace_bookings(bookings, job, kept)


def get_min_units(job: Job) -> int:
    return max(job.min_units or 1, *(task.min_units for task in job.tasks))


def limit_units(job: Job, allocated_units: int, max_units: int) -> int:
    """Reduce `allocated_units` by whole allocation steps to at most `max_units`. Return 0 if `job` needs more."""
    if max_units >= allocated_units:
        return allocated_units
    step = max(task.min_units for task in job.tasks)
    removed_steps = (allocated_units - max_units + step - 1) // step
    units = allocated_units - removed_steps * step
    return units if units >= get_min_units(job) else 0
