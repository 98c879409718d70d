"""Turns the routes' descriptions into an OpenAPI document."""

import re
from collections.abc import Iterable
from typing import Any

from fastapi.routing import APIRoute

from sapwood.server.http.description import JSON, Description, Shape, description_of, json_schema
from sapwood.server.http.errors import error_shape
from sapwood.version import __version__

_ABOUT = (
    "Null stands for a field's default. A body may hold other fields than those listed: an unknown "
    "one is passed over, and one of a feature that Sapwood lacks is refused."
)
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def document(routes: Iterable[APIRoute], *, needs_key: bool, needs_admin_key: bool) -> Any:
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        description = description_of(route.endpoint) or Description("")
        is_locked = (needs_admin_key and description.management) or needs_key
        for method in sorted(route.methods or ()):
            operation = _operation(route.path_format, method, description)
            if is_locked and not description.keyless:
                operation["security"] = [{name: []} for name in _KEYS]
            paths.setdefault(route.path_format, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Sapwood", "version": __version__, "description": _ABOUT},
        "paths": paths,
        "components": {"securitySchemes": _KEYS},
    }


def _operation(path: str, method: str, description: Description) -> dict[str, Any]:
    content = _content(description.reply_type, description.reply)
    if description.events is not None:
        # OpenAPI 3.1 has no word for a stream's items, so this one is an extension.
        events = {"schema": {"type": "string"}, "x-event-data": json_schema(description.events)}
        content["text/event-stream"] = events
    operation: dict[str, Any] = {
        "operationId": re.sub(r"\W+", "_", method.lower() + path).strip("_"),
        "summary": description.summary,
        "tags": ["management"] if description.management else [],
        "parameters": [
            *(_parameter(f"{name}!", "path", str) for name in re.findall(r"{(\w+)}", path)),
            *(_parameter(name, "query", shape) for name, shape in description.query.items()),
        ],
        "responses": {
            "200": {"description": "Done.", **({"content": content} if content else {})},
            "default": {"description": "An error.", "content": _content(JSON, error_shape(path))},
        },
    }
    if description.body is not None and method != "GET":
        body = _content(description.body_type, description.body)
        if description.example is not None:
            body[description.body_type]["example"] = description.example
        operation["requestBody"] = {"required": not description.may_be_empty, "content": body}
    return operation


def _content(media_type: str, shape: Shape) -> dict[str, Any]:
    return {} if shape is None else {media_type: {"schema": json_schema(shape)}}


def _parameter(name: str, place: str, shape: Shape) -> dict[str, Any]:
    return {
        "name": name.removesuffix("!"),
        "in": place,
        "required": name.endswith("!"),
        "schema": json_schema(shape),
    }
