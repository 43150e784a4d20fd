"""Large jobs cost Redis many small calls, never one large one. benchmarks/extreme_jobs.py measures the time."""

import pytest

from gridgate import Job, Task
from gridgate.model.job import TaskType
from gridgate.model.states import SubjobState
from gridgate.store.commands.cluster import ReevaluateJobs
from gridgate.store.job_reads import read_record

MAX_COMMANDS_PER_CALL = 12_000
MAX_TASK_READS_PER_CALL = 1000


class CallMeter:
    """Counts the Redis commands that each call of the simulator's store executes."""

    def __init__(self, simulator):
        self.max_command_count = self.max_read_count = self.total_command_count = 0
        self._redis, send = simulator.redis, simulator.store.send

        def send_and_count(*arguments):
            commands_before, reads_before = self._read_counters()
            reply = send(*arguments)
            commands_after, reads_after = self._read_counters()
            self.total_command_count += commands_after - commands_before
            self.max_command_count = max(self.max_command_count, commands_after - commands_before)
            self.max_read_count = max(self.max_read_count, reads_after - reads_before)
            return reply

        simulator.store.send = send_and_count

    def _read_counters(self):
        calls = {name: entry["calls"] for name, entry in self._redis.info("commandstats").items()}
        return sum(calls.values()), calls.get("cmdstat_hget", 0)


def submit_many(simulator, jobs):
    return [receipt.id for receipt in simulator.service.submit(jobs, [None] * len(jobs))]


def run_to_completion(simulator, states=None):
    node = simulator.nodes[0]
    while True:
        simulator.run_until_stable()
        simulator.advance_clock(0)
        simulator.run_until_stable()
        if not node.assignments:
            return
        while node.assignments:
            node.finish_assignment(next(iter(node.assignments)), states)


def measure_fan_in(make_simulator, parent_count):
    simulator = make_simulator()
    simulator.add_node(16)
    parent_ids = submit_many(simulator, [Job(tasks=[Task("x")])] * parent_count)
    child_ids = submit_many(simulator, [Job(tasks=[Task("x")], after=parent_ids)] * 20)
    meter = CallMeter(simulator)
    run_to_completion(simulator)
    children = [simulator.service.show(job_id) for job_id in child_ids]
    assert {child.state for child in children} == {"Finished"}
    simulator.check_invariants([])
    return meter.total_command_count


def test_fan_in_costs_a_constant_number_of_commands_per_dependency(make_simulator):
    assert measure_fan_in(make_simulator, 200) < 2.2 * measure_fan_in(make_simulator, 100)


def test_admission_of_jobs_with_many_parents_is_split_into_calls(simulator):
    parent_ids = submit_many(simulator, [Job(tasks=[Task("x")])] * 10_000)
    simulator.service.cancel_many(parent_ids)
    child_ids = submit_many(simulator, [Job(tasks=[Task("x")], after=parent_ids)] * 3)
    meter = CallMeter(simulator)
    simulator.run_stage("submit")
    assert meter.max_command_count < MAX_COMMANDS_PER_CALL
    assert {simulator.describe_state(job_id) for job_id in child_ids} == {"Queued parent-failed"}


def test_reason_names_the_parents_that_are_still_unfinished(simulator):
    parent_ids = submit_many(simulator, [Job(tasks=[Task("x", min_units=4)])] * 13)
    child_id = simulator.submit_job(Task("x"), after=parent_ids)
    simulator.run_until_stable()
    simulator.nodes[0].finish_assignment(1)
    expected_text = "Waits for job 2, 3, 4, 5, 6, 7, 8, 9, 10, 11 and 2 more to finish."
    assert simulator.service.show(child_id).reason.text == expected_text
    simulator.service.cancel(5)
    assert simulator.service.why(child_id)[0].job == 5


def test_children_of_one_parent_are_queued_over_several_calls(simulator):
    parent_id = simulator.submit_job(Task("x"))
    child_ids = submit_many(simulator, [Job(tasks=[Task("x", min_units=9)], after=[parent_id])] * 1000)
    simulator.run_until_stable()
    meter = CallMeter(simulator)
    simulator.nodes[0].finish_assignment(1)
    simulator.advance_clock(0)
    assert meter.max_read_count < len(child_ids) / 2
    assert simulator.service.status().waiting == {"resources": 1000}


@pytest.mark.parametrize("parent_state", ["Finished", "Canceled"])
def test_rerun_of_a_canceled_child_depends_on_how_its_expired_parent_ended(simulator, parent_state):
    parent_id = simulator.submit_job(Task("x", min_units=1 if parent_state == "Finished" else 9))
    child_id = simulator.submit_job(Task("x", min_units=9), after=[parent_id])
    simulator.run_until_stable()
    simulator.nodes[0].finish_assignment(1) if parent_state == "Finished" else simulator.service.cancel(parent_id)
    simulator.advance_clock(simulator.config.retention)
    simulator.service.cancel(child_id)
    simulator.advance_clock(1)
    simulator.run_monitor()
    simulator.advance_clock(0)
    simulator.service.check_rerun(child_id, "waiter")
    expected_state = "Queued no-node-fits" if parent_state == "Finished" else "Failed parent-missing"
    assert simulator.describe_state(child_id) == expected_state


TASK_COUNT = 2400
TASK_GRAPHS = {
    "independent": [Task("x")] * TASK_COUNT,
    "fan-out": [Task("x", name="a")] + [Task("x", depends_on=["a"])] * (TASK_COUNT - 1),
    "chain": [Task("x", name=f"t{n}", depends_on=[f"t{n - 1}"] if n else []) for n in range(TASK_COUNT)],
    "root-last": [Task("x", depends_on=["a"])] * (TASK_COUNT - 1) + [Task("x", name="a")],
    "steps": [Task("x", type=TaskType.END_STEP), Task("x", name="a")]
    + [Task("x", depends_on=["a"])] * (TASK_COUNT - 2),
}


@pytest.mark.parametrize("graph", TASK_GRAPHS)
def test_failure_propagates_through_a_large_task_graph_in_bounded_calls(simulator, graph):
    job_id = simulator.submit_job(*TASK_GRAPHS[graph], fail_on_task_failure=graph == "independent")
    meter = CallMeter(simulator)
    run_to_completion(simulator, [SubjobState.ERROR])
    assert meter.max_read_count < MAX_TASK_READS_PER_CALL
    job = simulator.service.show(job_id)
    assert job.state == "Failed" and job.subjobs.keys() == {"ERROR", "NOEXEC"}
    assert job.subjobs["ERROR"] == (4 if graph == "independent" else 1)
    simulator.check_invariants([job_id])
    assert simulator.service.check_rerun(job_id, "waiter").subjobs == TASK_COUNT
    simulator.check_invariants([job_id])


def test_every_task_of_a_large_fan_out_runs_once_after_its_parent(make_simulator):
    simulator, ordinals = make_simulator(), []
    simulator.on_assignment = lambda assignment: ordinals.append(assignment.first_ordinal)
    simulator.add_node(64)
    job_id = simulator.submit_job(*TASK_GRAPHS["root-last"][-1200:])
    run_to_completion(simulator)
    assert (ordinals[0], sorted(ordinals)) == (1199, list(range(1200)))
    assert simulator.describe_state(job_id) == "Finished"


def test_cancel_ends_a_job_whose_tasks_are_still_being_updated(simulator):
    job_id = simulator.submit_job(*TASK_GRAPHS["root-last"], template="Plain")
    simulator.run_stage("submit")
    simulator.run_pass()
    assert read_record(simulator.store, job_id).propagation_pending
    simulator.service.cancel(job_id)
    assert not simulator.store.execute(ReevaluateJobs()).more
    assert simulator.describe_state(job_id) == "Canceled canceled"
    simulator.check_invariants([job_id])


def test_rerun_of_scattered_subjobs_is_staged_in_several_calls(simulator):
    job_id = simulator.submit_job(Task("x", sweep=range(24_000)))
    run_to_completion(simulator, [SubjobState.ERROR, SubjobState.NORMAL] * 100)
    failure_count = simulator.service.show(job_id).subjobs["ERROR"]
    assert simulator.service.check_rerun(job_id, "waiter").subjobs == failure_count > 11_000
    assert len(simulator.service.subjobs(job_id, "READY", limit=24_000)) == failure_count
    assert simulator.redis.ttl(f"{simulator.prefix}:job:{job_id}:retry-ranges") == -1


@pytest.mark.parametrize("obstacle", ["no-node", "busy-node"])
def test_many_requests_that_cannot_run_do_not_hide_one_that_can(simulator, obstacle):
    if obstacle == "busy-node":
        simulator.add_node(1)
        simulator.submit_job(Task("x"), requested_nodes=["n1"])
    submit_many(
        simulator, [Job(tasks=[Task("x")], requested_nodes=["n1"], max_node_memory=2000 + n) for n in range(1100)]
    )
    job_id = simulator.submit_job(Task("x"))
    simulator.run_until_stable()
    assert simulator.describe_state(job_id) == "Running"


def test_job_in_a_later_page_of_requests_keeps_its_position(simulator):
    first_id = simulator.submit_job(Task("x", min_units=3))
    submit_many(simulator, [Job(tasks=[Task("x")], node_groups=[f"absent{n}"]) for n in range(600)])
    second_id = simulator.submit_job(Task("x", min_units=3), max_node_memory=2000)
    third_id = simulator.submit_job(Task("x", min_units=3))
    simulator.add_node(4)
    simulator.run_until_stable()
    states = [simulator.service.show(job_id).state for job_id in (first_id, second_id, third_id)]
    assert states == ["Running", "Running", "Queued"]


def test_counter_beyond_14_digits_does_not_break_status(simulator):
    simulator.redis.hset(f"{simulator.prefix}:meta", mapping={"wait_ms": 10**15, "start_count": 10**6})
    assert simulator.service.status().starts == 10**6


def test_large_spec_is_stored_in_parts_that_expire_with_their_use(simulator):
    def read_part_ttls():
        return sorted(map(simulator.redis.ttl, simulator.redis.scan_iter(f"{simulator.prefix}:staged:*", 10_000)))

    items = [f"{number:0100}" for number in range(50_000)]
    job_id = simulator.submit_job(Task("x {}", each=items, min_units=9))
    assert read_part_ttls() == [-1]
    simulator.run_until_stable()
    assert simulator.service.description(job_id).tasks[0].each == items
    assert simulator.redis.hstrlen(f"{simulator.prefix}:job:{job_id}", "spec") < 100
    assert [ttl > 0 for ttl in read_part_ttls()] == [False, True]
    simulator.service.cancel(job_id)
    simulator.advance_clock(simulator.config.retention + 1)
    simulator.run_monitor()
    assert [ttl > 0 for ttl in read_part_ttls()] == [True, True]


def test_node_with_many_slots_gets_its_jobs_over_several_syncs(make_simulator):
    simulator = make_simulator()
    node = simulator.add_node(450)
    submit_many(simulator, [Job(tasks=[Task("x")])] * 450)
    simulator.run_stage("submit")
    while simulator.run_pass():
        pass
    assert [len(node.sync().assignments) for _ in range(4)] == [200, 200, 50, 0]
