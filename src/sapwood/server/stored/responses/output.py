"""Builds a response from the parts of a chat turn, and tells each step as an event.

A reply that is not streamed is built the same way, so the two cannot differ.
"""

import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from http import HTTPStatus
from typing import Annotated, Literal, NotRequired, TypedDict

from sapwood.engine.outputs.delta import Delta
from sapwood.engine.outputs.generation import Generation
from sapwood.protocol.json import Json
from sapwood.protocol.schema import doc
from sapwood.server.common.answer import Answer
from sapwood.server.common.offers import Offer
from sapwood.server.http.errors import ANSWERED_ERRORS, Problem
from sapwood.server.http.exchange import note_failure
from sapwood.server.http.responses import named_event
from sapwood.server.stored.responses.items import StoredItem, output_id
from sapwood.storage.folder import now
from sapwood.text.messages import arguments_of
from sapwood.text.parts import Arguments, CallStart, Content, Reasoning
from sapwood.text.tools.free_form import CustomCalls

logger = logging.getLogger(__name__)

_CALL_TYPES = {
    "function": "function_call",
    "custom": "custom_tool_call",
    "tool_search": "tool_search_call",
}
_TEXT_EVENTS = {
    "reasoning": "response.reasoning_text",
    "message": "response.output_text",
    "function_call": "response.function_call_arguments",
    "custom_tool_call": "response.custom_tool_call_input",
}


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ResponseFailure(TypedDict):
    code: str
    message: str


class ResponseReply(TypedDict):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    model: str
    created_at: int
    status: Literal["in_progress", "completed", "incomplete", "failed", "cancelled"]
    output: list[StoredItem]
    usage: ResponseUsage | None
    error: ResponseFailure | None
    incomplete_details: Annotated[dict[str, str], doc("Has the reason.")] | None


class ResponseEvent(TypedDict):
    type: str
    sequence_number: int
    delta: NotRequired[str]
    item: NotRequired[StoredItem]
    response: NotRequired[ResponseReply]


async def overflow_events(response: Json, problem: Problem) -> AsyncGenerator[bytes, None]:
    """OpenAI tells a stream of an overflow in its events, and Codex looks nowhere else."""
    error = problem.body("/v1/responses")["error"]
    failure = {key: error[key] for key in ("code", "message")}
    events: list[Json] = [
        {"type": "response.created", "response": response},
        {"type": "error", **failure, "param": error["param"], "error": error},
        {"type": "response.failed", "response": response | {"status": "failed", "error": failure}},
    ]
    for number, event in enumerate(events):
        yield named_event(event | {"sequence_number": number})


class ResponseBuilder:
    """The response is plain JSON throughout, as the store keeps it."""

    def __init__(
        self,
        answer: Answer,
        response: Json,
        input_items: list[Json],
        offers: Iterable[Offer],
        reports_cache: bool,
    ) -> None:
        self.job = answer.job
        self.response = response
        self.input_items = input_items
        self._answer = answer
        self._reports_cache = reports_cache
        self._offers = {offer.name: offer for offer in offers}
        self._custom = CustomCalls({name for name, x in self._offers.items() if x.kind == "custom"})
        self._item: Json | None = None  # the one that is being written
        self._pieces: list[str] = []  # of its text
        self._logprobs: list[Json] = []  # since the last message ended
        self._num_sent_logprobs = 0
        self._num_events = 0

    def whole(self, results: list[Delta]) -> Json:
        for delta in results:
            for _ in self._advance(delta):
                pass
        return self.response

    async def events(
        self, generation: Generation, keep: Callable[[bytes], Awaitable[None]]
    ) -> AsyncGenerator[bytes, None]:
        """`keep` gets the last event before the client does, who may go on from it at once."""
        with generation:
            for kind in ("response.created", "response.in_progress"):
                yield self._numbered({"type": kind, "response": self.response})
            try:
                async for delta in generation:
                    for event in self._advance(delta):
                        yield self._numbered(event)
            except ANSWERED_ERRORS as error:
                self._fail(Problem.of(error))
            except Exception:  # or a background response would stay in progress for ever
                logger.exception("Failed on a response")
                self._fail(Problem.fault())
        try:
            await keep(last := self._last_event())
        except ANSWERED_ERRORS as error:
            self._fail(Problem.of(error))
            last = self._last_event()
        yield last

    def _numbered(self, event: Json) -> bytes:
        self._num_events += 1
        return named_event(event | {"sequence_number": self._num_events - 1})

    def _last_event(self) -> bytes:
        event = {"type": f"response.{self.response['status']}", "response": self.response}
        return named_event(event | {"sequence_number": self._num_events})

    def _advance(self, delta: Delta) -> Iterator[Json]:
        """Each event must be encoded before the next is asked for: they share the item."""
        self._logprobs += self._answer.logprobs(delta) if delta.logprobs else ()
        for part in self._custom.unwrapped(self._answer.parts(delta), is_last=bool(delta.finish)):
            match part:
                case Reasoning(text):
                    yield from self._write("reasoning", text)
                case Content(text):
                    yield from self._write("message", text)
                case CallStart(_, call_id, name):
                    yield from self._open_call(call_id, self._offers[name])
                case Arguments(_, text):
                    yield from self._write(self.response["output"][-1]["type"], text)
        if delta.finish:
            is_cut = delta.finish != "stop"
            if not self.response["output"] and not is_cut:
                yield from self._open("message", role="assistant", content=[])
            yield from self._close("incomplete" if is_cut else "completed")
            self._finish(delta)

    def _open_call(self, call_id: str, offer: Offer) -> Iterator[Json]:
        fields: Json = {"execution": "client", "arguments": {}}
        if offer.kind != "tool_search":
            text_field = "input" if offer.kind == "custom" else "arguments"
            fields = {"name": offer.function["name"], text_field: ""}
            fields |= {"namespace": offer.namespace} if offer.namespace else {}
        yield from self._open(_CALL_TYPES[offer.kind], call_id=call_id, **fields)

    def _open(self, kind: str, **fields: object) -> Iterator[Json]:
        yield from self._close("completed")
        item_id = output_id(kind, self.response["id"], len(self.response["output"]))
        item: Json = {"id": item_id, "type": kind, "status": "in_progress", **fields}
        self._item, self._pieces = item, []
        self.response["output"].append(item)
        yield self._of_item("added", item)
        if "content" in item:
            part: Json = {"type": "reasoning_text", "text": ""}
            if kind == "message":
                part |= {"type": "output_text", "annotations": [], "logprobs": []}
            item["content"].append(part)
            yield {"type": "response.content_part.added", **self._place(item), "part": part}

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if self._item is None or self._item["type"] != kind:
            fields: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield from self._open(kind, **fields, content=[])
        self._pieces.append(text)
        if kind not in _TEXT_EVENTS:
            return
        place = self._place(self.response["output"][-1])
        event = {"type": f"{_TEXT_EVENTS[kind]}.delta", **place, "delta": text}
        if kind == "message":
            event["logprobs"] = self._logprobs[self._num_sent_logprobs :]
            self._num_sent_logprobs = len(self._logprobs)
        yield event

    def _close(self, status: str) -> Iterator[Json]:
        if (item := self._item) is None:
            return
        kind = item["type"]
        self._item, text, place = None, "".join(self._pieces), self._place(item)
        done = {"type": f"{_TEXT_EVENTS.get(kind)}.done", **place}
        if kind == "function_call":
            item["arguments"] = text
            yield done | {"name": item["name"], "arguments": text}
        elif kind == "custom_tool_call":
            item["input"] = text
            yield done | {"input": text}
        elif kind == "tool_search_call":
            item["arguments"] = arguments_of(text)
        else:
            written: Json = {"text": text}
            if item["type"] == "message":
                written["logprobs"], self._logprobs = self._logprobs, []
                self._num_sent_logprobs = 0
            item["content"][0] |= written
            yield done | written
            yield {"type": "response.content_part.done", **place, "part": item["content"][0]}
        item["status"] = status
        yield self._of_item("done", item)

    def _of_item(self, step: str, item: Json) -> Json:
        index = len(self.response["output"]) - 1
        return {"type": f"response.output_item.{step}", "output_index": index, "item": item}

    def _place(self, item: Json) -> Json:
        place = {"item_id": item["id"], "output_index": len(self.response["output"]) - 1}
        return place | {"content_index": 0} if "content" in item else place

    def _finish(self, delta: Delta) -> None:
        self.response["usage"] = {
            "input_tokens": delta.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": delta.cached_tokens if self._reports_cache else 0,
                "cache_write_tokens": 0,
            },
            "output_tokens": delta.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._answer.num_reasoning_tokens},
            "total_tokens": delta.prompt_tokens + delta.completion_tokens,
        }
        if delta.finish == "abort":
            self._fail(Problem(HTTPStatus.SERVICE_UNAVAILABLE, "the request was aborted"))
        elif delta.finish == "length":
            details = {"reason": "max_output_tokens"}
            self.response |= {"status": "incomplete", "incomplete_details": details}
        else:
            self.response |= {"status": "completed", "completed_at": now()}

    def _fail(self, problem: Problem) -> None:
        note_failure(problem.status, problem.message)
        for _ in self._close("incomplete"):
            pass
        code = "invalid_prompt" if problem.status == HTTPStatus.BAD_REQUEST else "server_error"
        error = {"code": code, "message": problem.message}
        self.response |= {"status": "failed", "error": error, "completed_at": None}
