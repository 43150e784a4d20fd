"""Lets a stage's task wait briefly for more work, which under load saves a Celery message for each job."""

import threading

from gridgate.store.commands.cluster import NotifyStage
from gridgate.store.connection import Store
from gridgate.store.subscription import IDLE_TIMEOUT, Subscription


class StageListener:
    """Shared by a process's tasks for one stage, of which one at a time owns the subscription."""

    def __init__(self, store: Store, stage: str) -> None:
        self._store, self._stage = store, stage
        self._subscription = Subscription(store, store.names.get_stage_channel(stage))
        self._lock = threading.Lock()
        self._owner_thread_id: int | None = None

    def subscribe(self) -> bool:
        """Return False if another task owns the subscription."""
        if self._owner_thread_id != threading.get_ident():
            if not self._lock.acquire(blocking=False):
                return False
            self._owner_thread_id = threading.get_ident()
        self._subscription.subscribe()
        return True

    def wait_for_work(self) -> bool:
        """Return False if the calling task may end."""
        return self.subscribe() and self._subscription.wait(IDLE_TIMEOUT)

    def unsubscribe(self, *, notify: bool = False) -> None:
        """Notify another task if `notify` is set, or if a notification arrived that this one has not acted on."""
        if self._owner_thread_id == threading.get_ident():
            notify |= self._subscription.unsubscribe()
            self._owner_thread_id = None
            self._lock.release()
        if notify:
            self._store.execute(NotifyStage(self._stage))
