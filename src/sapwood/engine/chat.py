"""Turns chat messages into a prompt: token ids, and the images and videos among them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.engine.core import Core
from sapwood.protocol.errors import RequestError
from sapwood.text.chat import ChatTemplate
from sapwood.text.messages import MediaPart, Turn, checked_turns, text_of
from sapwood.text.tools.formats import ToolFormat


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    token_ids: list[int]  # with one placeholder for each image and video
    media: dict[str, list[str]]  # fields of the native request
    begun_turn: str  # the final message's text, if the output continues it


def template_of(core: Core) -> ChatTemplate:
    if core.tokenizer is None:
        raise RequestError("messages", "need a tokenizer: start without --skip-tokenizer-init")
    if core.chat_template is None:
        raise RequestError("messages", "this model has no chat template: pass --chat-template")
    return core.chat_template


def chat_prompt(
    core: Core,
    messages: object,
    *,
    tools: Sequence[Mapping[str, Any]] = (),
    told_format: ToolFormat | None = None,
    variables: object = None,
    continue_final_message: bool = False,
) -> ChatPrompt:
    """Checks OpenAI-style messages, as plain dicts, and lays them out. Blocks."""
    template = template_of(core)
    turns = checked_turns(messages)
    if core.media and "video" not in core.media.placeholders:
        turns = [turn | {"content": list(map(_as_image, turn["content"]))} for turn in turns]
    text = template.lay_out(
        turns,
        tools=tools,
        told_format=told_format,
        variables=variables,
        continue_final_message=continue_final_message,
    )
    adds = template.wants_special_tokens(text)
    (token_ids,) = core.encode("messages", [text], add_special_tokens=adds)
    begun_turn = text_of(turns[-1]) if continue_final_message else ""
    return ChatPrompt(text, token_ids, _media(turns), begun_turn)


def _as_image(part: str | MediaPart) -> str | MediaPart:
    """Where one placeholder serves both kinds, one list has to keep their order."""
    if isinstance(part, MediaPart) and part.kind == "video":
        return MediaPart("image", part.url, "video")
    return part


def _media(turns: list[Turn]) -> dict[str, list[str]]:
    parts = [part for turn in turns for part in turn["content"] if isinstance(part, MediaPart)]
    images = [part for part in parts if part.kind == "image"]
    media = {
        "image_data": [part.url for part in images],
        "video_data": [part.url for part in parts if part.kind == "video"],
    }
    if any(part.modality for part in images):
        media["modalities"] = [part.modality or "image" for part in images]
    return {name: values for name, values in media.items() if values}
