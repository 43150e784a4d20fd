"""Polling with a timeout."""

import inspect
import time

DEFAULT_TIMEOUT = 45


def wait_until(condition, timeout=DEFAULT_TIMEOUT, *, description=None, interval=0.03):
    """Call `condition` every `interval` seconds, and return its first true value. A timeout names `description`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            source = inspect.getsource(condition).strip() if inspect.isfunction(condition) else condition
            raise AssertionError(f"Timed out after {timeout} s waiting for: {description or source}")
        time.sleep(interval)
    return value
