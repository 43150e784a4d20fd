"""Errors whose message is meant for the user: what happened, to which thing, and what to do next."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # These modules are in higher layers.
    from gridgate.client.client import JobHandle
    from gridgate.model.views import Receipt


class GridgateError(Exception):
    """The base class of all errors that gridgate raises."""

    exit_code = 1
    receipts: Sequence[Receipt] = ()
    """If a submission failed part-way, the receipts of the jobs that were stored, in the order of submission."""
    handles: Sequence[JobHandle] = ()
    """The same jobs as `receipts`. `Client.submit_many` sets it."""


class InvalidInput(GridgateError, ValueError):
    """A file, a setting or an argument is invalid."""

    exit_code = 2


class NotFound(InvalidInput, LookupError):
    """The job, node, filter, template or token does not exist."""


class KeyConflict(InvalidInput):
    """The idempotency key belongs to a job with a different description."""


class Conflict(GridgateError):
    """The state of the job, node or cluster does not allow the request."""


class Refused(GridgateError):
    """Site policy rejected the request."""

    exit_code = 60


class Forbidden(GridgateError):
    """The caller lacks the permission for the request."""


class Unavailable(GridgateError):
    """Redis or the HTTP API is unreachable, or Redis refuses the request for now."""

    def __init__(self, *args: object, code: str | None = None) -> None:
        super().__init__(*args)
        self.code = code
        """Set if Redis is the cause: one of the `redis-` codes of `Status.problem_codes`."""


class InternalError(GridgateError):
    """A bug in gridgate, or stored data that it cannot process."""


class WaitTimeout(GridgateError, TimeoutError):
    """The timeout expired before the job ended."""

    exit_code = 90
