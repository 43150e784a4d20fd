"""Evaluates one submission: its filter chain, the access rules, its template and the consistency checks."""

import grp
import os
import pwd

from msgspec.structs import replace

from gridgate.errors import InvalidInput, Refused
from gridgate.model.checks import check_consistency, check_job
from gridgate.model.job import Job
from gridgate.model.template import apply_template
from gridgate.model.text import format_suggestion, quote_value
from gridgate.model.views import Reason
from gridgate.policy.evaluation import AdmissionResult, SubmissionRequest
from gridgate.policy.filter_set import CallResult, FilterSet
from gridgate.policy.messages import Reply, Request
from gridgate.settings import AccessList

# For each result that refuses the job: the reason code, and the format of the message.
_REFUSALS_BY_RESULT = frozendict(
    {
        "reject": ("filter-refused", "Refused by filter {name}"),
        "timeout": ("filter-timeout", "Filter {name} timed out"),
        "not-found": ("filter-not-found", "Filter {name} was not found"),
        "crash": ("filter-crashed", "Filter {name} crashed"),
        "unreadable": ("filter-output", "Filter {name} changed the job into something unreadable"),
    }
)
_READ_ONLY_FIELDS = ("tasks", "task_groups", "id", "owner", "state")


class _RefusalError(Exception):
    def __init__(self, code: str, text: str) -> None:
        super().__init__(code, text)
        self.reason = Reason(code, text)


def _build_refusal(filter_name: str, reply: Reply) -> _RefusalError:
    code, message_format = _REFUSALS_BY_RESULT[reply.result]
    message = message_format.format(name=filter_name)
    if reply.reason and reply.result != "timeout":
        return _RefusalError(code, f"{message}: {reply.reason}")
    return _RefusalError(code, f"{message}.")


def _is_allowed(user: str, allowed: AccessList) -> bool:
    """Return whether `allowed` names `user` or one of its groups. If both lists are empty, everyone is allowed."""
    if user in allowed.users or not (allowed.users or allowed.groups):
        return True
    try:
        group_ids = os.getgrouplist(user, pwd.getpwnam(user).pw_gid)
    except KeyError:
        return False
    for group in allowed.groups:
        try:
            if grp.getgrnam(group).gr_gid in group_ids:
                return True
        except KeyError:
            continue
    return False


class SubmissionEvaluator:
    """Evaluates one submission, once."""

    def __init__(self, filters: FilterSet, submission: SubmissionRequest) -> None:
        self._filters = filters
        self._policy = filters.policy
        self._submission = submission
        self._result = AdmissionResult(submission.job, calls=[], notes=[])
        self._calls_to_revert: list[tuple[str, Request]] = []

    def evaluate(self, first_result: CallResult | None = None) -> AdmissionResult:
        """Return the admission result. `first_result` is the first filter's result, if a batch call obtained it."""
        try:
            self._run_chain(first_result)
            self._check_access()
            self._apply_template()
        except _RefusalError as error:
            self._result.refusal = error.reason
            self._result.calls += self._filters.revert_calls("revert_submission", self._calls_to_revert)
        return self._result

    def _build_request(self) -> Request:
        return Request(self._result.job, self._submission.evaluation_id)

    def _run_chain(self, first_result: CallResult | None) -> None:
        chain = self._policy.get_submission_chain(self._result.job.template)
        for name in chain:
            if first_result:
                self._apply_result(name, first_result)
                first_result = None
            elif self._filters.has_method(name, "filter_submission"):
                self._apply_result(name, self._filters.call_filter(name, "filter_submission", self._build_request()))
            if name == chain[-1]:
                # If a filter has switched the template, the loop continues with the new template's filters.
                current_chain = self._policy.get_submission_chain(self._result.job.template)
                chain += [other for other in current_chain if other not in chain]

    def _apply_result(self, name: str, call_result: CallResult) -> None:
        reply, call = call_result
        self._result.calls.append(call)
        if reply.job and call.enforced:
            try:
                self._result.job = self._validate_edit(name, reply.job)
            except InvalidInput as error:
                reply = Reply("unreadable", str(error))
                self._filters.log_failure(name, call.action, self._result.job.id, reply)
        # A filter that failed may still have had side effects, so only one that rejected the job is not reverted.
        if reply.result != "reject":
            self._calls_to_revert.append((name, self._build_request()))
        if reply.result in _REFUSALS_BY_RESULT and call.enforced:
            raise _build_refusal(name, reply)

    def _validate_edit(self, name: str, edited_job: Job) -> Job:
        """Return `edited_job` with its read-only fields restored. Raise InvalidInput if it is not a valid job."""
        job = self._result.job
        original_values = {field: getattr(job, field) for field in _READ_ONLY_FIELDS}
        # 0 and "" mean that the filter omitted the id, the owner or the state, which is not an edit.
        edited_fields = [
            field for field, value in original_values.items() if getattr(edited_job, field) not in (value, 0, "")
        ]
        if edited_fields:
            self._result.notes.append(
                f"Filter {name} may not change the job's {' or '.join(edited_fields)}. That edit was dropped."
            )
        edited_job = replace(edited_job, **original_values, dialect=job.dialect)
        check_job(edited_job)
        return edited_job

    def _check_access(self) -> None:
        job, access = self._result.job, self._policy.access
        if not _is_allowed(job.owner, access):
            raise _RefusalError("credentials", f"{job.owner} is not allowed to submit jobs.")
        for template_name, allowed in access.templates.items():
            if template_name.lower() == job.template.lower() and not _is_allowed(job.owner, allowed):
                raise _RefusalError("credentials", f"{job.owner} is not allowed to use the template {template_name}.")
        # The limit applies to the submitted priority, so a filter may raise the priority above it.
        requested_priority = min(self._submission.job.priority or 0, job.priority or 0)
        if not self._submission.from_admin and requested_priority > access.max_priority:
            raise _RefusalError(
                "credentials", f"Only an administrator may ask for a priority above {access.max_priority}."
            )

    def _apply_template(self) -> None:
        result = self._result
        template = self._policy.get_template(result.job.template)
        if template is None:
            known_names = (known.name for known in self._policy.templates.values())
            suggestion = format_suggestion(result.job.template, known_names)
            raise _RefusalError("template", f"There is no template {quote_value(result.job.template)}.{suggestion}")
        try:
            result.job = apply_template(template, result.job)
            check_consistency(result.job)
        except Refused as error:
            raise _RefusalError("template", str(error)) from None
        except InvalidInput as error:
            raise _RefusalError("invalid", str(error)) from None
        self._note_unchecked_licenses(template.name)

    def _note_unchecked_licenses(self, template_name: str) -> None:
        for license_name in self._result.job.licenses:
            chain = self._policy.get_activation_chain(template_name)
            if not any(self._filters.by_name[name].may_check_license(license_name) for name in chain):
                self._result.notes.append(
                    f"No filter checks the licence {license_name}, so the job starts whether a token is free or not."
                )
