"""Serves `WatchJobs` on an event loop, so that a waiting caller needs no thread and no Redis connection of its own."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from gridgate.model.views import JobView
from gridgate.service.direct import create_store
from gridgate.service.interface import Service
from gridgate.service.operations import Milestone, WatchJobs, has_reached
from gridgate.settings import Settings
from gridgate.store.job_reads import read_records
from gridgate.store.shared_subscription import SharedSubscription

_THREAD_COUNT = 8
"""For all callers' reads. They have their own threads, so that a burst of them does not delay other requests."""


class JobWatcher:
    def __init__(self, settings: Settings) -> None:
        self._store = create_store(settings)
        self._subscription = SharedSubscription(settings.redis_url)
        self._executor = ThreadPoolExecutor(_THREAD_COUNT, "watch")

    @asynccontextmanager
    async def receive_notifications(self) -> AsyncIterator[None]:
        """Enclose the server's lifetime."""
        task = asyncio.create_task(self._subscription.run())
        try:
            yield
        finally:
            task.cancel()
            self._executor.shutdown(wait=False, cancel_futures=True)

    async def watch_jobs(self, service: Service, request: WatchJobs) -> list[JobView]:
        """Return what `service.call(request)` would."""
        request = request.validate()
        if request.timeout:
            with suppress(TimeoutError):
                async with asyncio.timeout(request.timeout):
                    await self._wait_for_jobs(request.job_ids, request.until)
        return await self._run_in_thread(lambda: service.call(replace(request, timeout=0)))

    async def _wait_for_jobs(self, job_ids: Sequence[int], milestone: Milestone) -> None:
        while job_ids:
            # The job submitted last probably ends last, after which one read of the others is enough.
            with self._subscription.listen(self._store.names.get_job_channel(job_ids[-1])) as notified:
                while await self._list_pending_ids(job_ids[-1:], milestone):
                    await notified.wait()
                    notified.clear()
            job_ids = job_ids[:-1] and await self._list_pending_ids(job_ids[:-1], milestone)

    async def _list_pending_ids(self, job_ids: Sequence[int], milestone: Milestone) -> list[int]:
        records = await self._run_in_thread(lambda: read_records(self._store, job_ids))
        return [job.id for job in records if not has_reached(job.state, milestone)]

    async def _run_in_thread[T](self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function)
