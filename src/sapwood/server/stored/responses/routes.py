"""/v1/responses."""

from functools import partial
from itertools import groupby
from typing import Annotated

from msgspec import Struct
from starlette.responses import Response

from sapwood.protocol.errors import ContextOverflowError, RequestError
from sapwood.protocol.json import Json
from sapwood.protocol.schema import Count, doc
from sapwood.protocol.tenants import Caller
from sapwood.server.common.running import first_news, results_of
from sapwood.server.http.call import HttpCall
from sapwood.server.http.errors import Problem
from sapwood.server.http.exchange import note_failure
from sapwood.server.http.responses import EventStream, json_response
from sapwood.server.http.routing import Routes
from sapwood.server.stored.access import Deleted, Page, PageQuery, in_store
from sapwood.server.stored.responses.background import Background
from sapwood.server.stored.responses.items import StoredItem, references_in, response_id_of
from sapwood.server.stored.responses.output import (
    ResponseBuilder,
    ResponseEvent,
    ResponseReply,
    overflow_events,
)
from sapwood.server.stored.responses.request import ResponsesBody
from sapwood.storage.errors import NotFoundError
from sapwood.storage.responses import Responses


class StreamQuery(Struct):
    stream: bool = False
    starting_after: Annotated[Count, doc("A sequence number.")] | None = None


def routes(responses: Responses, background: Background) -> Routes:
    routes = Routes(reply=ResponseReply)

    async def keep(tenant: str, output: ResponseBuilder, _last_event: bytes = b"") -> None:
        if output.response["store"]:
            await in_store(responses.add, tenant, output.response, output.input_items)

    @routes.add(
        "POST",
        "/v1/responses",
        example={"input": "Name a tree.", "max_output_tokens": 8},
        events=ResponseEvent,
    )
    async def create_response(call: HttpCall, body: ResponsesBody) -> Response:
        """OpenAI's Responses: answers a conversation, and stores the answer unless told not to."""
        core, tenant = await call.model(body.model), call.tenant
        body.store = _will_store(body, can_store=not call.server.settings.disable_storage)
        history = await _history(responses, call.caller, body.previous_response_id)
        if places := references_in(body.input):
            await in_store(_resolve, responses, call.caller, body.input, places)
        asked, items = await call.run(body.conversation, history)
        try:
            output = await call.run(body.prepare, core, tenant, asked, items, slow=asked.slow)
        except ContextOverflowError as error:
            if not body.stream:
                raise
            problem = Problem.of(error)
            note_failure(problem.status, problem.message)
            return EventStream(overflow_events(body.response(core, asked), problem))
        if body.store:
            await in_store(responses.check_room, tenant)
        generation, response = call.submit(core, output.job), output.response
        if body.background:
            await background.start(tenant, output, generation)
            if body.stream:
                return EventStream(background.events(call.caller, response["id"], 0))
            return json_response(response)
        if body.stream:
            await first_news(call, generation)
            return EventStream(output.events(generation, partial(keep, tenant, output)))
        await call.run(output.whole, await results_of(call, generation))
        await keep(tenant, output)
        return json_response(response)

    @routes.add("GET", "/v1/responses/{response_id}", events=ResponseEvent)
    async def retrieve_response(call: HttpCall, response_id: str, query: StreamQuery) -> Response:
        """Fetches a stored response, or streams a background one's events again."""
        response = await in_store(responses.get, call.caller, response_id)
        if not query.stream:
            return json_response(response)
        if await in_store(responses.events, call.caller, response_id) is None:
            problem = "only a response made with background and stream can be streamed again"
            raise RequestError("stream", f"{problem}, and not once it is cancelled or cut off")
        first = 0 if query.starting_after is None else query.starting_after + 1
        return EventStream(background.events(call.caller, response_id, first))

    @routes.add("POST", "/v1/responses/{response_id}/cancel")
    async def cancel_response(call: HttpCall, response_id: str) -> Response:
        """Stops a background response."""
        response = await in_store(responses.cancel, call.caller, response_id)
        if not response["background"]:
            raise RequestError("response_id", "only a background response can be cancelled")
        background.wake()
        return json_response(response)

    @routes.add("DELETE", "/v1/responses/{response_id}")
    async def delete_response(call: HttpCall, response_id: str) -> Deleted:
        """Deletes a stored response."""
        await in_store(responses.delete, call.caller, response_id)
        background.wake()
        return Deleted(response_id, "response")

    @routes.add("GET", "/v1/responses/{response_id}/input_items")
    async def list_input_items(
        call: HttpCall, response_id: str, query: PageQuery
    ) -> Page[StoredItem]:
        """Lists the conversation that a response answered, newest first."""
        _, items = await in_store(responses.with_input_items, call.caller, response_id)
        after, _, ascends = query.wanted
        items = items if ascends else items[::-1]
        ids = [None, *(item["id"] for item in items)]
        if after not in ids:
            raise RequestError("after", "is not the id of one of this response's items")
        return query.page(items[ids.index(after) :])

    return routes


def _will_store(body: ResponsesBody, can_store: bool) -> bool:
    if body.background and not can_store:
        raise RequestError("background", "needs the store, which --disable-storage has turned off")
    if body.background and not body.store:
        raise RequestError("background", "needs store to be true, or nothing could be fetched")
    return body.store and can_store


def _resolve(
    responses: Responses, caller: Caller, given: list[Json], places: dict[str, int]
) -> None:
    """Puts stored items in place of the references to them."""
    for response_id, item_ids in groupby(sorted(places, key=response_id_of), response_id_of):
        try:
            outputs = {item["id"]: item for item in responses.get(caller, response_id)["output"]}
        except NotFoundError:
            outputs = {}
        for item_id in item_ids:
            if item_id not in outputs:
                raise NotFoundError("item of a stored response's output", item_id)
            given[places[item_id]] = outputs[item_id]


async def _history(responses: Responses, caller: Caller, previous_id: str | None) -> list[Json]:
    if previous_id is None:
        return []
    previous, items = await in_store(responses.with_input_items, caller, previous_id)
    if previous["status"] == "in_progress":
        raise RequestError("previous_response_id", "is still in progress: wait for its end")
    return [*items, *previous["output"]]
