"""The baseline: plain Celery with one task per command, and with results and rate limits disabled."""

import os
import subprocess

from celery import Celery

app = Celery("baseline", broker=os.environ.get("BASELINE_BROKER"))
app.conf.update(task_ignore_result=True, worker_prefetch_multiplier=64, worker_disable_rate_limits=True)


@app.task(name="run")
def run_command(command: str) -> None:
    subprocess.run(["/bin/sh", "-c", command], check=False)
