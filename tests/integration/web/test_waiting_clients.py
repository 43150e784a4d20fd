"""Many clients that wait for jobs, on a web server with the usual descriptor limit."""

import http.client
import json
from contextlib import ExitStack, closing

import psutil
import pytest
import redis

from tests.harness import wait_until
from tests.integration.web.server import WebServer

WAITER_COUNT = 500


@pytest.fixture
def send_request(make_cluster):
    """Return a function that sends a request on a new connection, and returns that without reading the response."""
    server = WebServer(make_cluster(), prefix=["prlimit", "--nofile=1024:1024"])
    with ExitStack() as stack:

        def send(method, path, body=None):
            connection = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)))
            headers = {"Authorization": f"Bearer {server.local_token}"}
            connection.request(method, path, body and json.dumps(body), headers)
            return connection

        send.server = server
        yield send


def read_json(connection):
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return json.load(response)


def test_waiting_clients_share_one_subscription_and_leave_the_server_responsive(send_request, marks):
    server = send_request.server
    client = redis.Redis.from_url(server.cluster.url)
    job = server.cluster.submit(marks.build_wait_command())

    def count_subscribers():
        return sum(count for _, count in client.pubsub_numsub(*client.pubsub_channels(f"*job*:{job.id}")))

    waiters = [send_request("POST", "/api/watches", {"ids": [job.id], "timeout": 5}) for _ in range(WAITER_COUNT)]
    assert read_json(send_request("GET", "/api/jobs"))[0]["id"] == job.id
    wait_until(lambda: count_subscribers() == 1)
    assert psutil.Process(server.process.pid).num_fds() < WAITER_COUNT + 100

    # The subscription is restored after its connection breaks.
    client.client_kill_filter(_type="pubsub")
    late_waiter = send_request("POST", "/api/watches", {"ids": [job.id], "timeout": 5})
    wait_until(lambda: count_subscribers() == 1)
    marks.open_gate()
    assert {read_json(waiter)[0]["id"] for waiter in [*waiters, late_waiter]} == {job.id}
    wait_until(lambda: count_subscribers() == 0)
