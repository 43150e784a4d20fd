"""Calls the filters for one leased batch, and builds the commit of its results."""

from collections.abc import Iterable
from datetime import UTC, datetime

from gridgate.control import activation, admission
from gridgate.control.policy_loader import LoadedPolicy
from gridgate.model.codec import decode_job
from gridgate.model.job import Job
from gridgate.policy.evaluation import FilterCall
from gridgate.store.commands.filters import Batch, BatchCommit, FilterMetricsUpdate, FilterResult
from gridgate.store.schema.filters import FilterRequest, QueueKind


def decode_request_job(request: FilterRequest, spec: bytes) -> Job:
    """Return the job as the filters see it. `spec` is empty for a cleanup call whose job has expired."""
    job = decode_job(spec) if spec else Job()
    job.id, job.owner, job.state = request.job, request.owner, request.state
    if request.hold_until:
        job.hold_until = datetime.fromtimestamp(request.hold_until, UTC)
    return job


def _summarize_calls(calls: Iterable[FilterCall]) -> list[FilterMetricsUpdate]:
    updates: dict[str, FilterMetricsUpdate] = {}
    for call in calls:
        if call.filter not in updates:
            updates[call.filter] = FilterMetricsUpdate(call.filter)
        update = updates[call.filter]
        # A successful revert or release counts under its action, since its result says nothing more.
        is_successful_cleanup = call.responded and call.action in ("revert", "release")
        result = call.action if is_successful_cleanup else call.result
        update.result_counts[result] = update.result_counts.get(result, 0) + 1
        microseconds = int(call.seconds * 1e6)
        update.microseconds += microseconds
        update.max_microseconds = max(update.max_microseconds, microseconds)
        update.responded_to_submission |= call.responded and call.action == "submission"
        update.responded_to_activation |= call.responded and call.action == "activation"
    return list(updates.values())


def build_commit(batch: Batch, results: list[FilterResult]) -> BatchCommit:
    metrics = _summarize_calls(call for result in results for call in result.calls)
    return BatchCommit(batch.filter_queue, batch.requests, results, metrics)


def _collect_reverts(reverts: Iterable[list[FilterCall]]) -> list[FilterResult]:
    """Run the lazy `reverts` up to the first timeout, so that one batch cannot occupy a filter for many timeouts."""
    results = []
    for calls in reverts:
        results.append(FilterResult(calls))
        if any(call.timed_out for call in calls):
            break
    return results


def process_batch(loaded: LoadedPolicy, batch: Batch, jobs: list[Job]) -> tuple[list[FilterResult], list[bytes]]:
    """Return the results of the batch's first requests (at least one), and the blobs that go with them."""
    engine, requests_with_jobs = loaded.engine, zip(batch.requests, jobs, strict=True)
    match batch.kind:
        case QueueKind.SUBMISSION:
            return admission.admit_jobs(engine, batch.requests, jobs, loaded.config.order)
        case QueueKind.ACTIVATION:
            return activation.evaluate_jobs(engine, loaded.policy, batch.requests, jobs), []
        case QueueKind.RELEASE:
            return activation.release_resources(engine, batch.requests, jobs, batch.filter_names), []
        case QueueKind.REVERT_ACTIVATION:
            activations = (activation.build_activation_request(request, job) for request, job in requests_with_jobs)
            return _collect_reverts(engine.revert_activation(each, batch.filter_names) for each in activations), []
        case QueueKind.REVERT_SUBMISSION:
            submissions = (admission.build_submission_request(request, job) for request, job in requests_with_jobs)
            return _collect_reverts(map(engine.revert_submission, submissions)), []
