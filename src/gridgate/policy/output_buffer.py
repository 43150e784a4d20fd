"""Bounded capture of a filter's output."""

import os

from gridgate.policy.messages import NoResponseError

READ_SIZE = 64 * 1024
_MAX_OUTPUT_MIB = 1
_TAIL_BYTES = 4096


class OutputBuffer:
    """Keeps the tail of what a filter writes to stdout and stderr during one call."""

    def __init__(self) -> None:
        self.tail = b""
        self._total_bytes = 0

    def read_chunk(self, descriptor: int) -> bool:
        """Read once from `descriptor`, and return False at end of file. Raise NoResponseError past the limit."""
        data = os.read(descriptor, READ_SIZE)
        self.tail = (self.tail + data)[-_TAIL_BYTES:]
        self._total_bytes += len(data)
        if self._total_bytes > _MAX_OUTPUT_MIB * 1024 * 1024:
            raise NoResponseError("crash", f"it wrote more than {_MAX_OUTPUT_MIB} MiB of output")
        return bool(data)

    @property
    def last_line(self) -> str:
        return self.tail.strip().rpartition(b"\n")[2].decode(errors="replace")
