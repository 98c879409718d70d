"""The routes that open and close continuations, and that hold and resume generation."""

import asyncio

from fastapi import APIRouter, Request, Response

from sapwood.engine.core import PAUSE_MODES, Core
from sapwood.server.body import read_body
from sapwood.server.description import described, noted
from sapwood.server.responses import json_response

_STATUS = {"status!": "ok", "message!": str}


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
        return json_response(core.sessions.open(body.get("session_id")))

    @router.api_route("/close_session", methods=["GET", "POST"])
    @described("Forgets a session.", body={"session_id!": str}, example={"session_id": "oak"})
    async def close_session(request: Request) -> Response:
        core.sessions.close((await read_body(request)).get("session_id"))
        return Response()

    @router.post("/pause_generation")
    @described(
        "Holds generation. Requests are still taken, and wait.",
        body={"mode": PAUSE_MODES},
        may_be_empty=True,
        example={"mode": "in_place"},
        reply=_STATUS,
        management=True,
    )
    async def pause_generation(request: Request) -> Response:
        body = await read_body(request, may_be_empty=True)
        await asyncio.to_thread(core.pause_generation, body.get("mode"))
        return json_response({"status": "ok", "message": "Generation is paused."})

    @router.post("/continue_generation")
    @described("Resumes generation.", reply=_STATUS, management=True)
    async def continue_generation() -> Response:
        await asyncio.to_thread(core.continue_generation)
        return json_response({"status": "ok", "message": "Generation goes on."})

    return router
