"""`GET /openapi.json`, generated from the routes and the types that they use."""

import inspect
import re
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import msgspec
from quart import Blueprint, Response, current_app
from werkzeug.routing import Rule

from trioflux.core.frames import Frame
from trioflux.web.access_control import mark_public
from trioflux.web.http.operations import OPERATIONS, Operation
from trioflux.web.http.request_context import get_request_context
from trioflux.web.http.requests import get_current_request
from trioflux.web.http.responses import build_json_response

Json = dict[str, Any]

_REF_TEMPLATE = "#/components/schemas/{name}"
_BINARY_SCHEMA = {"schema": {"type": "string", "format": "binary"}}
# Fields that the routes remove before they encode these types.
_PRIVATE_FIELDS = {"Message": "provider_state", "ToolCall": "idempotency_key"}
_CURSOR_HEADER = {"name": "Last-Event-ID", "in": "header", "schema": {"type": "string"}}

openapi = Blueprint("openapi", __name__)


class ErrorDetail(msgspec.Struct):
    code: str
    message: str


class ErrorReply(msgspec.Struct):
    error: ErrorDetail


@openapi.get("/openapi.json", strict_slashes=False)
@mark_public
async def get_document() -> Response:
    """Return the OpenAPI document of the native routes."""
    request = get_current_request()
    # An app may register several services, each under its own name.
    endpoint_prefix = f"{request.blueprints[2]}."
    routes = [
        (rule, view)
        for rule in current_app.url_map.iter_rules()
        if rule.endpoint.startswith(endpoint_prefix)
        and (view := current_app.view_functions[rule.endpoint]) in OPERATIONS
    ]
    document = _build_document(routes)
    document["servers"] = [{"url": request.root_path or "/"}]
    if get_request_context().service.authenticate:
        document["components"]["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"bearer": []}]
    return build_json_response(document)


def _build_document(routes: list[tuple[Rule, Callable[..., Any]]]) -> Json:
    types: list[Any] = [ErrorReply, Frame]
    for _, view in routes:
        operation = OPERATIONS[view]
        types += [t for t in (operation.body, operation.response) if t not in (None, bytes)]
    schemas, components = msgspec.json.schema_components(types, ref_template=_REF_TEMPLATE)
    for name, field in _PRIVATE_FIELDS.items():
        del components[name]["properties"][field]
    contents = {t: {"application/json": {"schema": s}} for t, s in zip(types, schemas, strict=True)}
    paths: dict[str, Json] = {}
    for rule, view in routes:
        (method,) = (rule.methods or set()) - {"HEAD", "OPTIONS"}
        description = _describe_route(rule, view, OPERATIONS[view], contents)
        paths.setdefault(re.sub(r"<(\w+)>", r"{\1}", rule.rule), {})[method.lower()] = description
    return {
        "openapi": "3.1.0",
        "info": {"title": "trioflux", "version": version("trioflux")},
        "paths": paths,
        "components": {"schemas": components},
    }


def _describe_route(
    rule: Rule, view: Callable[..., Any], operation: Operation, contents: dict[Any, Json]
) -> Json:
    description: Json = {
        "operationId": view.__name__,
        "summary": inspect.getdoc(view),
        "parameters": _describe_parameters(rule, operation),
        "responses": _describe_responses(operation, contents),
    }
    if operation.body is bytes:
        description["requestBody"] = {"content": {"application/octet-stream": _BINARY_SCHEMA}}
    elif operation.body:
        description["requestBody"] = {
            "required": any(field.required for field in msgspec.structs.fields(operation.body)),
            "content": contents[operation.body],
        }
    return description


def _describe_parameters(rule: Rule, operation: Operation) -> list[Json]:
    parameters: list[Json] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in sorted(rule.arguments)
    ]
    if operation.query:
        (query_schema,) = msgspec.json.schema(operation.query)["$defs"].values()
        for name, schema in query_schema["properties"].items():
            # A query string has no null: an optional parameter is omitted.
            options = [o for o in schema.get("anyOf", [schema]) if o != {"type": "null"}]
            parameters.append({"name": name, "in": "query", "schema": options[0]})
        if operation.streams_events:
            parameters.append(_CURSOR_HEADER)
    return parameters


def _describe_responses(operation: Operation, contents: dict[Any, Json]) -> Json:
    responses: Json = {}
    content: Json = {"*/*": _BINARY_SCHEMA} if operation.response is bytes else {}
    content |= contents.get(operation.response, {})
    if operation.streams_events:
        content["text/event-stream"] = {}
    if content:
        responses[str(operation.status)] = {"description": "Success", "content": content}
    if operation.has_no_content:
        responses["204"] = {"description": "No content"}
    for status_range, text in (("4XX", "The request was refused"), ("5XX", "The server failed")):
        responses[status_range] = {"description": text, "content": contents[ErrorReply]}
    return responses
