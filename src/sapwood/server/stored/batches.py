"""/v1/batches."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.protocol.schema import doc, json_schema
from sapwood.server.http.call import HttpCall
from sapwood.server.http.routing import Routes
from sapwood.server.stored.access import Lifetime, Metadata, Page, PageQuery, in_store
from sapwood.server.stored.batch_work import BatchWork
from sapwood.server.stored.lines import Endpoint
from sapwood.storage.batches import StoredBatch
from sapwood.storage.folder import new_id
from sapwood.storage.store import Store

_PRIVATE = ("output_lifetime_s", "tenant", "made_with", "errors")
_FIELDS = {k: x for k, x in json_schema(StoredBatch)["properties"].items() if k not in _PRIVATE}
_Shown = Annotated[Json, Meta(extra_json_schema={"properties": _FIELDS})]
_Window = Annotated[str, doc("Only echoed: none expires.", pattern=r"^[0-9]{1,6}[smhd]$(?!\n)")]


class BatchBody(Struct):
    endpoint: Endpoint
    input_file_id: Annotated[str, Meta(max_length=256)]
    completion_window: _Window = "24h"
    metadata: Metadata | None = None
    output_expires_after: Lifetime | None = None


def routes(store: Store, work: BatchWork) -> Routes:
    routes = Routes()

    @routes.add("POST", "/v1/batches")
    async def create_batch(call: HttpCall, body: BatchBody) -> _Shown:
        """Starts on the requests of an uploaded file."""
        if (await in_store(store.files.get, call.caller, body.input_file_id)).purpose != "batch":
            raise RequestError("input_file_id", "names a batch's results: upload its requests")
        lifetime = body.output_expires_after
        batch = StoredBatch(
            id=new_id("batch_"),
            model=work.model,
            endpoint=body.endpoint,
            input_file_id=body.input_file_id,
            completion_window=body.completion_window,
            metadata=body.metadata,
            output_lifetime_s=lifetime.seconds if lifetime else None,
        )
        await in_store(store.batches.add, call.caller, batch)
        work.wake()
        return _shown(batch)

    @routes.add("GET", "/v1/batches")
    async def list_batches(call: HttpCall, query: PageQuery) -> Page[_Shown]:
        """Lists the batches, newest first."""
        found = await in_store(store.batches.page, call.caller, *query.wanted)
        return query.page(list(map(_shown, found)))

    @routes.add("GET", "/v1/batches/{batch_id}")
    async def retrieve_batch(call: HttpCall, batch_id: str) -> _Shown:
        """Tells how far a batch has come."""
        return _shown(await in_store(store.batches.get, call.caller, batch_id))

    @routes.add("POST", "/v1/batches/{batch_id}/cancel")
    async def cancel_batch(call: HttpCall, batch_id: str) -> _Shown:
        """Stops a batch, and keeps its results so far."""
        batch = await in_store(store.batches.cancel, call.caller, batch_id)
        if batch.status in ("completed", "failed"):
            raise RequestError("batch_id", f"the batch has already {batch.status}")
        work.wake()
        return _shown(batch)

    return routes


def _shown(batch: StoredBatch) -> Json:
    stored: Json = msgspec.to_builtins(batch)
    errors = {"object": "list", "data": stored["errors"]} if batch.errors else None
    public = {name: stored[name] for name in _FIELDS}
    return public | {"object": "batch", "errors": errors, "expires_at": None}
