"""The interface through which filters access the store, and an in-memory implementation."""

from collections.abc import Mapping, Sequence
from typing import Protocol


class SharedState(Protocol):
    """Key-value storage with one namespace for each filter. All methods are thread-safe."""

    def read_value(self, filter_name: str, key: str) -> bytes | None:
        """Return the value of `key`, or None if it is not set."""

    def compare_and_swap(self, filter_name: str, key: str, expected: bytes | None, value: bytes | None) -> bool:
        """Set `key` to `value` if it equals `expected`, and return whether it did. None means an absent key."""

    def wake_jobs(self, job_ids: Sequence[int]) -> None:
        """End the filter holds, blocks and reservations of `job_ids`, so that they are evaluated again."""

    def publish_notes(self, filter_name: str, notes: Mapping[str, str]) -> None:
        """Replace the notes that `gridgate filter list` and the dashboard show for the filter."""


class MemoryState:
    """A single-threaded `SharedState`, for filters that run without a cluster."""

    def __init__(self) -> None:
        self.values: dict[tuple[str, str], bytes | None] = {}
        self.woken_job_ids: list[int] = []
        self.notes: dict[str, Mapping[str, str]] = {}

    def read_value(self, filter_name: str, key: str) -> bytes | None:
        return self.values.get((filter_name, key))

    def compare_and_swap(self, filter_name: str, key: str, expected: bytes | None, value: bytes | None) -> bool:
        if self.read_value(filter_name, key) != expected:
            return False
        self.values[filter_name, key] = value
        return True

    def wake_jobs(self, job_ids: Sequence[int]) -> None:
        self.woken_job_ids += job_ids

    def publish_notes(self, filter_name: str, notes: Mapping[str, str]) -> None:
        self.notes[filter_name] = notes
