"""Logging configuration for every gridgate process: line format, rate limiting and file rotation.

This module uses only the standard library, because the shim imports it.
"""

import atexit
import io
import logging
import os
import sys
import threading
import time
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path
lazy from importlib.metadata import version
lazy from urllib.parse import urlsplit

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 10 * 1024 * 1024
BACKUP_COUNT = 2
MAX_MESSAGE_LENGTH = 8000
MAX_TRACEBACK_LINES = 200

WINDOW_SECONDS = 60.0
MAX_IDENTICAL_MESSAGES = 3
MAX_SIMILAR_MESSAGES = 500
MAX_MESSAGE_GROUPS = 100

# C0 and C1 control characters, and the Unicode line and paragraph separators.
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029)}


def _sanitize_text(text: str) -> str:
    """Return `text` as one line of bounded length, with its control characters escaped."""
    if len(text) > MAX_MESSAGE_LENGTH:
        text = f"{text[:MAX_MESSAGE_LENGTH]}... ({len(text) - MAX_MESSAGE_LENGTH} characters omitted)"
    return text.translate(_ESCAPES)


class LineFormatter(logging.Formatter):
    """Formats a record as one line. Traceback lines are indented, so only a record can start in the first column."""

    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")
        lines = [f"{timestamp} {record.levelname} {record.name}: {record.getMessage().rstrip()}"]
        if record.exc_info and (error := record.exc_info[1]):
            lines += "".join(traceback.format_exception(error)).rstrip().split("\n")[-MAX_TRACEBACK_LINES:]
        return "\n    ".join(map(_sanitize_text, lines))


@dataclass
class _MessageGroup:
    """The current window's counters for similar messages: those with the same logger, level and format string."""

    written_counts: Counter[int] = field(default_factory=Counter)
    """By the hash of the formatted message."""
    traceback_origins: set[int] = field(default_factory=set)
    suppressed_count: int = 0
    last_suppressed: str = ""


def _hash_origin(error: BaseException) -> int:
    """Return a hash of the type of `error` and of the source lines in its traceback."""
    return hash((type(error), *((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))))


class RateLimitingHandler(logging.Handler):
    """Passes records to `target` up to the limits of each window, and reports how many it suppressed."""

    def __init__(self, target: logging.Handler, window_seconds: float = WINDOW_SECONDS) -> None:
        super().__init__()
        self._target = target
        self._window_seconds = window_seconds
        self._window_end = 0.0
        self._groups: dict[tuple[str, int, int], _MessageGroup] = {}
        self._timer: threading.Timer | None = None
        self._window_lock = threading.RLock()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            with self._window_lock:
                if time.monotonic() >= self._window_end:
                    self._end_window()
                    self._window_end = time.monotonic() + self._window_seconds
                self._write_or_suppress(record)
        except Exception:
            self.handleError(record)

    def close(self) -> None:
        """Report the pending counts. The logging module calls this at exit."""
        self._end_window()
        with suppress(OSError):
            self._target.close()
        super().close()

    def _get_group(self, record: logging.LogRecord) -> _MessageGroup:
        key = (record.name, record.levelno, hash(str(record.msg)))
        if key not in self._groups and len(self._groups) >= MAX_MESSAGE_GROUPS:
            key = (__name__, record.levelno, 0)  # One overflow group for each level.
        return self._groups.setdefault(key, _MessageGroup())

    def _write_or_suppress(self, record: logging.LogRecord) -> None:
        group = self._get_group(record)
        error = record.exc_info[1] if record.exc_info else None
        message = record.getMessage()
        message_with_error = f"{message} error={error!r}" if error else message
        message_hash = hash(message_with_error)
        if (
            group.written_counts[message_hash] >= MAX_IDENTICAL_MESSAGES
            or group.written_counts.total() >= MAX_SIMILAR_MESSAGES
        ):
            group.suppressed_count += 1
            group.last_suppressed = message_with_error[:MAX_MESSAGE_LENGTH]
            self._start_timer()
            return
        group.written_counts[message_hash] += 1
        if error:
            origin = _hash_origin(error)
            if origin in group.traceback_origins:
                record = logging.makeLogRecord(vars(record) | {"msg": message_with_error, "args": (), "exc_info": None})
            group.traceback_origins.add(origin)
        self._target.handle(record)

    def _start_timer(self) -> None:
        """End the window on time even if no further record arrives, so that the counts are reported."""
        if self._timer is None:
            self._timer = threading.Timer(self._window_end - time.monotonic(), self._end_window)
            self._timer.daemon = True
            with suppress(RuntimeError):  # No thread is available. The next record, or the exit, reports the counts.
                self._timer.start()

    def _end_window(self) -> None:
        with self._window_lock:
            if self._timer:
                self._timer.cancel()
            groups, self._groups = self._groups, {}
            self._timer, self._window_end = None, 0.0
            for (logger_name, level, _), group in groups.items():
                if group.suppressed_count:
                    summary = f"{group.suppressed_count} similar messages suppressed, the last: {group.last_suppressed}"
                    self._target.handle(logging.LogRecord(logger_name, level, "", 0, summary, (), None))


class _StreamHandler(logging.StreamHandler):  # type: ignore[type-arg]
    def handleError(self, record: logging.LogRecord) -> None:
        """Drop a record that cannot be written, as on a full disk. Report any other error as usual."""
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)


class _PrivateFileHandler(_StreamHandler, RotatingFileHandler):
    def _open(self) -> io.TextIOWrapper:
        """Open the file with mode 600, and with no buffer that could retain a failed write."""
        descriptor = os.open(self.baseFilename, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        return io.TextIOWrapper(io.FileIO(descriptor, "a"), "utf-8", "backslashreplace", write_through=True)


def _create_target(path: Path | None) -> logging.Handler:
    if path is None:
        return _StreamHandler(sys.stderr)
    handler = _PrivateFileHandler(path, maxBytes=MAX_FILE_BYTES, backupCount=BACKUP_COUNT, delay=True)
    # Open the file now, while descriptors are available. If that fails, each record tries again.
    with suppress(OSError):
        handler.stream = handler._open()
    return handler


def configure_logging(path: Path | None) -> None:
    """Send this process's log to the size-rotated file `path`, or to standard error if `path` is None.

    gridgate's loggers log from INFO, and all others from WARNING. Handlers that the root logger had are replaced.
    """
    target = _create_target(path)
    target.setFormatter(LineFormatter())
    logging.basicConfig(handlers=[RateLimitingHandler(target)], level=logging.WARNING, force=True)
    logging.getLogger("gridgate").setLevel(logging.INFO)
    logging.captureWarnings(True)


def log_role_start(role: str, node_name: str, redis_url: str) -> None:
    """Log that this process starts as `role`, and log its stop at exit. The credentials in `redis_url` are omitted."""
    url = urlsplit(redis_url)
    address = url.netloc.rpartition("@")[2] or url.path
    pid = os.getpid()
    log.info(
        "Role started: role=%s version=%s pid=%d node=%s redis=%s", role, version("gridgate"), pid, node_name, address
    )
    atexit.register(log.info, "Role stopped: role=%s pid=%d", role, pid)
