"""Filters that fail on some jobs or on all, in each kind of call."""

from collections import Counter

import pytest

from gridgate import Job, Task
from gridgate.control.batch_processing import build_commit
from gridgate.model.verdict import VerdictCode
from gridgate.model.views import Reason
from gridgate.policy.evaluation import FilterCall
from gridgate.store.commands.filters import ActivationVerdict, CommitAndLeaseBatch, FilterResult
from gridgate.store.schema.filters import QueueKind
from tests.integration.store.test_problems import describe_problem, find_problem

TIMEOUT = 15
ACTIONS_BY_QUEUE_KIND = {
    QueueKind.SUBMISSION: "submission",
    QueueKind.ACTIVATION: "activation",
    QueueKind.RELEASE: "release",
    QueueKind.REVERT_ACTIVATION: "revert",
}


class FailingFilter:
    """Plays the filter `f`. Its calls with `action` for the jobs in `job_ids` have the result `failure`."""

    def __init__(self, simulator, failure, action="activation"):
        self.simulator, self.failure, self.action = simulator, failure, action
        self.job_ids = set()
        self.failed_calls = []
        """The time and the job id of each."""

    def submit_failing_jobs(self, count, **task_fields):
        job_ids = [self.simulator.submit_job(Task("x", **task_fields)) for _ in range(count)]
        self.job_ids.update(job_ids)
        return job_ids

    def _call_filter(self, action, request):
        if action != self.action or request.job not in self.job_ids:
            verdict = ActivationVerdict(VerdictCode.START, "f", release_filters=["f"])
            return FilterResult([FilterCall("f", action, "done", 0)], verdict=verdict)
        self.failed_calls.append((self.simulator.clock.now, request.job))
        seconds = TIMEOUT if self.failure == "timeout" else 0
        if seconds:
            self.simulator.advance_clock(seconds)
            self.simulator.run_pass()
        return FilterResult(
            [FilterCall("f", action, self.failure, seconds)],
            refusal=Reason("filter-failed", "Failed.") if action == "submission" else None,
            verdict=ActivationVerdict(VerdictCode.RESERVE, "f", failure=self.failure),
        )

    def _run_batch(self, stage):
        """Evaluate one request, and return whether there was one."""
        _, lease_owner, batch, specs = self.simulator.lease_batch(stage)
        if not batch.requests:
            return False
        result = self._call_filter(ACTIONS_BY_QUEUE_KIND[batch.kind], batch.requests[0])
        commit = build_commit(batch, [result])
        if stage == "submit" and not result.refusal:
            batch.requests = batch.requests[:1]
            self.simulator.commit_batch(stage, lease_owner, batch, specs[:1])
            # Only the metrics of this commit take effect.
            commit.requests = []
        self.simulator.store.execute(CommitAndLeaseBatch(stage, lease_owner, commit))
        return True

    def run_for(self, seconds, *, step=1, until=lambda: False):
        """Run the stages, and return whether `until` became true within `seconds` of simulated time."""
        simulator = self.simulator
        deadline = simulator.clock.now + seconds
        while simulator.clock.now <= deadline:
            if until():
                return True
            if self._run_batch("submit") or simulator.run_pass() or self._run_batch("activate"):
                continue
            simulator.advance_clock(step)
        return False

    def starts_within(self, job_id, seconds):
        return self.run_for(seconds, until=lambda: self.simulator.service.show(job_id).state == "Running")


def finish_all_subjobs(simulator):
    (node,) = simulator.nodes
    node.sync()
    for serial in list(node.assignments):
        node.finish_assignment(serial)


@pytest.mark.parametrize("failing_count", [3, 30])
def test_jobs_that_crash_a_filter_do_not_delay_the_others(simulator, failing_count):
    site_filter = FailingFilter(simulator, "crash")
    start_time = simulator.clock.now
    failing_ids = site_filter.submit_failing_jobs(failing_count)
    other_id = simulator.submit_job(Task("x"))
    assert site_filter.starts_within(other_id, 0)
    assert describe_problem(simulator, "filter-fails-on-jobs") == ("f", start_time, failing_count, failing_ids[:10])
    simulator.check_invariants(failing_ids)

    for job_id in failing_ids:
        simulator.service.cancel(job_id)
    assert not any(code.startswith("filter") for code in simulator.service.status().problem_codes)


@pytest.mark.parametrize(("failing_count", "max_timeouts"), [(3, 1), (40, 3)])
def test_job_behind_jobs_that_hang_a_filter_does_not_wait_for_a_timeout_for_each(
    simulator, failing_count, max_timeouts
):
    site_filter = FailingFilter(simulator, "timeout")
    failing_ids = site_filter.submit_failing_jobs(failing_count)
    assert site_filter.starts_within(simulator.submit_job(Task("x")), 100)
    assert len(site_filter.failed_calls) <= max_timeouts
    simulator.check_invariants(failing_ids)


def test_job_between_jobs_that_hang_a_filter_starts(simulator):
    site_filter = FailingFilter(simulator, "timeout")
    site_filter.submit_failing_jobs(3)
    other_id = simulator.submit_job(Task("x"))
    site_filter.submit_failing_jobs(3)
    assert site_filter.starts_within(other_id, 300)
    assert set(Counter(job_id for _, job_id in site_filter.failed_calls).values()) == {1}


@pytest.mark.parametrize("failure", ["crash", "timeout"])
def test_new_job_does_not_wait_for_the_backoff_of_failing_jobs(simulator, failure):
    site_filter = FailingFilter(simulator, failure)
    site_filter.submit_failing_jobs(3)
    site_filter.run_for(900, step=30)
    assert site_filter.starts_within(simulator.submit_job(Task("x")), TIMEOUT + 10)


@pytest.mark.parametrize("failure", ["crash", "timeout"])
def test_failing_job_does_not_reserve_the_whole_cluster_indefinitely(simulator, failure):
    site_filter = FailingFilter(simulator, failure)
    (failing_id,) = site_filter.submit_failing_jobs(1, min_units=4)
    site_filter.run_for(0)
    assert simulator.service.show(failing_id).reserved_cores == 4
    assert site_filter.starts_within(simulator.submit_job(Task("x", min_units=4)), 60)


@pytest.mark.parametrize("failure", ["crash", "timeout", "not-found"])
def test_filter_that_fails_on_all_jobs_is_called_less_and_less_often_until_it_recovers(simulator, failure):
    site_filter = FailingFilter(simulator, failure)
    start_time = simulator.clock.now
    job_ids = site_filter.submit_failing_jobs(4)
    site_filter.run_for(1200, step=20)
    calls_by_period = Counter((time - start_time) // 400 for time, _ in site_filter.failed_calls)
    assert calls_by_period[0] > calls_by_period[2] > 0
    assert describe_problem(simulator, "filter-unresponsive")[2:] == (4, job_ids)
    assert simulator.service.nodes()[0].reserved <= 2

    site_filter.job_ids.clear()
    assert site_filter.run_for(330, step=10, until=lambda: simulator.service.status().jobs["Running"] == 4)
    assert not any(code.startswith("filter") for code in simulator.service.status().problem_codes)


def test_retries_of_jobs_that_hang_a_filter_take_a_bounded_share_of_its_time(simulator):
    site_filter = FailingFilter(simulator, "timeout")
    site_filter.submit_failing_jobs(12)
    site_filter.run_for(1500, step=30)
    site_filter.failed_calls.clear()
    site_filter.run_for(1500, step=30)
    assert 0 < len(site_filter.failed_calls) * TIMEOUT < 1500 / 3


def test_reload_ends_the_backoff(simulator):
    site_filter = FailingFilter(simulator, "crash")
    (job_id,) = site_filter.submit_failing_jobs(1)
    site_filter.run_for(400, step=100)
    site_filter.job_ids.clear()
    simulator.configure()
    assert not find_problem(simulator, "filter-unresponsive")
    assert site_filter.starts_within(job_id, 1)


def test_failing_submission_filter_is_a_problem_until_it_responds(simulator):
    site_filter = FailingFilter(simulator, "crash", "submission")
    start_time = simulator.clock.now
    job_ids = site_filter.submit_failing_jobs(2)
    site_filter.run_for(0)
    assert describe_problem(simulator, "submission-filter-failing") == ("f", start_time, 2, job_ids)
    assert site_filter.starts_within(simulator.submit_job(Task("x")), 0)
    assert not find_problem(simulator, "submission-filter-failing")


def test_job_behind_jobs_that_hang_a_submission_filter_waits_for_two_timeouts(simulator):
    site_filter = FailingFilter(simulator, "timeout", "submission")
    site_filter.submit_failing_jobs(10)
    other_id = simulator.submit_job(Task("x"))
    assert site_filter.run_for(200, until=lambda: simulator.service.show(other_id).state != "Submitted")
    assert len(site_filter.failed_calls) == 2


@pytest.fixture
def failing_release(simulator):
    """A filter that has crashed in the release calls of jobs 1 and 2."""
    site_filter = FailingFilter(simulator, "crash", "release")
    site_filter.submit_failing_jobs(2)
    site_filter.run_for(0)
    finish_all_subjobs(simulator)
    site_filter.run_for(0)
    return site_filter


def test_failed_release_is_a_problem_until_a_retry_succeeds(simulator, failing_release):
    assert describe_problem(simulator, "filter-cleanup-failing")[2:] == (2, [1, 2])
    failing_release.job_ids.remove(1)
    failing_release.run_for(10, step=5)
    assert describe_problem(simulator, "filter-cleanup-failing")[2:] == (1, [2])
    failing_release.job_ids.clear()
    failing_release.run_for(40, step=20)
    assert not find_problem(simulator, "filter-cleanup-failing")


def test_abandoned_release_is_a_problem_until_a_reload(simulator, failing_release):
    failing_release.run_for(32 * 300, step=300)
    assert Counter(job_id for _, job_id in failing_release.failed_calls) == {1: 31, 2: 31}
    assert not find_problem(simulator, "filter-cleanup-failing")
    assert describe_problem(simulator, "filter-cleanup-abandoned")[2:] == (2, [1, 2])
    simulator.configure()
    assert not find_problem(simulator, "filter-cleanup-abandoned")


def test_many_pending_jobs_are_deferred_in_several_calls(make_simulator):
    simulator = make_simulator("f")
    simulator.add_node(300)
    site_filter = FailingFilter(simulator, "not-found")
    site_filter.job_ids = {job.id for job in simulator.service.submit([Job(tasks=[Task("x")])] * 300, [None] * 300)}
    simulator.run_stage("submit")
    while simulator.run_pass():
        pass
    site_filter.run_for(0, until=lambda: site_filter.failed_calls)
    assert find_problem(simulator, "filter-unresponsive").job_count < 300
    simulator.advance_clock(0)
    assert find_problem(simulator, "filter-unresponsive").job_count == 300
    assert simulator.service.nodes()[0].reserved == 150
    simulator.check_invariants([])
