"""The routes that load and unload adapters."""

from typing import TypedDict

from starlette.responses import Response

from sapwood.engine.adapters import LoadAdapter, UnloadAdapter
from sapwood.server.admin.folders import permitted_path
from sapwood.server.http.call import HttpCall
from sapwood.server.http.responses import json_response
from sapwood.server.http.routing import Routes


class AdaptersReply(TypedDict):
    success: bool
    error_message: str
    loaded_adapters: dict[str, str]


routes = Routes(
    management=True,
    reply=AdaptersReply,
    refusal=lambda call, error: call.model().adapters.outcome(error),
)


@routes.add("POST", "/load_lora_adapter")
async def load_lora_adapter(call: HttpCall, body: LoadAdapter) -> Response:
    """Loads a LoRA adapter under a new name."""
    adapters = call.model().adapters
    body.lora_path = await call.run(
        permitted_path, call.server.settings, "lora_path", body.lora_path
    )
    await call.run(adapters.load, body, slow="workers")
    return json_response(adapters.outcome())


@routes.add("POST", "/unload_lora_adapter")
async def unload_lora_adapter(call: HttpCall, body: UnloadAdapter) -> Response:
    """Unloads an adapter. Requests that have been accepted finish with it."""
    adapters = call.model().adapters
    await call.run(adapters.unload, body, slow="workers")
    return json_response(adapters.outcome())
