"""Calls a built-in filter in the test's process, with an in-memory store."""

import itertools

from gridgate import Context, Job, Task
from gridgate.policy.shared_state import MemoryState

FILTER_NAME = "f"


class FilterDriver:
    def __init__(self, filter_instance):
        self.filter = filter_instance
        self.state = MemoryState()
        self.last_verdict = None
        self.last_evaluation_ids = {}
        self._evaluation_ids = itertools.count(1)

    def _build_context(self, evaluation_id, units, **fields):
        return Context(
            run=evaluation_id, resource_count=units, cores=units, _state=self.state, _filter_name=FILTER_NAME, **fields
        )

    def evaluate_job(self, job, units=1):
        """Call `filter_activation`, and return the name of the verdict."""
        evaluation_id = self.last_evaluation_ids[job.id] = next(self._evaluation_ids)
        self.last_verdict = self.filter.filter_activation(job, self._build_context(evaluation_id, units))
        return self.last_verdict.code.name

    def revert_job(self, job, evaluation_id=None):
        evaluation_id = evaluation_id or self.last_evaluation_ids[job.id]
        self.filter.revert_activation(job, self._build_context(evaluation_id, 1))

    def release_job(self, job, remaining_units=0, **fields):
        """Call `release`, and return the ids of the jobs that it woke."""
        job.state = "Running" if remaining_units else "Finished"
        self.state.woken_job_ids = []
        self.filter.release(job, self._build_context(self.last_evaluation_ids[job.id], remaining_units, **fields))
        return self.state.woken_job_ids


def make_job(job_id, **fields):
    return Job(**{"id": job_id, "owner": "ann", "state": "Queued", "priority": 2000, "tasks": [Task("x")]} | fields)
