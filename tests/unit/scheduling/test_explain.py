import pytest

from gridgate.model.job import GroupOperator, Unit
from gridgate.scheduling.explain import explain_waits
from gridgate.scheduling.snapshot import Node
from tests.unit.scheduling.simulated_cluster import SimulatedCluster, create_nodes


def get_codes(causes):
    return [cause.code for cause in causes]


@pytest.mark.parametrize(
    ("nodes", "text"), [([], "no node has joined"), (create_nodes(4, state="draining"), "is draining")]
)
def test_cause_is_no_nodes_without_an_online_node(nodes, text):
    cluster = SimulatedCluster(nodes)
    [cause] = cluster.explain_wait(cluster.submit_job())
    assert cause.code == "no-nodes"
    assert text in cause.text


@pytest.mark.parametrize(
    ("min_units", "request_fields", "text"),
    [
        (9, {}, "needs 9 cores, and the online nodes that it may use have capacity for 8"),
        (5, {"allocation_step": 5}, "needs 5 cores on one node, and the largest that it may use has 4"),
        (1, {"unit": Unit.GPU}, "no node has a GPU"),
        (1, {"groups": ("x", "y")}, "no node is in group x and y"),
        (1, {"groups": ("x",), "min_cores_per_node": 8}, "no node that is in group x has at least 8 cores"),
        (1, {"requested_nodes": ("c",)}, "no node that is named c is online"),
        (1, {"required_nodes": ("c",)}, "requires node c"),
        (1, {"required_nodes": ("z",)}, "requires node z, which is not in the cluster"),
        (5, {"groups": ("x", "y"), "operator": GroupOperator.UNIFORM}, "within one group"),
    ],
)
def test_infeasible_job_reports_the_failed_constraint(min_units, request_fields, text):
    cluster = SimulatedCluster(
        [Node("a", 4, groups=("x",)), Node("b", 4, groups=("y",)), Node("c", 4, state="draining")]
    )
    [cause] = cluster.explain_wait(cluster.submit_job(min_units, **request_fields))
    assert cause.code == "no-node-fits"
    assert text in cause.text


def test_causes_report_expected_start_and_backfill_window():
    cluster = SimulatedCluster(create_nodes(4))
    running = cluster.start_job(3, runtime=100)
    large_job, small = cluster.submit_job(4), cluster.submit_job()
    [cause] = cluster.explain_wait(large_job)
    assert (cause.code, cause.asked, cause.free, cause.job) == ("resources", 4, 1, running.id)
    assert cause.expected_start == cluster.now + 100
    [cause] = cluster.explain_wait(small)
    assert (cause.code, cause.job) == ("behind", large_job.id)
    assert "100 s or less" in cause.text


def test_blocked_and_reserved_causes_identify_the_other_job():
    cluster = SimulatedCluster(create_nodes(4))
    reserved = cluster.start_job(4)
    reserved.allocation_state = "reserved"
    job = cluster.submit_job()
    assert [(cause.code, cause.job) for cause in cluster.explain_wait(job)] == [
        ("reserved", reserved.id),
        ("resources", None),
    ]
    cluster.set_blocker(blocker := cluster.submit_job())
    assert (cluster.explain_wait(job)[0].code, cluster.explain_wait(job)[0].job) == ("blocked", blocker.id)


def test_job_missing_from_the_snapshot_is_explained():
    cluster = SimulatedCluster(create_nodes(1))
    first = cluster.submit_job()
    snapshot = cluster.create_snapshot()
    assert list(map(get_codes, explain_waits(snapshot, [first, cluster.submit_job()]))) == [["next-pass"], ["behind"]]


def test_running_job_has_causes_only_if_underallocated():
    cluster = SimulatedCluster(create_nodes(2))
    assert cluster.explain_wait(cluster.start_job()) == []
    [cause] = cluster.explain_wait(cluster.start_job(1, 5))
    assert (cause.code, cause.asked, cause.free) == ("resources", 4, 0)


def test_cause_identifies_the_preempted_job():
    cluster = SimulatedCluster(create_nodes(2))
    sweep = cluster.start_job(1, 9, can_shrink=True)
    [cause] = cluster.explain_wait(cluster.submit_job(priority=3000))
    assert f"job {sweep.id} is preempted" in cause.text
