import httpx
import pytest

from gridgate import Client
from tests.harness import Cluster
from tests.integration.web.server import WebServer


@pytest.fixture(scope="session")
def server():
    settings = {
        "filters": {"activation": ["licenses"]},
        "filter": {"licenses": {"python": "licenses", "options": {"tokens": {"solver": 1}}}},
    }
    with Cluster(settings | {"node": {"shared_account": True}}) as cluster:
        yield WebServer(cluster)


@pytest.fixture
def create_client(server):
    return lambda user, admin=False: Client(server.url, token=server.create_token(user, admin))


@pytest.fixture
def api(server):
    with httpx.Client(
        base_url=server.url, headers={"Authorization": f"Bearer {server.local_token}"}, trust_env=False, timeout=30
    ) as client:
        yield client
