"""The request and reply of a filter call, and the protocol between a control worker and a Python filter's process.

Each message is one line of JSON on a socket pair. The worker sends `LoadFilter` once, and gets `FilterLoaded` or a
failed `Reply`. It then sends `CallBatch` messages, and gets one `Reply` for each request until `Reply.ends_batch`.
Before any of these responses, the filter may send state requests, which the worker executes on its behalf.
"""

from typing import Any, Literal, get_args

from msgspec import Struct

from gridgate.model.job import Job
from gridgate.model.verdict import VerdictCode

type Method = Literal["filter_submission", "revert_submission", "filter_activation", "revert_activation", "release"]

METHODS: tuple[Method, ...] = get_args(Method.__value__)
SUBMISSION_METHODS: tuple[Method, ...] = ("filter_submission", "revert_submission")
DECISION_METHODS: tuple[Method, ...] = ("filter_submission", "filter_activation")
NO_RESPONSE_RESULTS = ("timeout", "not-found", "crash")
VERDICT_CODES_BY_RESULT = frozendict({code.name.lower(): code for code in VerdictCode})


class NoResponseError(Exception):
    """A filter did not respond to a call. `result` is one of NO_RESPONSE_RESULTS."""

    def __init__(self, result: str, reason: str) -> None:
        super().__init__(result, reason)
        self.result = result
        self.reason = reason


class Request(Struct, omit_defaults=True):
    """The arguments of one filter call: the job, and the values for its `Context`."""

    job: Job
    evaluation_id: int
    scheduler_pass: int = 0
    position: int = 0
    backfill: bool = False
    backfill_enabled: bool = True
    resource_count: int = 0
    cores: int = 0
    core_seconds: float = 0

    @property
    def can_block_queue(self) -> bool:
        """Whether a BLOCK verdict applies to later jobs. It does not for growth or for backfill."""
        return self.job.state != "Running" and not self.backfill


class Reply(Struct, omit_defaults=True, tag=True):
    """The outcome of one filter call."""

    result: str
    """One of the values of `FilterCall.result`."""
    reason: str = ""
    seconds: float = 0
    job: Job | None = None
    """The edited job, if `result` is `change`."""
    until: float | None = None
    units: int | None = None
    problem: str | None = None
    ignored_error: str = ""
    """An error that is logged but does not change `result`, such as an unreadable job file after a HOLD verdict."""

    def ends_batch(self, request: Request) -> bool:
        """Return whether the requests after `request` in its batch must be left unevaluated."""
        return self.result in NO_RESPONSE_RESULTS or (self.result == "block" and request.can_block_queue)


class LoadFilter(Struct, tag=True):
    name: str
    target: str
    """`module:Class`, or the name of an entry point."""
    options: dict[str, Any]
    filter_directory: str
    sources: dict[str, bytes]
    """As in `Policy.sources`."""


class FilterLoaded(Struct, tag=True):
    methods: list[str]
    """The members of METHODS that the filter implements."""
    licenses_checked: list[str] | None


class CallBatch(Struct, tag=True):
    method: Method
    requests: list[Request]


class ReadValue(Struct, tag=True):
    key: str


class CompareAndSwap(Struct, tag=True):
    key: str
    expected: bytes | None
    value: bytes | None


class StateReply(Struct, tag=True):
    """The response to `ReadValue` or `CompareAndSwap`."""

    value: bytes | None = None
    swapped: bool = False


class WakeJobs(Struct, tag=True):
    job_ids: list[int]


class PublishNotes(Struct, tag=True):
    notes: dict[str, str]


type StateRequest = ReadValue | CompareAndSwap | WakeJobs | PublishNotes
type WorkerMessage = LoadFilter | CallBatch | StateReply
type FilterMessage = FilterLoaded | Reply | StateRequest
