"""Drives one installation of gridgate, released or current, through its public interfaces.

This module imports neither gridgate nor tests.harness, so that it works with any version.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

CURRENT_CLI = (sys.executable, "-P", "-m", "gridgate")
TIMEOUT_SECONDS = 60


def wait_until(condition, description):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Timed out after {TIMEOUT_SECONDS} s waiting for {description}.")
        time.sleep(0.05)
    return value


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_processes(processes):
    """Send SIGKILL to each process in order, and wait until all have exited."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not any(map(is_running, processes)), f"the exit of {processes}")


def find_processes(root):
    """Return the processes whose arguments, environment or working directory name a path under `root`."""
    found = []
    for process in psutil.process_iter(["cmdline", "environ", "cwd"]):
        info = process.info
        texts = [*(info["cmdline"] or []), *(info["environ"] or {}).values(), f"{info['cwd']}/"]
        if process.pid != os.getpid() and any(f"{root}/" in text for text in texts) and is_running(process):
            found.append(process)
    return found


@contextmanager
def create_root_directory():
    """Yield a directory that holds `home` and `work`. On exit, kill its processes and delete it."""
    # pytest's tmp_path is too long for a unix socket.
    root = Path(tempfile.mkdtemp(prefix="gg-upgrade-")).resolve()
    for name in ("home", "work"):
        (root / name).mkdir()
    try:
        yield root
    finally:
        while processes := find_processes(root):
            kill_processes(processes)
        shutil.rmtree(root)


def build_mark_command(text):
    """Return shell code that appends `text` to the file `marks` in the working directory."""
    return f"echo {text} >> marks"


def build_wait_command(gate):
    """Return shell code that blocks until `Installation.open_gate(gate)`."""
    return f"until [ -e gate-{gate} ]; do sleep 0.1; done"


def read_records(path, job_name):
    """Return the lines of `path` whose first word is `job_name`, without that word."""
    lines = path.read_text().splitlines() if path.exists() else []
    return [rest for name, _, rest in (line.partition(" ") for line in lines) if name == job_name]


class Installation:
    """The command line `cli`, with GRIDGATE_HOME set to `root/home` and `root/work` as its working directory."""

    def __init__(self, cli, root, environment=None):
        self.cli, self.root = list(cli), root
        self.home, self.work_directory = root / "home", root / "work"
        self.redis_socket = self.home / "run" / "redis.sock"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("GRIDGATE_")}
        self.environment = inherited | {"GRIDGATE_HOME": str(self.home)} | (environment or {})
        self.web_url = None
        self._children = []

    def run_cli(self, *arguments, exit_code=0, environment=None):
        """Return the command's standard output as bytes. `exit_code=None` accepts any exit code."""
        result = subprocess.run(
            [*self.cli, *map(str, arguments)],
            env=self.environment | (environment or {}),
            cwd=self.work_directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=2 * TIMEOUT_SECONDS,
        )
        assert exit_code in (None, result.returncode), (
            f"{arguments} exited with {result.returncode}, expected {exit_code}:\n"
            + (result.stdout + result.stderr).decode(errors="replace")
        )
        return result.stdout

    def run_json(self, *arguments, **options):
        return json.loads(self.run_cli(*arguments, "--json", **options))

    def spawn_cli(self, *arguments, environment=None):
        """Start a command in the background, with its output in `home/logs/background.log`."""
        (self.home / "logs").mkdir(exist_ok=True)
        with (self.home / "logs" / "background.log").open("ab") as log:
            process = subprocess.Popen(
                [*self.cli, *map(str, arguments)],
                env=self.environment | (environment or {}),
                cwd=self.work_directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._children.append(process)
        return process

    def kill_children(self):
        """Kill and reap the processes of `spawn_cli`."""
        for process in self._children:
            process.kill()
            process.wait()

    def start_node(self, name, cores, group):
        environment = {"GRIDGATE_NODE_GROUPS": group}
        return self.spawn_cli("serve", "node", "--name", name, "--cores", cores, environment=environment)

    def start_web_server(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.spawn_cli("serve", "web", environment={"GRIDGATE_WEB_PORT": str(port)})
        self.web_url = f"http://127.0.0.1:{port}"

        def is_listening():
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                return True

        wait_until(is_listening, f"the web server on port {port}")

    def request_api(self, token, path, body=None):
        """GET `/api/{path}`, or POST if `body` is given, and return the decoded response."""
        request = urllib.request.Request(
            f"{self.web_url}/api/{path}",
            data=None if body is None else json.dumps(body).encode(),
            headers={"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=TIMEOUT_SECONDS) as response:
            return json.load(response)

    def get_supervised_processes(self):
        """Return the supervisor, followed by its roles. The shim is not one of them."""
        supervisor = psutil.Process(int((self.home / "run" / "supervisor.pid").read_text()))
        return [supervisor, *supervisor.children()]

    def open_gate(self, gate):
        (self.work_directory / f"gate-{gate}").touch()

    def read_records(self, file_name, job_name):
        return read_records(self.work_directory / file_name, job_name)

    def read_marks(self, job_name):
        return self.read_records("marks", job_name)

    def read_filter_calls(self, job_name):
        """Return (action, evaluation id) for each call that the filter CallLogger received for the job."""
        return [(action, int(number)) for action, number in map(str.split, self.read_records("calls", job_name))]
