"""The contract suite: each test that uses `create_client` runs on both transports."""

import pytest

from tests.contract.helpers import build_queued_job, connect_client
from tests.harness import Cluster
from tests.integration.web.server import WebServer


@pytest.fixture(scope="session")
def server():
    settings = {
        "filters": {"activation": ["licenses"]},
        "filter": {"licenses": {"python": "licenses", "options": {"tokens": {"solver": 1}}}},
        "node": {"shared_account": True},
    }
    with Cluster(settings) as cluster:
        yield WebServer(cluster)


@pytest.fixture(params=["direct", "http"])
def transport(request):
    return request.param


@pytest.fixture
def create_client(server, transport):
    return lambda user, admin=False: connect_client(server, transport, user, admin)


@pytest.fixture
def client(create_client):
    return create_client("user1")


@pytest.fixture
def admin(create_client):
    return create_client("admin1", admin=True)


@pytest.fixture
def queued_job(client):
    job = client.submit(build_queued_job())
    assert job.admitted().state == "Queued"
    return job
