"""Evaluates filter chains. The store applies the results to the queue."""

from collections.abc import Sequence
from itertools import takewhile

from msgspec.structs import replace

from gridgate.errors import InvalidInput
from gridgate.model.verdict import Verdict, VerdictCode
from gridgate.policy.admission import SubmissionEvaluator
from gridgate.policy.evaluation import (
    ActivationRequest,
    ActivationResult,
    AdmissionResult,
    FilterCall,
    ReleaseRequest,
    SubmissionRequest,
)
from gridgate.policy.filter_set import CallResult, FilterSet
from gridgate.policy.messages import VERDICT_CODES_BY_RESULT, NoResponseError, Request
from gridgate.policy.policy import Policy
from gridgate.policy.python_filter import PythonFilter
from gridgate.policy.shared_state import MemoryState, SharedState
from gridgate.settings import Settings


class PolicyEngine:
    """Runs the filters of one policy for a control worker. All methods are thread-safe."""

    def __init__(self, policy: Policy, settings: Settings, state: SharedState) -> None:
        self._policy = policy
        self._backfill_enabled = settings.scheduler.backfill
        self._filters = FilterSet(policy, settings, state)

    def evaluate_submissions(self, submissions: Sequence[SubmissionRequest]) -> list[AdmissionResult]:
        """Return the results of a non-empty prefix of `submissions`. The caller passes the remainder again."""
        template_name = submissions[0].job.template.lower()
        chain = self._policy.get_submission_chain(template_name)
        # A modify may have changed the template, and therefore the chain, of a job in the batch.
        submissions = list(takewhile(lambda submission: submission.job.template.lower() == template_name, submissions))
        if self._can_batch_submissions(chain):
            requests = [Request(submission.job, submission.evaluation_id) for submission in submissions]
            first_results = self._filters.call_batch(chain[0], "filter_submission", requests)
            return [
                SubmissionEvaluator(self._filters, submission).evaluate(first_result)
                for submission, first_result in zip(submissions, first_results, strict=False)
            ]
        results = []
        for submission in submissions:
            result = SubmissionEvaluator(self._filters, submission).evaluate()
            results.append(result)
            if not all(call.responded for call in result.calls):
                break
        return results

    def _can_batch_submissions(self, chain: list[str]) -> bool:
        """Return whether `chain` is one filter with no revert, since one job's revert could affect the next job."""
        return (
            len(chain) == 1
            and not self._filters.has_method(chain[0], "revert_submission")
            and self._filters.has_method(chain[0], "filter_submission")
        )

    def evaluate_activations(self, activations: Sequence[ActivationRequest]) -> list[ActivationResult]:
        """Return the results of a non-empty prefix of `activations`, which share a chain and are in queue order.

        Evaluation stops after a verdict that blocks the queue, and after a filter that does not respond.
        """
        chain = [
            name
            for name in self._policy.get_activation_chain(activations[0].job.template)
            if self._filters.has_method(name, "filter_activation")
        ]
        requests = [self._build_activation_request(activation) for activation in activations]
        if len(chain) == 1:
            call_results = self._filters.call_batch(chain[0], "filter_activation", requests)
            return [
                self._run_activation_chain(chain, request, call_result)
                for request, call_result in zip(requests, call_results, strict=False)
            ]
        results = []
        for request in requests:
            result = self._run_activation_chain(chain, request)
            results.append(result)
            blocks_queue = result.verdict.code == VerdictCode.BLOCK and request.can_block_queue
            if blocks_queue or not all(call.responded for call in result.calls):
                break
        return results

    def _build_activation_request(self, activation: ActivationRequest) -> Request:
        return Request(
            activation.job,
            activation.evaluation_id,
            scheduler_pass=activation.scheduler_pass,
            position=activation.position,
            backfill=activation.backfill,
            backfill_enabled=self._backfill_enabled,
            resource_count=activation.resource_count,
            cores=activation.cores,
        )

    def _run_activation_chain(
        self, chain: list[str], request: Request, batch_result: CallResult | None = None
    ) -> ActivationResult:
        """Evaluate `request`. `batch_result` is the result of the chain's only filter, if a batch call obtained it."""
        result = ActivationResult(Verdict.start(), calls=[])
        calls_to_revert = []
        for name in chain:
            reply, call = batch_result or self._filters.call_filter(name, "filter_activation", request)
            result.calls.append(call)
            # A filter that did not respond may still have had side effects.
            if reply.result == "start" or not call.responded:
                calls_to_revert.append((name, request))
            if not call.enforced:
                continue
            if reply.result != "start":
                code = VERDICT_CODES_BY_RESULT.get(reply.result, VerdictCode.RESERVE)
                result.verdict = Verdict(code, reply.reason, reply.until, problem=reply.problem)
                result.filter = name
                result.responded = call.responded
                result.calls += self._filters.revert_calls("revert_activation", calls_to_revert)
                if code == VerdictCode.HOLD and self._tracks_held_jobs(name):
                    result.release_filters = [name]
                return result
            if reply.units is not None and reply.units < request.resource_count:
                result.verdict = Verdict.start(units=reply.units)
                result.filter = name
                cores = request.cores * reply.units // request.resource_count
                request = replace(request, resource_count=reply.units, cores=cores)
        result.release_filters = [name for name, _ in calls_to_revert if self._filters.has_method(name, "release")]
        return result

    def _tracks_held_jobs(self, name: str) -> bool:
        """Return whether the filter receives a release for a job that it holds. A program filter does not."""
        return isinstance(self._filters.by_name[name], PythonFilter) and self._filters.has_method(name, "release")

    def revert_activation(self, activation: ActivationRequest, filters: Sequence[str]) -> list[FilterCall]:
        """Revert `activation` in the named `filters`, in reverse order."""
        request = self._build_activation_request(activation)
        return self._filters.revert_calls("revert_activation", [(name, request) for name in filters])

    def revert_submission(self, submission: SubmissionRequest) -> list[FilterCall]:
        """Revert `submission` in every filter of its chain, in reverse order."""
        request = Request(submission.job, submission.evaluation_id)
        chain = self._policy.get_submission_chain(submission.job.template)
        return self._filters.revert_calls("revert_submission", [(name, request) for name in chain])

    def release_resources(self, releases: Sequence[ReleaseRequest], filters: Sequence[str]) -> list[list[FilterCall]]:
        """Send `releases` to the named `filters`, in reverse order, up to the first release that times out.

        Return the calls made for each of those releases. The caller passes the remainder again.
        """
        requests = [
            Request(
                release.job,
                release.evaluation_id,
                backfill_enabled=self._backfill_enabled,
                resource_count=release.resource_count,
                cores=release.cores,
                core_seconds=release.core_seconds,
            )
            for release in releases
        ]
        calls_by_release: list[list[FilterCall]] = [[] for _ in releases]
        for name in reversed(filters):
            index = 0
            while index < len(requests) and self._filters.has_method(name, "release"):
                for _, call in self._filters.call_batch(name, "release", requests[index:]):
                    calls_by_release[index].append(call)
                    index += 1
                    if call.timed_out:
                        del requests[index:]
        return calls_by_release[: len(requests)]

    def close(self) -> None:
        self._filters.close()


def verify_policy(policy: Policy, settings: Settings) -> None:
    """Load every Python filter that a chain of `policy` names. Raise InvalidInput if one fails to load."""
    names = {
        name
        for template_name in policy.templates
        for name in policy.get_submission_chain(template_name) + policy.get_activation_chain(template_name)
    }
    filters = FilterSet(policy, settings, MemoryState())
    try:
        for name in sorted(names):
            site_filter = filters.by_name[name]
            if isinstance(site_filter, PythonFilter):
                try:
                    site_filter.ensure_loaded()
                except NoResponseError as error:
                    raise InvalidInput(f"Filter {name} does not load: {error.reason}") from None
    finally:
        filters.close()
