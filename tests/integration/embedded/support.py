"""Helpers for the tests of the embedded cluster."""

import socket

import psutil

from gridgate.embedded.liveness import get_pid
from tests.harness import wait_until


def allocate_dashboard_ports():
    """Return settings with unused ports for the web server and Flower."""
    with socket.create_server(("127.0.0.1", 0)) as web, socket.create_server(("127.0.0.1", 0)) as flower:
        return {"web": {"port": web.getsockname()[1]}, "flower": {"port": flower.getsockname()[1]}}


def kill_processes(home, *names):
    """Send SIGKILL to each named role or to the supervisor, and wait until it has released its lock."""
    for name in names:
        pid = get_pid(home.home, name)
        psutil.Process(pid).kill()
        wait_until(lambda name=name, pid=pid: get_pid(home.home, name) != pid)
