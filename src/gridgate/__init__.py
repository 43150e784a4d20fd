"""A batch job scheduler on Celery and Redis, with site policy filters and crash recovery."""

# Lazy, so that the shim and the command line load only the modules that they use.
lazy from gridgate.client.client import Client, JobHandle
lazy from gridgate.errors import GridgateError
lazy from gridgate.model.job import Job, Task
lazy from gridgate.model.verdict import Verdict
lazy from gridgate.policy.api import Context, Filter, Reject

__all__ = ["Client", "Context", "Filter", "GridgateError", "Job", "JobHandle", "Reject", "Task", "Verdict"]
