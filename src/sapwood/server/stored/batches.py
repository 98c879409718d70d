"""/v1/batches."""

import re
from typing import get_args

import msgspec
from fastapi import APIRouter, Request, Response

from sapwood.engine.inputs import fields
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.server.common.unknown import warn_of_unknown
from sapwood.server.http.body import Body, read_body
from sapwood.server.http.description import described, noted
from sapwood.server.http.guard import caller_of
from sapwood.server.http.responses import json_response
from sapwood.server.stored.access import (
    Page,
    in_store,
    lifetime_s_of,
    metadata_of,
    page_query,
    page_shape,
)
from sapwood.server.stored.batch_work import BatchWork
from sapwood.server.stored.runner import ENDPOINTS
from sapwood.storage.batches import Batch, Status
from sapwood.storage.folder import new_id
from sapwood.storage.store import Store

_DEFAULT_PAGE, _MAX_PAGE = 20, 100
_WINDOW = r"[0-9]{1,6}[smhd]"

_REQUEST = {
    "input_file_id!": str,
    "endpoint!": tuple(ENDPOINTS),
    "completion_window": noted(str, "Only echoed: a batch never expires.", pattern=f"^{_WINDOW}$"),
    "metadata": dict,
    "output_expires_after": {"anchor!": "created_at", "seconds!": int},
}
_ERROR = {"code!": str, "message!": str, "line": int, "param": str}
_BATCH = {
    **dict.fromkeys(("id!", "model!", "endpoint!", "input_file_id!", "completion_window!"), str),
    "object!": "batch",
    "status!": get_args(Status),
    "request_counts!": {"total!": int, "completed!": int, "failed!": int},
    "errors": {"object!": "list", "data!": [_ERROR]},
    "output_file_id": str,
    "error_file_id": str,
    "metadata": dict,
    "created_at!": int,
    **{f"{status}_at": int for status in get_args(Status) if status != "validating"},
}


def routes(store: Store, work: BatchWork) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/batches")
    @described("Starts on the requests of an uploaded file.", body=_REQUEST, reply=_BATCH)
    async def create_batch(request: Request) -> Response:
        caller, batch = caller_of(request), _new_batch(await read_body(request), work.model)
        if (await in_store(store.files.get, caller, batch.input_file_id)).purpose != "batch":
            raise RequestError("input_file_id", "names a batch's results: upload its requests")
        await in_store(store.batches.add, caller, batch)
        work.wake()
        return json_response(_shown(batch))

    @router.get("/v1/batches")
    @described(
        "Lists the batches, newest first.", query=page_query(_MAX_PAGE), reply=page_shape(_BATCH)
    )
    async def list_batches(request: Request) -> Response:
        page = Page(request, _DEFAULT_PAGE, _MAX_PAGE)
        found = await in_store(
            store.batches.page, caller_of(request), page.after, page.limit + 1, page.ascends
        )
        return json_response(page.of(list(map(_shown, found))))

    @router.get("/v1/batches/{batch_id}")
    @described("Tells how far a batch has come.", reply=_BATCH)
    async def retrieve_batch(request: Request, batch_id: str) -> Response:
        return json_response(
            _shown(await in_store(store.batches.get, caller_of(request), batch_id))
        )

    @router.post("/v1/batches/{batch_id}/cancel")
    @described("Stops a batch, and keeps its results so far.", reply=_BATCH)
    async def cancel_batch(request: Request, batch_id: str) -> Response:
        batch = await in_store(store.batches.cancel, caller_of(request), batch_id)
        if batch.status in ("completed", "failed"):
            raise RequestError("batch_id", f"the batch has already {batch.status}")
        work.wake()
        return json_response(_shown(batch))

    return router


def _new_batch(body: Body, model: str) -> Batch:
    warn_of_unknown(body, {name.removesuffix("!") for name in _REQUEST})
    endpoint, window = body.get("endpoint"), body.get("completion_window")
    if endpoint not in tuple(ENDPOINTS):
        problem = f"must be one of {', '.join(ENDPOINTS)}, not {fields.shown(endpoint)}"
        raise RequestError("endpoint", problem)
    window = "24h" if window is None else fields.string("completion_window", window, 16)
    if not re.fullmatch(_WINDOW, window):
        raise RequestError("completion_window", f"must be like 24h, not {fields.shown(window)}")
    return Batch(
        id=new_id("batch_"),
        model=model,
        endpoint=str(endpoint),
        input_file_id=fields.string("input_file_id", body.get("input_file_id"), 256),
        completion_window=window,
        metadata=metadata_of(body.get("metadata")),
        output_lifetime_s=lifetime_s_of("output_expires_after", body.get("output_expires_after")),
    )


def _shown(batch: Batch) -> Json:
    shown: Json = msgspec.to_builtins(batch)
    del shown["output_lifetime_s"], shown["tenant"], shown["made_with"]
    errors = {"object": "list", "data": shown["errors"]} if batch.errors else None
    return shown | {"object": "batch", "errors": errors, "expires_at": None}
