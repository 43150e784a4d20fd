"""The loop of the submit and activate stages: lease a batch, call its filters, commit it and lease the next."""

import logging
import os
import threading
import time

from gridgate.control.admission import stage_large_admissions
from gridgate.control.batch_processing import build_commit, decode_request_job, process_batch
from gridgate.control.policy_loader import LoadedPolicy, PolicyLoader
from gridgate.control.stage_listener import StageListener
from gridgate.errors import Unavailable
from gridgate.model.verdict import VerdictCode
from gridgate.model.views import Reason
from gridgate.store.commands.filters import (
    ActivationVerdict,
    Batch,
    BatchCommit,
    CommitAndLeaseBatch,
    FilterResult,
    LeaseRequest,
)
from gridgate.store.connection import Store
from gridgate.store.schema.filters import FilterStage
from gridgate.store.specs import resolve_spec

log = logging.getLogger(__name__)

LEASE_SECONDS = 3.0
_MAX_LEASED_BATCHES = 12
"""For each stage, so that slow filters never occupy all of the worker's threads."""
_TARGET_BATCH_SECONDS = 0.02
_MAX_BATCH_SIZE = 200
_MIN_FAST_BATCH_SIZE = 4
"""A filter queue with batches of at least this size is too fast to delay other queues."""
_MAX_REPORTED_JOBS = 200


def _build_internal_failure(error: Exception) -> FilterResult:
    """Return a result that fails the job, for any kind of request."""
    text = f"gridgate could not handle this job ({error!r}). See the control worker's log."
    return FilterResult(refusal=Reason("internal", text), verdict=ActivationVerdict(VerdictCode.FAIL, "chain", text))


class FilterStageRunner:
    def __init__(
        self, stage: FilterStage, store: Store, policy_loader: PolicyLoader, worker_id: str, stopping: threading.Event
    ) -> None:
        self._stage, self._store, self._policy_loader = stage, store, policy_loader
        self._worker_id, self._stopping = worker_id, stopping
        self._listener = StageListener(store, stage)
        self._batch_sizes: dict[str, int] = {}
        self.lease_owners: set[str] = set()
        """One for each running task. The worker's heartbeat renews their leases."""

    def run_until_idle(self) -> dict[int, str]:
        """Process batches until there are none. Return the names of the first processed jobs by id."""
        lease_owner = os.urandom(8).hex()
        job_names: dict[int, str] = {}
        self.lease_owners.add(lease_owner)
        try:
            self._process_batches(lease_owner, job_names)
        finally:
            self.lease_owners.discard(lease_owner)
            self._listener.unsubscribe()
        return job_names

    def _process_batches(self, lease_owner: str, job_names: dict[int, str]) -> None:
        commit: BatchCommit | None = None
        blobs: list[bytes] = []
        while True:
            with self._policy_loader.use_policy() as loaded:
                command = CommitAndLeaseBatch(self._stage, lease_owner, commit, self._build_lease_request(loaded))
                batch, spec_blobs = self._store.execute_with_blobs(command, blobs)
                specs = [resolve_spec(self._store, blob) for blob in spec_blobs]
                commit, blobs = self._run_batch(loaded, batch, specs, job_names) if batch.requests else (None, [])
            if batch.policy_changed:
                self._policy_loader.load_if_changed()
            elif commit is None and (self._stopping.is_set() or not self._listener.wait_for_work()):
                return

    def _build_lease_request(self, loaded: LoadedPolicy) -> LeaseRequest | None:
        if self._stopping.is_set():
            return None
        batch_sizes = self._batch_sizes.copy()
        return LeaseRequest(self._worker_id, loaded.policy.digest, LEASE_SECONDS, _MAX_LEASED_BATCHES, batch_sizes)

    def _run_batch(
        self, loaded: LoadedPolicy, batch: Batch, specs: list[bytes], job_names: dict[int, str]
    ) -> tuple[BatchCommit, list[bytes]]:
        if self._batch_sizes.get(batch.filter_queue, 1) >= _MIN_FAST_BATCH_SIZE:
            self._listener.subscribe()
        else:
            # The batch may take long, so new work must start another task.
            self._listener.unsubscribe(notify=batch.has_other_queues)

        started = time.perf_counter()
        try:
            jobs = [decode_request_job(request, spec) for request, spec in zip(batch.requests, specs, strict=True)]
            results, blobs = process_batch(loaded, batch, jobs)
        except Unavailable:
            raise
        except Exception as error:
            log.exception(
                "Processing a batch failed: filter_queue=%r job_id=%d job_count=%d",
                batch.filter_queue,
                batch.requests[0].job,
                len(batch.requests),
            )
            # The next batches have one job each, and the job that causes the error fails alone.
            self._batch_sizes.pop(batch.filter_queue, None)
            if len(batch.requests) > 1:
                raise
            return build_commit(batch, [_build_internal_failure(error)]), []

        seconds_per_job = (time.perf_counter() - started) / len(results)
        batch_size = int(_TARGET_BATCH_SECONDS / seconds_per_job)
        self._batch_sizes[batch.filter_queue] = max(1, min(batch_size, _MAX_BATCH_SIZE))
        if len(job_names) < _MAX_REPORTED_JOBS:
            job_names.update((job.id, job.name) for job in jobs)
        return build_commit(batch, results), stage_large_admissions(self._store, results, blobs)
