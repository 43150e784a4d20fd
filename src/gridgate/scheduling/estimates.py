"""Estimates the run time by which a queued job is sorted.

The estimate affects only the order. Whether a job may backfill depends on its declared run time.
"""

from collections.abc import Sequence
from statistics import fmean

from gridgate.scheduling.snapshot import Order

DEFAULT_ESTIMATE_SECONDS = 3600.0
MIN_ESTIMATE_SECONDS = 1.0
"""Jobs are sorted by estimate times size, so an estimate of 0 would make the size irrelevant."""


def estimate_runtime(order: Order, declared: float | None, recent_runtimes: Sequence[float]) -> float | None:
    """Return the estimate in seconds. `recent_runtimes` are those of the owner's last two finished jobs."""
    if order == "submitted":
        return declared
    if not recent_runtimes:
        return declared or DEFAULT_ESTIMATE_SECONDS
    # Users overstate declared run times, so their recent jobs are the better predictor.
    mean_runtime = max(MIN_ESTIMATE_SECONDS, fmean(recent_runtimes))
    return min(mean_runtime, declared or mean_runtime)
