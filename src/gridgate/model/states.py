"""The states of jobs and subjobs, and the exit codes that report them."""

from enum import IntEnum, StrEnum


class JobState(StrEnum):
    SUBMITTED = "Submitted"
    QUEUED = "Queued"
    RUNNING = "Running"
    CANCELING = "Canceling"
    FINISHED = "Finished"
    FAILED = "Failed"
    CANCELED = "Canceled"

    @property
    def ended(self) -> bool:
        return self in (JobState.FINISHED, JobState.FAILED, JobState.CANCELED)


LEGAL_TRANSITIONS = frozendict(
    {
        JobState.SUBMITTED: (JobState.QUEUED, JobState.FAILED, JobState.CANCELED),
        JobState.QUEUED: (JobState.RUNNING, JobState.FAILED, JobState.CANCELED),
        JobState.RUNNING: (JobState.CANCELING, JobState.FINISHED, JobState.FAILED),
        JobState.CANCELING: (JobState.FAILED, JobState.CANCELED),
        # An ended job returns to Queued by a rerun, or to Submitted if it never passed the submission filters.
        # While it has subjobs that may be running, their late results or a cancel can change its final state.
        JobState.FINISHED: (JobState.QUEUED, JobState.FAILED, JobState.CANCELED),
        JobState.FAILED: (JobState.SUBMITTED, JobState.QUEUED, JobState.FINISHED, JobState.CANCELED),
        JobState.CANCELED: (JobState.SUBMITTED, JobState.QUEUED),
    }
)
"""The states that may follow each state. The store raises an error for any other transition."""


class SubjobState(StrEnum):
    READY = "READY"
    RUNNING = "RUNNING"
    NORMAL = "NORMAL"
    WARNING = "WARNING"
    ERROR = "ERROR"
    CANCEL = "CANCEL"
    NOEXEC = "NOEXEC"
    UNKNOWN = "UNKNOWN"


FAILED_SUBJOB_STATES = (SubjobState.ERROR, SubjobState.CANCEL, SubjobState.NOEXEC, SubjobState.UNKNOWN)
"""A subjob in one of these states counts as a failure of its job."""


class ExitCode(IntEnum):
    DONE = 0
    WARNINGS = 10
    FAILED = 60
    STILL_RUNNING = 90
    RUN_WAS_LIVE = 123


INTERRUPTED_STEP_CODE = 113
"""Recorded as the exit code of a start or end step whose result is not known."""
