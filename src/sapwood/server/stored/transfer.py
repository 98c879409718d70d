"""/transfer_storage, by which a key is rotated."""

import asyncio
from collections.abc import Callable, Collection

from fastapi import APIRouter, Request, Response

from sapwood.protocol.errors import RequestError
from sapwood.protocol.tenants import ANONYMOUS, tenant_of
from sapwood.server.http.body import read_body
from sapwood.server.http.description import described, noted
from sapwood.server.http.responses import json_response
from sapwood.server.stored.access import in_store
from sapwood.storage.store import Store


def routes(store: Store, tenants: Collection[str], wake: Callable[[], None]) -> APIRouter:
    """`tenants` are those whose keys the server has."""
    router = APIRouter()

    @router.post("/transfer_storage")
    @described(
        "Hands the files, batches and responses of one key to another.",
        body={
            "from_key!": noted((str, None), "Null for what was stored without a key."),
            "to_key!": noted(str, "One of this server's keys."),
        },
        reply={"files!": int, "batches!": int, "responses!": int},
        management=True,
    )
    async def transfer_storage(request: Request) -> Response:
        body = await read_body(request)
        from_key, to_key = body.get("from_key", ""), body.get("to_key")
        if from_key == "" or not isinstance(from_key, str | None):  # a message never quotes a key
            raise RequestError("from_key", "must be a key, or null for what was stored without one")
        giver = ANONYMOUS if from_key is None else await asyncio.to_thread(tenant_of, from_key)
        taker = await asyncio.to_thread(tenant_of, to_key) if isinstance(to_key, str) else None
        if taker is None or taker not in tenants:
            raise RequestError("to_key", "must be one of this server's keys: add it to --api-key")
        counts = await in_store(store.transfer, giver, taker)
        wake()
        return json_response(counts)

    return router
