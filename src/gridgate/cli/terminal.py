"""Output of text, tables and JSON. Control characters are escaped, to prevent terminal escape injection."""

import re
import sys
from collections.abc import Iterable, Sequence

import click
import msgspec
lazy from rich.cells import cell_len, set_cell_size

from gridgate.model.codec import encode

# DEL, the C1 control characters, the Unicode line separators and the bidirectional formatting characters.
_HIGH_CONTROL_CHARACTERS = "\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069"
_UNSAFE_IN_LINE = re.compile(f"[\x00-\x1f{_HIGH_CONTROL_CHARACTERS}]")
_UNSAFE_IN_TEXT = re.compile(f"[\x00-\x08\x0b-\x1f{_HIGH_CONTROL_CHARACTERS}]")
_UNSAFE_IN_JOB_OUTPUT = re.compile(f"(?!\x1b\\[[0-9;]*m)[\x00-\x08\x0b\x0c\x0e-\x1f{_HIGH_CONTROL_CHARACTERS}]")
_UNSAFE_IN_JSON = re.compile(f"[{_HIGH_CONTROL_CHARACTERS}]")
_MAX_COLUMN_WIDTH = 48
_STATE_COLORS = frozendict(
    dict.fromkeys(["Finished", "NORMAL", "online"], "green")
    | dict.fromkeys(["Running", "RUNNING"], "cyan")
    | dict.fromkeys(["Canceling", "Canceled", "WARNING", "CANCEL", "NOEXEC", "draining"], "yellow")
    | dict.fromkeys(["Failed", "ERROR", "UNKNOWN", "unreachable"], "red")
)


def _escape_match(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]


def escape_line(value: object) -> str:
    """Return `value` as a single line with all control characters escaped, or an empty string for None."""
    return _UNSAFE_IN_LINE.sub(_escape_match, "" if value is None else str(value))


def escape_job_output(text: str) -> str:
    """Return `text` with control characters escaped, except for tabs, line breaks and color sequences."""
    return _UNSAFE_IN_JOB_OUTPUT.sub(_escape_match, text)


def write_stdout(text: str) -> None:
    """Write and flush `text` without escaping it."""
    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()


def print_text(text: str) -> None:
    """Print `text` to standard output, with exactly one trailing newline."""
    write_stdout(_UNSAFE_IN_TEXT.sub(_escape_match, text.replace("\r\n", "\n")).rstrip("\n") + "\n")


def print_message(message: object) -> None:
    """Print `message` to standard error."""
    print(_UNSAFE_IN_TEXT.sub(_escape_match, str(message)), file=sys.stderr)


def print_note(note: str) -> None:
    print_message(f"Note: {note}")


def print_error(error: object) -> None:
    print_message(f"gridgate: {error}")


def _format_json(value: object) -> str:
    text = msgspec.json.format(encode(value), indent=2).decode()
    return _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def print_json(value: object) -> None:
    write_stdout(_format_json(value) + "\n")


def print_json_pages(pages: Iterable[Sequence[object]]) -> None:
    """Print the items of `pages` as one JSON array, keeping only one page in memory."""
    has_items = False
    for page in filter(None, pages):
        elements = _format_json(page).removeprefix("[").removesuffix("\n]")
        write_stdout(("," if has_items else "[") + elements)
        has_items = True
    write_stdout("\n]\n" if has_items else "[]\n")


def _get_display_width(text: str) -> int:
    # The ASCII case avoids importing rich.
    return len(text) if text.isascii() else cell_len(text)


def truncate_text(text: str, max_width: int) -> str:
    """Return `text` shortened to `max_width` terminal columns, with an ellipsis if it was longer."""
    if _get_display_width(text) <= max_width:
        return text
    return set_cell_size(text, max_width - 1) + "…"


class _Table:
    """A table printed one page at a time. On a terminal, long cells are truncated, except in the last column."""

    def __init__(self, headings: Sequence[str]) -> None:
        self._headings = headings
        self._widths = [0] * len(headings)
        self._is_terminal = sys.stdout.isatty()
        self.has_rows = False

    def print_rows(self, rows: Iterable[Sequence[object]]) -> None:
        escaped_rows = [[escape_line(value) for value in row] for row in rows]
        if escaped_rows and not self.has_rows:
            escaped_rows.insert(0, list(self._headings))
            self.has_rows = True
        for index, column in enumerate(zip(*escaped_rows, strict=True)):
            required_width = max(self._widths[index], *map(_get_display_width, column))
            self._widths[index] = min(required_width, _MAX_COLUMN_WIDTH)
        write_stdout("".join(map(self._format_row, escaped_rows)))

    def _format_row(self, row: list[str]) -> str:
        cells = []
        for heading, text, width in zip(self._headings, row[:-1], self._widths, strict=False):
            if self._is_terminal:
                text = truncate_text(text, width)
            padding = " " * (width - _get_display_width(text))
            if self._is_terminal and heading == "STATE" and text in _STATE_COLORS:
                text = click.style(text, fg=_STATE_COLORS[text])
            cells.append(text + padding)
        return "  ".join([*cells, row[-1]]).rstrip() + "\n"


def print_table_pages(headings: Sequence[str], pages: Iterable[Iterable[Sequence[object]]], empty_message: str) -> None:
    """Print the rows of `pages` as one table, or `empty_message` if there are none."""
    table = _Table(headings)
    for rows in pages:
        table.print_rows(rows)
    if not table.has_rows:
        print_message(empty_message)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], empty_message: str) -> None:
    print_table_pages(headings, [rows], empty_message)


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """Print aligned name and value pairs, omitting those whose value is None or empty."""
    escaped_fields = [(escape_line(name), text) for name, value in fields if (text := escape_line(value))]
    name_width = max(len(name) for name, _ in escaped_fields)
    write_stdout("".join(f"{name:{name_width}}  {text}\n" for name, text in escaped_fields))
