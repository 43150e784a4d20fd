"""Queries a licence server through a command that prints FlexLM's `lmstat -a` format or `name total used` lines."""

import re
import subprocess
import time
from collections import Counter
from dataclasses import dataclass, field

_LMSTAT_FEATURE_LINE = re.compile(
    r"Users of (\S+):\s+\(Total of (\d+) licenses? issued;\s+Total of (\d+) licenses? in use\)"
)
_LMSTAT_USER_LINE = re.compile(r"\s+(\S+) .*\(\S+ \d+\), start .*?(?:, (\d+) licenses)?(?:\s+\(linger.*)?\s*")
_PLAIN_LINE = re.compile(r"\s*(\S+)\s+(\d+)\s+(\d+)\s*")
_CACHE_SECONDS = 1


class LicenseQueryError(Exception):
    """The command failed, or its output lacks a required licence."""

    problem_code = "license-server-unreadable"


class LicenseNotListedError(LicenseQueryError):
    """The server lacks a licence: its name is misspelt, or its vendor daemon is down."""

    problem_code = "license-not-listed"


@dataclass
class LicenseUsage:
    total: int
    used: int
    used_by_user: Counter[str] | None = None
    """None if the server does not report who holds the tokens."""


@dataclass
class ServerStatus:
    timestamp: float
    licenses: dict[str, LicenseUsage] = field(default_factory=dict)


def parse_status(text: str) -> dict[str, LicenseUsage]:
    """Return the usage of each licence in the command's output `text`, by lower-case name."""
    licenses: dict[str, LicenseUsage] = {}
    used_by_user: Counter[str] = Counter()
    for line in text.splitlines():
        if match := _LMSTAT_FEATURE_LINE.match(line):
            # lmstat lists a licence once for each server that provides it.
            usage = licenses.setdefault(match[1].lower(), LicenseUsage(0, 0, Counter()))
            usage.total += int(match[2])
            usage.used += int(match[3])
            used_by_user = usage.used_by_user if usage.used_by_user is not None else Counter()
        elif line.startswith("Users of"):
            # A licence without counts. Its users must not be added to the previous licence.
            used_by_user = Counter()
        elif match := _LMSTAT_USER_LINE.fullmatch(line):
            used_by_user[match[1]] += int(match[2] or 1)
        elif match := _PLAIN_LINE.fullmatch(line):
            licenses[match[1].lower()] = LicenseUsage(int(match[2]), int(match[3]))
    return licenses


class LicenseServer:
    """Runs the status command, and caches its result or its error for _CACHE_SECONDS."""

    def __init__(self, command: list[str], timeout: float) -> None:
        self._command = command
        self._timeout = timeout
        self._cached_result: ServerStatus | LicenseQueryError | None = None
        self._cached_at = 0.0

    def get_status(self) -> ServerStatus:
        """Return the server's status, or raise LicenseQueryError."""
        if self._cached_result is None or time.monotonic() - self._cached_at > _CACHE_SECONDS:
            self._cached_result = self._run_command()
            self._cached_at = time.monotonic()
        if isinstance(self._cached_result, LicenseQueryError):
            raise self._cached_result
        return self._cached_result

    def invalidate_cache(self) -> None:
        """Discard a cached status. A cached error is kept, so that a failing server is not queried more often."""
        if isinstance(self._cached_result, ServerStatus):
            self._cached_result = None

    def _run_command(self) -> ServerStatus | LicenseQueryError:
        start_time = time.time()
        try:
            result = subprocess.run(
                self._command, capture_output=True, text=True, errors="replace", timeout=self._timeout
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return LicenseQueryError(error)
        licenses = parse_status(result.stdout)
        if result.returncode or not licenses:
            last_line = (result.stderr.strip() or result.stdout.strip()).rpartition("\n")[2]
            return LicenseQueryError(
                f"{self._command[0]} exited with {result.returncode} and listed {len(licenses)} licences. {last_line}"
            )
        return ServerStatus(start_time, licenses)
