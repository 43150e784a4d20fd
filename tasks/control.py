"""The app of the control worker, beat and Flower: `celery -A gridgate.tasks.control`."""

from typing import Any

from celery import signals

from gridgate.logs import log_role_start
from gridgate.store.broker import get_names
lazy from gridgate.control.worker import ControlWorker  # Beat and Flower never load it.

from .app import create_app, exit_on_error, format_task_result, settings, start_role_logging, stop_worker

_MAX_TICK_SECONDS = 1.0

_names = get_names(settings)
app = create_app([_names.control_queue, _names.tick_queue], thread_count=32)
app.conf.beat_schedule = {
    name: {
        "task": f"gridgate.{name}",
        "schedule": min(_MAX_TICK_SECONDS, interval),
        "options": {"queue": _names.tick_queue},
    }
    for name, interval in (
        ("reevaluate", settings.scheduler.reevaluate_interval),
        ("monitor", settings.monitoring.interval),
    )
}

_worker: ControlWorker


@signals.beat_init.connect
def _log_beat_start(**_: Any) -> None:
    log_role_start("beat", settings.node.name, settings.redis_url)


@signals.celeryd_init.connect
def _start_logging(**_: Any) -> None:
    start_role_logging("control")


@signals.worker_init.connect
def _start_worker(**_: Any) -> None:
    global _worker
    with exit_on_error():
        _worker = ControlWorker(settings, _MAX_TICK_SECONDS, stop_worker)
        _worker.start()
    signals.worker_shutting_down.connect(lambda **_: _worker.stop(), weak=False)
    signals.worker_shutdown.connect(lambda **_: _worker.close(), weak=False)


@app.task(name="gridgate.submit")
def submit(xml: str | None = None, key: str | None = None) -> str:
    """Run the submission filters on the pending jobs. If a Celery producer passes `xml`, store that job instead."""
    return format_task_result(_worker.submit_stage.run_until_idle() if xml is None else _worker.submit_xml(xml, key))


@app.task(name="gridgate.schedule")
def schedule() -> str:
    return format_task_result(_worker.schedule_stage.run_until_idle())


@app.task(name="gridgate.activate")
def activate() -> str:
    return format_task_result(_worker.activate_stage.run_until_idle())


@app.task(name="gridgate.reevaluate", send_events=False)
def reevaluate() -> None:
    _worker.reevaluate_jobs()


@app.task(name="gridgate.monitor", send_events=False)
def monitor() -> None:
    _worker.monitor_cluster()
