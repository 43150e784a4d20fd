"""The transport that executes requests in this process, on Redis."""

import copy
from typing import Self

from gridgate.service import cluster_handlers, job_handlers  # noqa: F401 - importing registers the handlers
from gridgate.service.caller import get_local_caller
from gridgate.service.declaration import Operation
from gridgate.service.dispatcher import RequestContext, dispatch_request
from gridgate.service.interface import Service
from gridgate.service.validation import build_argument_error
from gridgate.settings import Settings
from gridgate.store.connection import Store


def create_store(settings: Settings) -> Store:
    outage_hint = "`gridgate up` starts the cluster." if settings.embedded else ""
    return Store(settings.redis_url, settings.redis.prefix, outage_hint=outage_hint)


class DirectService(Service):
    """Acts as this process's account, unless `authenticate` created it."""

    def __init__(self, settings: Settings, store: Store | None = None) -> None:
        self._settings = settings
        self._store = store or create_store(settings)
        self._caller = get_local_caller()

    def authenticate(self, token: str) -> Self | None:
        """Return a service that acts as the user of `token`, or None if the token is unknown."""
        if not isinstance(token, str):
            raise build_argument_error("token", token, "expected a string")
        caller = cluster_handlers.find_token_user(RequestContext(self._store, self._settings, self._caller), token)
        if caller is None:
            return None
        service = copy.copy(self)
        service._caller = caller
        return service

    def _execute[Reply](self, request: Operation[Reply]) -> Reply:
        return dispatch_request(RequestContext(self._store, self._settings, self._caller), request)
