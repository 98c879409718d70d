"""The routes that change the server, flush its cache, and abort or hold requests.

FastAPI runs a plain `def` in a pool of its own, so one that waits never holds up tokenizing.
"""

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from sapwood.engine.core import PAUSE_MODES, Core
from sapwood.engine.inputs import fields
from sapwood.protocol.errors import RequestError
from sapwood.protocol.settings import options
from sapwood.server.http.body import read_body
from sapwood.server.http.description import described, noted
from sapwood.server.http.guard import caller_of
from sapwood.server.http.responses import json_response

MAX_FLUSH_TIMEOUT_S = 3600
_STATUS = {"status!": "ok", "message!": str}
_THRESHOLDS = ("speculative_accept_threshold_single", "speculative_accept_threshold_acc")
_CHANGEABLE = {
    "max_queued_requests": noted(int, minimum=0),
    **dict.fromkeys(_THRESHOLDS, noted(float, "Only 1: a draft must equal the model's sample.")),
}


def routes(core: Core) -> APIRouter:
    router = APIRouter()

    @router.api_route("/flush_cache", methods=["GET", "POST"])
    @described(
        "Empties the prefix cache. 400 if requests are running, whose replica keeps its own.",
        query={"timeout": noted(float, "Seconds to wait.", minimum=0, maximum=MAX_FLUSH_TIMEOUT_S)},
        reply=str,
        reply_type="text/plain",
        management=True,
    )
    def flush_cache(timeout: str = "0") -> Response:
        if not core.flush_cache(_seconds(timeout)):
            problem = "requests are running, so their cache stays: ?timeout=SECONDS waits for them"
            raise RequestError("flush_cache", problem)
        return PlainTextResponse("The cache is empty.\n")

    @router.post("/abort_request")
    @described(
        "Ends a request, or all of them. A tenant's key reaches only its own.",
        body={"rid": str, "prefix": noted(bool, "All whose id starts so."), "abort_all": bool},
        example={"rid": "oak"},
        management=True,
        self_service=True,
    )
    async def abort_request(request: Request) -> Response:
        body, caller = await read_body(request), caller_of(request)
        tenant = None if caller.manages else caller.tenant
        core.abort_request(body.get("rid"), body.get("abort_all"), body.get("prefix"), tenant)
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

    @router.api_route("/set_internal_state", methods=["POST", "PUT"])
    @described(
        "Changes settings of the running server: all those given, or none.",
        body={"server_args!": _CHANGEABLE},
        example={"server_args": {"speculative_accept_threshold_acc": 1}},
        reply={"updated!": bool, "server_args!": _CHANGEABLE},
        management=True,
    )
    async def set_internal_state(request: Request) -> Response:
        for name, value in _changes((await read_body(request)).get("server_args")).items():
            setattr(core.settings, name, value)
        current = {name: getattr(core.settings, name) for name in _CHANGEABLE}
        return json_response({"updated": True, "server_args": current})

    return router


def _seconds(text: str) -> float:
    try:
        return fields.number("timeout", float(text), 0, MAX_FLUSH_TIMEOUT_S)
    except ValueError:
        raise RequestError("timeout", f"must be from 0 to {MAX_FLUSH_TIMEOUT_S} seconds") from None


def _changes(given: object) -> dict[str, object]:
    if not isinstance(given, dict) or not given.keys() <= _CHANGEABLE.keys():
        raise RequestError("server_args", f"must be an object of some of {', '.join(_CHANGEABLE)}")
    if any(given.get(name) not in (None, 1) for name in _THRESHOLDS):
        raise RequestError("server_args", "a threshold must be 1: drafts never change the output")
    changed = [option for option in options() if given.get(option.name) is not None]
    try:
        return {option.name: option.check(given[option.name]) for option in changed}
    except ValueError as error:
        raise RequestError("server_args", f"{error!s:.200}") from None
