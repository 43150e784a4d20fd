"""Generates the OpenAPI document from the declared operations."""

import inspect
from functools import cache
from importlib import metadata
from typing import Any

import msgspec
from litestar import get

from gridgate.client.http_protocol import Problem, locate_fields
from gridgate.model.job import Job
from gridgate.model.views import JobView
from gridgate.service.declaration import Operation
from gridgate.service.operations import list_operations
from gridgate.web.request_decoding import get_body_type, is_body_required

type JsonObject = dict[str, Any]

_STRING = {"type": "string"}
_JOB_REFERENCE = {"type": "string", "description": "An id, `last` or `key:K`"}
_SWEEP = {
    "anyOf": [
        {"type": "string", "examples": ["1-100:5"]},
        {
            "type": "object",
            "properties": {name: {"type": "integer"} for name in ("start", "stop", "step")},
            "required": ["start", "stop"],
        },
    ]
}


def _get_custom_schema(custom_type: type) -> JsonObject:
    if custom_type is range:
        return _SWEEP
    raise NotImplementedError(custom_type)


class _DocumentBuilder:
    def __init__(self) -> None:
        self.paths: dict[str, JsonObject] = {}
        self.schemas: JsonObject = {}

    def add_schema(self, python_type: Any) -> JsonObject:
        """Return the schema of `python_type`, and keep the named schemas that it refers to."""
        (schema,), components = msgspec.json.schema_components(
            [python_type], schema_hook=_get_custom_schema, ref_template="#/components/schemas/{name}"
        )
        self.schemas |= components
        return schema

    def describe_content(self, python_type: Any) -> JsonObject:
        if python_type is bytes:
            return {"application/xml": {"schema": _STRING}}
        return {"application/json": {"schema": self.add_schema(python_type)}}

    def add_path(self, method: str, path: str, status: int, content: JsonObject | None, **details: Any) -> None:
        responses = {
            str(status): {"description": "Success"} | ({"content": content} if content else {}),
            "default": {"description": "Error", "content": self.describe_content(Problem)},
        }
        tag = "jobs" if path.startswith(("/api/job", "/api/queue", "/api/watches")) else "cluster"
        self.paths.setdefault(path, {})[method.lower()] = {"tags": [tag], "responses": responses, **details}

    def describe_parameters(self, operation: type[Operation[Any]]) -> list[JsonObject]:
        locations = locate_fields(operation)
        parameters = []
        for location, fields in (("path", locations.path), ("query", locations.query)):
            for field in fields:
                schema = _JOB_REFERENCE if field.name == "job_id" else self.add_schema(field.type)
                if field.default not in (msgspec.NODEFAULT, None):
                    schema = schema | {"default": field.default}
                parameters.append(
                    {"name": field.encode_name, "in": location, "required": field.required, "schema": schema}
                )
        return parameters

    def add_operation(self, operation: type[Operation[Any]]) -> None:
        route, reply_type = operation.route, operation.get_reply_type()
        details: JsonObject = {
            "description": inspect.getdoc(operation),
            "parameters": self.describe_parameters(operation),
            "x-permission": operation.permission.role,
        }
        if body_type := get_body_type(operation):
            content = self.describe_content(body_type)
            details["requestBody"] = {"required": is_body_required(operation), "content": content}
        reply = None if reply_type is type(None) else self.describe_content(reply_type)
        self.add_path(route.method, f"/api{route.path}", route.status, reply, operationId=operation.__name__, **details)
        if route.alias:
            self.add_path(route.method, f"/api{route.alias}", route.status, reply, **details)

    def add_undeclared_routes(self) -> None:
        """Add the routes that are not operations."""
        self.add_path(
            "POST",
            "/api/jobs",
            201,
            self.describe_content(JobView),
            operationId="SubmitJobFile",
            description="Store a job, given as JSON or HPC Pack XML, and wait briefly for its submission verdict.",
            parameters=[{"name": "Idempotency-Key", "in": "header", "schema": _STRING}],
            requestBody={"required": True, "content": self.describe_content(Job) | self.describe_content(bytes)},
        )
        self.add_path("GET", "/metrics", 200, {"text/plain": {"schema": _STRING}}, description="Prometheus metrics.")
        health = self.describe_content(dict[str, str])
        self.add_path("GET", "/healthz", 200, health, description="Succeed if Redis is reachable.", security=[{}])


@cache
def build_openapi_document() -> JsonObject:
    builder = _DocumentBuilder()
    for operation in list_operations():
        builder.add_operation(operation)
    builder.add_undeclared_routes()
    return {
        "openapi": "3.1.0",
        "info": {"title": "gridgate", "version": metadata.version("gridgate")},
        "servers": [{"url": "/"}],
        "paths": builder.paths,
        "components": {"schemas": builder.schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}],
    }


@get(["/openapi.json", "/schema", "/schema/openapi.json"])
async def get_openapi_document() -> dict[str, Any]:
    return build_openapi_document()
