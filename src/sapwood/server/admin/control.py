"""The routes that change the server, flush its cache, and abort or hold requests."""

import asyncio
from typing import Annotated, TypedDict

from msgspec import Struct

from sapwood.engine.core import AbortBody, PauseMode
from sapwood.protocol.errors import RequestError
from sapwood.protocol.messages import Call
from sapwood.protocol.schema import Count, doc
from sapwood.server.http.call import HttpCall
from sapwood.server.http.routing import Routes

routes = Routes(management=True)

_Threshold = Annotated[float, doc("A draft must equal the model's own sample.", ge=1, le=1)]


class FlushQuery(Struct):
    timeout: Annotated[float, doc("Seconds to wait.", ge=0, le=3600)] = 0


class PauseBody(Struct):
    mode: PauseMode = "abort"


class PauseReply(Struct):
    message: str
    status: str = "ok"


class Changeable(Struct, forbid_unknown_fields=True):
    max_queued_requests: Count | None = None
    speculative_accept_threshold_single: _Threshold | None = 1.0
    speculative_accept_threshold_acc: _Threshold | None = 1.0


class StateBody(Struct):
    server_args: Changeable


class StateReply(TypedDict):
    updated: bool
    server_args: Changeable


@routes.add("GET POST", "/flush_cache", reply_type="text/plain")
async def flush_cache(call: HttpCall, query: FlushQuery) -> str:
    """Empties the prefix cache in memory. 400 if requests run, whose replica keeps its own."""
    flushes = (call.run(core.flush_cache, query.timeout, slow="workers") for core in call.loaded())
    if not all(await asyncio.gather(*flushes)):
        problem = "requests are running, so their cache stays: ?timeout=SECONDS waits for them"
        raise RequestError("flush_cache", problem)
    return "The cache is empty.\n"


@routes.add("POST", "/clear_hicache_storage_backend", reply_type="text/plain")
async def clear_stores(call: HttpCall) -> str:
    """Deletes the prefixes in --cache-dir and at --cache-url, those of other models too."""
    core = await call.model()
    await call.run(core.supervisor.call, Call("clear_stores"), slow="workers")
    return "No prefix is stored.\n"


@routes.add("POST", "/abort_request", example={"rid": "oak"}, self_service=True)
async def abort_request(call: HttpCall, body: AbortBody) -> None:
    """Ends a request, or all of them. A tenant's key reaches only its own."""
    selection = body.selection(None if call.caller.manages else call.tenant)
    cores = call.loaded()
    for core in [each for each in cores if not each.failure] or cores:
        core.abort(selection)


@routes.add("POST", "/pause_generation", may_be_empty=True, example={"mode": "in_place"})
async def pause_generation(call: HttpCall, body: PauseBody) -> PauseReply:
    """Holds generation. Requests are still taken, and wait."""
    await call.run((await call.model()).pause_generation, body.mode)
    return PauseReply("Generation is paused.")


@routes.add("POST", "/continue_generation")
async def continue_generation(call: HttpCall) -> PauseReply:
    """Resumes generation."""
    await call.run((await call.model()).continue_generation)
    return PauseReply("Generation goes on.")


@routes.add(
    "POST PUT",
    "/set_internal_state",
    example={"server_args": {"speculative_accept_threshold_acc": 1}},
)
async def set_internal_state(call: HttpCall, body: StateBody) -> StateReply:
    """Changes settings of the running server: all those given, or none."""
    server = call.server
    if (max_queued := body.server_args.max_queued_requests) is not None:
        server.settings = server.settings.replace(max_queued_requests=max_queued)
        server.catalog.limit_queues(max_queued)
    return {"updated": True, "server_args": Changeable(server.settings.max_queued_requests)}
