"""`/`, its files, and `/page/state`."""

from http import HTTPStatus
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.responses import Response

from sapwood.engine.inputs.generate_input import ModelName
from sapwood.protocol.json import Json
from sapwood.protocol.schema import Count
from sapwood.protocol.tenants import ANONYMOUS
from sapwood.server.catalog.catalog import Catalog
from sapwood.server.http.call import HttpCall
from sapwood.server.http.routing import Routes
from sapwood.server.page.state import PageState, Viewer, listing

_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".txt": "text/plain",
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


class PageBody(Struct):
    # Knowing a salt opens its prompts, so salts that clients choose, such as names, do not count.
    salt: Annotated[str, Meta(pattern=r"^page-[0-9a-f]{32}$(?!\n)")] | None = None
    chosen: Count = 0
    model: ModelName | None = None


def routes(catalog: Catalog) -> Routes:
    routes = Routes()
    catalog.observe(lambda model, _: model.companion(PageState).recent)
    files = {path.name: path for path in _FOLDER.iterdir() if path.suffix in _MEDIA_TYPES}

    # A browser cannot send a key for these, and they are the same on every server.
    @routes.add("GET HEAD", "/", reply=str, reply_type="text/html", keyless=True, inert=True)
    async def page(call: HttpCall) -> Response:
        """A page that shows the engine at work. Ollama's command asks for its head first."""
        return await page_file(call, "index.html")

    @routes.add("GET", "/page/{name}", reply=str, reply_type="*/*", keyless=True, inert=True)
    async def page_file(call: HttpCall, name: str) -> Response:
        """That page's scripts and styles."""
        if (path := files.get(name)) is None:
            raise HTTPException(HTTPStatus.NOT_FOUND, "the page has no such file")
        return Response(await call.run(path.read_bytes), 200, _HEADERS, _MEDIA_TYPES[path.suffix])

    @routes.add("POST", "/page/state", may_be_empty=True, example={})
    async def page_state(call: HttpCall, body: PageBody) -> Json:
        """What that page shows. It is for the page alone, and may change in any release."""
        settings, manages = call.server.settings, call.caller.manages
        is_confined = bool(settings.api_key or settings.admin_api_key) and not manages
        viewer = Viewer(call.caller, body.salt, settings.show_prompts and manages, is_confined)
        model = call.served(body.model)  # to look at one does not load it, or keep it loaded
        told = await model.companion(PageState).told_to(viewer, body.chosen) if model.core else {}
        return told | {
            "knows_key": call.caller.tenant != ANONYMOUS,
            "shown": model.name,
            "models": [*map(listing, catalog.models)],
        }

    return routes
