"""Formatting of timestamps, durations, counts and job summaries."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from gridgate.model.states import SubjobState
from gridgate.model.views import JobView

_SHORT_DIGEST_LENGTH = 12


def format_timestamp(timestamp: datetime | float | None) -> str:
    """Return `timestamp` in local time, or an empty string for None."""
    if timestamp is None:
        return ""
    local_time = timestamp.astimezone() if isinstance(timestamp, datetime) else datetime.fromtimestamp(timestamp)
    return local_time.strftime("%Y-%m-%d %H:%M:%S")


def format_duration(seconds: float | None) -> str:
    """Return `seconds` as `1.5s`, `2m05s` or `3h07m`, or an empty string for None."""
    if seconds is None:
        return ""
    if seconds < 60:
        return f"{max(seconds, 0):.1f}s"
    minutes, remainder = divmod(int(seconds), 60)
    return f"{minutes}m{remainder:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def format_counts(counts: Mapping[Any, int]) -> str:
    """Return the non-zero entries of `counts`, as in `3 NORMAL, 1 ERROR`."""
    return ", ".join(f"{count} {name}" for name, count in counts.items() if count)


def format_digest(digest: str) -> str:
    return digest[:_SHORT_DIGEST_LENGTH]


def format_elapsed_time(job: JobView) -> str:
    if not job.started:
        return ""
    return format_duration(((job.ended or datetime.now(UTC)) - job.started).total_seconds())


def count_subjobs(job: JobView) -> tuple[int, int]:
    """Return the number of ended subjobs in `job`, and the total number."""
    total_count = sum(job.subjobs.values())
    active_count = job.subjobs.get(SubjobState.READY, 0) + job.subjobs.get(SubjobState.RUNNING, 0)
    return total_count - active_count, total_count


def format_reason(job: JobView) -> str:
    return job.reason.text if job.reason else ""


def format_summary(job: JobView) -> str:
    counts = f": {format_counts(job.subjobs)}" if job.started and job.subjobs else ""
    duration = f" in {format_elapsed_time(job)}" if job.started and job.ended else ""
    return f"Job {job.id} is {job.state}{counts}{duration}. {format_reason(job)}".rstrip()
