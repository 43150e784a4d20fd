"""The requests that `PolicyEngine` evaluates, and its results."""

from msgspec import Struct

from gridgate.model.job import Job
from gridgate.model.verdict import Verdict
from gridgate.model.views import Reason
from gridgate.policy.messages import NO_RESPONSE_RESULTS


class FilterCall(Struct, omit_defaults=True):
    """The record of one call of one filter, for the job's history and the filter's metrics."""

    filter: str
    action: str
    """`submission`, `activation`, `revert` or `release`."""
    result: str
    """For a submission: `accept`, `change`, `reject` or `unreadable`. For an activation: the verdict's name in lower
    case. For a revert or a release: `done`. For any action: one of NO_RESPONSE_RESULTS."""
    seconds: float
    reason: str = ""
    enforced: bool = True

    @property
    def responded(self) -> bool:
        return self.result not in NO_RESPONSE_RESULTS

    @property
    def timed_out(self) -> bool:
        return self.result == "timeout"


class SubmissionRequest(Struct):
    """A request to admit a new or modified job."""

    job: Job
    """The job, with its id, owner and state set."""
    evaluation_id: int
    """Identifies this evaluation of the chain. Later evaluations have higher ids."""
    from_admin: bool = True


class AdmissionResult(Struct):
    job: Job
    """The job with the filters' edits and, if it was admitted, the template's defaults."""
    calls: list[FilterCall]
    refusal: Reason | None = None
    """Why the job was not admitted. If set, the chain has already been reverted."""
    notes: list[str] = []
    """Entries for the job's history, such as edits that were dropped."""


class ActivationRequest(Struct):
    """A request to approve a provisional allocation. If `job.state` is Running, the allocation would grow the job."""

    job: Job
    evaluation_id: int
    scheduler_pass: int = 1
    position: int = 1
    backfill: bool = False
    resource_count: int = 1
    """The total number of units that the job would hold."""
    cores: int = 1
    """`resource_count` in cores."""


class ActivationResult(Struct):
    verdict: Verdict
    """Unless it is START, the chain has already been reverted. A filter that did not respond causes RESERVE."""
    calls: list[FilterCall]
    filter: str = ""
    """The filter that returned a verdict other than START, or that reduced the number of units."""
    responded: bool = True
    release_filters: list[str] = []
    """The filters to call when the job shrinks or ends: those that passed it, or the one that holds it."""


class ReleaseRequest(Struct):
    """A notification for filters that a job has shrunk or ended. `job.state` distinguishes the two."""

    job: Job
    evaluation_id: int
    """The last evaluation that the job passed."""
    resource_count: int = 0
    """The number of units that the job still holds."""
    cores: int = 0
    core_seconds: float = 0
    """The job's usage since its start or rerun."""
