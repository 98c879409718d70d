"""A conversation's turns, as a template is given them, and OpenAI-style messages as turns."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from sapwood.protocol.clip import Modality
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.protocol.schema import HIDDEN, convert, shaped

MAX_TURNS = 16_384
_MAX_ARGUMENT_DEPTH = 56  # so that a body which sends them back is not too deep
INSTRUCTORS = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # clients and templates differ


@dataclass(frozen=True)
class MediaPart:
    kind: Literal["image", "video"]
    url: str
    modality: str | None = None  # how an image is laid out


# A message with no null value. Its content is a list of strings and `MediaPart`s, and the
# arguments of its calls are objects.
Turn = dict[str, Any]


class _ContentPart(Struct, tag_field="type"):
    pass


class _TextPart(_ContentPart, tag="text"):
    text: str


class _RefusalPart(_ContentPart, tag="refusal"):
    refusal: str


class _Url(Struct):
    url: str


class _ImagePart(_ContentPart, tag="image_url"):
    image_url: str | _Url
    modalities: Modality | None = None


class _VideoPart(_ContentPart, tag="video_url"):
    video_url: str | _Url


class _Invocation(Struct):
    name: str
    arguments: Annotated[Any, shaped(str, Json)] = None


class _MadeCall(Struct):
    function: _Invocation
    id: str | None = None


class ChatMessage(Struct):
    """Any other key reaches the chat template as it is."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart | _RefusalPart | _ImagePart | _VideoPart] | None = None
    tool_calls: Annotated[Any, shaped(list[_MadeCall])] = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    function_call: Annotated[Any, HIDDEN] = None


ChatMessages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_TURNS)]


def checked_turns(messages: Any) -> list[Turn]:
    pairs = zip(convert(messages, ChatMessages, "messages"), messages, strict=True)
    return [_turn(*pair, f"messages[{index}]") for index, pair in enumerate(pairs)]


def content_of(parts: Iterable[str | MediaPart]) -> list[str | MediaPart]:
    """Texts in a row become one."""
    content: list[str | MediaPart] = []
    for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        content += [kept_apart(map(str, run))] if is_text else run
    return content


def call_of(call_id: str, name: str, arguments: object) -> Json:
    """An entry of a turn's `tool_calls`."""
    given = arguments or {}
    if not isinstance(given, dict):
        given = arguments_of(given if isinstance(given, str) else json.dumps(given))
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": given}}


def arguments_of(text: str) -> Json:
    """An object, even of a call that was cut short or is no JSON: a model may write anything."""
    with suppress(ValueError, RecursionError):
        # The first takes a line break inside a string, and the second refuses NaN and the like.
        arguments = msgspec.json.decode(json.dumps(json.loads(text, strict=False)), type=Json)
        if _depth(arguments) <= _MAX_ARGUMENT_DEPTH:
            return arguments
    return {"INVALID_JSON": text} if text.strip() else {}


def kept_apart(texts: Iterable[str]) -> str:
    """One text, with a line break between neighbours that no white space parts."""
    return "".join(
        f"\n{text}" if before[-1:].strip() and text[0].strip() else text
        for before, text in pairwise(["", *filter(None, texts)])
    )


def text_of(turn: Turn) -> str:
    return "".join(part for part in turn["content"] if isinstance(part, str))


def reasoning_of(turn: Turn) -> str:
    if turn["role"] != "assistant":
        return ""
    return next((x for x in map(turn.get, REASONING_KEYS) if x and isinstance(x, str)), "")


def with_reasoning(turn: Turn, reasoning: str) -> Turn:
    """In place of its own."""
    rest = {key: value for key, value in turn.items() if key not in REASONING_KEYS}
    return rest | {"reasoning_content": reasoning} if reasoning else rest


def joined(model: Turn, *turns: Turn) -> Turn:
    """A turn like `model`, with each turn's content as a paragraph, and all their calls."""
    said = (turn["content"] for turn in turns if any(turn["content"]))
    whole = model | {"content": [part for each in said for part in ("\n\n", *each)][1:] or [""]}
    if calls := [call for turn in turns for call in turn.get("tool_calls", ())]:
        whole["tool_calls"] = calls
    reasoning = "\n\n".join(filter(None, map(reasoning_of, turns)))
    return whole if reasoning == reasoning_of(model) else with_reasoning(whole, reasoning)


def _turn(message: ChatMessage, given: Json, where: str) -> Turn:
    if message.function_call:
        raise RequestError(f"{where}.function_call", "is not supported: use tool_calls")
    if message.content is None and message.role not in ("assistant", "tool"):
        raise RequestError(f"{where}.content", "must be a string or a list of parts")
    if message.tool_calls and message.role != "assistant":
        raise RequestError(f"{where}.tool_calls", "belong in an assistant's message")
    # Templates test whether a key is there, and clients send null for "not there".
    turn = {key: value for key, value in given.items() if value is not None and key != "tool_calls"}
    content = "" if message.content is None else message.content
    turn["content"] = [content] if isinstance(content, str) else content_of(map(_part, content))
    # Lua writes an empty list as {}, and PHP empty arguments as [].
    calls = convert(message.tool_calls or [], list[_MadeCall], f"{where}.tool_calls")
    for call in calls:
        made = call_of(call.id or "", call.function.name, call.function.arguments)
        turn.setdefault("tool_calls", []).append(made)
    return turn


def _depth(value: object) -> int:
    if isinstance(value, dict):
        value = [*value.values()]
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _part(part: _ContentPart) -> str | MediaPart:
    match part:
        case _ImagePart(_Url(url) | str(url), modality):
            return MediaPart("image", url, modality)
        case _VideoPart(_Url(url) | str(url)):
            return MediaPart("video", url)
        case _TextPart(text) | _RefusalPart(text):
            return text
    raise AssertionError(part)
