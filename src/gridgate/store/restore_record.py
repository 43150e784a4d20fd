"""A home directory's copy of what must survive a restore of Redis: the last job id, and the revoked tokens."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gridgate.files import write_file_atomically


class RestoreRecord:
    """Several processes update the files without a lock, so that a suspended one blocks no other."""

    def __init__(self, home: Path) -> None:
        self._job_id_path = home / "run" / "last-job-id"
        self._tokens_path = home / "run" / "revoked-tokens"

    def read_last_job_id(self) -> tuple[str | None, int]:
        """Return the cluster's id and its last job id, or (None, 0) if no worker has recorded them here."""
        with suppress(OSError, ValueError):
            cluster_id, job_id = self._job_id_path.read_bytes().split()
            return cluster_id.decode(), int(job_id)
        return None, 0

    def write_last_job_id(self, cluster_id: str, job_id: int, *, sync: bool) -> None:
        """Overwrite the record in place, which needs no free space. If a race lowers it, a worker raises it again."""
        content = f"{cluster_id:32} {job_id:20}\n".encode()
        try:
            descriptor = os.open(self._job_id_path, os.O_WRONLY)
        except FileNotFoundError:
            self._job_id_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_file_atomically(self._job_id_path, content)
            return
        try:
            os.write(descriptor, content)
            if sync:
                os.fdatasync(descriptor)
        finally:
            os.close(descriptor)

    def read_revoked_hashes(self) -> set[str]:
        try:
            return set(re.findall(r"^[0-9a-f]{64}$", self._tokens_path.read_text(errors="replace"), re.MULTILINE))
        except FileNotFoundError:
            return set()

    def add_revoked_hashes(self, hashes: Iterable[str]) -> None:
        self._tokens_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._tokens_path.open("a") as file:
            # The newline comes first, to end any line that a crash left incomplete.
            file.write("".join(f"\n{token_hash}" for token_hash in hashes))
            file.flush()
            os.fsync(file.fileno())
