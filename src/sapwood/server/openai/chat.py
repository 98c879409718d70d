"""/v1/chat/completions."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Literal

from fastapi import APIRouter, Request, Response

from sapwood.engine.api.chat import ChatPrompt, chat_prompt, template_of
from sapwood.engine.core import Core
from sapwood.engine.inputs import fields
from sapwood.engine.inputs.job import Dialect
from sapwood.grammar.constraint import KINDS
from sapwood.protocol.errors import RequestError
from sapwood.server.http.body import Body, read_body
from sapwood.server.http.description import described
from sapwood.server.http.guard import caller_of
from sapwood.server.http.responses import respond
from sapwood.server.openai import shapes
from sapwood.server.openai.chat_replies import ChatReplies
from sapwood.server.openai.constraints import Demands, demands_of
from sapwood.server.openai.fields import CHAT_FIELDS, client_names, native_request, tokenizer_of
from sapwood.text.chat import JinjaTemplate
from sapwood.text.reasoning import REASONING_FORMATS, Phase
from sapwood.text.tools.formats import JSON_ARRAY
from sapwood.text.turn import TurnFormat

_NAMES = {
    **dict.fromkeys(("input_ids", "image_data", "video_data", "modalities"), "messages"),
    "top_logprobs_num": "top_logprobs",
}
_MODEL_DEFAULTS = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_THINKING_SWITCHES = frozenset({"enable_thinking", "thinking"})


def routes(core: Core) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat/completions")
    @described("Writes the assistant's next message.", **shapes.CHAT)
    async def chat(request: Request) -> Response:
        replies = await asyncio.to_thread(
            prepare_chat, core, await read_body(request), caller_of(request).tenant
        )
        return await respond(request, core, replies)

    return router


def prepare_chat(
    core: Core,
    body: Body,
    tenant: str,
    names: Mapping[str, str] | None = None,
    thought_ids: Sequence[int] = (),
) -> ChatReplies:
    """Checks and tokenizes a body. Blocks. `names` renames its fields in errors, for other APIs.

    `thought_ids` is the turn's whole reasoning, if only its answer is left to write.
    """
    try:
        return _prepare(core, body, tenant, thought_ids)
    except RequestError as error:
        root = error.field.partition("[")[0].partition(".")[0]
        raise RequestError((names or {}).get(root, error.field), error.problem) from None


def prompt_of(core: Core, body: Body, *, only_counts: bool = False) -> tuple[ChatPrompt, Demands]:
    template = template_of(core)
    demands = demands_of(body, template.tool_format)
    continues = fields.flag("continue_final_message", body.get("continue_final_message"))
    opens = fields.flag("add_generation_prompt", body.get("add_generation_prompt"), not continues)
    if opens and continues:
        raise RequestError("add_generation_prompt", "cannot go with continue_final_message")
    prompt = chat_prompt(
        core,
        body.get("messages"),
        tools=demands.tools,
        told_format=demands.told_format,
        variables=_variables(body, template),
        documents=body.get("documents"),
        continue_final_message=continues,
        add_generation_prompt=opens,
        parse_special=fields.flag("parse_special", body.get("parse_special")),
        only_counts=only_counts,
    )
    return prompt, demands


def _prepare(core: Core, body: Body, tenant: str, thought_ids: Sequence[int]) -> ChatReplies:
    template, tokenizer = template_of(core), tokenizer_of(core)
    request = native_request(core, body, CHAT_FIELDS, id_prefix="chatcmpl-")
    request["return_logprob"] = fields.flag("logprobs", body.get("logprobs"))
    request["top_logprobs_num"] = body.get("top_logprobs")
    if request["top_logprobs_num"] and not request["return_logprob"]:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    prompt, demands = prompt_of(core, body)
    request |= {"input_ids": [*prompt.token_ids, *thought_ids], **prompt.media}

    params = {"max_new_tokens": None, **_model_defaults(core), **request["sampling_params"]}
    # Clients that serve old and new servers alike send both names, and then the newer counts.
    has_newer = body.get("max_completion_tokens") is not None
    limit_name = "max_completion_tokens" if has_newer else "max_tokens"
    if body.get(limit_name) is not None:
        params["max_new_tokens"] = body[limit_name]
    if template.stop:
        params["stop"] = _with_stops(params.get("stop"), list(template.stop))
    if demands.constraint:
        params |= demands.constraint.params

    reasoning = REASONING_FORMATS.get(template.reasoning_parser or "")
    phase: Phase = "past"
    if reasoning and not thought_ids:
        phase = reasoning.phase_after(prompt.text, prompt.begun_turn)
    if phase == "inside" and body.get("reasoning_effort") == "none":
        raise RequestError("reasoning_effort", "cannot be none: this model always reasons")
    sends = _sends_reasoning(body)
    # An array of calls is read from the answer's first character, so that has to be found.
    splits = sends != "as_text" or (demands.calling and demands.calling.layout is JSON_ARRAY)
    turn_format = TurnFormat(reasoning if splits else None, phase, demands.calling, sends)
    if turn_format.needs_special_tokens(tokenizer):
        params["skip_special_tokens"] = False

    has_grammar = any(params.get(kind) for kind in KINDS)
    cut = tokenizer.cut_at_added_tokens
    may_reason = phase == "inside" or not _switches_thinking_off(body, template)
    preamble = reasoning.preamble(phase, cut) if reasoning and has_grammar and may_reason else ""
    # The constraint is on the answer. Forced calls follow whatever text the turn has so far.
    is_forced = demands.calling and demands.calling.is_forced
    begun = "" if thought_ids or is_forced else prompt.begun_turn
    if reasoning:
        begun = reasoning.answer_in(begun) if phase == "past" else ""
    dialect = Dialect(
        names={**client_names(demands.constraint), **_NAMES, "max_new_tokens": limit_name},
        raw_logprobs=True,
        preamble=preamble,
        begun=begun,
    )
    job = core.prepare(request | {"sampling_params": params}, dialect, tenant)
    return ChatReplies(core, job, body, request["rid"], turn_format)


def _model_defaults(core: Core) -> Body:
    if core.settings.sampling_defaults == "openai":
        return {}
    config = core.info.generation_config
    defaults = {name: config[name] for name in _MODEL_DEFAULTS if config.get(name) is not None}
    if defaults.get("top_k") == 0:  # how transformers spells "no limit"
        del defaults["top_k"]
    if config.get("stop_strings"):
        defaults["stop"] = config["stop_strings"]
    return defaults


def _with_stops(given: object, stops: list[str]) -> object:
    given = [given] if given and isinstance(given, str) else given or []
    return given + stops if isinstance(given, list) else given  # the engine refuses the rest


def _sends_reasoning(body: Body) -> Literal["early", "whole", "as_text"]:
    separates, streams = (
        fields.flag(name, body.get(name), True)
        for name in ("separate_reasoning", "stream_reasoning")
    )
    if not separates:
        return "as_text"
    return "early" if streams else "whole"


def _switches_thinking_off(body: Body, template: JinjaTemplate) -> bool:
    variables = _variables(body, template)
    switches = template.variables & _THINKING_SWITCHES
    return isinstance(variables, dict) and any(variables.get(name) is False for name in switches)


def _variables(body: Body, template: JinjaTemplate) -> object:
    """`chat_template_kwargs`, over what `reasoning_effort` means to this template."""
    given, effort = body.get("chat_template_kwargs"), body.get("reasoning_effort")
    if effort is None or not isinstance(given, dict | None):
        return given
    if effort not in shapes.EFFORTS:
        raise RequestError("reasoning_effort", f"must be one of {', '.join(shapes.EFFORTS)}")
    variables: Body = dict.fromkeys(template.variables & _THINKING_SWITCHES, effort != "none")
    if "reasoning_effort" in template.variables:
        variables["reasoning_effort"] = effort
    return variables | (given or {})
