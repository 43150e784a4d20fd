"""Checks of a node's settings that only the node itself can make."""

import os
from urllib.parse import parse_qs, urlsplit

from gridgate.errors import InvalidInput
from gridgate.files import path_exists
from gridgate.settings import Settings

_READABLE_BY_OTHERS = 0o044


def _check_password_is_private(settings: Settings) -> None:
    """A root node runs other users' commands, and whoever can read the Redis password is an administrator."""
    path = settings.home / "gridgate.toml"
    url = urlsplit(settings.redis_url)
    password = url.password or parse_qs(url.query).get("password", [""])[0]
    if not password or os.geteuid() != 0 or not path_exists(path):
        return
    if path.stat().st_mode & _READABLE_BY_OTHERS and password.encode() in path.read_bytes():
        raise InvalidInput(f"{path} holds the Redis password, and jobs could read it. Run: chmod 600 {path}")


def check_node_settings(settings: Settings) -> None:
    node = settings.node
    # A client with the same settings may have a lower default for `cores`, so `load_settings` cannot check this.
    if node.sockets > node.cores:
        raise InvalidInput(f"node.sockets is {node.sockets}, which is more than node.cores ({node.cores}).")
    _check_password_is_private(settings)
