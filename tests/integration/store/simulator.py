"""Simulates a control worker and nodes against a real Redis, one command at a time, with no processes."""

import os
import time
from collections import Counter

import redis
from msgspec.structs import replace

from gridgate.control.admission import admit_jobs, stage_large_admissions
from gridgate.control.batch_processing import build_commit, decode_request_job
from gridgate.control.scheduler import plan_next_pass
from gridgate.model.codec import encode
from gridgate.model.job import Job
from gridgate.model.states import SubjobState
from gridgate.model.verdict import VerdictCode
from gridgate.policy.evaluation import AdmissionResult
from gridgate.service.direct import DirectService
from gridgate.settings import RedisSettings, Settings
from gridgate.store.commands.cluster import MonitorCluster, ReevaluateJobs, SetPolicy
from gridgate.store.commands.filters import ActivationVerdict, CommitAndLeaseBatch, FilterResult, LeaseRequest
from gridgate.store.commands.nodes import AssignmentReport, AttemptResult, RecordNodeHeartbeat, RegisterNode, SyncNode
from gridgate.store.commands.scheduling import CommitPlan
from gridgate.store.connection import Store
from gridgate.store.schema.cluster import DEFAULT_CONFIG
from gridgate.store.schema.filters import QueueKind
from gridgate.store.schema.nodes import NodeRegistration
from gridgate.store.specs import resolve_spec
from tests.integration.store.invariants import check_stored_data

POLICY_DIGEST = "digest"
NODE_TIMEOUT = 16
MONITOR_INTERVAL = 9
"""Below the age at which a heartbeat counts as late, and more than half of NODE_TIMEOUT."""


def build_verdict(code=VerdictCode.START, **fields):
    return ActivationVerdict(code, filter="", **fields)


def start_all(_request):
    return build_verdict()


class FakeClock:
    def __init__(self):
        self.now = float(int(time.time()))

    def __call__(self):
        return self.now


class RepeatingStore(Store):
    """Sends a write command twice whenever `should_repeat()` is true, as a client does after a lost reply."""

    def should_repeat(self):
        return False

    def send(self, *arguments):
        reply = super().send(*arguments)
        if arguments[0] == "FCALL" and not arguments[1].endswith("_read") and self.should_repeat():
            assert super().send(*arguments) == reply
        return reply


class FakeEngine:
    """Admits each job as `edit_job` returns it."""

    def __init__(self):
        self.edit_job = lambda job: job

    def evaluate_submissions(self, submissions):
        return [AdmissionResult(self.edit_job(submission.job), []) for submission in submissions]


class FakeNode:
    def __init__(self, cluster, name, cores):
        self.cluster, self.name = cluster, name
        self.registration = NodeRegistration(
            name=name, worker_id="worker", cores=cores, sockets=1, gpus=0, memory=1000, boot_id="boot", spool_id="spool"
        )
        self.assignments = {}
        self.last_serial = 0
        self.register()

    def register(self):
        self.cluster.store.execute(RegisterNode(self.registration, self.last_serial))
        reports = [
            AssignmentReport(each.serial, each.job, 0, open_count=each.count) for each in self.assignments.values()
        ]
        self.sync(reports, reconciled=True)

    def send_heartbeat(self):
        """Return False if Redis requires a new registration."""
        store = self.cluster.store
        return not store.execute(RecordNodeHeartbeat(self.name, "worker", store.library.name)).must_register

    def sync(self, reports=(), reconciled=False):
        reply = self.cluster.store.execute(SyncNode(self.name, "worker", list(reports), reconciled=reconciled))
        if reply.must_register:
            self.register()
            return self.sync(reports)
        for assignment in reply.assignments:
            self.assignments[assignment.serial] = assignment
            self.last_serial = assignment.serial
            self.cluster.on_assignment(assignment)
        return reply

    def finish_assignment(self, serial, states=None):
        """With fewer `states` than subjobs, the remaining subjobs are returned unstarted."""
        assignment = self.assignments[serial]
        states = [SubjobState.NORMAL] * assignment.count if states is None else states[: assignment.count]
        results = [
            AttemptResult(SubjobState(state), assignment.get_attempt(position), 0, 1.0, 0.001)
            for position, state in enumerate(states)
        ]
        if not self.send_heartbeat():
            self.register()
        del self.assignments[serial]
        self.sync([AssignmentReport(serial, assignment.job, 0, results)])


class SimulatedCluster:
    """The template Default has the activation filter `filter_name`, Plain has none, and Other has another."""

    def __init__(self, url, home, filter_name="", **config):
        self.prefix = f"t{os.urandom(4).hex()}"
        self.redis = redis.Redis.from_url(url)
        self.clock = FakeClock()
        self.store = RepeatingStore(url, self.prefix, clock=self.clock, strict=True)
        self.service = DirectService(Settings(home=home, redis=RedisSettings(url, self.prefix)), self.store)
        self.engine = FakeEngine()
        self.filter_name = filter_name
        self.config = replace(DEFAULT_CONFIG, node_timeout=NODE_TIMEOUT)
        self.configure(**config)
        self.nodes = []
        self.activation_requests = []
        self.cleanup_calls = []
        self.events = []
        self.on_assignment = lambda assignment: None

    def configure(self, **changes):
        self.config = replace(self.config, **changes)
        chains = {"Default": self.filter_name, "Plain": "", "Other": "other"}
        self.store.execute(SetPolicy(POLICY_DIGEST, encode(self.config).decode(), "{}", chains))

    def add_node(self, cores):
        self.nodes.append(FakeNode(self, f"n{len(self.nodes)}", cores))
        return self.nodes[-1]

    def submit_job(self, *tasks, **fields):
        return self.service.submit([Job(tasks=list(tasks), **fields)], [None])[0].id

    def lease_batch(self, stage, lease_owner="owner", lease_seconds=3600):
        """Return the arguments for `commit_batch`. The batch has no requests if there was nothing to lease."""
        batch_sizes = dict.fromkeys(("submission:default", f"activation:{self.filter_name}"), 3)
        lease = LeaseRequest("worker", POLICY_DIGEST, lease_seconds, 12, batch_sizes)
        batch, specs = self.store.execute_with_blobs(CommitAndLeaseBatch(stage, lease_owner, lease=lease))
        return stage, lease_owner, batch, [resolve_spec(self.store, spec) for spec in specs]

    def commit_batch(self, stage, lease_owner, batch, specs, decide=start_all):
        blobs = []
        if batch.kind == QueueKind.SUBMISSION:
            jobs = [decode_request_job(request, spec) for request, spec in zip(batch.requests, specs, strict=True)]
            results, blobs = admit_jobs(self.engine, batch.requests, jobs, self.config.order)
        elif batch.kind == QueueKind.ACTIVATION:
            results = self._evaluate_requests(batch, decide)
        else:
            self.cleanup_calls += [(batch.kind, request) for request in batch.requests]
            results = [FilterResult() for _ in batch.requests]
        blobs = stage_large_admissions(self.store, results, blobs)
        self.store.execute(CommitAndLeaseBatch(stage, lease_owner, build_commit(batch, results)), blobs)

    def _evaluate_requests(self, batch, decide):
        """Like the policy engine, stop after a BLOCK verdict or a filter failure."""
        results = []
        for request in batch.requests:
            self.activation_requests.append(request)
            verdict = replace(decide(request), filter=batch.filter_names[0])
            results.append(FilterResult(verdict=verdict))
            if verdict.code == VerdictCode.BLOCK or verdict.failure:
                break
        return results

    def run_stage(self, stage, decide=start_all):
        """Process all of the stage's batches, and return whether there were any."""
        had_work = False
        while (leased := self.lease_batch(stage))[2].requests:
            self.commit_batch(*leased, decide)
            had_work = True
        return had_work

    def run_pass(self):
        _, plan, fencing_token = plan_next_pass(self.store)
        self.store.execute(CommitPlan(fencing_token, plan))
        return bool(plan.grants or plan.evictions)

    def run_until_stable(self, decide=start_all):
        """Run the stages and sync the nodes until nothing changes. No subjob ends."""
        for _ in range(200):
            changes = [self.run_stage("submit"), self.run_pass(), self.run_stage("activate", decide)]
            changes += [node.sync().assignments for node in self.nodes]
            if not any(changes):
                return
        raise AssertionError("The stages did not reach a stable state.")

    def run_monitor(self):
        self.events += self.store.execute(MonitorCluster(MONITOR_INTERVAL)).events

    def advance_clock(self, seconds):
        """Advance the clock and run beat's `reevaluate` task. All nodes keep sending heartbeats."""
        self.clock.now += seconds
        for node in self.nodes:
            node.send_heartbeat()
        while self.store.execute(ReevaluateJobs()).more:
            pass

    def suspend_heartbeats(self, node, seconds=2 * MONITOR_INTERVAL):
        """Let `seconds` of monitor uptime pass without a heartbeat from `node`. By default, the node is then lost."""
        self.run_monitor()
        while seconds > 0:
            for other in self.nodes:
                if other is not node:
                    other.send_heartbeat()
            self.clock.now += min(seconds, MONITOR_INTERVAL)
            seconds -= MONITOR_INTERVAL
            self.run_monitor()

    def describe_state(self, job_id):
        """Return the job's state, followed by its reason code if it has one."""
        job = self.service.show(job_id)
        return f"{job.state} {job.reason.code}" if job.reason else str(job.state)

    def check_invariants(self, job_ids):
        check_stored_data(self.redis, self.prefix)
        for node in self.service.nodes():
            assert node.busy + node.reserved <= node.cores
        for job_id in job_ids:
            subjobs = self.service.subjobs(job_id, limit=10**6)
            assert self.service.show(job_id).subjobs == Counter(subjob.state for subjob in subjobs)
