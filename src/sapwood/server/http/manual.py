"""/openapi.json, and /docs: the same as one page, with no script and nothing from other hosts."""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from html import escape
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute

from sapwood.protocol.settings import Settings
from sapwood.server.http.description import described
from sapwood.server.http.openapi import document
from sapwood.server.http.responses import json_response

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Sapwood's API</title>
<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,"><style>
:root { color-scheme: light dark } body { font: 16px/1.5 system-ui; max-width: 60em; margin: auto;
padding: 1em } body > details { border-top: 1px solid #8884; padding: .5em 0 } i { opacity: .7 }
summary { cursor: pointer } h4 { margin: .8em 0 .2em } ul { margin: 0 } pre { overflow: auto }
</style>"""
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "maxLength", "maxItems", "default")


def routes(settings: Settings, all_routes: Sequence[APIRoute]) -> APIRouter:
    """`all_routes` is read at the first request, so it may come to hold these too."""
    router = APIRouter()

    @cache
    def whole() -> Any:
        keys = {"needs_key": settings.api_key, "needs_admin_key": settings.admin_api_key}
        return document(all_routes, **{name: bool(key) for name, key in keys.items()})

    @router.get("/openapi.json")
    @described("This API, in OpenAPI 3.1.", reply=dict, inert=True)
    async def openapi() -> Response:
        return json_response(whole())

    @router.get("/docs")
    @described("This API, as a page.", reply=str, reply_type="text/html", inert=True)
    async def docs() -> Response:
        return HTMLResponse(_page(whole()), headers={"Content-Security-Policy": _POLICY})

    return router


def _page(api: Any) -> str:
    names: dict[str, list[str]] = defaultdict(list)  # routes that read the same share an entry
    for path, methods in api["paths"].items():
        bodies: dict[str, list[str]] = defaultdict(list)
        for method, operation in methods.items():
            bodies[_entry(operation)].append(method.upper())
        for entry, verbs in bodies.items():
            names[entry].append(f"{', '.join(verbs)} <b><code>{escape(path)}</code></b>")
    info = api["info"]
    return (
        f"{_HEAD}<h1>Sapwood {info['version']}</h1><p>{escape(info['description'])} "
        'Bold fields are always there. For programs: <a href="openapi.json">openapi.json</a>.</p>'
        + "\n".join(
            f"<details><summary>{' · '.join(titles)}<br>{entry}</details>"
            for entry, titles in names.items()
        )
    )


def _entry(operation: Any) -> str:
    tags = "".join(f" <i>({tag})</i>" for tag in operation["tags"])
    text = f"{escape(operation['summary'])}{tags}</summary>"
    for parameter in operation["parameters"]:
        text += f"<h4>{parameter['name']}, in the {parameter['in']}</h4>"
        text += _schema(parameter["schema"])
    for title, part in ("Body", operation.get("requestBody", {})), *_replies(operation):
        for media_type, content in part.get("content", {}).items():
            schema = content.get("x-event-data", content["schema"])
            text += f"<h4>{title} <i>{media_type}</i></h4>{_schema(schema)}"
            if "example" in content:
                text += f"<pre>{escape(json.dumps(content['example'], indent=2))}</pre>"
    return text


def _replies(operation: Any) -> list[tuple[str, Any]]:
    return [("Reply", operation["responses"]["200"]), ("Error", operation["responses"]["default"])]


def _schema(schema: Any) -> str:
    kind, members = _kind(schema)
    bounds = "".join(f", {name} {json.dumps(schema[name])}" for name in _BOUNDS if name in schema)
    return f"<i>{escape(kind + bounds)}</i> {escape(schema.get('description', ''))}{members}"


def _kind(schema: Any) -> tuple[str, str]:
    """Its type in words, and a list of the fields of any objects in it."""
    if "anyOf" in schema:
        kinds, members = zip(*map(_kind, schema["anyOf"]), strict=True)
        return " | ".join(dict.fromkeys(kinds)), "or".join(dict.fromkeys(filter(None, members)))
    if "enum" in schema:
        return " | ".join(map(json.dumps, schema["enum"])), ""
    if "items" in schema:
        kind, fields = _kind(schema["items"])
        return f"[{kind}]", fields
    items = ""
    for name, each in schema.get("properties", {}).items():
        label = f"<b>{escape(name)}</b>" if name in schema.get("required", ()) else escape(name)
        items += f"<li><code>{label}</code> {_schema(each)}</li>"
    return schema.get("type", "any"), items and f"<ul>{items}</ul>"
