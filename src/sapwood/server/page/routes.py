"""`/`, its files, and `/page/state`."""

import re
from http import HTTPStatus
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response

from sapwood.engine.core import Core
from sapwood.engine.inputs import fields
from sapwood.protocol.errors import RequestError
from sapwood.server.http.body import read_body
from sapwood.server.http.description import described, noted
from sapwood.server.http.guard import caller_of
from sapwood.server.http.responses import json_response
from sapwood.server.page.recent import Recent
from sapwood.server.page.state import State, Viewer

_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # No other host, no inline code, and no way from a string to markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
# Knowing a salt opens its prompts, so the salts that clients choose, such as names, do not count.
_SALT = "page-[0-9a-f]{32}"


def routes(core: Core) -> APIRouter:
    router, recent = APIRouter(), Recent()
    core.supervisor.observers.append(recent)
    state = State(core, recent)
    files = {path.name: path for path in _FOLDER.iterdir() if path.suffix in _MEDIA_TYPES}

    # A browser cannot send a key for these, and they are the same on every server.
    @router.get("/")
    @described(
        "A page that shows the engine at work.",
        reply=str,
        reply_type="text/html",
        keyless=True,
        inert=True,
    )
    def page() -> Response:
        return page_file("index.html")

    @router.get("/page/{name}")
    @described(
        "That page's scripts and styles.", reply=str, reply_type="*/*", keyless=True, inert=True
    )
    def page_file(name: str) -> Response:
        if (path := files.get(name)) is None:
            raise HTTPException(HTTPStatus.NOT_FOUND)
        return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])

    @router.post("/page/state")
    @described(
        "What that page shows. It is for the page alone, and may change in any release.",
        body={"salt": noted(str, pattern=f"^{_SALT}$"), "chosen": noted(int, minimum=0)},
        may_be_empty=True,
        example={},
        reply=dict,
    )
    async def page_state(request: Request) -> Response:
        body = await read_body(request, may_be_empty=True)
        salt = body.get("salt")
        if salt is not None and not (isinstance(salt, str) and re.fullmatch(_SALT, salt)):
            raise RequestError("salt", "must be page- and 32 hex digits")
        chosen = fields.integer("chosen", body.get("chosen"), 0, fields.INT64_MAX, 0)
        caller = caller_of(request)
        viewer = Viewer(caller, salt, reads_all=core.settings.show_prompts and caller.manages)
        return json_response(await state.told_to(viewer, chosen))

    return router
