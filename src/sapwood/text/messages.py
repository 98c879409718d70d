"""Checks OpenAI-style chat messages, and brings them into one form."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, Literal

import msgspec

from sapwood.protocol.errors import RequestError

MAX_MESSAGES = 16_384
INSTRUCTORS = ("system", "developer")
_ROLES = (*INSTRUCTORS, "user", "assistant", "tool")
_MODALITIES = ("image", "multi-images", "video")


@dataclass(frozen=True)
class MediaPart:
    kind: Literal["image", "video"]
    url: str
    modality: str | None = None  # how an image is laid out


# A message with no null value. Its content is a list of strings and `MediaPart`s, and the
# arguments of its calls are objects.
Turn = dict[str, Any]


def checked_turns(messages: object) -> list[Turn]:
    if not isinstance(messages, list) or not 1 <= len(messages) <= MAX_MESSAGES:
        raise RequestError("messages", f"must be a list of 1 to {MAX_MESSAGES} messages")
    return [_turn(message, f"messages[{index}]") for index, message in enumerate(messages)]


def checked_documents(documents: object) -> list[dict[str, Any]]:
    documents = [] if documents is None else documents
    if not isinstance(documents, list) or not all(isinstance(each, dict) for each in documents):
        raise RequestError("documents", 'must be a list of objects, such as {"title", "text"}')
    return documents


def kept_apart(texts: Iterable[str]) -> str:
    """One text, with a line break between neighbours that no white space parts."""
    return "".join(
        f"\n{text}" if before[-1:].strip() and text[0].strip() else text
        for before, text in pairwise(["", *filter(None, texts)])
    )


def text_of(turn: Turn) -> str:
    return "".join(part for part in turn["content"] if isinstance(part, str))


def _turn(message: object, where: str) -> Turn:
    if not isinstance(message, dict):
        raise RequestError(where, "must be an object with a role and content")
    if message.get("role") not in _ROLES:
        raise RequestError(f"{where}.role", f"must be one of {', '.join(_ROLES)}")
    if message.get("function_call"):
        raise RequestError(f"{where}.function_call", "is not supported: use tool_calls")
    # Templates test whether a key is there, and clients send null for "not there".
    turn = {key: value for key, value in message.items() if value is not None}
    for key in ("tool_call_id", "name", "reasoning_content"):
        if not isinstance(turn.get(key, ""), str):
            raise RequestError(f"{where}.{key}", "must be a string")

    content = turn.get("content", "" if turn["role"] == "assistant" else None)
    if not isinstance(content, str | list):
        raise RequestError(f"{where}.content", "must be a string or a list of parts")
    turn["content"] = [content] if isinstance(content, str) else _parts(content, f"{where}.content")
    if calls := turn.pop("tool_calls", None):
        if turn["role"] != "assistant" or not isinstance(calls, list):
            raise RequestError(f"{where}.tool_calls", "must be a list, in an assistant's message")
        turn["tool_calls"] = [
            _call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)
        ]
    return turn


def _parts(content: list[object], where: str) -> list[str | MediaPart]:
    checked = (_part(part, f"{where}[{index}]") for index, part in enumerate(content))
    parts: list[str | MediaPart] = []
    for is_text, group in groupby(checked, lambda part: isinstance(part, str)):
        run = list(group)
        parts += [kept_apart(map(str, run))] if is_text else run
    return parts


def _part(part: object, where: str) -> str | MediaPart:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "video_url", "video_url": {"url": str(url)} | str(url)}:
            return MediaPart("video", url)
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url), **rest}:
            modality = rest.get("modalities")
            if modality is not None and modality not in _MODALITIES:
                problem = f"must be one of {', '.join(_MODALITIES)}"
                raise RequestError(f"{where}.modalities", problem)
            return MediaPart("image", url, modality)
    raise RequestError(
        where,
        'must be {"type": "text", "text": ...}, {"type": "image_url", "image_url": {"url": ...}} '
        "or the same with video_url",
    )


def _call(call: object, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), **function}, **rest}:
            call_id, arguments = rest.get("id") or "", function.get("arguments") or {}
        case _:
            raise RequestError(where, 'must be {"id": ..., "function": {"name", "arguments"}}')
    if not isinstance(call_id, str):
        raise RequestError(f"{where}.id", "must be a string")
    try:
        arguments = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise RequestError(f"{where}.function.arguments", "must be the JSON of an object")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
