"""Starts the web server or Flower for a test cluster."""

import socket
from contextlib import suppress

from tests.harness import wait_until
from tests.harness.system import find_free_port


class HttpServer:
    """The role `web` or `flower`, listening on a free port."""

    def __init__(self, cluster, role="web", env=None, prefix=()):
        self.cluster = cluster
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        env = {f"GRIDGATE_{role.upper()}_PORT": str(self.port), **(env or {})}
        self.process = cluster.serve(role, env=env, prefix=prefix)
        self.wait_until_listening()

    def wait_until_listening(self):
        def is_listening():
            assert self.process.alive, self.process.read_logs()
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return True

        wait_until(is_listening)


class WebServer(HttpServer):
    """The web server, with a token for the local account that is not an administrator's."""

    def __init__(self, cluster, env=None, prefix=()):
        super().__init__(cluster, env=env, prefix=prefix)
        self.local_user = cluster.service.whoami().name
        self.local_token = self.create_token(self.local_user)

    def create_token(self, user, admin=False):
        return self.cluster.service.create_token(user, admin)
