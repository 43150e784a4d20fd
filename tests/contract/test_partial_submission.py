"""An error in the middle of `submit_many` carries the handles of the jobs that were stored."""

import os

import pytest
import redis

from gridgate import Job, Task
from gridgate.client.http import HttpService
from gridgate.errors import InvalidInput, KeyConflict, Unavailable
from gridgate.store.connection import Store
from tests.contract.helpers import connect_client
from tests.harness import Cluster
from tests.integration.web.server import WebServer

SMALL_JOB = Job(tasks=[Task("true")])
LARGE_JOB = Job(tasks=[Task("true" + " " * 100_000)])


@pytest.fixture(scope="module")
def server():
    """A cluster without workers, in which jobs stay Submitted."""
    with Cluster(nodes={}, controls=0, beat=False) as cluster:
        yield WebServer(cluster)


@pytest.fixture
def client(server, transport):
    return connect_client(server, transport, f"user-{os.urandom(4).hex()}")


def list_stored_ids(client):
    jobs = client.service.list_jobs(owner=client.service.whoami().name, limit=10_000)
    return [job.id for job in reversed(jobs)]


@pytest.mark.parametrize(("job", "job_count"), [(SMALL_JOB, 1001), (LARGE_JOB, 60)], ids=["by count", "by size"])
def test_a_key_conflict_in_a_later_batch_carries_the_stored_handles(client, job, job_count):
    earlier = client.submit(Job(tasks=[Task("false")]), key="taken")
    with pytest.raises(KeyConflict) as error:
        client.submit_many([job] * job_count, [None] * (job_count - 1) + ["taken"])
    handles = error.value.handles
    assert 0 < len(handles) < job_count
    assert [earlier.id, *(handle.id for handle in handles)] == list_stored_ids(client)
    assert str(error.value).startswith(f"Stored {len(handles):,} of {job_count:,} jobs")
    assert handles[-1].created and handles[-1].show().state == "Submitted"


def test_an_invalid_job_stores_nothing(client):
    with pytest.raises(InvalidInput, match="1001") as error:
        client.submit_many([SMALL_JOB] * 1000 + [Job()])
    assert list(error.value.handles) == list_stored_ids(client) == []


@pytest.mark.parametrize("fault", ["outage", "out of memory"])
def test_a_failure_of_redis_carries_the_stored_handles(server, client, transport, fault, monkeypatch):
    cluster = server.cluster

    def set_max_memory(byte_count):
        with redis.Redis.from_url(cluster.url) as connection:
            connection.config_set("maxmemory", byte_count)

    owner, method_name = (HttpService, "_send") if transport == "http" else (Store, "execute")
    send_request = getattr(owner, method_name)

    def send_then_inject_fault(*args):
        reply = send_request(*args)
        monkeypatch.undo()
        if fault == "outage":
            cluster.redis.stop()
        else:
            set_max_memory(1)
        return reply

    monkeypatch.setattr(owner, method_name, send_then_inject_fault)
    try:
        with pytest.raises(Unavailable, match=r"^Stored 1,000 of 1,500 jobs") as error:
            client.submit_many([SMALL_JOB] * 1500)
    finally:
        if not cluster.redis.alive:
            cluster.redis.start()
            cluster.wait_for_redis()
        set_max_memory(0)
    assert [handle.id for handle in error.value.handles] == list_stored_ids(client)
