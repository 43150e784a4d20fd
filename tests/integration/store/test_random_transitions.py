"""Seeded random sequences of commands, some of them sent twice, keep the data consistent and leak no key."""

import contextlib
import os
import random

import pytest

from gridgate import Task
from gridgate.errors import Conflict
from gridgate.model.codec import encode
from gridgate.model.job import Dialect, TaskType
from gridgate.model.verdict import VerdictCode
from gridgate.model.views import Changes
from gridgate.store.commands.jobs import RequestChange
from gridgate.store.schema.jobs import PendingChange
from tests.integration.store.invariants import read_all_keys
from tests.integration.store.simulator import build_verdict

SEED_COUNT = int(os.environ.get("RANDOM_TRANSITION_SEEDS", "12"))
PERMANENT_KEYS = (
    *("meta", "policy", "libraries", "node-records", "node-names", "reasons", "usage", "reply:", "failing-filters"),
    "runtimes",
)
OPERATION_WEIGHTS = {
    "submit": 2,
    "lease": 14,
    "commit": 12,
    "schedule": 10,
    "sync": 8,
    "finish": 14,
    "advance clock": 3,
    "rerun": 2,
    "modify": 1,
    "lose node": 0.7,
    "abandon": 0.3,
    "recover": 0.7,
    "drain": 0.6,
    "cancel": 0.7,
    "hold": 0.7,
    "release": 1,
}
HOLD_SECONDS = 60


def generate_job(rng, earlier_ids):
    tasks = [Task("a {}", name="a", sweep=range(rng.choice([1, 3, 40])), min_units=rng.choice([1, 1, 2]))]
    tasks[0].rerunnable, tasks[0].max_failures = rng.choice([None, True]), rng.choice([None, None, 2])
    optional_tasks = [
        Task("b", name="b", depends_on=["a"], min_units=rng.choice([1, 3])),
        Task("start", type=TaskType.START_STEP),
        Task("end", type=TaskType.END_STEP),
        Task("prolog", type=TaskType.NODE_PREP),
        Task("epilog", type=TaskType.NODE_RELEASE),
        Task("multi-node", min_units=6),
    ]
    tasks += [task for task in optional_tasks if rng.random() < 0.2]
    return tasks, {
        "priority": rng.choice([1000, 2000, 2000, 3000]),
        "template": rng.choice(["Default", "Default", "Plain", "Other"]),
        "retries": rng.choice([0, 0, 1]),
        "runtime": rng.choice([None, 300, 100_000]),
        "exclusive": rng.random() < 0.1,
        "tolerated_failures": rng.choice([0, 5]),
        "after": [rng.choice(earlier_ids)] if earlier_ids and rng.random() < 0.1 else [],
        "dialect": Dialect.HPC_PACK if tasks[-1].min_units == 6 else Dialect.UNIX,
    }


def get_ordinals(assignment):
    return set(range(assignment.first_ordinal, assignment.first_ordinal + assignment.count))


class RandomDriver:
    def __init__(self, simulator, rng):
        self.simulator, self.rng = simulator, rng
        self.job_ids, self.leased_batches, self.recovered_ids = [], [], set()
        simulator.on_assignment = self.check_no_overlap

    def check_no_overlap(self, assignment):
        if assignment.job in self.recovered_ids:
            return
        for other in (other for node in self.simulator.nodes for other in node.assignments.values()):
            if other is not assignment and other.job == assignment.job:
                assert not get_ordinals(assignment) & get_ordinals(other)

    def choose_verdict(self, _request):
        code = self.rng.choice([*[VerdictCode.START] * 5, *VerdictCode, None])
        if code is None:
            return build_verdict(VerdictCode.RESERVE, failure=self.rng.choice(["timeout", "crash"]))
        return build_verdict(code, release_filters=["f"], max_units=self.rng.choice([None] * 5 + [3]))

    def request_change(self, job_id):
        changes = self.rng.choice([Changes(priority=self.rng.choice([500, 2500])), Changes(template="Plain")])
        change = PendingChange(str(self.rng.random()), encode(changes).decode(), "priority", by_admin=True)
        self.simulator.store.execute(RequestChange(job_id, change))

    def run_random_operation(self):
        simulator, service, rng = self.simulator, self.simulator.service, self.rng
        node, job_id = rng.choice(simulator.nodes), rng.choice(self.job_ids or [0])
        (operation,) = rng.choices(list(OPERATION_WEIGHTS), OPERATION_WEIGHTS.values()) if self.job_ids else ["submit"]
        match operation:
            case "submit":
                tasks, fields = generate_job(rng, self.job_ids)
                self.job_ids.append(simulator.submit_job(*tasks, **fields))
            case "lease":
                stage, lease_seconds = rng.choice(["submit", "activate"]), rng.choice([3600, 3600, 3600, 0])
                leased = simulator.lease_batch(stage, str(rng.random()), lease_seconds)
                if leased[2].requests:
                    self.leased_batches.append(leased)
            case "commit" if self.leased_batches:
                leased = self.leased_batches.pop(rng.randrange(len(self.leased_batches)))
                simulator.commit_batch(*leased, self.choose_verdict)
            case "schedule":
                simulator.run_pass()
            case "sync":
                node.sync()
            case "finish" if node.assignments:
                count = rng.choice([0, 1, 99, 99])
                states = rng.choices(["NORMAL", "WARNING", "ERROR", "UNKNOWN"], [20, 1, 2, 1], k=count)
                node.finish_assignment(rng.choice(list(node.assignments)), states)
            case "advance clock":
                simulator.advance_clock(rng.choice([6, HOLD_SECONDS]))
            case "lose node":
                simulator.suspend_heartbeats(node)
            case "abandon":
                simulator.suspend_heartbeats(node, simulator.config.give_up_after)
            case "recover":
                self.recovered_ids.add(job_id)
                service.recover(job_id)
            case "rerun":
                service.check_rerun(job_id, "waiter", everything=rng.random() < 0.3)
            case "drain":
                rng.choice([service.drain, service.resume, service.resume])(node.name)
            case "modify":
                with contextlib.suppress(Conflict):
                    self.request_change(job_id)
            case "cancel" | "hold" | "release":
                with contextlib.suppress(Conflict):
                    getattr(service, operation)(job_id)

    def finish_all_jobs(self):
        """Without further faults, every job must end, except those that wait for a user."""
        simulator, service = self.simulator, self.simulator.service
        for leased in self.leased_batches:
            simulator.commit_batch(*leased)
        for node in simulator.nodes:
            node.register()
            service.resume(node.name)
        for _ in range(400):
            simulator.advance_clock(HOLD_SECONDS)
            simulator.run_until_stable()
            unfinished_jobs = [job for job in map(service.show, self.job_ids) if not job.state.ended]
            if not unfinished_jobs and not any(node.assignments for node in simulator.nodes):
                return
            for job in unfinished_jobs:
                if job.reason and job.reason.code == "held":
                    service.release(job.id)
                # A job may fit no longer after its NodePrep task has failed on a node.
                elif job.reason and job.reason.code in ("parent-failed", "no-node-fits"):
                    service.cancel(job.id)
            for node in simulator.nodes:
                for serial in list(node.assignments):
                    node.finish_assignment(serial)
        raise AssertionError(f"These jobs never ended: {unfinished_jobs}")


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_data_stays_consistent_and_all_resources_are_released(make_simulator, seed):
    rng = random.Random(seed)
    mode, order = rng.choice(["queued", "balanced"]), rng.choice(["submitted", "small-first"])
    simulator = make_simulator("f", mode=mode, order=order, give_up_after=40, default_hold_duration=HOLD_SECONDS)
    simulator.store.should_repeat = lambda: rng.random() < 0.3
    for cores in (4, 4, 3):
        simulator.add_node(cores)
    driver = RandomDriver(simulator, rng)
    for step in range(500):
        driver.run_random_operation()
        if step % 25 == 0:
            simulator.check_invariants(driver.job_ids)
    driver.finish_all_jobs()
    simulator.check_invariants(driver.job_ids)
    assert [(node.busy, node.reserved) for node in simulator.service.nodes()] == [(0, 0)] * 3
    assert simulator.service.status().waiting == {}

    for _ in range(3):
        simulator.advance_clock(simulator.config.retention + 1)
        simulator.run_monitor()
    simulator.run_until_stable()
    remaining_keys = read_all_keys(simulator.redis, simulator.prefix)
    assert [key for key in remaining_keys if not key.startswith(PERMANENT_KEYS)] == []
