import time
from datetime import datetime

import pytest


@pytest.fixture
def set_time(monkeypatch):
    """Return a function that fixes `time.time` at an ISO 8601 time."""
    return lambda text: monkeypatch.setattr(time, "time", datetime.fromisoformat(text).timestamp)
