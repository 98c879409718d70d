"""/v1/models."""

import time
from http import HTTPStatus

from fastapi import APIRouter, HTTPException, Response

from sapwood.engine.core import Core
from sapwood.server.http.description import described
from sapwood.server.http.responses import json_response

_CARD = {
    **dict.fromkeys(("id!", "owned_by!", "root!", "parent"), str),
    **dict.fromkeys(("created!", "max_model_len!"), int),
    "object!": "model",
}


def routes(core: Core) -> APIRouter:
    router = APIRouter()
    common = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "sapwood",
        "max_model_len": core.info.max_request_tokens,
    }

    def cards() -> dict[str, dict[str, object]]:
        base = core.settings.served_model_name  # which a weight update may change
        return {
            name: {"id": name, "root": name, "parent": None if name == base else base, **common}
            for name in (base, *core.adapters.names)
        }

    @router.get("/v1/models")
    @described(
        "Lists the model and its adapters.", reply={"object!": "list", "data!": [_CARD]}, inert=True
    )
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [*cards().values()]})

    @router.get("/v1/models/{model_id:path}")
    @described("Describes the model or an adapter.", reply=_CARD, inert=True)
    async def retrieve_model(model_id: str) -> Response:
        name = core.settings.served_model_name
        if found := cards().get(model_id.removeprefix(f"{name}:")):
            return json_response(found)
        raise HTTPException(HTTPStatus.NOT_FOUND, f"model: only {name!r} is served here")

    return router
