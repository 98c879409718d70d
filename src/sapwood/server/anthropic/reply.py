"""Builds a message from the parts of a chat turn, and tells each step as an event.

A reply that is not streamed is built the same way, so the two cannot differ.
"""

import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from http import HTTPStatus

from fastapi import HTTPException

from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.server.http.body import parse
from sapwood.server.http.errors import ANSWERED_ERRORS, Problem
from sapwood.server.http.named_events import named_event
from sapwood.server.openai.chat_replies import ChatReplies
from sapwood.text.parts import Arguments, CallStart, End, Reasoning, Text

_SIGNATURE = "sapwood"  # clients drop thinking that has none. Nothing checks it.
# Block -> its delta, and the field that carries the text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class Reply:
    def __init__(self, chat: ChatReplies, message_id: str, model: str, reports_cache: bool) -> None:
        self._chat = chat
        self._reports_cache = reports_cache
        self._message: Json = {
            "id": message_id,
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }
        self._block: Json | None = None  # the one that is being written
        self._pieces: list[str] = []  # of its text

    async def whole(self, deltas: AsyncGenerator[Delta, None]) -> Json:
        async with aclosing(deltas):
            async for delta in deltas:
                for _ in self._advance(delta):
                    pass
        return self._message

    async def events(self, deltas: AsyncGenerator[Delta, None]) -> AsyncGenerator[bytes, None]:
        async with aclosing(deltas):
            try:
                async for delta in deltas:
                    for event in self._advance(delta):
                        yield named_event(event)
            except ANSWERED_ERRORS as error:
                yield named_event(Problem.of(error).body("/v1/messages"))

    def _advance(self, delta: Delta) -> Iterator[Json]:
        """Each event must be encoded before the next is asked for: they share the message."""
        if "usage" not in self._message:  # only now is it known how much was cached
            self._message["usage"] = self._usage(delta) | {"output_tokens": 0}
            yield {"type": "message_start", "message": self._message}
        for part in self._chat.parts(delta):
            match part:
                case Reasoning(text):
                    yield from self._write("thinking", text)
                case Text(text):
                    yield from self._write("text", text)
                case CallStart(_, call_id, name):
                    yield from self._open({"type": "tool_use", "id": call_id, "name": name})
                case Arguments(_, text):
                    yield from self._write("tool_use", text)
                case End():
                    ending, usage = _ending(part), self._usage(delta)
                    yield from self._close()
                    self._message |= {**ending, "usage": usage}
                    yield {"type": "message_delta", "delta": ending, "usage": usage}
                    yield {"type": "message_stop"}

    def _open(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        empty: dict[str, Json] = {
            "text": {"text": ""},
            "thinking": {"thinking": "", "signature": ""},
            "tool_use": {"input": {}},
        }
        self._block, self._pieces = block | empty[block["type"]], []
        self._message["content"].append(self._block)
        yield self._event("start", content_block=self._block)

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if self._block is None or self._block["type"] != kind:
            yield from self._open({"type": kind})
        self._pieces.append(text)
        delta, field = _DELTAS[kind]
        yield self._event("delta", delta={"type": delta, field: text})

    def _close(self) -> Iterator[Json]:
        if (block := self._block) is None:
            return
        self._block, kind, text = None, block["type"], "".join(self._pieces)
        if kind == "tool_use":
            block["input"] = _input_of(text)
        else:
            block[kind] = text
        if kind == "thinking":
            block["signature"] = _SIGNATURE
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._event("stop")

    def _event(self, step: str, **fields: object) -> Json:
        index = len(self._message["content"]) - 1
        return {"type": f"content_block_{step}", "index": index, **fields}

    def _usage(self, delta: Delta) -> Json:
        """Anthropic's three counts of the input add up to the prompt."""
        num_cached = delta.cached_tokens if self._reports_cache else 0
        return {
            "input_tokens": delta.prompt_tokens - num_cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": num_cached,
            "output_tokens": delta.completion_tokens,
        }


def _ending(end: End) -> Json:
    if end.reason == "abort":  # no stop reason says so, and a cut reply must not pass for whole
        raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, "the request was aborted")
    if end.reason == "stop" and isinstance(end.matched, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": end.matched}
    reason = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}[end.reason]
    return {"stop_reason": reason, "stop_sequence": None}


def _input_of(arguments: str) -> Json:
    """The field must be an object, even of a call that is cut short or is no JSON."""
    with suppress(RequestError):
        return parse(arguments.encode())
    with suppress(RequestError, ValueError, RecursionError):  # a line break inside a string
        return parse(json.dumps(json.loads(arguments, strict=False)).encode())
    return {"INVALID_JSON": arguments} if arguments else {}
