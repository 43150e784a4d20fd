"""Runs the web server: `python -m gridgate.web`."""

import resource
import signal
import sys

import uvicorn

from gridgate.client.http_protocol import SERVER_KEEP_ALIVE_SECONDS
from gridgate.errors import GridgateError
from gridgate.logs import configure_logging, log_role_start
from gridgate.settings import load_role_settings
from gridgate.web.app import create_app

_RESERVED_DESCRIPTORS = 256
"""For the connections to Redis, of which each thread has up to two, and for files."""

try:
    settings = load_role_settings()
    configure_logging(None)
    log_role_start("web", settings.node.name, settings.redis_url)
    # uvicorn raises SIGTERM again after its shutdown, whose default action would skip the exit handlers.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    _, descriptor_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptor_limit, descriptor_limit))
    web = settings.web
    certificate, key = (settings.home / name if name else None for name in (web.certificate, web.key))
    uvicorn.run(
        create_app(settings),
        host=web.address,
        port=web.port,
        ssl_certfile=certificate,
        ssl_keyfile=key,
        limit_concurrency=max(descriptor_limit - _RESERVED_DESCRIPTORS, descriptor_limit // 2),
        access_log=False,
        log_config=None,
        timeout_keep_alive=SERVER_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=3,
    )
except GridgateError as error:
    print(f"gridgate: {error}", file=sys.stderr)
    sys.exit(error.exit_code)
except OSError as error:
    sys.exit(f"gridgate: cannot load web.certificate and web.key: {error}")
