"""The base classes of commands, and the replies that several commands share."""

import re
from collections.abc import Callable
from functools import cache
from types import get_original_bases
from typing import Any, ClassVar, NamedTuple, get_args

import msgspec
from msgspec import Struct


class Command[Reply](Struct, omit_defaults=True):
    """The fields are the Lua command's `args`. A field with its default value is omitted, and reads as nil."""

    entry_point: ClassVar[str]
    """The Redis function, registered in lua/loader.lua, that runs the command."""


class ReadCommand[Reply](Command[Reply]):
    """Redis refuses any write from it."""

    entry_point = "read"


class WriteCommand[Reply](Command[Reply]):
    """It runs even when Redis is out of memory, so that results are stored and jobs can end and expire."""

    entry_point = "write"


class EnqueueCommand[Reply](Command[Reply]):
    """It adds work, so Redis refuses it when out of memory."""

    entry_point = "enqueue"


class EmptyReply(Struct):
    pass


class ConditionalReply(Struct):
    """The reply of a command that acts only if the stored state is still the one that the caller read."""

    outdated: bool = False


class Signature(NamedTuple):
    name: str
    reply_type: type[Struct]
    decode_reply: Callable[[bytes], Any]


@cache
def get_signature(command_type: type) -> Signature:
    name = re.sub(r"(?<!^)(?=[A-Z])", "_", command_type.__name__).lower()
    (reply_type,) = get_args(get_original_bases(command_type)[0])
    # cjson writes an integer of more than 14 digits as a float, which only the lax mode accepts.
    return Signature(name, reply_type, msgspec.json.Decoder(reply_type, strict=False).decode)
