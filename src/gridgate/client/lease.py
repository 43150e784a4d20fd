"""The lease that a waiter holds on a job's run. A run with a lease is live; one without is interrupted."""

import os
import threading
from contextlib import suppress
from typing import Self

from gridgate.errors import GridgateError
from gridgate.service.interface import Service

_RENEWAL_INTERVAL = 2


class RunLease:
    """A context manager that releases the lease. A thread renews it, because the waiter may block, as on a pipe."""

    def __init__(self, service: Service, job_id: int) -> None:
        self._service = service
        self._job_id = job_id
        self._released = threading.Event()
        self._renewal_thread: threading.Thread | None = None
        self.waiter = os.urandom(8).hex()
        self.reported = False
        """Set it once the waiter has reported the run's end."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        if self._renewal_thread and self._renewal_thread.is_alive():
            self._renewal_thread.join()
        # If this fails, the lease expires and the run counts as interrupted.
        with suppress(GridgateError):
            self._service.attend(self._job_id, self.waiter, "reported" if self.reported else "gone")

    def start_renewal(self) -> None:
        if self._renewal_thread is None:
            self._renewal_thread = threading.Thread(target=self._renew_until_released, daemon=True)
            self._renewal_thread.start()

    def _renew_until_released(self) -> None:
        while not self._released.wait(_RENEWAL_INTERVAL):
            with suppress(GridgateError):
                self._service.attend(self._job_id, self.waiter)
