"""Turns the routes' declarations into an OpenAPI document."""

import re
from collections.abc import Iterable
from typing import Any

from sapwood.protocol.json import Json
from sapwood.protocol.schema import json_schema
from sapwood.server.http.errors import ErrorReply
from sapwood.server.http.responses import JSON
from sapwood.server.http.routing import TypedRoute
from sapwood.version import __version__

_ABOUT = (
    "Null stands for a field's default. A body may hold other fields than those listed: an unknown "
    "one is passed over, and one of a feature that Sapwood lacks is refused."
)
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def document(routes: Iterable[TypedRoute], *, needs_key: bool, needs_admin_key: bool) -> Json:
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        is_locked = (needs_admin_key and route.traits.management) or needs_key
        for method in sorted(route.methods):
            operation = _operation(route, method)
            if is_locked and not route.traits.keyless:
                operation["security"] = [{name: []} for name in _KEYS]
            paths.setdefault(route.path_format, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Sapwood", "version": __version__, "description": _ABOUT},
        "paths": paths,
        "components": {"securitySchemes": _KEYS},
    }


def _operation(route: TypedRoute, method: str) -> Json:
    path, traits = route.path_format, route.traits
    content = _content(traits.reply_type, route.reply)
    if traits.events is not None:
        # OpenAPI 3.1 has no word for a stream's items, so this one is an extension.
        events = {"schema": {"type": "string"}, "x-event-data": json_schema(traits.events)}
        content[traits.events_type] = events
    in_query = json_schema(route.query)["properties"] if route.query else {}
    operation: Json = {
        "operationId": re.sub(r"\W+", "_", method.lower() + path).strip("_"),
        "summary": route.summary,
        "tags": ["management"] if traits.management else [],
        "parameters": [
            *(_parameter(name, "path", json_schema(str)) for name in route.param_convertors),
            *(_parameter(name, "query", schema) for name, schema in in_query.items()),
        ],
        "responses": {
            "200": {"description": "Done.", **({"content": content} if content else {})},
            "default": {"description": "An error.", "content": _content(JSON, ErrorReply)},
        },
    }
    if (body := _content(*traits.upload or (JSON, route.body))) and method != "GET":
        if traits.example is not None:
            body[JSON]["example"] = traits.example
        is_optional = traits.may_be_empty and route.body and not body[JSON]["schema"]["required"]
        operation["requestBody"] = {"required": not is_optional, "content": body}
    return operation


def _content(media_type: str, kind: Any) -> Json:
    schema = {"type": "string", "format": "binary"} if kind is bytes else json_schema(kind)
    return {} if kind is None else {media_type: {"schema": schema}}


def _parameter(name: str, place: str, schema: Json) -> Json:
    return {"name": name, "in": place, "required": place == "path", "schema": schema}
