"""The base class of stored records, and the version of their format."""

from msgspec import Struct

FORMAT_VERSION = 2


class Record(Struct, omit_defaults=True):
    """Defaults are omitted when encoding, because cjson decodes null as a truthy value."""
