"""Substitutes a subjob's value for the placeholders in its command line and paths.

A placeholder is `{}` in the Unix dialect and `*` in the HpcPack dialect. A number is inserted as text. An item of a
list is inserted as text only in paths: in the command line it becomes a quoted reference to an environment variable,
so that the shell never parses it as code.
"""

import re
import shlex
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gridgate.model.job import Dialect, Job, Task, TaskType
from gridgate.model.limits import MAX_PATH_LENGTH

ITEM_VARIABLE = "GRIDGATE_ITEM"
_QUOTED_ITEM_VARIABLE = "GRIDGATE_ITEM_QUOTED"

_PLACEHOLDER_PATTERNS = frozendict(
    {
        Dialect.UNIX: re.compile(r"(?P<literal>\{\{\}\})|\{(?::(?P<width>[0-9]{1,2})d?)?\}"),
        Dialect.HPC_PACK: re.compile(r"(?P<literal>\^[*^])|\*+"),
    }
)
_TYPES_WITHOUT_PLACEHOLDERS = (TaskType.BASIC, TaskType.START_STEP, TaskType.END_STEP)
_ITEM_REFERENCE_BY_QUOTE = frozendict(
    {"": f'"${ITEM_VARIABLE}"', "'": f"'\"${ITEM_VARIABLE}\"'", '"': f"${{{ITEM_VARIABLE}}}"}
)
# Matches a call such as `bash -e -c SCRIPT`. Group 1 is the script, with its quotes.
_NESTED_SHELL_CALL = re.compile(
    r"(?<![\w.-])(?:ba|da|k|z)?sh(?: +(?:-[a-z-]{1,20}|pipefail|errexit|nounset)){0,8}? +-[a-z]{0,8}c[a-z]{0,8} +"
    r"""((?:'[^']*'|"(?:[^"\\]|\\.)*+"|\\.|[^\s'"\\;&|<>()`])++)""",
    re.DOTALL,
)


class ExpandedCommand(NamedTuple):
    command: str
    stdin: str
    stdout: str
    stderr: str
    workdir: str


def get_shell(job: Job) -> str:
    return job.shell or ("sh" if job.dialect == Dialect.UNIX else "bash")


def should_fail_dependents(job: Job) -> bool:
    return job.dialect == Dialect.UNIX if job.fail_dependent_tasks is None else job.fail_dependent_tasks


def get_subjob_index(task: Task, ordinal: int) -> int:
    """Return the index that users see for the subjob with the zero-based `ordinal` in `task`."""
    if task.type in _TYPES_WITHOUT_PLACEHOLDERS:
        return 0
    return ordinal + 1 if task.sweep is None else task.sweep[ordinal]


def _unescape_literal(escape: re.Match[str]) -> str:
    return "{}" if escape[0] == "{{}}" else escape[0][1]


def _split_at_placeholders(text: str, dialect: Dialect) -> Iterator[tuple[str, str | None]]:
    """Yield each literal segment with the format spec of the placeholder after it, or None if there is none."""
    end = 0
    for match in _PLACEHOLDER_PATTERNS[dialect].finditer(text):
        before, end = text[end : match.start()], match.end()
        if match["literal"]:
            yield before + _unescape_literal(match), None
        else:
            yield before, (match["width"] or "") if dialect == Dialect.UNIX else f"0{len(match[0])}"
    yield text[end:], None


def _build_format_string(text: str, dialect: Dialect, *, apply_widths: bool) -> str:
    """Convert `text` to a template for `str.format` with one argument."""
    segments = []
    for literal, width in _split_at_placeholders(text, dialect):
        segments.append(literal.replace("{", "{{").replace("}", "}}"))
        if width is not None:
            segments.append(f"{{0:{width}}}" if apply_widths else "{0}")
    return "".join(segments)


def _update_quote_stack(text: str, quote_stack: list[str]) -> None:
    """Scan `text`, and update `quote_stack`: the closing characters of the shell's open quotes and parentheses."""
    escaped = False
    for index, char in enumerate(text):
        innermost = quote_stack[-1] if quote_stack else ""
        if escaped:
            escaped = False
        elif innermost == "'":
            if char == "'":
                quote_stack.pop()
        elif char == "\\":
            escaped = True
        elif char == innermost:
            quote_stack.pop()
        elif char == "(" and (innermost != '"' or text[index - 1 : index] == "$"):
            quote_stack.append(")")
        elif char == "`" or (char in "'\"" and innermost != '"'):
            quote_stack.append(char)


def _iter_placeholder_quotes(text: str, dialect: Dialect) -> Iterator[tuple[re.Match[str], str]]:
    """Yield each placeholder with the quote character that encloses it, or "" if it is unquoted."""
    quote_stack: list[str] = []
    end = 0
    for placeholder in _PLACEHOLDER_PATTERNS[dialect].finditer(text):
        _update_quote_stack(text[end : placeholder.start()], quote_stack)
        end = placeholder.end()
        if not placeholder["literal"]:
            yield placeholder, quote_stack[-1] if quote_stack and quote_stack[-1] in "'\"" else ""


def _find_nested_shell_quotes(text: str, dialect: Dialect) -> dict[int, str]:
    """Return, by offset, the placeholders in the script of a nested shell, each with its quote in that script."""
    quote_by_offset: dict[int, str] = {}
    for call in _NESTED_SHELL_CALL.finditer(text):
        script = shlex.split(call[1])[0]
        # In `sh -c {}` the items are meant as commands.
        if not _PLACEHOLDER_PATTERNS[dialect].fullmatch(script):
            matches = _PLACEHOLDER_PATTERNS[dialect].finditer(text, *call.span(1))
            offsets = [match.start() for match in matches if not match["literal"]]
            quotes = [quote for _, quote in _iter_placeholder_quotes(script, dialect)]
            quote_by_offset.update(zip(offsets, quotes, strict=False))
    return quote_by_offset


def _build_item_command(text: str, dialect: Dialect) -> str:
    """Replace each placeholder with a reference to the item's variable that is one word within any quotes."""
    nested_quotes = _find_nested_shell_quotes(text, dialect)
    references = {}
    for placeholder, quote in _iter_placeholder_quotes(text, dialect):
        if (nested_quote := nested_quotes.get(placeholder.start())) is None:
            references[placeholder.start()] = _ITEM_REFERENCE_BY_QUOTE[quote]
        else:
            # Close the quotes of both shells, insert the reference, and reopen them.
            escaped = nested_quote and f"\\{nested_quote}"
            references[placeholder.start()] = f'{quote}{escaped}"${_QUOTED_ITEM_VARIABLE}"{escaped}{quote}'
    return _PLACEHOLDER_PATTERNS[dialect].sub(
        lambda placeholder: references.get(placeholder.start()) or _unescape_literal(placeholder), text
    )


def get_item_variables(command: str, item: str) -> dict[str, str]:
    """Return the environment variables that the expanded `command` of a sweep over items needs."""
    if _QUOTED_ITEM_VARIABLE in command:
        return {ITEM_VARIABLE: item, _QUOTED_ITEM_VARIABLE: shlex.quote(item)}
    return {ITEM_VARIABLE: item}


def has_placeholder(text: str, dialect: Dialect) -> bool:
    return any(not placeholder["literal"] for placeholder in _PLACEHOLDER_PATTERNS[dialect].finditer(text))


def create_expander(job: Job, task: Task) -> Callable[[int], ExpandedCommand]:
    """Return a function from a subjob's ordinal in `task` to its command line and paths.

    The command of a sweep over items also needs the environment from `get_item_variables`.
    """
    unexpanded = ExpandedCommand(task.command_line, task.stdin, task.stdout, task.stderr, task.workdir)
    if task.type in _TYPES_WITHOUT_PLACEHOLDERS:
        return lambda _: unexpanded
    formats = [_build_format_string(text, job.dialect, apply_widths=task.each is None) for text in unexpanded]
    if (items := task.each) is not None:
        command = _build_item_command(task.command_line, job.dialect)
        # An item that is truncated here is too long for a path anyway.
        return lambda ordinal: ExpandedCommand(
            command, *(text.format(items[ordinal][: MAX_PATH_LENGTH + 1]) for text in formats[1:])
        )

    def expand(ordinal: int) -> ExpandedCommand:
        index = get_subjob_index(task, ordinal)
        return ExpandedCommand(*[text and text.format(index) for text in formats])

    return expand
