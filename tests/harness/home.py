"""A temporary home directory, in which tests run the real `gridgate` command."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.harness.waiting import DEFAULT_TIMEOUT, wait_until

GRIDGATE = [sys.executable, "-P", "-m", "gridgate"]


def _format_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_format_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_format_toml, value)) + "]"
    return json.dumps(value, default=str, ensure_ascii=False)


class Home:
    """A temporary GRIDGATE_HOME (`home`) and a working directory for jobs (`work`), with no processes running.

    `settings` is gridgate.toml as a dict. `files` maps paths relative to `home` to their content.
    """

    existing = []  # noqa: RUF012 - all open instances, whose logs are added to failure reports

    def __init__(self, settings=None, files=None, env=None):
        # Not under pytest's tmp_path, which is too long for a unix socket path and unreadable by other accounts.
        self.root = Path(tempfile.mkdtemp(prefix="gg-")).resolve()
        self.root.chmod(0o755)
        self.home, self.work = self.root / "home", self.root / "work"
        (self.home / "logs").mkdir(parents=True)
        self.work.mkdir()
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("GRIDGATE_")}
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{self.env['PATH']}"
        self.env |= {"GRIDGATE_HOME": str(self.home), **(env or {})}
        self.configure(settings or {})
        for name, content in (files or {}).items():
            self.write(name, content)
        self._spawned = []
        Home.existing.append(self)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def configure(self, settings):
        """Replace gridgate.toml with `settings`, without reloading it."""
        lines = []
        for section, values in settings.items():
            lines += [f"[{section}]", *(f"{json.dumps(key)} = {_format_toml(value)}" for key, value in values.items())]
        self.write("gridgate.toml", "\n".join(lines) + "\n")

    def write(self, name, content):
        """Write `content` to `name` in the home directory, and return the path. A `#!` script is made executable."""
        path, data = self.home / name, content.encode() if isinstance(content, str) else content
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        if data.startswith(b"#!"):
            path.chmod(0o755)
        return path

    def spawn(self, *args, env=None, **options):
        """Start `gridgate` with `args`, and return its Popen. By default its output is piped as text."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.work, "text": True, **pipes, **options}
        process = subprocess.Popen([*GRIDGATE, *map(str, args)], env=self.env | (env or {}), **options)
        self._spawned.append(process)
        return process

    def run_cli(self, *args, code=None, input=None, timeout=2 * DEFAULT_TIMEOUT, **options):
        """Run `gridgate` with `args`, and return its CompletedProcess. Assert the exit `code` unless it is None."""
        process = self.spawn(*args, stdin=subprocess.PIPE, **options)
        stdout, stderr = process.communicate(input, timeout)
        assert code in (None, process.returncode), f"{args} exited {process.returncode}:\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)

    def run_json(self, *args, code=0, **options):
        return json.loads(self.run_cli(*args, "--json", code=code, **options).stdout)

    def list_processes(self):
        """Return the processes whose arguments, environment or cwd refer to `root`, and their descendants."""
        matches, root_prefix = set(), f"{self.root}/"
        for process in psutil.process_iter(["cmdline", "environ", "cwd"]):
            info = process.info
            strings = [*(info["cmdline"] or []), *(info["environ"] or {}).values(), f"{info['cwd']}/"]
            if process.pid != os.getpid() and any(root_prefix in string for string in strings):
                with suppress(psutil.Error):
                    matches |= {process, *process.children(recursive=True)}
        return [process for process in matches if _is_running(process)]

    def read_logs(self, lines=40):
        paths = sorted(self.root.glob("*/logs/*.log")) + sorted(self.root.glob("*/spool/*/*.log"))
        tails = ((path, path.read_text(errors="replace").splitlines()[-lines:]) for path in paths)
        return "\n".join(f"--- {path}\n" + "\n".join(tail) for path, tail in tails)

    def close(self):
        def kill_remaining_processes():
            remaining = self.list_processes()
            for process in remaining:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            return not remaining

        wait_until(kill_remaining_processes)
        for process in self._spawned:
            with process:
                process.kill()
        shutil.rmtree(self.root, ignore_errors=True)
        if self in Home.existing:
            Home.existing.remove(self)


def _is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
