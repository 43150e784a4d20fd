"""Queries about this machine's processes and ports."""

import socket

import psutil


def is_alive(process):
    """Return whether `process`, a pid or a `psutil.Process`, exists and is not a zombie."""
    try:
        return (psutil.Process(process) if isinstance(process, int) else process).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
