"""The entry point of the `gridgate` command, which maps exceptions to messages and exit codes."""

import gc
import os
import sys
from typing import NoReturn

lazy import click

lazy from gridgate.cli.commands import gridgate
lazy from gridgate.cli.terminal import print_error
lazy from gridgate.errors import GridgateError, InvalidInput

_STDOUT_FD = 1
_STDERR_FD = 2
_GC_THRESHOLD = 200_000


def _run_command() -> int:
    """Run the command in `sys.argv`, and return its exit code."""
    try:
        # Force buffered streams: under PYTHONUNBUFFERED, a write interrupted by a signal silently drops its remainder.
        sys.stdout = os.fdopen(_STDOUT_FD, "w", closefd=False)
        sys.stderr = os.fdopen(_STDERR_FD, "w", buffering=1, errors="backslashreplace", closefd=False)
        exit_code = gridgate.main(prog_name="gridgate", standalone_mode=False)
        sys.stdout.flush()
        return int(exit_code or 0)
    except click.ClickException as error:
        error.show()
        return InvalidInput.exit_code
    except click.Abort:
        return 1
    except BrokenPipeError:
        # The interpreter flushes both streams again at exit, which would print another BrokenPipeError.
        for descriptor in (_STDOUT_FD, _STDERR_FD):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        return 1
    except GridgateError as error:
        print_error(error)
        return error.exit_code
    except UnicodeError as error:
        print_error(f"An argument or environment variable is not valid UTF-8: {error}")
        return InvalidInput.exit_code
    except OSError as error:
        print_error(error)
        return 1
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        print_error(f"Unexpected {type(error).__name__}: {error}. Set PYTHONDEVMODE=1 for the traceback.")
        return 1


def main() -> NoReturn:
    # Imports allocate many objects and no garbage. Garbage collection during imports and at exit would take about 10%
    # of a short command's run time, so the imports above are lazy and run after the threshold is raised.
    gc.set_threshold(_GC_THRESHOLD)
    try:
        exit_code = _run_command()
    except KeyboardInterrupt:
        exit_code = 1
    gc.freeze()
    sys.exit(exit_code)
