"""Runs one filter on one job without a cluster, for `gridgate filter test`."""

import difflib
import getpass
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gridgate.errors import NotFound
from gridgate.model.codec import encode
from gridgate.model.job import Job
from gridgate.model.text import format_suggestion, quote_value
from gridgate.policy.filter_set import FilterSet
from gridgate.policy.messages import Method, Request
from gridgate.policy.policy import Policy, load_policy
from gridgate.policy.shared_state import MemoryState
from gridgate.settings import Settings

type Stage = Literal["submission", "activation"]


class StageTrial(Struct):
    stage: Stage
    verdict: str
    """One of the values of `FilterCall.result`."""
    reason: str
    milliseconds: float
    diff: str


class TrialResult(Struct):
    """The output of `gridgate filter test --json`."""

    filter: str
    stages: list[StageTrial]


def _format_job_lines(job: Job) -> list[str]:
    """Return `job` as lines of indented JSON, without the fields that the scheduler assigns."""
    fields = msgspec.json.decode(encode(replace(job, id=0, owner="", state="")))
    # The encoder omits a default by identity, not by equality, so always include the template to avoid a false diff.
    text = msgspec.json.format(encode({"template": job.template} | fields)).decode()
    return [line.rstrip(",") for line in text.splitlines()]


def _format_diff(original_job: Job, edited_job: Job) -> str:
    old_lines, new_lines = _format_job_lines(original_job), _format_job_lines(edited_job)
    return "\n".join(difflib.unified_diff(old_lines, new_lines, "submitted", "filtered", n=1, lineterm=""))


def _find_stages(policy: Policy, name: str) -> list[Stage]:
    """Return the stages whose chains contain the filter `name`, or both stages if none does."""
    stages: list[Stage] = []
    if any(name in policy.get_submission_chain(template_name) for template_name in policy.templates):
        stages.append("submission")
    if any(name in policy.get_activation_chain(template_name) for template_name in policy.templates):
        stages.append("activation")
    return stages or ["submission", "activation"]


def _run_stage(filters: FilterSet, name: str, job: Job, stage: Stage, backfill_enabled: bool) -> StageTrial:
    """Call the filter as if `job` were first in the queue and were allocated its minimum size."""
    job = replace(job, id=1, owner=getpass.getuser(), state="Submitted" if stage == "submission" else "Queued")
    min_units = max(job.min_units or 1, *(task.min_units for task in job.tasks))
    request = Request(
        job,
        evaluation_id=1,
        scheduler_pass=1,
        position=1,
        backfill_enabled=backfill_enabled,
        resource_count=min_units,
        cores=min_units,
    )
    method: Method = "filter_submission" if stage == "submission" else "filter_activation"
    reply = filters.call_filter(name, method, request).reply
    diff = _format_diff(job, reply.job) if reply.job else ""
    return StageTrial(stage, reply.result, reply.reason, round(reply.seconds * 1000, 3), diff)


def run_filter_trial(settings: Settings, name: str, job: Job, stage: Stage | None = None) -> TrialResult:
    """Run the filter `name` on `job` in `stage`, which defaults to the stages that use the filter."""
    policy = load_policy(settings)
    if name not in policy.filters:
        raise NotFound(f"gridgate.toml has no filter {quote_value(name)}.{format_suggestion(name, policy.filters)}")
    stages = [stage] if stage else _find_stages(policy, name)
    # The caller prints each failure, so a log record would duplicate it.
    filters = FilterSet(policy, settings, MemoryState(), log_failures=False)
    try:
        return TrialResult(
            name, [_run_stage(filters, name, job, stage, settings.scheduler.backfill) for stage in stages]
        )
    finally:
        filters.close()
