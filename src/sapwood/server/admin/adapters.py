"""The routes that load and unload adapters."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus

from fastapi import APIRouter, Request, Response

from sapwood.engine.core import Core
from sapwood.server.admin.folders import permitted_path
from sapwood.server.common.unknown import warn_of_unknown
from sapwood.server.http.body import Body, read_body
from sapwood.server.http.description import described, noted
from sapwood.server.http.responses import json_response

_LOAD = {
    "lora_name!": str,
    "lora_path!": noted(str, "A PEFT folder on the server, or a hub id."),
    "pinned": noted(bool, "Once on the device, it is never swapped out."),
}
_REPLY = {"success!": bool, "error_message!": str, "loaded_adapters!": dict}


def routes(core: Core) -> APIRouter:
    router = APIRouter()

    def load(body: Body) -> None:
        warn_of_unknown(body, {"lora_name", "lora_path", "pinned"})
        path = permitted_path(core.settings, "lora_path", body.get("lora_path"))
        core.adapters.load(body.get("lora_name"), path, body.get("pinned"))

    def unload(body: Body) -> None:
        warn_of_unknown(body, {"lora_name"})
        core.adapters.unload(body.get("lora_name"))

    async def answer(change: Callable[[Body], None], request: Request) -> Response:
        reply = dict(
            await asyncio.to_thread(core.adapters.attempt, change, await read_body(request))
        )
        if reply["success"]:
            return json_response(reply)
        error = {"error": {"message": reply["error_message"]}}  # as every native route has it
        return json_response(reply | error, HTTPStatus.BAD_REQUEST)

    @router.post("/load_lora_adapter")
    @described("Loads a LoRA adapter under a new name.", body=_LOAD, reply=_REPLY, management=True)
    async def load_lora_adapter(request: Request) -> Response:
        return await answer(load, request)

    @router.post("/unload_lora_adapter")
    @described(
        "Unloads an adapter. Requests that have been accepted finish with it.",
        body={"lora_name!": str},
        reply=_REPLY,
        management=True,
    )
    async def unload_lora_adapter(request: Request) -> Response:
        return await answer(unload, request)

    return router
