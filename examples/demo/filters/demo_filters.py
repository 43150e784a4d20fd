import time

from gridgate import Filter, Verdict


class ProjectCode(Filter):
    """Assigns a default project to jobs that have none."""

    def filter_submission(self, job, context):
        if job.project:
            return None
        job.project = "number-theory"
        return job


class WarmUp(Filter):
    """Holds each job for a few seconds, to simulate a resource with a warm-up time."""

    def __init__(self, seconds):
        self.seconds = seconds
        self.ready_at = {}

    def filter_activation(self, job, context):
        ready_at = self.ready_at.setdefault(job.id, time.time() + self.seconds)
        if time.time() < ready_at:
            return Verdict.hold("The sieve is warming up.", until=ready_at)
        return Verdict.start()
