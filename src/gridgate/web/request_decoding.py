"""Builds an operation's request from the path, query string and body of an HTTP request."""

from functools import cache
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.inspect import BytesType, ListType, type_info

from gridgate.client.http_protocol import locate_fields
from gridgate.errors import InvalidInput
from gridgate.model.codec import decode_extra
from gridgate.service.declaration import Operation
from gridgate.service.interface import Service
from gridgate.service.validation import validate_argument
from gridgate.web.authentication import AnyRequest


@cache
def get_body_type(operation: type[Operation[Any]]) -> Any:
    """Return the type of the request body of `operation`: a Struct, `bytes`, or None if it has no body."""
    locations = locate_fields(operation)
    if locations.whole_body:
        return bytes if isinstance(type_info(locations.whole_body.type), BytesType) else locations.whole_body.type
    if not locations.body_members:
        return None
    fields = [
        (
            field.name,
            field.type,
            msgspec.field(default=field.default, default_factory=field.default_factory, name=field.encode_name),  # type: ignore[call-overload]
        )
        for field in locations.body_members
    ]
    return msgspec.defstruct(operation.__name__, fields, forbid_unknown_fields=True)


def is_body_required(operation: type[Operation[Any]]) -> bool:
    locations = locate_fields(operation)
    return locations.whole_body is not None or any(field.required for field in locations.body_members)


@cache
def _is_list_type(field_type: Any) -> bool:
    return isinstance(type_info(field_type), ListType)


def _decode_query(operation: type[Operation[Any]], request: AnyRequest) -> dict[str, Any]:
    arguments = {}
    for field in locate_fields(operation).query:
        if values := request.query_params.getall(field.encode_name, []):
            text = values if _is_list_type(field.type) else values[0]
            arguments[field.name] = validate_argument(field.encode_name, text, field.type, from_text=True)
        elif field.required:
            raise InvalidInput(f"The request needs the query parameter `{field.encode_name}`.")
    return arguments


def _decode_body(operation: type[Operation[Any]], body: bytes) -> dict[str, Any]:
    body_type, whole_body = get_body_type(operation), locate_fields(operation).whole_body
    if body_type is None:
        return {}
    if whole_body and body_type is bytes:
        return {whole_body.name: body}
    try:
        decoded: Struct | None = msgspec.json.decode(body or b"null", type=body_type | None, dec_hook=decode_extra)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidInput(f"The request body is invalid: {error}.") from None
    if decoded is None:
        if is_body_required(operation):
            raise InvalidInput("The request needs a JSON body.")
        return {}
    return {whole_body.name: decoded} if whole_body else msgspec.structs.asdict(decoded)


def decode_request[Reply](
    operation: type[Operation[Reply]], request: AnyRequest, body: bytes, service: Service
) -> Operation[Reply]:
    """Return the request of `operation`. `service` resolves the job references `last` and `key:K`."""
    arguments = _decode_query(operation, request) | _decode_body(operation, body)
    for field in locate_fields(operation).path:
        text = request.path_params[field.encode_name]
        arguments[field.name] = service.find(text) if field.name == "job_id" else text
    return operation(**arguments)
