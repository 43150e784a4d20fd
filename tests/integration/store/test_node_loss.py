"""The store's handling of unresponsive nodes, under an injected clock."""

from gridgate import Task
from gridgate.model.job import TaskType


def test_late_result_does_not_finish_a_job_whose_end_step_never_ran(simulator):
    job = simulator.submit_job(Task("x"), Task("end", type=TaskType.END_STEP), tolerated_failures=5)
    simulator.run_until_stable()
    node = simulator.nodes[0]
    simulator.suspend_heartbeats(node, simulator.config.node_timeout + simulator.config.give_up_after + 20)
    node.finish_assignment(1)
    assert simulator.service.show(job).subjobs == {"NORMAL": 1, "NOEXEC": 1}
    assert simulator.describe_state(job) == "Failed subjobs-failed"


def test_job_leaves_a_node_with_a_late_heartbeat_that_it_has_not_used(simulator):
    job = simulator.submit_job(Task("x"), template="Plain")
    simulator.run_stage("submit")
    simulator.run_pass()
    other_node = simulator.add_node(1)
    simulator.suspend_heartbeats(simulator.nodes[0], 11)
    simulator.run_pass()
    assert [assignment.job for assignment in other_node.sync().assignments] == [job]


def test_outage_of_the_monitor_does_not_count_towards_the_node_timeout(simulator):
    simulator.run_monitor()
    simulator.clock.now += 3600
    simulator.run_monitor()
    assert simulator.service.nodes()[0].state == "online"


def test_loss_and_recovery_are_logged_with_job_node_and_attempt(simulator):
    job = simulator.submit_job(Task("x"))
    simulator.run_until_stable()
    simulator.run_monitor()
    simulator.events.clear()
    simulator.suspend_heartbeats(simulator.nodes[0])
    simulator.service.recover(job)
    simulator.run_monitor()
    fields_by_type = {event.type: event.fields for event in simulator.events}
    assert list(fields_by_type) == ["node_state_changed", "subjobs_lost", "subjobs_cleared", "job_failed"]
    subjob_fields = {"job_id": job, "node": "n0", "ordinal": 0, "attempt": 1, "subjob_count": 1}
    assert fields_by_type["subjobs_lost"] == fields_by_type["subjobs_cleared"] == subjob_fields
    assert fields_by_type["node_state_changed"] == {"node": "n0", "state": "unreachable"}
