"""The OpenAPI page, made from the types that the decoders read and the encoders write."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import msgspec

from guiderail.deployments.ingress.http.gate import OPEN_PATHS
from guiderail.parsers.dialects.client_json import Json
from guiderail.parsers.dialects.error_shapes import AnthropicError, OpenAIError

_HEADERS = {
    "x-request-id": "Names the request in the logs, and comes back in the response.",
    "x-session-id": "Keeps a caller on one arm of a route.",
    "x-guiderail-arm": "Pins one arm of a route. The response names the model that served it.",
}


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    endpoint: Callable[..., Any]
    """Its docstring is the summary."""
    response: Any
    request: Any = None
    streams: bool = False

    @property
    def error(self) -> Any:
        return AnthropicError if self.path.startswith("/v1/messages") else OpenAIError


def openapi_page(operations: Sequence[Operation]) -> Json:
    kinds = [kind for op in operations for kind in (op.request, op.response, op.error) if kind]
    listed, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(kinds, listed, strict=True))
    paths: dict[str, Json] = {}
    for operation in operations:
        path = operation.path.replace(":path}", "}")
        paths.setdefault(path, {})[operation.method.lower()] = _describe(operation, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Guiderail", "version": version("guiderail")},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }


def _describe(operation: Operation, schemas: dict[Any, Json]) -> Json:
    def content(kind: Any) -> Json:
        return {"application/json": {"schema": schemas[kind]}}

    success = content(operation.response)
    if operation.streams:
        success["text/event-stream"] = {"schema": {}}
    responses = {
        "200": {"description": "Success", "content": success},
        "default": {"description": "An error", "content": content(operation.error)},
    }
    if operation.path == "/health":
        responses["503"] = {"description": "Models are missing", "content": success}
    parameters: list[Json] = [
        {"name": part[1:-1].removesuffix(":path"), "in": "path", "required": True}
        for part in operation.path.split("/")
        if part.startswith("{")
    ]
    if operation.streams and operation.request:
        parameters += [
            {"name": name, "in": "header", "description": text} for name, text in _HEADERS.items()
        ]
    described: Json = {
        "operationId": operation.endpoint.__name__,
        "summary": operation.endpoint.__doc__,
        "parameters": [parameter | {"schema": {"type": "string"}} for parameter in parameters],
        "responses": responses,
        "security": [] if operation.path in OPEN_PATHS else [{"bearer": []}, {"header": []}],
    }
    if operation.request:
        described["requestBody"] = {"required": True, "content": content(operation.request)}
    return described
