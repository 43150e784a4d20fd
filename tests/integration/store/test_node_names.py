"""Two hosts that register with one node name."""

import pytest
from msgspec.structs import replace

from gridgate import Task
from gridgate.errors import Conflict
from gridgate.store.commands.nodes import RegisterNode

OTHER_HOST = {"spool_id": "other", "boot_id": "other"}
DISK_IMAGE_COPY = {"boot_id": "other"}


def register_second_host(simulator, identity):
    """Return whether the host gets the name of the first node."""
    registration = replace(simulator.nodes[0].registration, worker_id="second", **identity)
    return not simulator.store.execute(RegisterNode(registration, 0)).name_in_use


@pytest.fixture
def running_job_id(simulator):
    job_id = simulator.submit_job(Task("x"))
    simulator.run_until_stable()
    return job_id


@pytest.mark.parametrize("identity", [OTHER_HOST, DISK_IMAGE_COPY])
def test_known_duplicate_gets_the_name_of_a_busy_node_only_after_recover(simulator, running_job_id, identity):
    assert not register_second_host(simulator, identity)
    simulator.advance_clock(1)
    with pytest.raises(Conflict, match="Another host is running as node n0"):
        register_second_host(simulator, identity)
    for seconds in (5, 10, 300):
        simulator.suspend_heartbeats(simulator.nodes[0], seconds)
        assert not register_second_host(simulator, identity)
    simulator.service.recover(running_job_id)
    assert register_second_host(simulator, identity)
    simulator.check_invariants([running_job_id])


def test_busy_node_takes_its_name_back_after_a_partition(simulator, running_job_id):
    node = simulator.nodes[0]
    simulator.suspend_heartbeats(node, 14)
    assert not register_second_host(simulator, OTHER_HOST)
    simulator.suspend_heartbeats(node)
    assert register_second_host(simulator, OTHER_HOST)

    node.finish_assignment(1)
    assert simulator.describe_state(running_job_id) == "Finished"
    with pytest.raises(Conflict):
        register_second_host(simulator, OTHER_HOST)
    simulator.check_invariants([running_job_id])


def test_idle_node_is_replaced_once_its_heartbeats_stop(simulator):
    assert not register_second_host(simulator, OTHER_HOST)
    simulator.clock.now += 4
    assert register_second_host(simulator, OTHER_HOST)


@pytest.mark.usefixtures("running_job_id")
def test_rebooted_node_keeps_its_name(simulator):
    simulator.clock.now += 4
    assert register_second_host(simulator, {"boot_id": "next"})
