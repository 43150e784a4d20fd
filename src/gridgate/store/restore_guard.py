"""Keeps a Redis that was restored from a backup from issuing a job id again, or accepting a revoked token.

Every worker keeps a `RestoreRecord` up to date. After each start of Redis, submissions and token lookups wait until a
process has compared the data with its record. lua/lib/restore_guard.lua is the other half.
"""

import logging
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from gridgate.errors import GridgateError, Unavailable
from gridgate.store.commands.base import Command
from gridgate.store.commands.cluster import ConfirmData, ConfirmReply, GetClusterId, RemoveToken
from gridgate.store.connection import Store
from gridgate.store.restore_record import RestoreRecord

log = logging.getLogger(__name__)

_SYNC_SECONDS = 1
_NEW_WORKER_DELAY_SECONDS = 3
"""For this long, a worker without a record leaves the confirmation to workers that have one."""
_CONFIRMATION_TIMEOUT_SECONDS = 5
_POLL_SECONDS = 0.1


class _GuardedReply(Protocol):
    unconfirmed: bool


def _compute_checksum(hashes: set[str]) -> int:
    """Return the sum that lua/lib/restore_guard.lua defines."""
    return sum(int(token_hash[:7], 16) + 1 for token_hash in hashes)


class RestoreGuard:
    def __init__(self, store: Store, home: Path) -> None:
        self.store = store
        self._record = RestoreRecord(home)
        self._synced_job_id: tuple[str, int] | None = None
        """The cluster id and job id that this object last synced to disk."""

    # Requests

    def execute_when_confirmed[Reply: _GuardedReply](
        self, command: Command[Reply], blobs: list[bytes] | None = None
    ) -> Reply:
        """Execute `command`. After a restart of Redis, first confirm the data, or wait for a worker to do so."""
        deadline = None
        while (reply := self.store.execute(command, blobs or ())).unconfirmed:
            deadline = deadline or time.monotonic() + _CONFIRMATION_TIMEOUT_SECONDS
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"Redis at {self.store.address} has restarted, and no worker has confirmed yet that its data is "
                    "not from a backup. Until one has, it accepts no jobs or tokens. Start a control worker."
                )
            if not self._has_record() or self._confirm_data(may_confirm=True).unconfirmed:
                time.sleep(_POLL_SECONDS)
        return reply

    def record_job_id(self, cluster_id: str, job_id: int) -> None:
        """Record a new id at once if this is a worker's home directory. The worker syncs the file to disk."""
        recorded_cluster_id, recorded_job_id = self._record.read_last_job_id()
        if recorded_cluster_id == cluster_id and job_id > recorded_job_id:
            with suppress(OSError):  # The job is stored, and the workers record its id within a second.
                self._record.write_last_job_id(cluster_id, job_id, sync=False)

    def revoke_token(self, token_hash: str) -> None:
        self.store.execute(RemoveToken(token_hash))
        if self._has_record():
            with suppress(OSError):  # The token is revoked, and the workers record that within a second.
                self._record.add_revoked_hashes([token_hash])

    def _has_record(self) -> bool:
        cluster_id, _ = self._record.read_last_job_id()
        return cluster_id is not None and cluster_id == self.store.execute(GetClusterId()).cluster_id

    def _confirm_data(self, *, may_confirm: bool) -> ConfirmReply:
        """Give Redis whatever only the record has. The reply's `revoked_hashes` are those that the record lacks."""
        cluster_id, last_job_id = self._record.read_last_job_id()
        recorded_hashes = self._record.read_revoked_hashes()
        hashes = set(recorded_hashes)
        while True:
            reply = self.store.execute(ConfirmData(_compute_checksum(hashes), last_job_id, may_confirm, cluster_id))
            if reply.outdated_job_id is not None:
                log.warning(
                    "Redis has lost job ids, which will not be issued again: last_stored_id=%d next_id=%d",
                    reply.outdated_job_id,
                    reply.last_job_id + 1,
                )
            if not reply.revocations_differ:
                reply.revoked_hashes = hashes - recorded_hashes
                return reply
            for token_hash in hashes - reply.revoked_hashes:
                self.store.execute(RemoveToken(token_hash))
                log.warning("Redis has lost a revocation, which was applied again: token_id=%.12s", token_hash)
            hashes |= reply.revoked_hashes

    # Workers

    def sync_record(self, *, confirm_without_record: bool = False) -> bool:
        """Bring Redis and the record up to date with each other. Return False if the data is still unconfirmed."""
        reply = self._confirm_data(may_confirm=confirm_without_record or bool(self._record.read_last_job_id()[0]))
        if reply.unconfirmed:
            return False
        recorded = self._record.read_last_job_id()
        current = (reply.cluster_id, max(reply.last_job_id, recorded[1]))
        if not current == recorded == self._synced_job_id:
            self._record.write_last_job_id(*current, sync=True)
            self._synced_job_id = current
        if reply.revoked_hashes:
            self._record.add_revoked_hashes(reply.revoked_hashes)
        return True

    def start_syncing(self) -> None:
        """Call `sync_record` periodically, until the process exits."""
        threading.Thread(target=self._sync_periodically, name="restore-guard", daemon=True).start()

    def _sync_periodically(self) -> None:
        unconfirmed_seconds = 0
        while True:
            try:
                is_confirmed = self.sync_record(confirm_without_record=unconfirmed_seconds >= _NEW_WORKER_DELAY_SECONDS)
                unconfirmed_seconds = 0 if is_confirmed else unconfirmed_seconds + _SYNC_SECONDS
            except (GridgateError, OSError) as error:
                log.warning("Cannot sync the last job id and the revoked tokens: error=%r", str(error))
            except Exception:
                log.exception("Cannot sync the last job id and the revoked tokens")
            time.sleep(_SYNC_SECONDS)
