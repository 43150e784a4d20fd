"""The app of a node worker: `celery -A gridgate.tasks.node worker`."""

import warnings
from typing import Any

from celery import signals
from celery.exceptions import SecurityWarning

from gridgate.node.agent import NodeAgent
from gridgate.store.broker import get_names

from .app import create_app, exit_on_error, format_task_result, settings, start_role_logging, stop_worker

app = create_app([get_names(settings).get_node_queue(settings.node.name)], thread_count=3)

with exit_on_error():
    _agent = NodeAgent(settings, stop_worker)


@signals.celeryd_init.connect
def _start_logging(**_: Any) -> None:
    start_role_logging("node")
    # Celery warns against running as root, which a node needs in order to run commands as their owners.
    warnings.filterwarnings("ignore", category=SecurityWarning)


@signals.worker_init.connect
def _start_agent(**_: Any) -> None:
    with exit_on_error():
        _agent.start()
    signals.worker_shutting_down.connect(lambda **_: _agent.stop(), weak=False)


@app.task(name="gridgate.execute")
def execute() -> str:
    return format_task_result(_agent.run_until_idle())
