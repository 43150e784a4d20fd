"""Observation and synchronization of a job's commands through files."""

import shlex
from pathlib import Path

from tests.harness.waiting import wait_until


class Marks:
    """A file to which commands append marker lines. A gate is a file that commands wait for and a test creates."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def build_write_command(self, text):
        """Return a shell command that appends `text`, which is unquoted and may contain `{}` or `$CCP_JOBID`."""
        return f"echo {text} >> {shlex.quote(str(self.path))}"

    def wrap_command(self, command, label=""):
        """Return `command` wrapped to append `start LABEL` and `end LABEL`, preserving its exit code."""
        start, end = self.build_write_command(f"start {label}"), self.build_write_command(f"end {label}")
        return f"{start}; ({command}); code=$?; {end}; exit $code"

    def build_wait_command(self, name="go"):
        """Return a shell command that blocks until `open_gate(name)` is called."""
        return f"until [ -e {shlex.quote(f'{self.path}.{name}')} ]; do sleep 0.05; done"

    def open_gate(self, name="go"):
        Path(f"{self.path}.{name}").touch()

    def read_lines(self):
        return self.path.read_text().splitlines()

    def count(self, prefix=""):
        """Return the number of lines that start with the whole words in `prefix`."""
        words = prefix.split()
        return sum(line.split()[: len(words)] == words for line in self.read_lines())

    def wait_for(self, prefix, count=1):
        wait_until(
            lambda: self.count(prefix) >= count, description=f"{count} lines starting with {prefix!r} in {self.path}"
        )
