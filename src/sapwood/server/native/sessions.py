"""The routes that open and close continuations."""

from fastapi import APIRouter, Request, Response

from sapwood.engine.core import Core
from sapwood.server.http.body import read_body
from sapwood.server.http.description import described, noted
from sapwood.server.http.guard import caller_of
from sapwood.server.http.responses import json_response


def routes(core: Core) -> APIRouter:
    router = APIRouter()

    @router.api_route("/open_session", methods=["GET", "POST"])
    @described(
        "Opens a session for `session_params`, and gives its id.",
        body={"session_id": str, "capacity_of_str_len": noted(int, "Has no effect.")},
        may_be_empty=True,
        example={},
        reply=str,
    )
    async def open_session(request: Request) -> Response:
        body = await read_body(request, may_be_empty=True)
        return json_response(core.sessions[caller_of(request).tenant].open(body.get("session_id")))

    @router.api_route("/close_session", methods=["GET", "POST"])
    @described("Forgets a session.", body={"session_id!": str}, example={"session_id": "oak"})
    async def close_session(request: Request) -> Response:
        core.sessions[caller_of(request).tenant].close((await read_body(request)).get("session_id"))
        return Response()

    return router
