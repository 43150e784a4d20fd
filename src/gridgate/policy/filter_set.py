"""Calls the filters of a policy by name, and logs their failures."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from gridgate.policy.evaluation import FilterCall
from gridgate.policy.messages import DECISION_METHODS, SUBMISSION_METHODS, LoadFilter, Method, Reply, Request
from gridgate.policy.policy import Policy
from gridgate.policy.process_manager import FilterProcessManager
from gridgate.policy.program_filter import ProgramFilter
from gridgate.policy.python_filter import PythonFilter
from gridgate.policy.shared_state import SharedState
from gridgate.settings import Settings

log = logging.getLogger(__name__)

_MAX_REASON_LENGTH = 500
_ACTIONS_BY_METHOD: frozendict[str, str] = frozendict(
    filter_submission="submission",
    revert_submission="revert",
    filter_activation="activation",
    revert_activation="revert",
    release="release",
)


class CallResult(NamedTuple):
    reply: Reply
    call: FilterCall


def _sanitize_reason(text: str) -> str:
    """Return `text` as one printable line of bounded length."""
    return "".join(char if char.isprintable() else " " for char in text[:_MAX_REASON_LENGTH]).strip()


def _is_failure(method: Method, call: FilterCall) -> bool:
    """Return whether the filter malfunctioned. A decision against a job is not a failure."""
    if method in DECISION_METHODS:
        return not call.responded or call.result == "unreadable"
    return call.result != "done"


class FilterSet:
    """The filters of one policy.

    All methods are thread-safe. Calls to one filter are serialized, so a hung filter blocks only its own callers.
    """

    def __init__(self, policy: Policy, settings: Settings, state: SharedState, *, log_failures: bool = True) -> None:
        self.policy = policy
        self._log_failures = log_failures
        self._process_manager = FilterProcessManager(settings.home, settings.scheduler.backfill)
        self.by_name = {name: self._create_filter(name, state) for name in policy.filters}

    def _create_filter(self, name: str, state: SharedState) -> ProgramFilter | PythonFilter:
        settings = self.policy.filters[name]
        if not settings.python:
            return ProgramFilter(name, settings, self._process_manager)
        directory = str(self._process_manager.filter_directory)
        load_message = LoadFilter(name, settings.python, settings.options, directory, self.policy.sources)
        return PythonFilter(load_message, self._process_manager, state)

    def is_enforced(self, name: str) -> bool:
        return self.policy.filters[name].enforce

    def has_method(self, name: str, method: Method) -> bool:
        """Return whether the filter implements `method`. A filter that a reload has removed implements none."""
        return name in self.by_name and self.by_name[name].has_method(method)

    def call_batch(self, name: str, method: Method, requests: Sequence[Request]) -> list[CallResult]:
        """Call `method` for each request in order, and return the results of a non-empty prefix of `requests`."""
        chains = self.policy.chains
        timeout = chains.submission_timeout if method in SUBMISSION_METHODS else chains.activation_timeout
        action = _ACTIONS_BY_METHOD[method]
        enforced = self.is_enforced(name)
        replies = self.by_name[name].call_batch(method, requests, timeout)
        results = []
        for request, reply in zip(requests, replies, strict=False):
            if reply.reason:
                reply.reason = _sanitize_reason(reply.reason)
            call = FilterCall(name, action, reply.result, reply.seconds, reply.reason, enforced)
            if reply.ignored_error or _is_failure(method, call):
                self.log_failure(name, action, request.job.id, reply)
            results.append(CallResult(reply, call))
        return results

    def call_filter(self, name: str, method: Method, request: Request) -> CallResult:
        return self.call_batch(name, method, [request])[0]

    def revert_calls(self, method: Method, calls: Sequence[tuple[str, Request]]) -> list[FilterCall]:
        """Call the revert `method` for each (filter name, request) pair of `calls`, in reverse order."""
        return [
            self.call_filter(name, method, request).call
            for name, request in reversed(calls)
            if self.has_method(name, method)
        ]

    def log_failure(self, name: str, action: str, job_id: int, reply: Reply) -> None:
        if self._log_failures:
            log.warning(
                "Filter call failed: filter=%s action=%s job_id=%d result=%s reason=%r",
                name,
                action,
                job_id,
                reply.result,
                _sanitize_reason(reply.ignored_error or reply.reason),
            )

    def close(self) -> None:
        for site_filter in self.by_name.values():
            site_filter.close()
        self._process_manager.close()
