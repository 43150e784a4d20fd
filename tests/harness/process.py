"""Control of a single cluster process."""

import os
import signal as signals
import subprocess

from tests.harness.waiting import DEFAULT_TIMEOUT


class Role:
    """One process of a cluster, with no automatic restart. `argv` and `env` may be changed between starts."""

    def __init__(self, name, argv, env, log, cwd):
        self.name, self.argv, self.env, self.log, self.cwd = name, argv, env, log, cwd
        self.process = None

    @property
    def pid(self):
        return self.process.pid

    @property
    def alive(self):
        return self.process is not None and self.process.poll() is None

    def start(self):
        assert not self.alive, f"{self.name} is already running"
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.argv,
                env=self.env,
                cwd=self.cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self

    def signal(self, number):
        if self.alive:
            os.kill(self.pid, number)

    def wait(self, timeout=DEFAULT_TIMEOUT):
        """Wait for the process to exit, and return its exit code."""
        return self.process.wait(timeout)

    def kill(self):
        if self.alive:
            self.signal(signals.SIGKILL)
            self.wait()

    def stop(self):
        """Send SIGTERM, and return the exit code."""
        self.signal(signals.SIGTERM)
        self.resume()
        return self.wait()

    def pause(self):
        self.signal(signals.SIGSTOP)

    def resume(self):
        self.signal(signals.SIGCONT)

    def restart(self):
        """Send SIGKILL and start a new process, without waiting for it to be ready."""
        self.kill()
        return self.start()

    def read_logs(self):
        return self.log.read_text(errors="replace") if self.log.exists() else ""
