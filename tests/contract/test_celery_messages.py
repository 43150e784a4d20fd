"""The store's Lua code builds Celery task messages. These tests check them against the real kombu and Celery."""

import json
import sys
import uuid

import pytest
import redis
from celery import Celery
from kombu import Connection, Queue

from gridgate.tasks.celery_compat import build_channel_options
from tests.harness import Role, wait_until

CONTROL_QUEUE = "gridgate.control"
JOB_NAME = 'caf\u00e9 "1/2"'

# A worker with gridgate's Celery configuration, whose only task records its request.
PROBE_APP = f"""
import json
from gridgate.tasks.app import create_app

app = create_app([{CONTROL_QUEUE!r}], thread_count=1)

@app.task(name="gridgate.submit", bind=True)
def record_request(self, *args, **kwargs):
    with open("requests", "a") as file:
        print(json.dumps([self.request.id, args, kwargs, self.request.delivery_info["routing_key"]]), file=file)
"""


@pytest.fixture
def cluster(make_cluster):
    """Redis alone, with one submitted job whose notification nothing has consumed."""
    cluster = make_cluster(nodes={}, controls=0, beat=False)
    cluster.submit("true", name=JOB_NAME)
    return cluster


def get_broker_url(cluster):
    return cluster.url.replace("unix://", "redis+socket://")


def read_envelopes(cluster, queue_name):
    with redis.Redis.from_url(cluster.url) as server:
        return [json.loads(envelope) for envelope in server.lrange(queue_name, 0, -1)]


def test_kombu_decodes_the_message(cluster):
    with Connection(get_broker_url(cluster), transport_options=build_channel_options("gridgate")) as connection:
        message = Queue(CONTROL_QUEUE)(connection.default_channel).get(accept=["application/json"])
        assert message.decode() == [[], {}, {}]
        assert message.headers["task"] == "gridgate.submit"
        assert str(uuid.UUID(message.headers["id"])) == message.headers["id"]
        assert message.headers["argsrepr"] == f"job 1 {JOB_NAME}"
        assert message.delivery_info["routing_key"] == CONTROL_QUEUE
        message.ack()
    assert read_envelopes(cluster, CONTROL_QUEUE) == []


def test_the_message_has_only_fields_that_celery_also_sends(cluster):
    with Celery(broker=get_broker_url(cluster), set_as_current=False) as app:
        app.send_task("gridgate.submit", queue="reference")
    (reference,) = read_envelopes(cluster, "reference")
    (envelope,) = read_envelopes(cluster, CONTROL_QUEUE)
    assert envelope.keys() == reference.keys()
    for section in ("headers", "properties"):
        assert envelope[section].keys() <= reference[section].keys()
    for field in ("content-type", "content-encoding"):
        assert envelope[field] == reference[field]


def test_a_celery_worker_executes_the_message(cluster):
    (envelope,) = read_envelopes(cluster, CONTROL_QUEUE)
    (cluster.work / "probe.py").write_text(PROBE_APP)
    argv = [sys.executable, "-m", "gridgate.tasks.celery_compat.cli", "-A", "probe", "worker", "--without-mingle"]
    worker = Role("probe", argv, cluster.env | {"C_FORCE_ROOT": "1"}, cluster.home / "logs" / "probe.log", cluster.work)
    cluster.roles.append(worker.start())

    requests_path = cluster.work / "requests"
    wait_until(lambda: requests_path.exists() and requests_path.read_text())
    assert worker.stop() == 0
    assert json.loads(requests_path.read_text()) == [envelope["headers"]["id"], [], {}, CONTROL_QUEUE]
    assert " ERROR " not in worker.read_logs()
