"""A job's description on a node, with what is derived from it once for all its assignments."""

from collections.abc import Callable

from gridgate.model.exit_codes import create_exit_code_classifier
from gridgate.model.job import Job
from gridgate.model.states import SubjobState
from gridgate.model.substitution import ExpandedCommand, create_expander
from gridgate.store.ordinals import OrdinalMap


class CachedJob:
    def __init__(self, spec: Job) -> None:
        self.spec = spec
        self.ordinal_map = OrdinalMap(spec)
        self.is_output_truncated = False
        """Redis holds as much of the job's output as `retention.job_output` allows."""
        self._expanders: dict[int, Callable[[int], ExpandedCommand]] = {}
        self._classifiers: dict[int, Callable[[int], SubjobState]] = {}

    def get_position(self, task_number: int, ordinal: int) -> int:
        """Return the zero-based position of the subjob `ordinal` in its task."""
        return ordinal - self.ordinal_map.get_ordinals(task_number).start

    def get_expander(self, task_number: int) -> Callable[[int], ExpandedCommand]:
        if task_number not in self._expanders:
            self._expanders[task_number] = create_expander(self.spec, self.spec.tasks[task_number])
        return self._expanders[task_number]

    def get_exit_code_classifier(self, task_number: int) -> Callable[[int], SubjobState]:
        if task_number not in self._classifiers:
            self._classifiers[task_number] = create_exit_code_classifier(self.spec, self.spec.tasks[task_number])
        return self._classifiers[task_number]
