"""Converts the Redis URL to the form that kombu takes."""

import ssl
from typing import Any
from urllib.parse import quote

from gridgate.settings import Settings
from gridgate.store.connection import Store
from gridgate.store.names import Names


def get_names(settings: Settings) -> Names:
    return Store(settings.redis_url, settings.redis.prefix).names


def build_broker_options(url: str) -> tuple[str, dict[str, Any] | None]:
    """Return the broker URL and its TLS options. By default, kombu would not verify the server's certificate."""
    parameters = Store(url, "").parameters
    database = parameters.get("db", 0)
    credentials = ""
    if password := parameters.get("password"):
        credentials = f"{quote(parameters.get('username') or '', safe='')}:{quote(password, safe='')}@"
    if "path" in parameters:
        return f"redis+socket://{credentials}{quote(parameters['path'])}?virtual_host={database}", None
    host = parameters.get("host", "localhost")
    if ":" in host:
        host = f"[{host}]"
    address = f"{credentials}{host}:{parameters.get('port', 6379)}/{database}"
    if not url.startswith("rediss:"):
        return f"redis://{address}", None
    tls_options = {name: value for name, value in parameters.items() if name.startswith("ssl_")}
    return f"rediss://{address}", {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True, **tls_options}
