from tests.contract.helpers import connect_client
from tests.harness import wait_until
from tests.integration.web.server import WebServer


def test_each_problem_has_a_code(make_cluster):
    server = WebServer(make_cluster(nodes={}, controls=0, beat=False))
    for transport in ("direct", "http"):
        status = connect_client(server, transport, "user1").service.status()
        assert status.problem_codes == ["no-control-worker", "no-nodes"]
        assert len(status.problems) == 2


def test_an_unreachable_node_is_a_problem_unless_it_is_drained(make_cluster):
    cluster = make_cluster({"monitoring": {"node_timeout": 3}})
    service = cluster.service
    cluster.node.kill()
    wait_until(lambda: service.status().problem_codes == ["node-unreachable"])
    assert service.drain("node1").reason_code == "node-drained"
    wait_until(lambda: service.status().problem_codes == [])
