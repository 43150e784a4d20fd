"""Real clusters for tests, the chaos driver and benchmarks.

Fixtures (see tests/conftest.py):
    shared_cluster   session-scoped, with 4 cores and no filters. Tests must restore any state they change
    cluster          the same, but function-scoped. pytest-celery's `celery_setup` controls the same processes
    make_cluster     a factory for started, function-scoped clusters. It takes the arguments of `Cluster`
    marks            a file to which commands append marker lines, as a record of what ran
    redis_url        the URL of a session-scoped Redis server with no workers

    def test_adoption(make_cluster, marks):
        cluster = make_cluster({"monitoring": {"node_timeout": 3}}, nodes={"a": 2, "b": 1}, controls=2)
        job = cluster.submit(marks.wrap_command(marks.build_wait_command("go")))
        marks.wait_for("start")
        cluster.nodes["a"].restart()  # also kill(), stop(), pause(), resume(), start(), pid, read_logs()
        marks.open_gate("go")
        assert job.wait(30).state == "Finished"
        assert marks.read_lines() == ["start", "end"]
        assert cluster.run_json("show", job.id)["cores"] == 0

Outside pytest, or for a module's own fixture: `with Cluster(...) as cluster:`.
"""

from tests.harness.cluster import Cluster
from tests.harness.home import Home
from tests.harness.marks import Marks
from tests.harness.process import Role
from tests.harness.waiting import wait_until

__all__ = ["Cluster", "Home", "Marks", "Role", "wait_until"]
