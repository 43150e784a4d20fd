"""Continuously submits a mix of jobs, through the Python client and through `gridgate run` processes."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from gridgate import Job, Task
from gridgate.errors import Unavailable
from gridgate.model.job import TaskType
from gridgate.model.states import JobState

LICENSE_TOKEN_COUNT = 2
SETTINGS = {
    "scheduler": {"reevaluate_interval": 0.5},
    "monitoring": {"node_timeout": 3},
    "filters": {"submission": ["accept", "delay"], "activation": ["delay", "licenses"]},
    "filter": {
        "accept": {"program": ["accept.sh"]},
        "delay": {"python": "delay:Delay"},
        "licenses": {"python": "licenses", "options": {"tokens": {"solver": LICENSE_TOKEN_COUNT}}},
    },
}
FILES = {
    "filters/accept.sh": "#!/bin/sh\nexit 0\n",
    "filters/delay.py": """
import os, time
from gridgate import Filter, Verdict

class Delay(Filter):
    def filter_submission(self, job, context):
        if job.properties.get("crash") == "submission":
            os._exit(1)

    def filter_activation(self, job, context):
        if job.properties.get("crash") == "activation":
            os._exit(1)
        if time.time() > float(job.properties.get("not_before", 0)):
            return Verdict.start()
        return [Verdict.block(), Verdict.reserve(), Verdict.hold(until=time.time() + 0.5)][job.id % 3]
""",
}
_ACTIVE_STATES = [state for state in JobState if not state.ended]
_SUBMISSION_TIMEOUT = 120
_ACTIVE_JOB_TARGET = 8
_MAX_QUEUED_POISON_JOBS = 4


def get_expected_exit_code(index):
    return 3 if index % 5 == 4 else 0


@dataclass
class Submission:
    key: str
    job: Job
    submit_time: float
    job_id: int | None = None


class Workload:
    def __init__(self, cluster, rng):
        self._cluster, self._rng = cluster, rng
        self.marks_path = cluster.work / "marks"
        self.marks_path.touch()
        (cluster.work / "locks").mkdir()
        self.api_submissions, self.cli_submissions = [], []
        self.poison_submissions = []
        """Jobs that crash a filter. The last few that do so at activation stay queued."""
        self._requested_poison_count = 0
        self._stop_event = threading.Event()
        self._executor = ThreadPoolExecutor(1)
        self._submitter = self._executor.submit(self._submit_jobs_until_stopped)

    def _build_command(self, key, task, seconds, index="{}"):
        """Return a command that writes marks. Its processes hold a file lock, to detect overlapping attempts."""
        mark = f"{key} {task} {index} $(date +%s.%N) >> {self.marks_path}"
        return (
            f"exec 9> {self._cluster.work}/locks/{key}.{task}.{index}; flock -n 9 || echo overlap {mark}; "
            f"echo start {mark}; sleep {seconds}; echo end {mark}; exit $(({index} % 5 == 4 ? 3 : 0))"
        )

    def _build_job(self, key):
        rng = self._rng
        count, seconds = rng.choice([(60, 0), (8, 0.2), (2, 2.5), (1, 0.5)])
        sweep = Task(self._build_command(key, 1, seconds), sweep=range(count), rerunnable=rng.random() < 0.3 or None)
        job = Job(tasks=[sweep], valid_exit_codes="0,3", priority=rng.choice([1000, 2000, 3000]))
        if rng.random() < 0.3:
            job.tasks += [
                Task(self._build_command(key, 2, 0.2, 0), type=TaskType.START_STEP),
                Task(self._build_command(key, 3, 0.2, 0), type=TaskType.END_STEP),
            ]
        if rng.random() < 0.3:
            job.licenses = {"solver": 1}
        if rng.random() < 0.2:
            job.properties = {"not_before": str(time.time() + 1)}
        return job

    def _submit_with_retry(self, submission):
        """Submit the job, retrying with the same idempotency key while Redis is unavailable."""
        while submission.job_id is None and time.time() < submission.submit_time + _SUBMISSION_TIMEOUT:
            try:
                submission.job_id = self._cluster.client.submit(submission.job, submission.key).id
            except Unavailable:
                time.sleep(0.1)
        assert submission.job_id, f"Redis did not accept {submission.key} within {_SUBMISSION_TIMEOUT} s."

    def request_poison_job(self):
        self._requested_poison_count += 1

    def _submit_poison_job(self):
        key, stage = f"p{len(self.poison_submissions)}", self._rng.choice(["submission", "activation", "activation"])
        job = Job(tasks=[Task(self._build_command(key, 1, 0, 0))], priority=3000, properties={"crash": stage})
        self.poison_submissions.append(Submission(key, job, time.time()))
        self._submit_with_retry(self.poison_submissions[-1])

    def count_active_jobs(self):
        """Return the number of jobs that have not ended, other than poison jobs. Cancel the oldest of those."""
        service = self._cluster.service
        active_ids = {job.id for job in service.list_jobs(states=_ACTIVE_STATES, limit=1000)}
        poison_ids = sorted(active_ids & {submission.job_id for submission in self.poison_submissions})
        service.cancel_many(poison_ids[:-_MAX_QUEUED_POISON_JOBS])
        return len(active_ids) - len(poison_ids)

    def _submit_jobs_until_stopped(self):
        while not self._stop_event.wait(0.1):
            try:
                active_count = self.count_active_jobs()
            except Unavailable:
                continue
            while len(self.poison_submissions) < self._requested_poison_count:
                self._submit_poison_job()
            for _ in range(_ACTIVE_JOB_TARGET - active_count):
                key = f"k{len(self.api_submissions)}"
                self.api_submissions.append(Submission(key, self._build_job(key), time.time()))
                self._submit_with_retry(self.api_submissions[-1])

    def start_client(self):
        """Start a `gridgate run` process for the fault injector to kill, and return its Popen."""
        key = f"c{len(self.cli_submissions)}"
        command = self._build_command(key, 1, 0.3)
        process = self._cluster.spawn("run", "--key", key, "--sweep", "0-3", "--", command)
        self.cli_submissions.append(Submission(key, Job(tasks=[Task(command, sweep=range(4))]), time.time()))
        return process

    def close(self):
        self._stop_event.set()
        self._executor.shutdown()
        self._submitter.result()
