"""The `licenses` filter: books all of a job's licence tokens or none, against fixed counts or a licence server."""

import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct, field

from gridgate import Context, Filter, Job, Verdict

from . import bookings
from .bookings import Amounts, Bookings
from .license_server import LicenseNotListedError, LicenseQueryError, LicenseServer, LicenseUsage, ServerStatus
from .options import convert_option, parse_seconds
from .stored_state import update_state
from .wait_queues import REEVALUATION_SECONDS, WaitQueues

_STATE_KEY = "state"


class _BookedJob(Struct):
    owner: str
    booked_at: float = field(name="since")
    external_tokens: Amounts = field(name="elsewhere")
    """The tokens that the owner held outside booked jobs at `booked_at`."""


class _State(Struct):
    """The stored value of _STATE_KEY."""

    bookings: Bookings = {}
    jobs: dict[int, _BookedJob] = {}


class _BookingResult(NamedTuple):
    units: int
    """The number of units that the job may hold, or 0 if tokens are missing."""
    available_tokens: Amounts
    is_first_in_queue: bool


def _count_external_tokens(state: _State, name: str, usage: LicenseUsage, owner: str) -> int:
    """Return the tokens of licence `name` that `owner` holds outside booked jobs.

    The server's count minus the bookings is too low while a job has not checked out its tokens, so the counts that
    were recorded at booking time are a lower bound.
    """
    job_ids = [job_id for job_id, booked_job in state.jobs.items() if booked_job.owner == owner]
    booked = sum(bookings.get_job_amount(state.bookings, job_id, name) for job_id in job_ids)
    checked_out = (usage.used_by_user or Counter())[owner]
    recorded = [state.jobs[job_id].external_tokens.get(name, 0) for job_id in job_ids]
    return max(0, checked_out - booked, *recorded)


class Licenses(Filter):
    def __init__(
        self,
        tokens: dict[str, int] | None = None,
        command: list[str] | None = None,
        poll: float | str = 10,
        checkout_time: float | str = 60,
        command_timeout: float | str = 10,
    ) -> None:
        tokens = convert_option("tokens", tokens or {}, dict[str, int])
        self._fixed_totals = {name.lower(): count for name, count in tokens.items()}
        self._server: LicenseServer | None = None
        if command:
            self._server = LicenseServer(convert_option("command", command, list[str]), parse_seconds(command_timeout))
        self._poll_seconds = parse_seconds(poll)
        self._checkout_seconds = parse_seconds(checkout_time)
        if not self._fixed_totals and not self._server:
            raise ValueError("it needs the option `tokens` or `command`")
        self.licenses_checked = None if self._server else list(self._fixed_totals)

    def filter_activation(self, job: Job, context: Context) -> Verdict:
        min_tokens = self._get_required_tokens(job, bookings.get_min_units(job))
        if not min_tokens:
            return Verdict.start()
        try:
            status = self._get_status(min_tokens)
        except LicenseQueryError as error:
            reason = f"The licence server cannot be read. {error}"
            return Verdict.hold(reason, time.time() + self._poll_seconds, problem=error.problem_code)
        for name, count in min_tokens.items():
            total = status.licenses[name].total
            if count > total:
                reason = f"It needs {count} of {name}, and there are only {total} in all."
                return Verdict.hold(reason, time.time() + REEVALUATION_SECONDS)

        state, result = update_state(
            context, _STATE_KEY, _State, lambda state: self._book_tokens(state, job, context, min_tokens, status)
        )
        if not result.units:
            return self._hold_job(job, context, min_tokens, result)
        self._wake_waiting_jobs(state, WaitQueues(context).dequeue_job(job), context)
        self._publish_bookings(state, context)
        return Verdict.start(units=result.units)

    def revert_activation(self, job: Job, context: Context) -> None:
        self._return_tokens(job, context, lambda booked: bookings.revert_booking(booked, job, context))

    def release(self, job: Job, context: Context) -> None:
        remaining_tokens = self._get_required_tokens(job, context.resource_count)
        left_queues = WaitQueues(context).dequeue_job(job)
        self._return_tokens(
            job, context, lambda booked: bookings.release_bookings(booked, job, context, remaining_tokens), left_queues
        )

    def _get_required_tokens(self, job: Job, units: int) -> Amounts:
        """Return the tokens that `job` needs with `units` units, for the licences that this filter checks."""
        requested = {name.lower(): units if count is None else count for name, count in job.licenses.items()}
        return {name: count for name, count in requested.items() if self._server or name in self._fixed_totals}

    def _get_status(self, names: Collection[str]) -> ServerStatus:
        """Return a status that includes the licences `names`. The server is queried only if one is not fixed."""
        server_names = [name for name in names if name not in self._fixed_totals]
        status = self._server.get_status() if server_names and self._server else ServerStatus(time.time())
        for name in server_names:
            if name not in status.licenses:
                raise LicenseNotListedError(f"It does not list {name}.")
        fixed_licenses = {name: LicenseUsage(total, used=0) for name, total in self._fixed_totals.items()}
        return ServerStatus(status.timestamp, status.licenses | fixed_licenses)

    def _count_free_tokens(self, state: _State, name: str, status: ServerStatus) -> int:
        """Return the free tokens of licence `name`. A token that is both booked and checked out counts once."""
        usage = status.licenses[name]
        booked = bookings.get_total_amount(state.bookings, name)
        if usage.used_by_user is not None:
            owners = {booked_job.owner for booked_job in state.jobs.values()}
            used_by_others = usage.used - sum(usage.used_by_user[owner] for owner in owners)
            used_externally = sum(_count_external_tokens(state, name, usage, owner) for owner in owners)
            return usage.total - booked - used_by_others - used_externally
        # Without user names, assume that the server's count includes the old bookings and not the recent ones.
        recently_booked = sum(
            bookings.get_job_amount(state.bookings, job_id, name)
            for job_id, booked_job in state.jobs.items()
            if status.timestamp - booked_job.booked_at < self._checkout_seconds
        )
        return usage.total - max(usage.used, booked - recently_booked) - recently_booked

    def _book_tokens(
        self, state: _State, job: Job, context: Context, min_tokens: Amounts, status: ServerStatus
    ) -> _BookingResult:
        """Add a booking to `state` for as many units as the available tokens allow."""
        queues = WaitQueues(context)
        current_tokens = {name: bookings.get_job_amount(state.bookings, job.id, name) for name in min_tokens}
        available_tokens = {}
        is_first_in_queue = True
        for name in min_tokens:
            free = self._count_free_tokens(state, name, status)
            reserved = queues.get_amount_ahead(name, job, free)
            available_tokens[name] = max(0, free - reserved) + current_tokens[name]
            if reserved:
                is_first_in_queue = False

        # A count of None requests one token for each unit.
        unit_limits = [
            available_tokens[name.lower()]
            for name, count in job.licenses.items()
            if count is None and name.lower() in min_tokens
        ]
        units = bookings.limit_units(job, context.resource_count, min(unit_limits, default=context.resource_count))
        if not units or any(available_tokens[name] < count for name, count in min_tokens.items()):
            return _BookingResult(0, available_tokens, is_first_in_queue)

        required_tokens = self._get_required_tokens(job, units)
        if job.state != "Running" or required_tokens != current_tokens:
            external_tokens = {
                name: _count_external_tokens(state, name, status.licenses[name], job.owner) for name in min_tokens
            }
            state.jobs[job.id] = _BookedJob(job.owner, time.time(), external_tokens)
            bookings.add_booking(state.bookings, job, context, required_tokens)
        return _BookingResult(units, available_tokens, is_first_in_queue)

    def _hold_job(self, job: Job, context: Context, min_tokens: Amounts, result: _BookingResult) -> Verdict:
        available = result.available_tokens
        exhausted = [name for name, count in min_tokens.items() if available[name] < count] or list(min_tokens)
        if job.state != "Running":
            WaitQueues(context).enqueue_job(job, min_tokens, exhausted)
        # Nothing notifies the filter when an external user returns a token, so the first job in the queue polls.
        must_poll = result.is_first_in_queue and any(name not in self._fixed_totals for name in exhausted)
        hold_seconds = self._poll_seconds if must_poll else REEVALUATION_SECONDS
        details = ", ".join(f"{min_tokens[name]} of {name} ({available[name]} free for it)" for name in exhausted)
        return Verdict.hold(f"Waits for {details}.", time.time() + hold_seconds)

    def _return_tokens(
        self, job: Job, context: Context, reduce_bookings: Callable[[Bookings], None], left_queues: Collection[str] = ()
    ) -> None:
        """Apply `reduce_bookings`, and wake the jobs that wait for the job's licences or in `left_queues`."""
        affected_names = set(left_queues)

        def mutate(state: _State) -> None:
            # Use the booked licences and not `job.licenses`, which may have been modified since the booking.
            for amounts in state.bookings.get(job.id, {}).values():
                affected_names.update(amounts)
            reduce_bookings(state.bookings)
            state.jobs = {job_id: booked_job for job_id, booked_job in state.jobs.items() if job_id in state.bookings}

        state, _ = update_state(context, _STATE_KEY, _State, mutate)
        if affected_names:
            if self._server:
                self._server.invalidate_cache()
            self._wake_waiting_jobs(state, sorted(affected_names), context)
            self._publish_bookings(state, context)

    def _wake_waiting_jobs(self, state: _State, names: list[str], context: Context) -> None:
        """Wake the jobs for which enough tokens of the licences `names` are free."""
        for name in names:
            free = 0
            with suppress(LicenseQueryError):
                free = self._count_free_tokens(state, name, self._get_status([name]))
            # For a server's licence, the next job is woken too, so that it takes over the polling.
            WaitQueues(context).wake_jobs(name, free, include_next=name not in self._fixed_totals)

    def _publish_bookings(self, state: _State, context: Context) -> None:
        names = set(self._fixed_totals)
        for job_bookings in state.bookings.values():
            names.update(*job_bookings.values())
        notes = {}
        for name in sorted(names):
            booked = bookings.get_total_amount(state.bookings, name)
            total = self._fixed_totals.get(name)
            notes[name] = f"{booked} booked" if total is None else f"{booked} of {total} booked"
        context.publish(notes)
