"""Unloads the cluster's function libraries that no running worker uses.

Unloading is safe even for a library that a producer still needs, since a client loads its library on demand.
"""

import logging
from contextlib import suppress

import redis

from gridgate.store.commands.cluster import ListUsedLibraries
from gridgate.store.connection import Store
from gridgate.store.library import get_library_name_prefix

log = logging.getLogger(__name__)

_FORMAT_1_NAME_PATTERN = "gridgate_" + "[0-9a-f]" * 16


def _list_libraries(store: Store, pattern: str, *options: str) -> list[dict[bytes, bytes]]:
    libraries = store.send("FUNCTION", "LIST", "LIBRARYNAME", pattern, *options)
    return [dict(zip(fields[::2], fields[1::2], strict=True)) for fields in libraries]


def _list_cluster_libraries(store: Store) -> list[str]:
    """Return the names of the loaded libraries that belong to this prefix and database."""
    libraries = _list_libraries(store, f"{get_library_name_prefix(store.names)}*")
    # The name of a library of format 1 does not identify its cluster, but a constant in its source does.
    marker = f'local JOB_CHANNEL = "{store.names.get_job_channel("")}"'.encode()
    libraries += [
        library
        for library in _list_libraries(store, _FORMAT_1_NAME_PATTERN, "WITHCODE")
        if marker in library[b"library_code"]
    ]
    return [library[b"library_name"].decode() for library in libraries]


def unload_unused_libraries(store: Store, max_idle_seconds: float) -> None:
    """Unload each library whose name no worker's heartbeat has reported in the last `max_idle_seconds`."""
    used_names = {store.library.name, *store.execute(ListUsedLibraries(max_idle_seconds)).names}
    # An ACL may deny these commands, and another control worker may have deleted the library first.
    with suppress(redis.ResponseError):
        for name in _list_cluster_libraries(store):
            if name not in used_names:
                store.send("FUNCTION", "DELETE", name)
                log.info("Unloaded an unused function library: library=%s", name)
