"""The result of an activation filter."""

from datetime import datetime
from enum import IntEnum
from typing import Self

from msgspec import Struct


class VerdictCode(IntEnum):
    """The values are the exit codes of a program filter."""

    START = 0
    BLOCK = 1
    RESERVE = 2
    HOLD = 3
    FAIL = 4


class Verdict(Struct, frozen=True):
    code: VerdictCode
    reason: str = ""
    until: float | None = None
    """The end of a hold, in seconds since the epoch."""
    units: int | None = None
    problem: str | None = None
    """The code under which `gridgate status` reports the hold."""

    @classmethod
    def start(cls, *, units: int | None = None) -> Self:
        """Start the job. With `units`, it holds at most that many, and the rest of its allocation is released."""
        return cls(VerdictCode.START, units=units)

    @classmethod
    def block(cls, why: str = "") -> Self:
        """Wait, and let no job of equal or lower priority start meanwhile."""
        return cls(VerdictCode.BLOCK, why)

    @classmethod
    def reserve(cls, why: str = "") -> Self:
        """Wait, and keep the provisional allocation."""
        return cls(VerdictCode.RESERVE, why)

    @classmethod
    def hold(cls, why: str = "", until: datetime | float | None = None, *, problem: str | None = None) -> Self:
        """Hold the job until `until`, or for the default hold duration. A naive datetime is local time.

        With the code `problem`, the cause is a fault that `gridgate status` reports.
        """
        end_time = until.timestamp() if isinstance(until, datetime) else until
        return cls(VerdictCode.HOLD, why, end_time, problem=problem)

    @classmethod
    def fail(cls, why: str = "") -> Self:
        return cls(VerdictCode.FAIL, why)
