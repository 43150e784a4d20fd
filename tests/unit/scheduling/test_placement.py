import pytest
from msgspec.structs import replace

from gridgate.model.job import GroupOperator, Unit
from gridgate.scheduling.snapshot import Node
from tests.unit.scheduling.simulated_cluster import SimulatedCluster, count_units, create_nodes, get_units_by_node

MIXED_NODES = [
    Node("a", 2, memory=1000, groups=("x",), admins_only=True),
    Node("b", 8, sockets=2, memory=2000, groups=("x", "y")),
    Node("c", 4, gpus=2, memory=8000, groups=("y",)),
    Node("d", 16, state="draining"),
    Node("e", 16, state="unreachable"),
]


@pytest.mark.parametrize(
    ("min_units", "requested_units", "request_fields", "expected"),
    [
        (1, 99, {}, {"a": 2, "b": 8, "c": 4}),
        (3, 99, {"allocation_step": 3}, {"b": 6, "c": 3}),
        (2, 5, {"allocation_step": 2}, {"a": 2, "b": 2}),
        (1, 99, {"single_node": True}, {"b": 8}),
        (1, 99, {"groups": ("x", "y")}, {"b": 8}),
        (1, 99, {"groups": ("x", "y"), "operator": GroupOperator.UNION}, {"a": 2, "b": 8, "c": 4}),
        (1, 99, {"groups": ("x", "y"), "operator": GroupOperator.UNIFORM}, {"a": 2, "b": 8}),
        (11, 99, {"groups": ("x", "y"), "operator": GroupOperator.UNIFORM}, {"b": 8, "c": 4}),
        (1, 99, {"requested_nodes": ("a", "c"), "groups": ("y",)}, {"c": 4}),
        (2, 2, {"required_nodes": ("b", "c")}, {"b": 1, "c": 1}),
        (1, 99, {"min_cores_per_node": 3, "max_cores_per_node": 4}, {"c": 4}),
        (1, 99, {"min_node_memory": 1500, "max_node_memory": 3000}, {"b": 8}),
        (1, 99, {"memory_per_unit": 1500}, {"b": 1, "c": 4}),
        (1, 1, {"order_by": ("Memory",)}, {"c": 1}),
        (1, 1, {"order_by": ("Cores",)}, {"b": 1}),
        (3, 3, {"order_by": ("-Cores",)}, {"a": 2, "c": 1}),
        (1, 99, {"from_admin": False}, {"b": 8, "c": 4}),
        (1, 99, {"unit": Unit.SOCKET}, {"a": 1, "b": 2, "c": 1}),
        (1, 99, {"unit": Unit.GPU}, {"c": 2}),
        (10, 10, {"allocation_step": 10}, {}),
    ],
)
def test_placement_satisfies_the_request(min_units, requested_units, request_fields, expected):
    cluster = SimulatedCluster(MIXED_NODES)
    job = cluster.submit_job(min_units, requested_units, **request_fields)
    cluster.run_until_stable()
    assert get_units_by_node(job) == expected


@pytest.mark.parametrize(
    ("request_fields", "cost"),
    [
        ({"unit": Unit.SOCKET}, (4, 0, 0)),
        ({"unit": Unit.NODE}, (8, 0, 0)),
        ({"unit": Unit.GPU, "memory_per_unit": 100}, (1, 1, 100)),
        ({"exclusive": True}, (8, 0, 0)),
        ({"required_nodes": ("a",)}, (8, 0, 0)),
    ],
)
def test_allocation_size_depends_on_unit_and_exclusivity(request_fields, cost):
    [allocation] = (
        SimulatedCluster(create_nodes(8, sockets=2, gpus=2, memory=1000)).start_job(**request_fields).allocations
    )
    assert (allocation.cores, allocation.gpus, allocation.memory) == cost


def test_exclusive_job_takes_an_empty_node_and_grows_without_more_cores():
    cluster = SimulatedCluster(create_nodes(4, 4, 4))
    cluster.start_job()
    job = cluster.start_job(exclusive=True)
    job.requested_units = 3
    [grant] = cluster.run_until_stable()
    assert [(allocation.node, allocation.units, allocation.cores) for allocation in grant.allocations] == [("b", 2, 0)]


def test_a_task_spans_only_if_no_node_is_large_enough():
    cluster = SimulatedCluster(create_nodes(4, 4, 4))
    job = cluster.submit_job(5, 99, allocation_step=5, may_span=True)
    assert cluster.run_until_stable()[0].spans_nodes
    assert count_units(job) == 10

    cluster = SimulatedCluster(create_nodes(8, 4, 4))
    cluster.start_job(8)
    cluster.submit_job(5, allocation_step=5, may_span=True)
    assert not cluster.run_until_stable()


def test_a_single_node_job_grows_only_on_its_node():
    cluster = SimulatedCluster(create_nodes(2, 8))
    job = cluster.start_job(single_node=True)
    job.requested_units = 8
    cluster.run_until_stable()
    assert get_units_by_node(job) == {"a": 2}


def test_growth_avoids_excluded_nodes():
    cluster = SimulatedCluster(create_nodes(1, 1, 1))
    job = cluster.start_job()
    job.requested_units, job.excluded_nodes = 3, ("b",)
    cluster.run_until_stable()
    assert get_units_by_node(job) == {"a": 1, "c": 1}


def test_job_on_unreachable_node_regains_its_minimum_atomically():
    cluster = SimulatedCluster(create_nodes(2, 2))
    job, other = cluster.start_job(2), cluster.start_job()
    cluster.nodes[0] = replace(cluster.nodes[0], state="unreachable")
    cluster.submit_job()
    assert not cluster.run_until_stable()
    cluster.finish_job(other)
    cluster.run_until_stable()
    assert get_units_by_node(job) == {"a": 2, "b": 2}
