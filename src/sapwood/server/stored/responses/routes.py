"""/v1/responses."""

import asyncio
from functools import partial

from fastapi import APIRouter, Request, Response

from sapwood.engine.core import Core
from sapwood.engine.inputs import fields
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.protocol.tenants import Caller
from sapwood.server.http.body import read_body
from sapwood.server.http.description import described, noted
from sapwood.server.http.guard import caller_of
from sapwood.server.http.named_events import NamedEvents
from sapwood.server.http.responses import first_news, json_response, results_of
from sapwood.server.stored.access import Page, as_number, in_store, page_query, page_shape
from sapwood.server.stored.responses import shapes
from sapwood.server.stored.responses.background import Background
from sapwood.server.stored.responses.output import Output
from sapwood.server.stored.responses.request import prepare_response
from sapwood.storage.responses import Responses

_DEFAULT_PAGE, _MAX_PAGE = 20, 100


def routes(core: Core, responses: Responses, background: Background) -> APIRouter:
    router = APIRouter()

    async def keep(tenant: str, output: Output, _last_event: bytes = b"") -> None:
        if output.response["store"]:
            await in_store(responses.add, tenant, output.response, output.input_items)

    @router.post("/v1/responses")
    @described(
        "OpenAI's Responses: answers a conversation, and stores the answer unless told not to.",
        body=shapes.REQUEST,
        example={"input": "Name a tree.", "max_output_tokens": 8},
        reply=shapes.RESPONSE,
        events=shapes.EVENT,
    )
    async def create_response(request: Request) -> Response:
        body, caller = await read_body(request), caller_of(request)
        history = await _history(responses, caller, body.get("previous_response_id"))
        output = await asyncio.to_thread(prepare_response, core, body, caller.tenant, history)
        if output.response["store"]:
            await in_store(responses.check_room, caller.tenant)
        generation, response = core.submit(output.job), output.response
        if response["background"]:
            await background.start(caller.tenant, output, generation)
            if output.job.stream:
                return NamedEvents(background.events(caller, response["id"], 0))
            return json_response(response)
        if output.job.stream:
            await first_news(request, generation)
            return NamedEvents(output.events(generation, partial(keep, caller.tenant, output)))
        await asyncio.to_thread(output.whole, await results_of(request, generation))
        await keep(caller.tenant, output)
        return json_response(response)

    @router.get("/v1/responses/{response_id}")
    @described(
        "Fetches a stored response, or streams a background one's events again.",
        query={"stream": bool, "starting_after": noted(int, "A sequence number.", minimum=0)},
        reply=shapes.RESPONSE,
        events=shapes.EVENT,
    )
    async def retrieve_response(request: Request, response_id: str) -> Response:
        caller, query = caller_of(request), request.query_params
        response = await in_store(responses.get, caller, response_id)
        if query.get("stream", "false").lower() not in ("true", "1"):
            return json_response(response)
        after = as_number(query.get("starting_after"))
        first = 1 + fields.integer("starting_after", after, 0, fields.INT64_MAX, default=-1)
        if await in_store(responses.events, caller, response_id) is None:
            problem = "only a response made with background and stream can be streamed again"
            raise RequestError("stream", f"{problem}, and not once it is cancelled or cut off")
        return NamedEvents(background.events(caller, response_id, first))

    @router.post("/v1/responses/{response_id}/cancel")
    @described("Stops a background response.", reply=shapes.RESPONSE)
    async def cancel_response(request: Request, response_id: str) -> Response:
        response = await in_store(responses.cancel, caller_of(request), response_id)
        if not response["background"]:
            raise RequestError("response_id", "only a background response can be cancelled")
        background.wake()
        return json_response(response)

    @router.delete("/v1/responses/{response_id}")
    @described(
        "Deletes a stored response.", reply={"id!": str, "object!": "response", "deleted!": bool}
    )
    async def delete_response(request: Request, response_id: str) -> Response:
        await in_store(responses.delete, caller_of(request), response_id)
        background.wake()
        return json_response({"id": response_id, "object": "response", "deleted": True})

    @router.get("/v1/responses/{response_id}/input_items")
    @described(
        "Lists the conversation that a response answered, newest first.",
        query={**page_query(_MAX_PAGE), "order": ("asc", "desc")},
        reply=page_shape(shapes.ITEM),
    )
    async def list_input_items(request: Request, response_id: str) -> Response:
        page = Page(request, _DEFAULT_PAGE, _MAX_PAGE)
        _, items = await in_store(responses.with_input_items, caller_of(request), response_id)
        items = items if page.ascends else items[::-1]
        ids = [None, *(item["id"] for item in items)]
        if page.after not in ids:
            raise RequestError("after", "is not the id of one of this response's items")
        return json_response(page.of(items[ids.index(page.after) :]))

    return router


async def _history(responses: Responses, caller: Caller, previous_id: object) -> list[Json]:
    if previous_id is None:
        return []
    previous_id = fields.string("previous_response_id", previous_id, 256)
    previous, items = await in_store(responses.with_input_items, caller, previous_id)
    if previous["status"] == "in_progress":
        raise RequestError("previous_response_id", "is still in progress: wait for its end")
    return [*items, *previous["output"]]
