"""Keeps a control worker's filters and templates equal to the active policy, whose digest Redis holds."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gridgate.errors import InvalidInput, Unavailable
from gridgate.policy.engine import PolicyEngine
from gridgate.policy.policy import Policy, load_policy
from gridgate.service import policy_files
from gridgate.settings import Settings, load_settings
from gridgate.store.commands.cluster import GetPolicy
from gridgate.store.connection import Store
from gridgate.store.filter_state import RedisFilterState
from gridgate.store.schema.cluster import ClusterConfig

log = logging.getLogger(__name__)


@dataclass
class LoadedPolicy:
    policy: Policy
    engine: PolicyEngine
    config: ClusterConfig
    generation: int
    reference_count: int = 0


class PolicyLoader:
    def __init__(self, store: Store, settings: Settings, on_fatal_error: Callable[[Exception], None]) -> None:
        self._store, self._settings, self._on_fatal_error = store, settings, on_fatal_error
        self._lock = threading.RLock()
        self._current = self._load_policy(is_startup=True)

    @property
    def generation(self) -> int:
        return self._current.generation

    def _load_policy(self, *, is_startup: bool = False) -> LoadedPolicy:
        home, active = self._settings.home, self._store.execute(GetPolicy())
        policy = policy_files.load_saved_policy(self._settings, active.digest) or load_policy(load_settings(home))
        if is_startup or active.digest is None:
            active = policy_files.activate_policy(self._store, self._settings, policy, keep_other_policy=True)
        if policy.digest != active.digest:
            raise InvalidInput(
                f"The policy in {home} is not the cluster's (digest {policy.digest:.12}, "
                f"not {active.digest or '':.12}), so this control worker exits. Copy the files from the control host, "
                "or run `gridgate reload` here to activate these."
            )
        engine = PolicyEngine(policy, self._settings, RedisFilterState(self._store))
        log.info("Loaded the policy: digest=%.12s generation=%d", policy.digest, active.generation)
        return LoadedPolicy(policy, engine, active.config, active.generation)

    @contextmanager
    def use_policy(self) -> Iterator[LoadedPolicy]:
        """Yield the current policy. After a reload, its filter processes end when its last user has left."""
        with self._lock:
            loaded = self._current
            loaded.reference_count += 1
        try:
            yield loaded
        finally:
            with self._lock:
                loaded.reference_count -= 1
                is_obsolete = loaded is not self._current and not loaded.reference_count
            if is_obsolete:
                loaded.engine.close()

    def load_if_changed(self) -> None:
        """Load the active policy if it has changed. If that fails, stop the worker, so that others get its work."""
        try:
            with self.use_policy(), self._lock:
                active = self._store.execute(GetPolicy())
                if (active.digest, active.generation) != (self._current.policy.digest, self.generation):
                    self._current = self._load_policy()
        except Unavailable:
            raise  # The next heartbeat tries again.
        except Exception as error:
            log.critical("Cannot load the active policy: error=%r", str(error))
            self._on_fatal_error(error)
            raise

    def close(self) -> None:
        self._current.engine.close()
