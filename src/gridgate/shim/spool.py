"""The paths in a node's spool, its private directory. See docs/status-files.md."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

type Stream = Literal["stdout", "stderr"]
STREAMS: tuple[Stream, Stream] = ("stdout", "stderr")

_JOBS_PER_OUTPUT_DIRECTORY = 1000


class Spool:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.status_file = path / "status"
        # The shim's own files keep their names from release 0.1.0, so that a worker finds a shim of that release.
        self.lock = path / "keeper.lock"
        self.log = path / "keeper.log"
        self.archive_directory = path / "archive"
        self.capture_directory = path / "capture"
        self.output_directory = path / "output"

    def create_directories(self) -> None:
        for directory in (self.path, self.archive_directory, self.capture_directory, self.output_directory):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def delete_temporary_files(self) -> None:
        """Delete what `write_file_atomically` left behind if a shim was killed. The caller must hold the lock."""
        for path in (*self.path.glob(f".{self.status_file.name}.*"), *self.archive_directory.glob(".*.json.gz.*")):
            path.unlink()

    def get_output_directory(self, job_id: int) -> str:
        return f"{self.output_directory}/{job_id // _JOBS_PER_OUTPUT_DIRECTORY}"

    def get_output_path(self, job_id: int, ordinal: int, attempt: int, stream: Stream) -> Path:
        return Path(f"{self.get_output_directory(job_id)}/{job_id}.{ordinal}.{attempt}.{stream}")

    def get_capture_path(self, name: str, stream: Stream) -> str:
        return f"{self.capture_directory}/{name}.{stream}"

    @contextmanager
    def open_socket_address(self) -> Iterator[str]:
        """Yield the socket's path relative to a descriptor, because its full path may exceed the limit of 107 bytes."""
        directory_descriptor = os.open(self.path, os.O_PATH)
        try:
            yield f"/proc/self/fd/{directory_descriptor}/keeper.sock"
        finally:
            os.close(directory_descriptor)
