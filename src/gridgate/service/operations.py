"""The declaration of every operation: its parameters and their bounds, reply type, HTTP route and permission.

A class's docstring is the operation's description in the OpenAPI document.
"""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from gridgate.errors import InvalidInput
from gridgate.model import views
from gridgate.model.job import Job, Task
from gridgate.model.limits import MAX_FILE_BYTES
from gridgate.model.states import JobState, SubjobState
from gridgate.service.declaration import Operation, Permission, Route
from gridgate.service.validation import validate_argument, validate_iterable, validate_jobs, validate_struct
lazy from gridgate.model import checks

MAX_PAGE_SIZE = 1000
MAX_WATCH_SECONDS = 5
_LONG_TIMEOUT = 600
_MAX_LUA_INTEGER = 10**13  # Lua formats numbers with 14 digits.
_ANY_USER = Permission("user")

Offset = Annotated[int, Meta(ge=0, le=_MAX_LUA_INTEGER)]
JobId = Annotated[int, Meta(ge=0, le=_MAX_LUA_INTEGER)]
PageSize = Annotated[int, Meta(ge=1, le=MAX_PAGE_SIZE)]
Name = Annotated[str, Meta(max_length=512)]
# The pattern keeps a URL's path normalization from changing the value.
PathSegment = Annotated[str, Meta(max_length=512, pattern=r"^[^/%.\s][^/%\s]*$")]
WaiterId = Annotated[str, Meta(min_length=1, max_length=64)]
Milestone = Literal["admitted", "ended"]
LeaseOutcome = Literal["reported", "gone"]


def has_reached(state: JobState, milestone: Milestone) -> bool:
    return state.ended if milestone == "ended" else state != JobState.SUBMITTED


class Count(Struct):
    count: int


class Lease(Struct):
    held: bool


class Digest(Struct):
    policy: str


class Secret(Struct):
    token: str


class JobOperation[Reply](Operation[Reply]):
    """An operation on one job."""

    job_id: JobId = field(name="job")


# Jobs


class SubmitJobs(Operation[list[views.Receipt]]):
    """Validate all jobs, then store them in batches. An error lists the receipts of the jobs that were stored."""

    route = Route("POST", "/job-batches", status=201, timeout=_LONG_TIMEOUT)
    permission = _ANY_USER
    jobs: list[Job]
    keys: list[str | None] | None = None

    def get_keys(self) -> list[str | None]:
        return [None] * len(self.jobs) if self.keys is None else self.keys

    def validate(self) -> Self:
        jobs = validate_iterable("jobs", self.jobs)
        request = replace(self, jobs=jobs, keys=None if self.keys is None else validate_iterable("keys", self.keys))
        validate_jobs(jobs, request.get_keys())
        return request


class FindJob(Operation[views.Receipt]):
    """Return the id that a reference stands for: `7`, `last` or `key:K`."""

    route = Route("GET", "/job-id")
    permission = _ANY_USER
    reference: Name


class ListJobs(Operation[list[views.JobView]]):
    """Return jobs, newest first. For the next page, pass the last id as `before`."""

    route = Route("GET", "/jobs")
    permission = _ANY_USER
    states: Annotated[list[JobState], Meta(max_length=100)] = field(default_factory=list, name="state")
    owner: Name | None = None
    before: JobId | None = None
    limit: PageSize = 50


class ListQueueFront(Operation[list[views.JobView]]):
    """Return up to `limit` each of blocking jobs, provisionally allocated jobs, next jobs, and holds that end first."""

    route = Route("GET", "/queue")
    permission = _ANY_USER
    limit: PageSize = 25


class WatchJobs(Operation[list[views.JobView]]):
    """Return the jobs when all have reached the milestone `until`, or after `timeout` seconds."""

    route = Route("POST", "/watches", read_only=True)
    permission = _ANY_USER
    job_ids: Annotated[list[JobId], Meta(max_length=MAX_PAGE_SIZE)] = field(name="ids")
    until: Milestone = "ended"
    timeout: Annotated[float, Meta(ge=0, le=MAX_WATCH_SECONDS)] = 0


class GetJob(JobOperation[views.JobView]):
    """Return a job's state and progress."""

    route = Route("GET", "/jobs/{job}")
    permission = _ANY_USER


class GetDescription(JobOperation[Job]):
    """Return a job as its filters and template left it. Only its owner and administrators see its environment."""

    route = Route("GET", "/jobs/{job}/description")
    permission = _ANY_USER


class ListSubjobs(JobOperation[list[views.SubjobView]]):
    """Return subjobs from the ordinal `start` on. For the next page, pass the last ordinal plus 1."""

    route = Route("GET", "/jobs/{job}/subjobs")
    permission = _ANY_USER
    state: SubjobState | None = None
    start: Offset = 0
    limit: PageSize = MAX_PAGE_SIZE


class GetHistory(JobOperation[list[views.Event]]):
    """Return a job's events, oldest first."""

    route = Route("GET", "/jobs/{job}/history")
    permission = _ANY_USER


class ReadOutput(JobOperation[views.OutputPage]):
    """Return a page of output, in order of arrival. In JSON, each chunk's data is base64.

    `index` and `task` select the latest attempts of the matching subjobs.
    """

    route = Route("GET", "/jobs/{job}/output", alias="/jobs/{job}/logs")
    permission = Permission("owner", "read its output")
    cursor: Offset = 0
    index: Annotated[int, Meta(ge=-(2**62), le=2**62)] | None = None
    task: Offset | None = None


class ExplainWait(JobOperation[list[views.Cause]]):
    """Return every reason why a job waits."""

    route = Route("GET", "/jobs/{job}/why")
    permission = _ANY_USER


class CancelJob(JobOperation[views.JobView]):
    """Cancel a job, and terminate its processes."""

    route = Route("POST", "/jobs/{job}/cancel")
    permission = Permission("owner", "cancel it")


class CancelJobs(Operation[list[views.JobOutcome]]):
    """Cancel each of several jobs, if the caller is its owner or an administrator, and return the outcome for each."""

    route = Route("POST", "/cancellations")
    permission = _ANY_USER
    job_ids: Annotated[list[JobId], Meta(max_length=MAX_PAGE_SIZE)] = field(name="ids")


class HoldJob(JobOperation[views.JobView]):
    """Start no subjob of a job before the time `until` or, without one, before its release."""

    route = Route("POST", "/jobs/{job}/hold")
    permission = Permission("owner", "hold it")
    until: Annotated[datetime, Meta(tz=True)] | None = None


class ReleaseJob(JobOperation[views.JobView]):
    """End a job's hold."""

    route = Route("POST", "/jobs/{job}/release")
    permission = Permission("owner", "release it")


class ModifyJob(JobOperation[views.JobView]):
    """Change a job, if the submission filters and the template accept the changes."""

    route = Route("POST", "/jobs/{job}/modify", body_field="changes", timeout=_LONG_TIMEOUT, blocking=True)
    permission = Permission("owner", "modify it")
    changes: views.Changes

    def validate(self) -> Self:
        job_id = validate_argument("job_id", self.job_id, JobId)
        changes = validate_struct("changes", self.changes, views.Changes)
        changed_fields = changes.get_changed_fields()
        if not changed_fields:
            raise InvalidInput("There is nothing to change: `changes` sets no field.")
        # The bounds are those of a job's fields. The handler checks the changes against the stored job.
        checks.check_job(replace(Job(tasks=[Task("true")]), **changed_fields))
        return replace(self, job_id=job_id, changes=changes)


class MarkSubjobs(JobOperation[Count]):
    """Mark subjobs for the next rerun, and return their count. `subjobs` is `1,3,5-8`, or `2:5-8` for task 2."""

    route = Route("POST", "/jobs/{job}/mark")
    permission = Permission("owner", "mark its subjobs")
    subjobs: Annotated[str, Meta(max_length=1 << 20)]
    unset: bool = False


class UpdateLease(JobOperation[Lease]):
    """Acquire or renew the lease that makes a run live, or release it with `leave`. Only one waiter can hold it."""

    route = Route("POST", "/jobs/{job}/attend")
    permission = Permission("owner", "hold its lease")
    waiter: WaiterId
    leave: LeaseOutcome | None = None


class CheckRerun(JobOperation[views.RerunCheck]):
    """Make one check of `rerun`, and begin the new run if it is due.

    Without `waiter`, the new run has no waiter. `watched_run` is the run that an earlier check found live.
    """

    route = Route("POST", "/jobs/{job}/rerun")
    permission = Permission("owner", "rerun it")
    waiter: WaiterId | None = None
    everything: bool = False
    dry_run: bool = False
    watched_run: Annotated[int, Meta(ge=1, le=_MAX_LUA_INTEGER)] | None = None


class RecoverJob(JobOperation[Count]):
    """Declare a job's unresponsive nodes dead, and return the count of subjobs that this clears."""

    route = Route("POST", "/jobs/{job}/recover", timeout=_LONG_TIMEOUT, blocking=True)
    permission = Permission("admin", "declare nodes dead")


# The cluster


class GetCaller(Operation[views.Caller]):
    """Return the caller's account."""

    route = Route("GET", "/whoami")
    permission = _ANY_USER


class GetStatus(Operation[views.Status]):
    """Return the cluster's health and job counts."""

    route = Route("GET", "/status")
    permission = _ANY_USER


class ListNodes(Operation[list[views.NodeView]]):
    """Return all nodes, sorted by name."""

    route = Route("GET", "/nodes")
    permission = _ANY_USER


class GetUsage(Operation[list[views.UsageSample]]):
    """Return samples of the busy cores over the last day, oldest first."""

    route = Route("GET", "/usage")
    permission = _ANY_USER


class DrainNode(Operation[views.NodeView]):
    """Assign no new work to a node. Its running subjobs continue."""

    route = Route("POST", "/nodes/{node}/drain")
    permission = Permission("admin", "drain a node")
    node: PathSegment


class ResumeNode(Operation[views.NodeView]):
    """Assign work to a drained or faulty node again."""

    route = Route("POST", "/nodes/{node}/resume")
    permission = Permission("admin", "resume a node")
    node: PathSegment


class ReconcileNodes(Operation[Count]):
    """Replay the nodes' status files into a Redis that is empty or older, and return the count of those nodes."""

    route = Route("POST", "/recover", timeout=_LONG_TIMEOUT, blocking=True)
    permission = Permission("admin", "reconcile nodes")


class ListFilters(Operation[list[views.FilterView]]):
    """Return the active policy's filters, with their statistics."""

    route = Route("GET", "/filters")
    permission = _ANY_USER


class ListTemplates(Operation[list[views.TemplateView]]):
    """Return the active policy's templates."""

    route = Route("GET", "/templates")
    permission = _ANY_USER


class ImportTemplate(Operation[views.TemplateView]):
    """Write a template's XML to the control host's home directory, and reload the policy."""

    route = Route("POST", "/templates", status=201, body_field="xml", timeout=_LONG_TIMEOUT)
    permission = Permission("admin", "import a template")
    xml: Annotated[bytes, Meta(max_length=MAX_FILE_BYTES)]
    name: Name | None = None


class ReloadPolicy(Operation[Digest]):
    """Activate the control host's policy files if they load, and return their digest."""

    route = Route("POST", "/reload", timeout=_LONG_TIMEOUT)
    permission = Permission("admin", "reload the policy")


class CreateToken(Operation[Secret]):
    """Return a new token for `user`. Only its hash is stored."""

    route = Route("POST", "/tokens", status=201)
    permission = Permission("admin", "create a token")
    user: Name
    admin: bool = False


class ListTokens(Operation[list[views.TokenView]]):
    """Return the ids and users of all tokens, oldest first."""

    route = Route("GET", "/tokens")
    permission = Permission("admin", "list tokens")


class RevokeToken(Operation[None]):
    """Revoke a token, given its id or the token itself."""

    route = Route("DELETE", "/tokens/{token_id}", status=204)
    permission = Permission("admin", "revoke a token")
    token_id: PathSegment


def list_operations() -> list[type[Operation[Any]]]:
    """Return every operation that this module declares."""
    subclasses = [*JobOperation.__subclasses__(), *Operation.__subclasses__()]
    return [operation for operation in subclasses if operation is not JobOperation]
