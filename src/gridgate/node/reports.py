"""Converts the shim's report on an assignment into one for Redis, classifying exit codes and missing results."""

import logging

from gridgate.model.states import SubjobState
from gridgate.model.substitution import get_subjob_index
from gridgate.node.cached_job import CachedJob
from gridgate.node.launch_specs import AssignmentMetadata
from gridgate.recovery.actions import Evidence, RecoveryAction, get_step_recovery_action, get_subjob_recovery_action
from gridgate.shim.protocol import Report, Result
from gridgate.store.commands.nodes import AssignmentReport, AttemptResult
from gridgate.store.ordinals import STEP_TYPES
from gridgate.store.schema.cluster import ClusterConfig
from gridgate.store.schema.nodes import AssignmentRecord

log = logging.getLogger(__name__)

_FAILURE_TEXTS = frozendict(
    {
        "exited": "exited with {exit_code}",
        "timed_out": "timed out",
        "not_launched": "could not start (see its logs)",
    }
)


class ReportBuilder:
    def __init__(self, node_name: str, config: ClusterConfig) -> None:
        self._node_name, self._config = node_name, config

    def convert_shim_report(self, job: CachedJob, metadata: AssignmentMetadata, source: Report) -> AssignmentReport:
        report = AssignmentReport(source.serial, source.job_id, metadata.submitted)
        for result in source.results:
            if result.outcome != "vanished":
                report.results.append(self._classify_result(job, metadata.task, result))
                continue
            action = self._decide_recovery_action(job, metadata.task, Evidence.DEAD)
            self._log_recovery_action(source.job_id, result.ordinal, result.attempt, Evidence.DEAD, action)
            if action == RecoveryAction.DECLARE_DEAD:
                report.results.append(AttemptResult(SubjobState.UNKNOWN, result.attempt, started=result.started_at))
                continue
            # The assignment stays open until `recover`, with the later subjobs too if they may have run.
            attempt_numbers = metadata.attempts[len(report.results) :]
            _apply_recovery_action(
                report, action, attempt_numbers[:1] if source.is_remainder_unstarted else attempt_numbers
            )
            return report

        if source.running_attempt:
            report.open_count = 1
        elif attempt_numbers := metadata.attempts[len(report.results) :]:
            evidence = _get_remainder_evidence(source)
            self._recover_subjobs(job, metadata.task, metadata.first_ordinal, report, evidence, attempt_numbers)
        return report

    def build_unrecorded_report(self, job: CachedJob, record: AssignmentRecord, evidence: Evidence) -> AssignmentReport:
        """Return the report on an assignment of which the shim has no record."""
        attempt_numbers = [record.get_attempt(position) for position in range(record.count)]
        # Redis ignores the results that it already has, so placeholders suffice for them.
        placeholders = [AttemptResult(SubjobState.UNKNOWN, number) for number in attempt_numbers[: record.done_count]]
        report = AssignmentReport(record.serial, record.job, submitted=0, results=placeholders)
        open_attempts = attempt_numbers[record.done_count :]
        self._recover_subjobs(job, record.task, record.first_ordinal, report, evidence, open_attempts)
        return report

    def _classify_result(self, job: CachedJob, task_number: int, result: Result) -> AttemptResult:
        state = SubjobState.ERROR
        if result.outcome == "exited" and result.exit_code is not None:
            state = job.get_exit_code_classifier(task_number)(result.exit_code)
        elif result.outcome == "canceled":
            state = SubjobState.CANCEL
        attempt = AttemptResult(state, result.attempt, result.exit_code, result.started_at, result.duration)
        if state == SubjobState.ERROR:
            task = job.spec.tasks[task_number]
            attempt.not_launched = result.outcome == "not_launched"
            attempt.failure = _FAILURE_TEXTS[result.outcome].format(exit_code=result.exit_code)
            if task.subjob_count > 1:
                index = get_subjob_index(task, job.get_position(task_number, result.ordinal))
                attempt.failure = f"index {index} {attempt.failure}"
        return attempt

    def _decide_recovery_action(self, job: CachedJob, task_number: int, evidence: Evidence) -> RecoveryAction:
        if job.spec.tasks[task_number].type in STEP_TYPES:
            return get_step_recovery_action(evidence, self._config.forced_rerun)
        return get_subjob_recovery_action(evidence, self._config.node_failure_rerun)

    def _recover_subjobs(
        self,
        job: CachedJob,
        task_number: int,
        first_ordinal: int,
        report: AssignmentReport,
        evidence: Evidence,
        attempt_numbers: list[int],
    ) -> None:
        """Complete `report` with the recovery action for the subjobs that follow its results."""
        action = self._decide_recovery_action(job, task_number, evidence)
        # The shim routinely returns the end of an assignment that takes longer than estimated.
        if evidence != Evidence.RETURNED:
            ordinal = first_ordinal + len(report.results)
            self._log_recovery_action(report.job, ordinal, attempt_numbers[0], evidence, action)
        _apply_recovery_action(report, action, attempt_numbers)

    def _log_recovery_action(
        self, job_id: int, ordinal: int, attempt: int, evidence: Evidence, action: RecoveryAction
    ) -> None:
        log.warning(
            "Recovering a subjob without a result: job_id=%d node=%s ordinal=%d attempt=%d evidence=%s action=%s",
            job_id,
            self._node_name,
            ordinal,
            attempt,
            evidence.name,
            action.name,
        )


def build_failure_report(record: AssignmentRecord) -> AssignmentReport:
    """Return a report that fails all subjobs of an assignment that the worker cannot pass to the shim."""
    failure = f"could not be prepared (see the log of node {record.node})"
    results = [
        AttemptResult(SubjobState.ERROR, record.get_attempt(position), failure=failure)
        for position in range(record.count)
    ]
    return AssignmentReport(record.serial, record.job, submitted=0, results=results)


def _get_remainder_evidence(source: Report) -> Evidence:
    """Return what is known about the subjobs of an ended assignment that have no result."""
    if not source.is_remainder_unstarted:
        return Evidence.NO_RECORD
    return Evidence.NEVER_STARTED if source.is_inherited else Evidence.RETURNED


def _apply_recovery_action(report: AssignmentReport, action: RecoveryAction, attempt_numbers: list[int]) -> None:
    match action:
        case RecoveryAction.REQUEUE:
            pass  # Redis requeues whatever a report omits.
        case RecoveryAction.DECLARE_DEAD:
            report.results += [AttemptResult(SubjobState.UNKNOWN, number) for number in attempt_numbers]
        case RecoveryAction.KEEP_RUNNING:
            report.open_count, report.state = len(attempt_numbers), "dead_unconfirmed"
        case RecoveryAction.KEEP_UNKNOWN:
            report.open_count, report.state = len(attempt_numbers), "lost"
