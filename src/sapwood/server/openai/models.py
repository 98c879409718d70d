"""/v1/models."""

import time
from http import HTTPStatus
from typing import Literal, TypedDict

from msgspec import Struct
from starlette.exceptions import HTTPException

from sapwood.engine.core import Core
from sapwood.server.http.call import HttpCall
from sapwood.server.http.routing import Routes

_STARTED_AT = int(time.time())

routes = Routes(inert=True)


class ModelCard(Struct):
    id: str
    root: str
    parent: str | None
    max_model_len: int
    created: int
    object: Literal["model"] = "model"
    owned_by: str = "sapwood"


class ModelCards(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


@routes.add("GET", "/v1/models")
async def list_models(call: HttpCall) -> ModelCards:
    """Lists the model and its adapters."""
    return {"object": "list", "data": [*_cards(call.model()).values()]}


@routes.add("GET", "/v1/models/{model_id:path}")
async def retrieve_model(call: HttpCall, model_id: str) -> ModelCard:
    """Describes the model or an adapter."""
    core = call.model(model_id)
    name = core.adapters.base_name
    if found := _cards(core).get(model_id.removeprefix(f"{name}:")):
        return found
    raise HTTPException(HTTPStatus.NOT_FOUND, f"model: only {name!r} is served here")


def _cards(core: Core) -> dict[str, ModelCard]:
    base, length = core.adapters.base_name, core.info.max_request_tokens
    return {
        name: ModelCard(name, name, None if name == base else base, length, _STARTED_AT)
        for name in (base, *core.adapters.names)
    }
