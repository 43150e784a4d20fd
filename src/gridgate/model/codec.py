"""Encodes and decodes jobs as JSON. A sweep is either text such as "1-100", or the fields of a Python range."""

from typing import Any

import msgspec

from gridgate.model.job import Job
from gridgate.model.text import parse_sweep


class _Range(msgspec.Struct, forbid_unknown_fields=True):
    start: int
    stop: int
    step: int = 1


def encode_extra(value: object) -> object:
    """The msgspec `enc_hook` for `range`."""
    if isinstance(value, range):
        return _Range(value.start, value.stop, value.step)
    raise TypeError(f"a job cannot hold a value of type {type(value).__name__}")


def decode_extra(target_type: type, value: Any) -> object:
    """The msgspec `dec_hook` for `range`."""
    if target_type is range:
        if isinstance(value, str):
            return parse_sweep(value)
        if not isinstance(value, dict):
            raise TypeError('Expected a range such as "1-100"; a list of values goes in `each`')
        return range(*msgspec.structs.astuple(msgspec.convert(value, _Range)))
    raise NotImplementedError(target_type)


encode = msgspec.json.Encoder(enc_hook=encode_extra).encode
decode_job = msgspec.json.Decoder(Job, dec_hook=decode_extra).decode
