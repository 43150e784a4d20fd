"""Implements `policy.shared_state.SharedState` on Redis."""

from collections.abc import Mapping, Sequence

import msgspec

from gridgate.store.commands.filters import GetFilterState, SetFilterNotes, SwapFilterState, WakeJobs
from gridgate.store.connection import Store


class RedisFilterState:
    def __init__(self, store: Store) -> None:
        self._store = store

    def read_value(self, filter_name: str, key: str) -> bytes | None:
        _, (value,) = self._store.execute_with_blobs(GetFilterState(filter_name, key))
        return value or None

    def compare_and_swap(self, filter_name: str, key: str, expected: bytes | None, value: bytes | None) -> bool:
        return not self._store.execute(SwapFilterState(filter_name, key), (expected or b"", value or b"")).outdated

    def wake_jobs(self, job_ids: Sequence[int]) -> None:
        self._store.execute(WakeJobs(list(job_ids)))

    def publish_notes(self, filter_name: str, notes: Mapping[str, str]) -> None:
        self._store.execute(SetFilterNotes(filter_name, msgspec.json.encode(dict(notes)).decode()))
