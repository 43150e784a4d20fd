"""An adapter from a local process to the container interface of pytest-celery."""

import signal as signals

from pytest_celery import CeleryTestContainer


class ProcessContainer(CeleryTestContainer):
    def __init__(self, role, url):
        self.role, self._url = role, url.replace("unix://", "redis+socket://")

    @property
    def id(self):
        return str(self.role.pid)

    @property
    def name(self):
        return self.role.name

    @property
    def status(self):
        return "running" if self.role.alive else "exited"

    @property
    def celeryconfig(self):
        return {"url": self._url, "host_url": self._url}

    def ready(self):
        return self.role.alive

    def reload(self):
        """Do nothing, because no state is cached."""

    def logs(self):
        return self.role.read_logs()

    def kill(self, signal="SIGKILL"):
        self.role.signal(signals.Signals[signal] if isinstance(signal, str) else signal)
        self.role.wait()

    def restart(self, timeout=None):
        self.role.restart()
