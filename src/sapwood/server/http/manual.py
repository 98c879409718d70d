"""/openapi.json, and /docs: the same as one page, with no script and nothing from other hosts."""

import json
from collections import defaultdict
from collections.abc import Sequence
from html import escape
from typing import Any

from starlette.responses import HTMLResponse, Response

from sapwood.protocol.json import Json
from sapwood.protocol.schema import alternatives, in_words
from sapwood.server.http.call import HttpCall
from sapwood.server.http.openapi import document
from sapwood.server.http.routing import Routes, TypedRoute

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Sapwood's API</title>
<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,"><style>
:root { color-scheme: light dark } body { font: 16px/1.5 system-ui; max-width: 60em; margin: auto;
padding: 1em } body > details { border-top: 1px solid #8884; padding: .5em 0 } i { opacity: .7 }
summary { cursor: pointer } h4 { margin: .8em 0 .2em } ul { margin: 0 } pre { overflow: auto }
</style>"""


def routes(all_routes: Sequence[TypedRoute]) -> Routes:
    """`all_routes` is read at each request, so it may come to hold these too."""
    routes = Routes(inert=True)

    @routes.add("GET", "/openapi.json")
    async def openapi(call: HttpCall) -> Json:
        """This API, in OpenAPI 3.1."""
        keys, admin_key = call.server.settings.api_key, call.server.settings.admin_api_key
        return document(all_routes, needs_key=bool(keys), needs_admin_key=bool(admin_key))

    @routes.add("GET", "/docs", reply=str, reply_type="text/html")
    async def docs(call: HttpCall) -> Response:
        """This API, as a page."""
        page = await call.run(_page, await openapi(call))
        return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY})

    return routes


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


def _schema(schema: Json) -> str:
    """In words, with a list of the fields of each object in it."""
    options = alternatives(schema)
    notes = dict.fromkeys(each.get("description", "") for each in (schema, *options))
    default = schema.get("default")
    kind = in_words(schema) + f", by default {json.dumps(default)}" * (default is not None)
    lists = dict.fromkeys(filter(None, map(_members, options)))
    return f"<i>{escape(kind)}</i> {escape(' '.join(notes))}{'or'.join(lists)}"


def _members(schema: Json) -> str:
    if "items" in schema:
        return "or".join(filter(None, map(_members, alternatives(schema["items"]))))
    items = ""
    for name, each in schema.get("properties", {}).items():
        label = f"<b>{escape(name)}</b>" if name in schema.get("required", ()) else escape(name)
        items += f"<li><code>{label}</code> {_schema(each)}</li>"
    return items and f"<ul>{items}</ul>"
