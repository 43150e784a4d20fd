"""The public API for Python filters."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from gridgate.model.job import Job
from gridgate.model.verdict import Verdict
from gridgate.policy.shared_state import SharedState


class Reject(Exception):
    """Raised by a submission filter to refuse the job. The message is shown to the job's owner."""


class FilterStore:
    """A filter's JSON values in Redis, shared by all control workers."""

    def __init__(self, state: SharedState, filter_name: str) -> None:
        self._state = state
        self._filter_name = filter_name

    def get(self, key: str, default: Any = None) -> Any:
        """Return the value of `key`, or `default` if it is not set."""
        stored = self._state.read_value(self._filter_name, key)
        return default if stored is None else msgspec.json.decode(stored)

    def update(self, key: str, change: Callable[[Any], Any], default: Any = None) -> Any:
        """Atomically replace the value of `key` with `change(value)`, and return the new value.

        `change` receives a copy of `default` if the key is not set, and deletes the key by returning None.
        It is called again after a concurrent write.
        """
        while True:
            stored = self._state.read_value(self._filter_name, key)
            value = change(msgspec.json.decode(stored or msgspec.json.encode(default)))
            encoded = None if value is None else msgspec.json.encode(value)
            if encoded == stored or self._state.compare_and_swap(self._filter_name, key, stored, encoded):
                return value

    def set(self, key: str, value: Any) -> None:
        """Set `key` to `value`, or delete it if `value` is None."""
        self.update(key, lambda _: value)

    def add(self, key: str, amount: float = 1) -> Any:
        """Atomically add `amount` to the value of `key`, which defaults to 0, and return the sum."""
        return self.update(key, lambda total: total + amount, 0)


@dataclass(kw_only=True)
class Context:
    """The second argument of every filter method."""

    run: int
    """The id of this evaluation of the chain. Its revert and release have the same id; later evaluations have higher
    ones."""
    scheduler_pass: int = 0
    position: int = 0
    """The job's position in the queue."""
    backfill: bool = False
    """Whether this start would be a backfill."""
    backfill_enabled: bool = True
    resource_count: int = 0
    """The total number of units that the job would hold or, in a release, still holds."""
    cores: int = 0
    """`resource_count` in cores."""
    core_seconds: float = 0
    """In a release: the job's usage since its start or rerun."""
    _state: SharedState
    _filter_name: str

    @property
    def store(self) -> FilterStore:
        return FilterStore(self._state, self._filter_name)

    def wake(self, *job_ids: int) -> None:
        """End the filter holds, blocks and reservations of `job_ids`, so that they are evaluated again now."""
        if job_ids:
            self._state.wake_jobs(job_ids)

    def publish(self, notes: Mapping[str, str]) -> None:
        """Replace the notes that `gridgate filter list` and the dashboard show for this filter."""
        self._state.publish_notes(self._filter_name, notes)


class Filter:
    """The base class of Python filters. Every method is optional.

    The constructor receives the filter's `options` as keyword arguments. A revert or a release must be idempotent:
    it may be repeated, and may refer to a call that the filter never received.
    """

    licenses_checked: Collection[str] | None = None
    """The names of the licences that this filter checks, or None if it may check any."""

    def filter_submission(self, job: Job, context: Context) -> Job | None:
        """Return None to accept `job` unchanged, or return the edited job. Raise Reject to refuse it."""
        return None

    def revert_submission(self, job: Job, context: Context) -> None:
        """Undo `filter_submission`, because `job` was not admitted."""

    def filter_activation(self, job: Job, context: Context) -> Verdict:
        """Return whether `job` may start, or grow, with `context.resource_count` units."""
        return Verdict.start()

    def revert_activation(self, job: Job, context: Context) -> None:
        """Undo `filter_activation`, because `job` did not receive its provisional allocation."""

    def release(self, job: Job, context: Context) -> None:
        """Called when a job that this filter passed shrinks or ends, or when a job that it holds stops waiting."""

    def load(self) -> None:
        """Called once in each new process of the filter."""

    def unload(self) -> None:
        """Called before that process exits normally."""
