"""Builds a message from the parts of a chat turn, and tells each step as an event.

A reply that is not streamed is built the same way, so the two cannot differ.
"""

from collections.abc import AsyncGenerator, Iterator
from http import HTTPStatus
from typing import Literal, NotRequired, TypedDict

from msgspec import Struct
from starlette.exceptions import HTTPException

from sapwood.engine.outputs.delta import Delta
from sapwood.engine.outputs.generation import Generation
from sapwood.protocol.json import Json
from sapwood.server.anthropic.request import TextBlock, ThinkingBlock, ToolUseBlock
from sapwood.server.common.answer import Answer
from sapwood.server.http.responses import named_event
from sapwood.text.messages import arguments_of
from sapwood.text.parts import Arguments, CallStart, Content, Reasoning

_SIGNATURE = "sapwood"  # clients drop thinking that has none. Nothing checks it.

ReplyBlock = TextBlock | ThinkingBlock | ToolUseBlock
_StopReason = Literal[
    "end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"
]


class MessageUsage(Struct):
    """The three counts of the input add up to the prompt."""

    input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    cache_creation_input_tokens: int = 0


class MessageReply(Struct, tag="message"):
    id: str
    model: str
    content: list[ReplyBlock]
    usage: MessageUsage
    role: Literal["assistant"] = "assistant"
    stop_reason: _StopReason | None = None
    stop_sequence: str | None = None


class MessageEvent(TypedDict):
    type: str
    message: NotRequired[MessageReply]
    index: NotRequired[int]
    content_block: NotRequired[ReplyBlock]
    delta: NotRequired[Json]
    usage: NotRequired[MessageUsage]


class MessageBuilder:
    def __init__(self, answer: Answer, message_id: str, reports_cache: bool) -> None:
        self._answer = answer
        self._reports_cache = reports_cache
        self._message = MessageReply(message_id, answer.model, [], MessageUsage(0, 0, 0))
        self._has_started = False
        self._block: ReplyBlock | None = None  # the one that is being written
        self._pieces: list[str] = []  # of its text

    async def whole(self, generation: Generation) -> MessageReply:
        with generation:
            async for delta in generation:
                for _ in self._advance(delta):
                    pass
        return self._message

    async def events(self, generation: Generation) -> AsyncGenerator[bytes, None]:
        with generation:
            async for delta in generation:
                for event in self._advance(delta):
                    yield named_event(event)

    def _advance(self, delta: Delta) -> Iterator[MessageEvent]:
        """Each event must be encoded before the next is asked for: they share the message."""
        if not self._has_started:  # only now is it known how much was cached
            self._has_started, self._message.usage = True, self._usage(delta, 0)
            yield {"type": "message_start", "message": self._message}
        for part in self._answer.parts(delta):
            match part:
                case Reasoning(text):
                    if not isinstance(self._block, ThinkingBlock):
                        yield from self._open(ThinkingBlock("", ""))
                    yield self._write("thinking_delta", "thinking", text)
                case Content(text):
                    if not isinstance(self._block, TextBlock):
                        yield from self._open(TextBlock(""))
                    yield self._write("text_delta", "text", text)
                case CallStart(_, call_id, name):
                    yield from self._open(ToolUseBlock(call_id, name, {}))
                case Arguments(_, text):
                    yield self._write("input_json_delta", "partial_json", text)
        if delta.finish:
            yield from self._end(delta)

    def _open(self, block: ReplyBlock) -> Iterator[MessageEvent]:
        yield from self._close()
        self._block, self._pieces = block, []
        self._message.content.append(block)
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _write(self, kind: str, field: str, text: str) -> MessageEvent:
        self._pieces.append(text)
        change = {"type": kind, field: text}
        return {"type": "content_block_delta", "index": self._index, "delta": change}

    def _close(self) -> Iterator[MessageEvent]:
        block, self._block, text = self._block, None, "".join(self._pieces)
        match block:
            case None:
                return
            case TextBlock():
                block.text = text
            case ToolUseBlock():
                block.input = arguments_of(text)
            case ThinkingBlock():
                block.thinking, block.signature = text, _SIGNATURE
                yield self._write("signature_delta", "signature", _SIGNATURE)
        yield {"type": "content_block_stop", "index": self._index}

    def _end(self, delta: Delta) -> Iterator[MessageEvent]:
        message = self._message
        if delta.finish == "abort":  # no stop reason says so, and it must not pass for whole
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, "the request was aborted")
        if self._answer.ends_in_calls(delta):
            message.stop_reason = "tool_use"
        elif isinstance(delta.matched, str):
            message.stop_reason, message.stop_sequence = "stop_sequence", delta.matched
        elif delta.finish == "length":
            prompt = self._answer.job.prompts[0]
            had_room = prompt.request.max_new_tokens == prompt.params.max_new_tokens
            message.stop_reason = "max_tokens" if had_room else "model_context_window_exceeded"
        else:
            message.stop_reason = "end_turn"
        message.usage = self._usage(delta, delta.completion_tokens)
        yield from self._close()
        ending = {"stop_reason": message.stop_reason, "stop_sequence": message.stop_sequence}
        yield {"type": "message_delta", "delta": ending, "usage": message.usage}
        yield {"type": "message_stop"}

    @property
    def _index(self) -> int:
        return len(self._message.content) - 1

    def _usage(self, delta: Delta, num_output: int) -> MessageUsage:
        num_cached = delta.cached_tokens if self._reports_cache else 0
        return MessageUsage(delta.prompt_tokens - num_cached, num_cached, num_output)
