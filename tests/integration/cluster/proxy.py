"""A unix socket proxy to a cluster's Redis, for simulating network faults."""

import socket
import threading
from contextlib import suppress

_BUFFER_SIZE = 1 << 16


def _shut_down(*sockets):
    for sock in sockets:
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)


class RedisProxy:
    """Forwards connections from `url` to the Redis of `cluster`.

    If `drop_reply_to` is set, the next request that contains those bytes reaches Redis, but its reply is dropped.
    """

    def __init__(self, cluster, name="proxy"):
        self._redis_path = cluster.url.removeprefix("unix://")
        path = cluster.root / f"{name}.sock"
        self.url = f"unix://{path}"
        self.drop_reply_to = None
        self._clients = set()
        self._is_partitioned = False
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen(64)
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def start_partition(self):
        """Close all connections, and close each new one immediately, until `end_partition`."""
        self._is_partitioned = True
        _shut_down(*self._clients.copy())

    def end_partition(self):
        self._is_partitioned = False

    def close(self):
        self.start_partition()
        _shut_down(self._listener)
        self._listener.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._forward_requests, args=[client], daemon=True).start()

    def _forward_requests(self, client):
        with client, socket.socket(socket.AF_UNIX) as server, suppress(OSError):
            self._clients.add(client)
            if not self._is_partitioned:
                server.connect(self._redis_path)
                drop_reply = threading.Event()
                thread = threading.Thread(target=self._forward_replies, args=[server, client, drop_reply], daemon=True)
                thread.start()
                while request := client.recv(_BUFFER_SIZE):
                    if self.drop_reply_to and self.drop_reply_to in request:
                        self.drop_reply_to = None
                        drop_reply.set()
                    server.sendall(request)
                _shut_down(server)
                thread.join()
        self._clients.discard(client)

    def _forward_replies(self, server, client, drop_reply):
        with suppress(OSError):
            while (reply := server.recv(_BUFFER_SIZE)) and not drop_reply.is_set():
                client.sendall(reply)
        _shut_down(client)
