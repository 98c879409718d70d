"""The routes that load and unload adapters."""

from contextlib import suppress
from typing import TypedDict

from starlette.exceptions import HTTPException
from starlette.responses import Response

from sapwood.engine.adapters import LoadAdapter, UnloadAdapter
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.server.admin.folders import permitted_path
from sapwood.server.http.call import HttpCall
from sapwood.server.http.responses import json_response
from sapwood.server.http.routing import Routes


class AdaptersReply(TypedDict):
    success: bool
    error_message: str
    loaded_adapters: dict[str, str]


def _refusal(call: HttpCall, error: RequestError) -> Json:
    with suppress(HTTPException):  # no such model
        if core := call.served().core:
            return core.adapters.outcome(error)
    return {"success": False, "error_message": str(error), "loaded_adapters": {}}


routes = Routes(
    management=True,
    reply=AdaptersReply,
    refusal=_refusal,
)


@routes.add("POST", "/load_lora_adapter")
async def load_lora_adapter(call: HttpCall, body: LoadAdapter) -> Response:
    """Loads a LoRA adapter under a new name."""
    adapters = (await call.model()).adapters
    call.server.catalog.check_unused(body.lora_name, call.served())
    body.lora_path = await call.run(
        permitted_path, call.server.settings, "lora_path", body.lora_path
    )
    await call.run(adapters.load, body, slow="workers")
    return json_response(adapters.outcome())


@routes.add("POST", "/unload_lora_adapter")
async def unload_lora_adapter(call: HttpCall, body: UnloadAdapter) -> Response:
    """Unloads an adapter. Requests that have been accepted finish with it."""
    adapters = (await call.model()).adapters
    await call.run(adapters.unload, body, slow="workers")
    return json_response(adapters.outcome())
