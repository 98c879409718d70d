"""The routes that describe the server, flush its cache and abort requests.

FastAPI runs a plain `def` in a pool of its own, so one that waits never holds up tokenizing.
"""

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from sapwood.engine import fields
from sapwood.engine.core import Core
from sapwood.protocol.errors import RequestError
from sapwood.server.body import read_body
from sapwood.server.responses import json_response

MAX_FLUSH_TIMEOUT_S = 3600


def routes(core: Core) -> APIRouter:
    router = APIRouter()

    @router.get("/get_model_info")
    @router.get("/model_info")
    async def model_info() -> Response:
        return json_response(core.model_info())

    @router.get("/get_server_info")
    @router.get("/server_info")
    @router.get("/get_server_args")
    def server_info() -> Response:
        return json_response(core.server_info())

    @router.api_route("/flush_cache", methods=["GET", "POST"])
    def flush_cache(timeout: str = "0") -> Response:
        if core.flush_cache(_seconds(timeout)):
            return PlainTextResponse("The cache is empty.\n")
        problem = "Nothing was flushed: requests are running. ?timeout=SECONDS waits for them.\n"
        return PlainTextResponse(problem, 400)

    @router.post("/abort_request")
    async def abort_request(request: Request) -> Response:
        body = await read_body(request)
        core.abort_request(body.get("rid"), body.get("abort_all"))
        return Response()

    return router


def _seconds(text: str) -> float:
    try:
        return fields.number("timeout", float(text), 0, MAX_FLUSH_TIMEOUT_S)
    except ValueError:
        raise RequestError("timeout", f"must be from 0 to {MAX_FLUSH_TIMEOUT_S} seconds") from None
