"""/v1/models."""

import time
from http import HTTPStatus
from typing import Annotated, Literal, TypedDict

from msgspec import Struct
from starlette.exceptions import HTTPException

from sapwood.engine.adapters import LATEST
from sapwood.protocol.footprint import Purpose
from sapwood.protocol.schema import doc
from sapwood.server.catalog.model import HostedModel, State
from sapwood.server.http.call import HttpCall
from sapwood.server.http.routing import Routes

_STARTED_AT = int(time.time())

routes = Routes(inert=True)


class ModelCard(Struct):
    id: str
    root: str
    parent: str | None
    max_model_len: int | None  # these two are null for a model whose config cannot be read
    task: Purpose | None
    state: State
    memory_bytes: Annotated[int, doc("What the model may take while it is loaded.")]
    error: Annotated[str | None, doc("Why it has failed.")]
    created: int
    object: Literal["model"] = "model"
    owned_by: str = "sapwood"


class ModelCards(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


@routes.add("GET", "/v1/models")
async def list_models(call: HttpCall) -> ModelCards:
    """Lists the models and their adapters, each with its task and state."""
    cards = [card for model in call.server.catalog.models for card in _cards(model).values()]
    return {"object": "list", "data": cards}


@routes.add("GET", "/v1/models/{model_id:path}")
async def retrieve_model(call: HttpCall, model_id: str) -> ModelCard:
    """Describes a model or an adapter."""
    model = call.served(model_id)
    cards, name = _cards(model), model_id.removeprefix(f"{model.name}:")
    if found := cards.get(name) or cards.get(model_id.removesuffix(LATEST)):
        return found
    names = ", ".join(repr(each.name) for each in call.server.catalog.models)
    raise HTTPException(HTTPStatus.NOT_FOUND, f"model: only {names} is served here")


def _cards(model: HostedModel) -> dict[str, ModelCard]:
    base, outline = model.name, model.outline
    return {
        name: ModelCard(
            id=name,
            root=name,
            parent=None if name == base else base,
            max_model_len=outline.max_request_tokens if outline else None,
            task=outline.purpose if outline else None,
            state=model.state,
            memory_bytes=model.memory_bytes,
            error=model.failure if model.state == "failed" else None,
            created=_STARTED_AT,
        )
        for name in (base, *model.adapter_names)
    }
