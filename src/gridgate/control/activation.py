"""Runs a batch of jobs through the activation filters, or through the filters' `release` calls."""

from gridgate.model.job import Job
from gridgate.policy.engine import PolicyEngine
from gridgate.policy.evaluation import ActivationRequest, ActivationResult, ReleaseRequest
from gridgate.policy.policy import Policy
from gridgate.store.commands.filters import ActivationVerdict, FilterResult
from gridgate.store.schema.filters import FilterRequest


def build_activation_request(request: FilterRequest, job: Job) -> ActivationRequest:
    return ActivationRequest(
        job,
        request.evaluation_id,
        request.scheduler_pass,
        request.position,
        request.backfill,
        request.resource_count,
        request.cores,
    )


def _convert_result(result: ActivationResult) -> FilterResult:
    verdict = ActivationVerdict(
        code=result.verdict.code,
        filter=result.filter,
        reason=result.verdict.reason,
        hold_until=result.verdict.until,
        max_units=result.verdict.units,
        problem=result.verdict.problem,
        release_filters=result.release_filters,
    )
    if not result.responded:
        failed_call = next(call for call in result.calls if call.filter == result.filter and not call.responded)
        verdict.failure, verdict.reason = failed_call.result, failed_call.reason
    return FilterResult(result.calls, verdict=verdict)


def evaluate_jobs(
    engine: PolicyEngine, policy: Policy, requests: list[FilterRequest], jobs: list[Job]
) -> list[FilterResult]:
    """Return the results of the first requests (at least one)."""
    first_template = jobs[0].template
    chain = policy.get_activation_chain(first_template)
    activations = []
    for request, job in zip(requests, jobs, strict=True):
        # Just after a reload, the jobs of one filter queue may have different chains.
        if job.template != first_template and policy.get_activation_chain(job.template) != chain:
            break
        activations.append(build_activation_request(request, job))
    return [_convert_result(result) for result in engine.evaluate_activations(activations)]


def release_resources(
    engine: PolicyEngine, requests: list[FilterRequest], jobs: list[Job], filter_names: list[str]
) -> list[FilterResult]:
    releases = [
        ReleaseRequest(job, request.evaluation_id, request.resource_count, request.cores, request.core_seconds)
        for request, job in zip(requests, jobs, strict=True)
    ]
    return [FilterResult(calls) for calls in engine.release_resources(releases, filter_names)]
