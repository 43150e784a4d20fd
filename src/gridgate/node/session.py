"""A node worker's session: one connection to the shim, and one registration with Redis.

Any error ends the session. The next one starts by reconciling Redis's assignments with the shim's status file.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import count

from gridgate.errors import NotFound
from gridgate.files import path_exists, write_file_atomically
from gridgate.model.job import Job, Unit
from gridgate.model.states import SubjobState
from gridgate.node.cached_job import CachedJob
from gridgate.node.launch_specs import AssignmentMetadata, build_shim_assignment, decode_metadata
from gridgate.node.output_transfer import OutputTransfer
from gridgate.node.reports import ReportBuilder, build_failure_report
from gridgate.recovery.actions import get_missing_record_evidence
from gridgate.settings import Settings
from gridgate.shim.client import ShimClient
from gridgate.shim.protocol import Acknowledge, Assignment, Cancel, Report, UpdateDeadline, WorkerMessage
from gridgate.shim.spool import Spool
from gridgate.store.commands.nodes import (
    AssignmentReport,
    RegisterNode,
    RegisterReply,
    ReplayAssignments,
    ReplayedAssignment,
    SyncNode,
    SyncReply,
)
from gridgate.store.connection import Store
from gridgate.store.job_reads import read_spec
from gridgate.store.schema.nodes import AssignmentRecord, NodeRegistration
from gridgate.store.specs import decode_spec

log = logging.getLogger(__name__)

_REPLAY_BATCH_SUBJOBS = 2000
_MAX_REPORTED_JOBS = 100
_MAX_RESULTS_PER_SYNC = 1500


def _split_reports(reports: list[Report]) -> Iterator[list[Report]]:
    """Yield at least one list, each small enough for a short Redis call. A report counts as ten results."""
    start = cost = 0
    for index, report in enumerate(reports):
        if cost >= _MAX_RESULTS_PER_SYNC:
            yield reports[start:index]
            start, cost = index, 0
        cost += 10 + len(report.results)
    yield reports[start:]


class SessionExpired(Exception):
    """The session must be replaced, for example because Redis has restarted or has marked the node as lost."""


class NameInUse(Exception):
    """Another host holds the node's name, and may be alive."""


class Session:
    def __init__(self, store: Store, settings: Settings, worker_id: str, shim: ShimClient) -> None:
        self._store, self.shim = store, shim
        self._spool = Spool(settings.spool)
        node = settings.node
        self._node = NodeRegistration(
            name=node.name,
            worker_id=worker_id,
            cores=node.cores,
            sockets=node.sockets,
            gpus=node.gpus,
            memory=node.memory,
            groups=node.groups,
            admins_only=os.geteuid() != 0 and not node.shared_account,
            boot_id=shim.handshake_reply.boot_id,
            spool_id=shim.handshake_reply.spool_id,
        )
        self._registration = self._register()
        self._report_builder = ReportBuilder(node.name, self._registration.config)
        self._output = OutputTransfer(self._spool, node.name, self._registration.config)
        self._jobs: dict[int, CachedJob] = {}
        self._open_assignments: dict[int, tuple[int, AssignmentMetadata]] = {}
        """By serial, the job id and metadata of each assignment that the shim has yet to finish."""
        self._streamed_attempts: dict[int, tuple[int, int]] = {}
        """By serial, the ordinal and number of each attempt that has run long enough for its output to be streamed."""
        self._pending_reports: list[AssignmentReport] = []
        """For the next sync: reports on assignments that were never passed to the shim."""
        self.fault = ""
        """Why the node cannot launch commands, if it cannot."""
        self.job_names: dict[int, str] = {}
        """The first jobs that were assigned, for the result of the Celery task."""

    @property
    def is_busy(self) -> bool:
        return bool(self._open_assignments)

    @property
    def has_pending_reports(self) -> bool:
        return bool(self._pending_reports)

    @property
    def policy_generation(self) -> int:
        return self._registration.policy_generation

    def _register(self, *, replayed: bool = False) -> RegisterReply:
        cluster_file = self._spool.path / "cluster"
        cluster_id = cluster_file.read_text() if path_exists(cluster_file) else ""
        last_serial = self.shim.handshake_reply.last_serial
        reply = self._store.execute(RegisterNode(self._node, last_serial, cluster_id or None, replayed))
        if reply.name_in_use:
            raise NameInUse(reply.name_in_use)
        if not reply.needs_replay and reply.cluster_id != cluster_id:
            write_file_atomically(cluster_file, reply.cluster_id.encode())
        return reply

    def reconcile_assignments(self) -> None:
        """Report to Redis on every assignment that is open there or in the shim."""
        records = {record.serial: record for record in self._registration.assignments}
        own_serials = {serial for serial, record in records.items() if record.spool_id == self._node.spool_id}
        adopted = self.shim.adopt(sorted({*own_serials, *self.shim.handshake_reply.unacknowledged_serials}))
        shim_reports = [report for report in adopted if report.is_known]
        expired_serials = {report.serial for report in adopted if not report.is_remainder_unstarted}
        recorded_serials = own_serials & {report.serial for report in shim_reports}
        unrecorded_reports = [
            report
            for serial, record in records.items()
            if serial not in recorded_serials
            and (report := self._build_unrecorded_report(record, may_have_expired=serial in expired_serials))
        ]
        self.fault = self.shim.check_health()
        self._sync(shim_reports, unrecorded_reports, reconciled=True)
        log.info(
            "Reconciled with Redis: node=%s adopted_assignments=%d unrecorded_assignments=%d",
            self._node.name,
            len(shim_reports),
            len(unrecorded_reports),
        )
        if self._registration.replay_after_serial is not None:
            self._replay_archive(self._registration.replay_after_serial)
        elif self._registration.needs_replay:
            log.error(
                "Redis is empty or older than the status files, so the node takes no work until `gridgate recover`: "
                "node=%s",
                self._node.name,
            )

    def _build_unrecorded_report(self, record: AssignmentRecord, *, may_have_expired: bool) -> AssignmentReport | None:
        job = self._get_job(record.job)
        if job is None or record.state == "cleared":
            return None
        evidence = get_missing_record_evidence(
            same_spool=record.spool_id == self._node.spool_id,
            records_complete=record.boot_id == self._node.boot_id and not may_have_expired,
        )
        return self._report_builder.build_unrecorded_report(job, record, evidence)

    def _replay_archive(self, after_serial: int) -> None:
        """Send Redis the assignments after `after_serial`. If Redis is not ready, the next session tries again."""
        batch: list[ReplayedAssignment] = []
        subjob_count = 0
        for shim_report in self.shim.read_archive(after_serial):
            batch.append(self._build_replayed_assignment(shim_report))
            subjob_count += len(batch[-1].attempts)
            if subjob_count >= _REPLAY_BATCH_SUBJOBS:
                if not self._send_replay_batch(batch):
                    return
                batch, subjob_count = [], 0
        if self._send_replay_batch(batch):
            self._register(replayed=True)
            log.info("Replayed the status files: node=%s after_serial=%d", self._node.name, after_serial)
            raise SessionExpired

    def _build_replayed_assignment(self, shim_report: Report) -> ReplayedAssignment:
        metadata = decode_metadata(shim_report.metadata)
        report = self._convert_report(shim_report, metadata)
        return ReplayedAssignment(
            serial=shim_report.serial,
            job=shim_report.job_id,
            submitted=metadata.submitted,
            task=metadata.task,
            first_ordinal=metadata.first_ordinal,
            attempts=metadata.attempts,
            slot=metadata.slot,
            results=report.results if report else [],
            running=report is not None and report.open_count > 0,
        )

    def _send_replay_batch(self, batch: list[ReplayedAssignment]) -> bool:
        self._jobs.clear()
        return not self._store.execute(ReplayAssignments(self._node.name, self._node.worker_id, batch)).retry

    def _get_job(self, job_id: int) -> CachedJob | None:
        if job_id not in self._jobs:
            try:
                self._jobs[job_id] = CachedJob(read_spec(self._store, job_id))
            except NotFound:
                return None
        return self._jobs[job_id]

    def _convert_report(self, shim_report: Report, metadata: AssignmentMetadata) -> AssignmentReport | None:
        job = self._get_job(shim_report.job_id)
        # After a loss of Redis's data the job may be gone, or its id may belong to another.
        if job is None or metadata.task >= len(job.spec.tasks):
            return None
        if metadata.first_ordinal not in job.ordinal_map.get_ordinals(metadata.task):
            return None
        return self._report_builder.convert_shim_report(job, metadata, shim_report)

    def _collect_output(
        self, job_id: int, metadata: AssignmentMetadata, ordinal: int, attempt: int, *, has_ended: bool
    ) -> None:
        job = self._jobs.get(job_id)
        if job and not job.is_output_truncated and not self._registration.needs_replay:
            self._output.collect_output(job_id, metadata.submitted, ordinal, attempt, has_ended=has_ended)

    def collect_running_output(self) -> bool:
        """Return True if running commands have written output that the next sync must send."""
        for serial, (ordinal, attempt) in self._streamed_attempts.items():
            job_id, metadata = self._open_assignments[serial]
            self._collect_output(job_id, metadata, ordinal, attempt, has_ended=False)
        return bool(self._output.chunks)

    def sync_with_redis(self, shim_reports: list[Report]) -> None:
        """Send Redis the reports and the collected output, and pass its reply on to the shim."""
        for batch in _split_reports(shim_reports):
            reports, self._pending_reports = self._pending_reports, []
            self._sync(batch, reports, reconciled=False)

    def _sync(self, shim_reports: list[Report], reports: list[AssignmentReport], *, reconciled: bool) -> None:
        # A report supersedes the earlier ones on the same assignment.
        latest_reports = {report.serial: report for report in shim_reports}.values()
        reports += filter(None, map(self._process_shim_report, latest_reports))
        command = SyncNode(
            self._node.name, self._node.worker_id, reports, self._output.headers, self.fault or None, reconciled
        )
        reply, specs = self._store.execute_with_blobs(command, self._output.chunks)
        if reply.must_register:
            raise SessionExpired

        messages: list[WorkerMessage] = [*self._build_assignments(reply, specs), *map(Cancel, reply.canceled_serials)]
        messages += [UpdateDeadline(update.serial, update.seconds_left) for update in reply.deadline_updates]
        if ended_serials := [report.serial for report in latest_reports if not report.running_attempt]:
            messages.append(Acknowledge(ended_serials))
        if messages:
            self.shim.send(messages)
        self._output.confirm_stored(reply.truncated_job_ids)
        self._update_job_cache(reply.truncated_job_ids)

    def _process_shim_report(self, shim_report: Report) -> AssignmentReport | None:
        """Update the session's state from `shim_report`, collect its output, and return the report for Redis."""
        serial, job_id = shim_report.serial, shim_report.job_id
        self.fault = shim_report.node_error or self.fault
        if serial in self._open_assignments:
            _, metadata = self._open_assignments[serial]
        else:
            metadata = decode_metadata(shim_report.metadata)
        report = self._convert_report(shim_report, metadata)
        for result in shim_report.results:
            if result.has_output:
                self._collect_output(job_id, metadata, result.ordinal, result.attempt, has_ended=True)
            if result.was_spool_full and not self._registration.needs_replay:
                self._output.add_full_spool_notice(job_id, metadata.submitted, result.ordinal, result.attempt)

        if shim_report.running_attempt:
            self._open_assignments[serial] = (job_id, metadata)
            self._streamed_attempts[serial] = shim_report.running_attempt
        else:
            self._open_assignments.pop(serial, None)
            self._streamed_attempts.pop(serial, None)
            if report:
                self._log_failed_attempts(report, metadata)
        return report

    def _log_failed_attempts(self, report: AssignmentReport, metadata: AssignmentMetadata) -> None:
        for ordinal, result in enumerate(report.results, metadata.first_ordinal):
            if result.state == SubjobState.ERROR:
                log.warning(
                    "Subjob failed: job_id=%d node=%s ordinal=%d attempt=%d reason=%r",
                    report.job,
                    self._node.name,
                    ordinal,
                    result.attempt,
                    result.failure,
                )

    def _update_job_cache(self, truncated_job_ids: list[int]) -> None:
        """Evict the jobs without an open assignment, and mark those whose output Redis no longer takes."""
        open_job_ids = {job_id for job_id, _ in self._open_assignments.values()}
        self._jobs = {job_id: job for job_id, job in self._jobs.items() if job_id in open_job_ids}
        for job_id in truncated_job_ids:
            if job_id in self._jobs:
                self._jobs[job_id].is_output_truncated = True

    def _build_assignments(self, reply: SyncReply, specs: list[bytes]) -> list[Assignment]:
        metadata_by_job = {job.id: job for job in reply.jobs}
        for job_metadata in reply.jobs:
            if job_metadata.spec_index:
                self._jobs.pop(job_metadata.id, None)
                with suppress(NotFound):
                    spec = decode_spec(self._store, job_metadata.id, specs[job_metadata.spec_index - 1])
                    self._jobs[job_metadata.id] = CachedJob(spec)
        assignments = []
        for record in reply.assignments:
            job = self._get_job(record.job)
            if job is None:
                continue  # It has been quarantined, which deleted the assignment.
            try:
                gpu_ids = self._select_gpus(job.spec, record)
                assignment, metadata = build_shim_assignment(job, metadata_by_job[record.job], record, gpu_ids)
            except Exception:
                # A new session would get the same assignment, so the error would stop the whole node.
                log.exception("Cannot prepare an assignment: job_id=%d node=%s", record.job, self._node.name)
                self._pending_reports.append(build_failure_report(record))
                continue
            self._open_assignments[record.serial] = (record.job, metadata)
            if len(self.job_names) < _MAX_REPORTED_JOBS:
                self.job_names[record.job] = job.spec.name
            assignments.append(assignment)
        return assignments

    def _select_gpus(self, job: Job, record: AssignmentRecord) -> list[int] | None:
        """Return the ids of the GPUs that the assignment may use, or None for all of them."""
        has_whole_node = job.unit != Unit.GPU and (job.exclusive or job.unit == Unit.NODE)
        if not self._node.gpus or has_whole_node:
            return None
        used_ids = {gpu_id for _, metadata in self._open_assignments.values() for gpu_id in metadata.gpu_ids}
        free_ids = (gpu_id for gpu_id in count() if gpu_id not in used_ids)
        return [next(free_ids) for _ in range(record.slots[0].units if job.unit == Unit.GPU else 0)]
