"""Runs supervisord so that it survives a full disk: `python -m gridgate.embedded.supervisord_main -c CONFIG`.

supervisord reports a failed write to a log on its standard error, which is a file on the same disk, and exits when
that fails too. It also exits if a rotation fails.
"""

from contextlib import suppress

from supervisor import loggers, supervisord  # type: ignore[import-untyped]

_rotate_log = loggers.RotatingFileHandler.doRollover


def _drop_record(_handler: loggers.Handler) -> None:
    """Replaces the report of a failed write."""


def _rotate_or_reopen_log(handler: loggers.RotatingFileHandler) -> None:
    """Runs after each record. A failed rotation leaves the file closed, and the next call reopens it."""
    with suppress(OSError):
        if handler.stream.closed:
            handler.reopen()
        _rotate_log(handler)


if __name__ == "__main__":
    loggers.Handler.handleError = _drop_record
    loggers.RotatingFileHandler.doRollover = _rotate_or_reopen_log
    supervisord.main()
