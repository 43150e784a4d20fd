"""The `usage` filter: core-hour budgets and concurrency limits for each user or project.

The keys in the filter's store, besides those of its wait queues `jobs/ACCOUNT` and `cores/ACCOUNT`, are:

    account/ACCOUNT   the `_Account`
    job/JOB_ID        the name of the account that a running job is charged to, if accounts are projects
"""

import math
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from msgspec import Struct, field

from gridgate import Context, Filter, Job, Verdict
from gridgate.model.verdict import VerdictCode

from . import bookings
from .bookings import Amounts, Bookings
from .options import convert_option, load_time_zone
from .stored_state import update_state
from .wait_queues import REEVALUATION_SECONDS, WaitQueues

_SECONDS_PER_HOUR = 3600
_MAX_BUDGET_HOLD_SECONDS = 3600


class _Limits(Struct, forbid_unknown_fields=True):
    core_hours: float | None = None
    max_jobs: int | None = None
    max_cores: int | None = None


class _Account(Struct):
    period_start: float = field(default=0, name="period")
    used_core_seconds: float = field(default=0, name="used")
    """The usage from `period_start` to `updated_at`."""
    updated_at: float = field(default=0, name="counted")
    accrued_core_seconds: dict[int, float] = field(default_factory=dict, name="accrued")
    """The usage that has been charged so far for each running job, by job id."""
    bookings: Bookings = {}


class _Decision(NamedTuple):
    verdict: Verdict
    awaited_amounts: Amounts
    """What the job waits for, by the name of the wait queue."""


def _accrue_usage(account: _Account, period_start: float) -> None:
    """Charge `account` for its booked cores up to now, and reset its usage if a new period has begun."""
    now = time.time()
    for job_id in account.bookings:
        core_seconds = bookings.get_job_amount(account.bookings, job_id, "cores") * (now - account.updated_at)
        account.accrued_core_seconds[job_id] = account.accrued_core_seconds.get(job_id, 0) + core_seconds
    if account.period_start != period_start:
        account.period_start = account.updated_at = period_start
        account.used_core_seconds = 0
    account.used_core_seconds += bookings.get_total_amount(account.bookings, "cores") * (now - account.updated_at)
    account.updated_at = now


class Usage(Filter):
    licenses_checked = ()

    def __init__(
        self,
        by: str = "user",
        core_hours: float | None = None,
        max_jobs: int | None = None,
        max_cores: int | None = None,
        period: str = "month",
        zone: str = "UTC",
        accounts: dict[str, dict[str, float]] | None = None,
    ) -> None:
        if by not in ("user", "project"):
            raise ValueError(f"the option `by` must be user or project, not {by!r}")
        if period not in ("day", "week", "month"):
            raise ValueError(f"the option `period` must be day, week or month, not {period!r}")
        self._account_type = by
        self._period = period
        self._zone = load_time_zone(zone)
        defaults = {"core_hours": core_hours, "max_jobs": max_jobs, "max_cores": max_cores}
        self._default_limits = convert_option("limits", defaults, _Limits)
        self._limits_by_account = {
            name.lower(): convert_option(f"accounts.{name}", defaults | overrides, _Limits)
            for name, overrides in convert_option("accounts", accounts or {}, dict[str, dict[str, Any]]).items()
        }

    def filter_activation(self, job: Job, context: Context) -> Verdict:
        name = self._get_account_name(job, context)
        _, decision = self._update_account(name, context, lambda account: self._book_cores(name, account, job, context))
        if decision.awaited_amounts and job.state != "Running":
            WaitQueues(context).enqueue_job(job, decision.awaited_amounts, list(decision.awaited_amounts))
        else:
            WaitQueues(context).dequeue_job(job)
        if self._account_type == "project" and decision.verdict.code == VerdictCode.START:
            context.store.set(f"job/{job.id}", name)
        return decision.verdict

    def revert_activation(self, job: Job, context: Context) -> None:
        self._return_cores(job, context, lambda account: bookings.revert_booking(account.bookings, job, context))

    def release(self, job: Job, context: Context) -> None:
        def release_bookings(account: _Account) -> None:
            bookings.release_bookings(account.bookings, job, context, {"cores": context.cores})
            if job.id in account.accrued_core_seconds and job.id not in account.bookings:
                # Replace the accrued estimate, which includes the delay of this call, with the job's exact usage.
                other_usage = account.used_core_seconds - account.accrued_core_seconds[job.id]
                account.used_core_seconds = max(0, other_usage + context.core_seconds)

        WaitQueues(context).dequeue_job(job)
        self._return_cores(job, context, release_bookings)

    def _get_limits(self, account_name: str) -> _Limits:
        return self._limits_by_account.get(account_name, self._default_limits)

    def _get_account_name(self, job: Job, context: Context) -> str:
        """Return the account to charge. A job keeps the account that it started with, even if its project changes."""
        if self._account_type == "user":
            return job.owner.lower()
        return str(context.store.get(f"job/{job.id}", job.project.lower()))

    def _get_period_bounds(self) -> tuple[float, float]:
        """Return the start and the end of the current calendar period, as timestamps."""
        today = datetime.fromtimestamp(time.time(), self._zone).replace(hour=0, minute=0, second=0, microsecond=0)
        if self._period == "month":
            start = today.replace(day=1)
            end = (start + timedelta(days=31)).replace(day=1)
        elif self._period == "week":
            start = today - timedelta(days=today.weekday())
            end = start + timedelta(weeks=1)
        else:
            start, end = today, today + timedelta(days=1)
        return start.timestamp(), end.timestamp()

    def _update_account[Result](
        self, name: str, context: Context, mutate: Callable[[_Account], Result]
    ) -> tuple[_Account, Result]:
        """Atomically bring the account's usage up to date and apply `mutate`. Return the account and its result."""

        def accrue_and_mutate(account: _Account) -> Result:
            period_start, _ = self._get_period_bounds()
            _accrue_usage(account, period_start)
            result = mutate(account)
            for job_id in account.accrued_core_seconds.keys() - account.bookings.keys():
                del account.accrued_core_seconds[job_id]
            return result

        return update_state(context, f"account/{name}", _Account, accrue_and_mutate)

    def _book_cores(self, name: str, account: _Account, job: Job, context: Context) -> _Decision:
        """Check `job` against the limits of the account `name`, and book its cores if it may start."""
        limits = self._get_limits(name)
        label = f"{self._account_type} {name or '(none)'}"
        reevaluation_time = time.time() + REEVALUATION_SECONDS

        if limits.core_hours is not None and account.used_core_seconds >= limits.core_hours * _SECONDS_PER_HOUR:
            _, period_end = self._get_period_bounds()
            reason = f"The {label} has used its {limits.core_hours:g} core-hours for this {self._period}."
            return _Decision(Verdict.hold(reason, min(period_end, time.time() + _MAX_BUDGET_HOLD_SECONDS)), {})

        if limits.max_jobs is not None and len(account.bookings.keys() - {job.id}) >= limits.max_jobs:
            reason = f"The {label} may run {limits.max_jobs} jobs at once."
            return _Decision(Verdict.hold(reason, reevaluation_time), {f"jobs/{name}": 1})

        units = context.resource_count
        if limits.max_cores is not None:
            cores_per_unit = math.ceil(context.cores / context.resource_count)
            free_cores = limits.max_cores - bookings.get_total_amount(account.bookings, "cores", excluded_job_id=job.id)
            free_cores -= WaitQueues(context).get_amount_ahead(f"cores/{name}", job, free_cores)
            units = bookings.limit_units(job, units, max(0, free_cores) // cores_per_unit)
            if not units:
                min_cores = bookings.get_min_units(job) * cores_per_unit
                reason = f"It needs {min_cores} cores, and the {label} may hold {limits.max_cores} at once."
                # A job that can never fit is not enqueued, because it would block the jobs behind it.
                awaited_amounts = {f"cores/{name}": min_cores} if min_cores <= limits.max_cores else {}
                return _Decision(Verdict.hold(reason, reevaluation_time), awaited_amounts)

        bookings.add_booking(account.bookings, job, context, {"cores": context.cores * units // context.resource_count})
        return _Decision(Verdict.start(units=units), {})

    def _return_cores(self, job: Job, context: Context, reduce_bookings: Callable[[_Account], None]) -> None:
        """Apply `reduce_bookings` to the account of `job`, and wake the jobs that now fit within its limits."""
        name = self._get_account_name(job, context)
        account, _ = self._update_account(name, context, reduce_bookings)
        if self._account_type == "project" and job.id not in account.bookings:
            context.store.set(f"job/{job.id}", None)
        limits = self._get_limits(name)
        queues = WaitQueues(context)
        if limits.max_jobs is not None:
            queues.wake_jobs(f"jobs/{name}", limits.max_jobs - len(account.bookings))
        if limits.max_cores is not None:
            queues.wake_jobs(f"cores/{name}", limits.max_cores - bookings.get_total_amount(account.bookings, "cores"))
