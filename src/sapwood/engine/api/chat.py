"""Turns chat messages into a prompt: token ids, and the images and videos among them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from sapwood.engine.core import Core
from sapwood.engine.inputs.checks import cannot_generate
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.text.chat import JinjaTemplate
from sapwood.text.controls import Controls
from sapwood.text.efforts import Effort
from sapwood.text.messages import MAX_TURNS, REASONING_KEYS, MediaPart, Turn, text_of
from sapwood.text.tools.formats.base import ToolFormat
from sapwood.text.tools.history import with_results_paired


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    token_ids: list[int]  # with one placeholder for each image and video
    media: Json  # fields of `GenerateInput`
    begun_turn: str  # the final message's text, if the output continues it


def template_of(core: Core) -> JinjaTemplate:
    if core.chat_template is None and core.info.task != "generate":
        raise cannot_generate(core.info)
    if core.tokenizer is None:
        raise RequestError("messages", "need a tokenizer: start without --skip-tokenizer-init")
    if core.chat_template is None:
        raise RequestError("messages", "this model has no chat template: pass --chat-template")
    return core.chat_template


def chat_prompt(
    core: Core,
    turns: list[Turn],
    *,
    tools: Sequence[Mapping[str, Any]] = (),
    told_format: ToolFormat | None = None,
    documents: Sequence[Json] = (),
    variables: Json | None = None,
    effort: Effort | None = None,
    continue_final_message: bool = False,
    add_generation_prompt: bool = True,
    parse_special: bool = False,
    only_counts: bool = False,
) -> ChatPrompt:
    """Lays the turns out, and tokenizes them. Blocks.

    With `parse_special`, a control token has its id whoever spelled it. With `only_counts`, the
    prompt need not fit the context.
    """
    template = template_of(core)
    if template.probed.drops("user"):
        raise RequestError("messages", "this model's template is for scoring: pass --chat-template")
    if len(turns) > MAX_TURNS:  # each tool's result is one, and so is each of a stored history
        raise RequestError("messages", f"make {len(turns)} turns, but the limit is {MAX_TURNS}")
    if core.media and "video" not in core.media.placeholders:
        turns = [turn | {"content": list(map(_as_image, turn["content"]))} for turn in turns]
    lay_out = partial(
        template.lay_out,
        told_format=told_format,
        effort=effort,
        continue_final_message=continue_final_message,
        add_generation_prompt=add_generation_prompt,
    )
    said = {"turns": turns, "tools": [*tools], "documents": [*documents], "variables": variables}
    text, token_ids = _encoded(core, "messages", lay_out, said, parse_special, only_counts)
    begun_turn = text_of(turns[-1]) if continue_final_message else ""
    return ChatPrompt(text, token_ids, _media(with_results_paired(turns)), begun_turn)


def templated_ids(
    core: Core, field: str, said: Iterable[tuple[str, str]], *, add_generation_prompt: bool = False
) -> list[int]:
    """For the templates of rerankers and embedders: texts under any roles, exactly as given.

    They need not fit the context.
    """
    turns = [{"role": role, "content": [text]} for role, text in said]
    lay_out = partial(
        template_of(core).lay_out_as_given, add_generation_prompt=add_generation_prompt
    )
    return _encoded(core, field, lay_out, {"turns": turns}, only_counts=True)[1]


def _encoded(
    core: Core,
    field: str,
    lay_out: Callable[..., str],
    said: Json,
    parse_special: bool = False,
    only_counts: bool = False,
) -> tuple[str, list[int]]:
    """The text and its ids. `said` has those arguments of `lay_out` that users wrote."""
    text = lay_out(**said)
    adds = template_of(core).wants_special_tokens(text)
    (token_ids,) = core.encode(field, [text], add_special_tokens=adds, only_counts=only_counts)
    is_overlong = not only_counts and len(token_ids) > core.info.max_request_tokens
    is_doomed = is_overlong and not core.settings.allow_auto_truncate
    if parse_special or is_doomed or core.tokenizer is None:
        return text, token_ids
    controls = core.tokenizer.controls
    masked_said = _masked(said, controls, core.media.placeholder_ids if core.media else ())
    masked = text if masked_said == said else lay_out(**masked_said)
    # The ids of an overlong text may be only its start, and then they vouch for nothing.
    if controls.are_own(text, token_ids, masked, is_framed=adds) and not is_overlong:
        return text, token_ids
    (token_ids,) = core.encode(
        field,
        [controls.aliased(masked)],
        add_special_tokens=template_of(core).wants_special_tokens(masked),
        only_counts=only_counts,
        encoder=controls,
    )
    return controls.unmasked(masked), token_ids


def _masked(said: Json, controls: Controls, placeholder_ids: Sequence[int]) -> Json:
    masks: dict[str, Callable[[Any], Any]] = {
        "turns": lambda turns: _masked_turns(turns, controls, placeholder_ids),
        "variables": lambda variables: variables and _masked_variables(variables, controls),
    }
    return {name: masks.get(name, controls.masked)(value) for name, value in said.items()}


def _masked_turns(
    turns: list[Turn], controls: Controls, placeholder_ids: Sequence[int]
) -> list[Turn]:
    """The model's own words keep their tokens, but for placeholders, which have no picture."""
    placeholders = [controls.texts[each] for each in placeholder_ids if each in controls.texts]

    def masked(turn: Turn) -> Turn:
        own = ("content", "tool_calls", *REASONING_KEYS)
        is_own = turn["role"] == "assistant"
        result = {
            key: controls.masked(value, only=placeholders if is_own and key in own else None)
            for key, value in turn.items()
            if key != "role"
        }
        for call in result.get("tool_calls", ()):  # these must match those of its result
            call["id"] = controls.masked(call["id"])
            call["function"]["name"] = controls.masked(call["function"]["name"])
        return result | {"role": turn["role"]}

    return list(map(masked, turns))


def _masked_variables(variables: Json, controls: Controls) -> Json:
    """A word such as "high" is there for the template to compare."""
    return {
        name: value if isinstance(value, str) and value.isalpha() else controls.masked(value)
        for name, value in variables.items()
    }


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
