"""The routes with which a trainer changes the weights, and borrows the device's memory.

They may wait for long, so they run in a pool apart from the one that tokenizes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from sapwood.engine.api.given_tensors import pieces_of_file
from sapwood.engine.api.weights import (
    BACKENDS,
    LOAD_FORMATS,
    MEMORY_TAGS,
    UPDATED,
    WeightUpdates,
)
from sapwood.engine.core import Core
from sapwood.protocol.errors import RequestError
from sapwood.server.admin.folders import permitted_path
from sapwood.server.common.unknown import warn_of_unknown
from sapwood.server.http.body import Body, chunks, read_body
from sapwood.server.http.description import described, noted
from sapwood.server.http.errors import Problem
from sapwood.server.http.responses import json_response

_TERMS = {
    "weight_version": noted(str, "The label that replies then carry."),
    "abort_all_requests": noted(bool, "Abort running requests, rather than wait for them."),
    "flush_cache": noted(bool, "Has no effect: the cache is always flushed."),
}
_FROM_DISK = {"model_path!": str, "load_format": LOAD_FORMATS, **_TERMS}
_JOINING = {
    "master_address!": str,
    **dict.fromkeys(["master_port!", "rank_offset!", "world_size!"], int),
    "group_name": str,
    "backend": BACKENDS,
}
_BROADCASTS = {
    **{"names": [str], "dtypes": [str], "shapes": [[int]]},
    **{"name": str, "dtype": str, "shape": [int]},
    "group_name": str,
    **_TERMS,
}
_READING = {"name!": str, "truncate_size": noted(int, "How many rows.", minimum=1)}
_TAGS = {"tags": noted([MEMORY_TAGS], "By default, all.")}
_BOOLEANS = {"true": True, "false": False}
_DONE = {"success!": bool, "message!": str}
_UPDATE = {**_DONE, "num_paused_requests!": int}


def routes(core: Core) -> APIRouter:
    router, updates, own_path = APIRouter(), WeightUpdates(core), core.settings.model_path

    async def answer(request: Request, shape: Body, act: Callable[[Body], object]) -> Response:
        try:
            _require_flag(core)
            # Any web page can have a browser send a GET, but none can give that a body.
            body = await read_body(request, may_be_empty=request.method != "GET")
            warn_of_unknown(body, {name.removesuffix("!") for name in shape})
            return json_response(await run_in_threadpool(act, body))
        except RequestError as error:
            return _refusal(error, request)

    def load_folder(body: Body) -> Body:
        if (path := body.get("model_path")) != own_path:  # which the operator chose
            path = permitted_path(core.settings, "model_path", path)
        return _updated(updates.from_disk(body | {"model_path": path}))

    @router.post("/update_weights")
    @router.post("/update_weights_from_disk")
    @described(
        "Loads other weights of the same model, once running requests have ended.",
        body=_FROM_DISK,
        example={"model_path": "step-100", "weight_version": "100"},
        reply=_UPDATE,
        management=True,
    )
    async def from_disk(request: Request) -> Response:
        return await answer(request, _FROM_DISK, load_folder)

    @router.post("/update_weights_from_tensor")
    @described(
        "Replaces the tensors that the body, a safetensors file, holds.",
        body=bytes,
        body_type="application/octet-stream",
        query=_TERMS,
        reply=_UPDATE,
        management=True,
    )
    async def from_tensor(request: Request) -> Response:
        options: Body = dict(request.query_params)
        for name in options.keys() & {"abort_all_requests", "flush_cache"}:
            options[name] = _BOOLEANS.get(options[name].lower(), options[name])
        try:
            _require_flag(core)
            warn_of_unknown(options, _TERMS.keys())
            pieces = pieces_of_file(b"".join([chunk async for chunk in chunks(request)]))
            num_waiting = await run_in_threadpool(updates.from_pieces, pieces, "body", options)
        except RequestError as error:
            return _refusal(error, request)
        return json_response(_updated(num_waiting))

    @router.post("/init_weights_update_group")
    @described(
        "Has every rank join a trainer's process group.",
        body=_JOINING,
        example={"master_address": "::1", "master_port": 29500, "rank_offset": 1, "world_size": 2},
        reply=_DONE,
        management=True,
    )
    async def join_group(request: Request) -> Response:
        return await answer(request, _JOINING, partial(_done, updates.join_group))

    @router.post("/destroy_weights_update_group")
    @described(
        "Leaves that group.",
        body={"group_name": str},
        may_be_empty=True,
        example={},
        reply=_DONE,
        management=True,
    )
    async def leave_group(request: Request) -> Response:
        return await answer(request, {"group_name": str}, partial(_done, updates.leave_group))

    @router.post("/update_weights_from_distributed")
    @described(
        "Replaces the tensors that the group's rank 0 broadcasts, in the order named.",
        body=_BROADCASTS,
        example={"names": ["model.norm.weight"], "dtypes": ["bfloat16"], "shapes": [[576]]},
        reply=_UPDATE,
        management=True,
    )
    async def from_group(request: Request) -> Response:
        return await answer(request, _BROADCASTS, lambda body: _updated(updates.from_group(body)))

    @router.api_route("/get_weights_by_name", methods=["GET", "POST"])
    @described(
        "A tensor's leading rows.",
        body=_READING,
        example={"name": "model.norm.weight", "truncate_size": 4},
        reply=([float], [[float]]),
        management=True,
    )
    async def read(request: Request) -> Response:
        return await answer(request, _READING, updates.read)

    def lending(summary: str) -> Callable[[Any], Any]:
        shapes = {"body": _TAGS, "example": {}, "reply": _DONE}
        return described(summary, may_be_empty=True, management=True, **shapes)

    @router.api_route("/release_memory_occupation", methods=["GET", "POST"])
    @lending("Frees the device's memory. New requests wait until it is resumed.")
    async def release(request: Request) -> Response:
        return await answer(request, _TAGS, partial(_done, updates.release_memory))

    @router.api_route("/resume_memory_occupation", methods=["GET", "POST"])
    @lending("Takes the memory back.")
    async def resume(request: Request) -> Response:
        return await answer(request, _TAGS, partial(_done, updates.resume_memory))

    return router


def _require_flag(core: Core) -> None:
    if not core.settings.enable_weight_updates:
        raise RequestError("weights", "need a server that was started with --enable-weight-updates")


def _done(act: Callable[[Body], None], body: Body) -> Body:
    act(body)
    return {"success": True, "message": "Done."}


def _updated(num_waiting: int) -> Body:
    return {"success": True, "message": UPDATED, "num_paused_requests": num_waiting}


def _refusal(error: RequestError, request: Request) -> Response:
    """Trainers read `success` and `message`, and other clients the usual error."""
    problem = Problem.of(error)
    body = problem.body(request.scope["path"]) | {"success": False, "message": problem.message}
    return json_response(body, problem.status)
