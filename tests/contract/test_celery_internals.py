"""What gridgate.tasks.celery_compat assumes about Celery and kombu. Review that package if an upgrade fails one."""

import ast
import inspect
import logging
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import redis
from celery import Celery, beat
from celery.app.utils import find_app
from celery.bin.base import CLIContext
from celery.exceptions import WorkerShutdown
from celery.worker import consumer, state
from kombu import Connection, Queue
from kombu.transport import redis as redis_transport

from gridgate.tasks import celery_compat
from gridgate.tasks.celery_compat import reconnection
from gridgate.tasks.celery_compat.beat import Scheduler
from gridgate.tasks.celery_compat.consumer import Consumer
from gridgate.tasks.celery_compat.transport import Channel

ROOT = Path(__file__).parents[2]
PUBLIC_MODULES = {"celery", "celery.exceptions", "kombu", "kombu.exceptions"}


@pytest.fixture
def redis_only(make_cluster):
    return make_cluster(nodes={}, controls=0, beat=False)


@pytest.fixture
def app(redis_only):
    with Celery(broker=redis_only.url.replace("unix://", "redis+socket://"), set_as_current=False) as app:
        app.conf.update(
            broker_transport_options=celery_compat.build_channel_options("test", "ticks"),
            task_publish_retry=False,
            beat_schedule={"tick": {"task": "tick", "schedule": 60, "options": {"queue": "ticks"}}},
        )
        yield app


@pytest.fixture
def retry_delays(monkeypatch, redis_only):
    """Stop Redis, and restart it during kombu's third retry delay. Return the list of those delays."""
    delays = []
    redis_only.redis.kill()

    def record_delay(seconds):
        if seconds:
            delays.append(seconds)
            if len(delays) == 3:
                redis_only.redis.start()
                redis_only.wait_for_redis()

    monkeypatch.setattr("kombu.utils.functional.sleep", record_delay)
    return delays


def send_due_task(scheduler):
    """Make the scheduler's task due, and run one tick."""
    scheduler.schedule["tick"].last_run_at -= timedelta(minutes=2)
    scheduler.populate_heap()
    assert scheduler.tick() == 0


def create_consumer(app):
    return Consumer(on_task_request=None, app=app, controller=SimpleNamespace(use_eventloop=False))


def get_log_levels(caplog):
    return [record.levelname for record in caplog.records if record.name.startswith("gridgate")]


@pytest.mark.parametrize(
    ("function", "parameter_names"),
    [
        (consumer.Consumer.ensure_connected, ["self", "conn"]),
        (beat.Scheduler.adjust, ["self", "n", "drift"]),
        (beat.Scheduler.apply_entry, ["self", "entry", "producer"]),
        (beat.Scheduler.apply_async, ["self", "entry", "producer", "advance", "kwargs"]),
        (beat.Scheduler._ensure_connected, ["self"]),
        (redis_transport.Channel._get_client, ["self"]),
        (redis_transport.Channel._put, ["self", "queue", "message", "kwargs"]),
        (redis_transport.Channel._queue_bind, ["self", "exchange", "routing_key", "pattern", "queue"]),
        (redis_transport.Channel.maybe_refresh_binding_expiry, ["self"]),
        (state.maybe_shutdown, []),
        (CLIContext, ["app", "no_color", "workdir", "quiet"]),
        (find_app, ["app", "symbol_by_name", "imp"]),
    ],
)
def test_signature_is_unchanged(function, parameter_names):
    assert list(inspect.signature(function).parameters) == parameter_names


def test_no_other_module_imports_celerys_internals():
    violations = []
    for path in (path for name in ("src", "tasks", "filters") for path in (ROOT / name).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and path.parent.name != "celery_compat":
                modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
                violations += [
                    (path, module)
                    for module in modules
                    if module.partition(".")[0] in PUBLIC_MODULES and module not in PUBLIC_MODULES
                ]
    assert violations == []


def test_the_consumer_reconnects_at_a_fixed_interval(app, retry_delays, caplog):
    caplog.set_level(logging.INFO, "gridgate")
    worker_consumer = create_consumer(app)
    assert consumer.Consumer.first_connection_attempt
    with worker_consumer.connect() as connection:
        assert connection.connected
    assert not worker_consumer.first_connection_attempt
    assert retry_delays == [reconnection.RETRY_INTERVAL_SECONDS] * 3
    assert get_log_levels(caplog) == ["WARNING", "INFO"]


def test_a_shutdown_request_interrupts_reconnection(app, redis_only, monkeypatch):
    redis_only.redis.kill()
    monkeypatch.setattr(state, "should_stop", 0)
    with pytest.raises(WorkerShutdown):
        create_consumer(app).connect()


def test_beat_opens_its_first_connection_at_a_fixed_interval(app, retry_delays):
    scheduler = Scheduler(app)
    send_due_task(scheduler)
    scheduler.close()
    assert retry_delays == [reconnection.RETRY_INTERVAL_SECONDS] * 3


def test_beat_does_not_wake_early(app):
    assert beat.Scheduler(app).adjust(1) < 1, "Celery no longer wakes early, so the override can be deleted"
    scheduler = Scheduler(app)
    entry = scheduler.schedule["tick"]
    assert scheduler.tick() >= entry.is_due().next - 0.001


def test_beat_logs_an_outage_once_and_then_resumes(app, redis_only, caplog):
    caplog.set_level(logging.INFO, "gridgate")
    scheduler = Scheduler(app)
    send_due_task(scheduler)
    redis_only.redis.kill()
    for _ in range(3):
        send_due_task(scheduler)
    redis_only.redis.start()
    redis_only.wait_for_redis()
    send_due_task(scheduler)
    scheduler.close()
    assert get_log_levels(caplog) == ["WARNING", "INFO"]
    assert not any(record.exc_info for record in caplog.records)
    with redis.Redis.from_url(redis_only.url) as server:
        assert server.llen("ticks") == 2


def test_beat_logs_other_errors_with_a_traceback(app, caplog):
    app.conf.beat_schedule["tick"]["args"] = [object()]
    scheduler = Scheduler(app)
    send_due_task(scheduler)
    scheduler.close()
    assert get_log_levels(caplog) == ["ERROR"] and caplog.records[-1].exc_info


def test_kombu_recognizes_the_channel_options():
    assert celery_compat.build_channel_options("test", "ticks").keys() <= set(Channel.from_transport_options)


def test_a_queue_is_one_list_and_delivery_keeps_no_copy(app, redis_only):
    app.send_task("tick", queue="ticks", priority=9)
    with (
        redis.Redis.from_url(redis_only.url) as server,
        Connection(app.conf.broker_url, transport_options=app.conf.broker_transport_options) as connection,
    ):
        assert server.llen("ticks") == 1
        assert Queue("ticks")(connection.default_channel).get(no_ack=False).headers["task"] == "tick"
        assert server.keys("*unacked*") == []


@pytest.mark.parametrize(
    ("module", "unexpected_modules"),
    [
        ("gridgate.tasks.celery_compat.cli", {"flower", "tornado", "celery.bin.celery"}),
        ("gridgate.tasks.celery_compat.beat", {"celery.worker.consumer"}),
        ("gridgate.tasks.celery_compat.consumer", {"celery.beat"}),
        ("gridgate.tasks.flower", {"gridgate.control.worker", "litestar"}),
    ],
)
def test_a_role_does_not_import_the_code_of_other_roles(module, unexpected_modules, tmp_path):
    source = f"import sys, {module}; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", source], env={"GRIDGATE_HOME": tmp_path}, text=True)
    assert unexpected_modules.isdisjoint(output.split())
