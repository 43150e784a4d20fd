"""Maps a subjob's exit code to its final state."""

from collections.abc import Callable

from gridgate.model.job import Job, Task
from gridgate.model.states import SubjobState
from gridgate.model.text import parse_exit_codes

_MAX_COMMAND_EXIT_CODE = 125
"""The shell uses higher codes to report a missing command or a signal."""


def create_exit_code_classifier(job: Job, task: Task) -> Callable[[int], SubjobState]:
    """Return a function from an exit code to NORMAL, WARNING or ERROR."""
    valid_ranges = parse_exit_codes(task.valid_exit_codes or job.valid_exit_codes)
    warning_threshold, error_threshold = task.warning_threshold, task.error_threshold
    if error_threshold is None:
        # Without thresholds, every invalid code is an error. With only a warning threshold, the shell's codes are.
        error_threshold = -1 if warning_threshold is None else max(warning_threshold, _MAX_COMMAND_EXIT_CODE)

    def classify_exit_code(code: int) -> SubjobState:
        if any(code in valid_range for valid_range in valid_ranges):
            return SubjobState.NORMAL
        if code > error_threshold:
            return SubjobState.ERROR
        if warning_threshold is not None and code > warning_threshold:
            return SubjobState.WARNING
        return SubjobState.NORMAL

    return classify_exit_code
