"""Numbers a job's subjobs. Ordinals run from 0 across all of the job's tasks."""

from bisect import bisect_right
from itertools import accumulate

from gridgate.model.job import Job, Task, TaskType

ON_DEMAND_CAPACITY = frozendict(
    {TaskType.SERVICE: 1_000_000, TaskType.NODE_PREP: 100_000, TaskType.NODE_RELEASE: 100_000}
)
"""Subjobs of these task types are created on demand, so each such task reserves this many ordinals."""
STEP_TYPES = (TaskType.START_STEP, TaskType.END_STEP)


def is_on_demand(task: Task) -> bool:
    return task.type in ON_DEMAND_CAPACITY


def count_planned_subjobs(job: Job) -> int:
    return sum(task.subjob_count for task in job.tasks if task.type not in ON_DEMAND_CAPACITY)


class OrdinalMap:
    """Converts between ordinals and positions within tasks. Task numbers and positions are zero-based."""

    def __init__(self, job: Job) -> None:
        sizes = (ON_DEMAND_CAPACITY.get(task.type) or task.subjob_count for task in job.tasks)
        self._first_ordinals = [0, *accumulate(sizes)]
        self.size = self._first_ordinals[-1]

    def get_ordinals(self, task_number: int) -> range:
        return range(self._first_ordinals[task_number], self._first_ordinals[task_number + 1])

    def locate_subjob(self, ordinal: int) -> tuple[int, int]:
        """Return the task's number and the subjob's position in that task."""
        task_number = bisect_right(self._first_ordinals, ordinal) - 1
        return task_number, ordinal - self._first_ordinals[task_number]
