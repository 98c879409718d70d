"""The one record that Chat, Messages and Responses build, and its way to a `GenerateInput`."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import UNSET, Struct
from msgspec.structs import replace

from sapwood.engine.api.chat import ChatPrompt, chat_prompt, template_of
from sapwood.engine.api.hints import resume_hints
from sapwood.engine.core import Core
from sapwood.engine.inputs.params import SamplingParams, as_list
from sapwood.protocol.errors import RequestError, renamed
from sapwood.protocol.json import Json
from sapwood.protocol.request import ThinkingBudget
from sapwood.protocol.schema import Count
from sapwood.server.common.answer import Answer
from sapwood.server.common.demands import Demands, ToolUse, demands_of
from sapwood.server.common.generating import GeneratingBody, tokenizer_of
from sapwood.server.common.offers import Offer
from sapwood.server.common.spellings import AskedConstraint
from sapwood.server.common.unknown import refuse_decisive
from sapwood.server.http.intake import Slow
from sapwood.text.budgets import EFFORT_TOKENS, thinking_budget
from sapwood.text.chat import JinjaTemplate
from sapwood.text.efforts import Effort
from sapwood.text.messages import INSTRUCTORS, MediaPart, Turn, content_of
from sapwood.text.reasoning import Phase, ReasoningFormat
from sapwood.text.tokenizer import Tokenizer
from sapwood.text.turn import TurnFormat, special_markers

_FROM_TURNS = ("messages", "input_ids", "image_data", "video_data", "modalities")
_UNSEEN = "[An image is left out here: this model reads only text.]"
_MODEL_DEFAULTS = (
    *("temperature", "top_p", "top_k", "min_p", "min_new_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
# Other engines' switches, which ask for nothing of a model that does not reason.
_FOREIGN_SWITCHES = dict.fromkeys(
    ("reasoning", "thinking", "think", "enable_thinking"), "reasoning_effort"
) | {"thinking_budget": "thinking_token_budget"}
# Claude Code opens its system prompt with this. It is for Anthropic's accounts and not for a model,
# and it changes with each request, so nothing after it would come from the cache.
_BILLING_HEADER = re.compile(r"x-anthropic-billing-header:(?: *[\w-]+=[^;\s]*;?)*\s*")


class TurnBody(GeneratingBody, kw_only=True):
    """The fields that the three APIs spell alike."""

    chat_template_kwargs: Json | None = None
    documents: list[Json] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    parse_special: bool = False
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    thinking_token_budget: Count | None = None
    separate_reasoning: bool = True
    stream_reasoning: bool = True


class Conversation(Struct, kw_only=True):
    """What an API has made of its own fields."""

    options: TurnBody
    turns: list[Turn]
    tool_use: ToolUse
    constraint: AskedConstraint | None
    effort: Effort | None
    default_rid: str
    continues: bool = False  # its last turn, rather than begin a new one
    num_top_logprobs: int | None = None  # None: no logprobs at all
    marked: Sequence[str] = ()  # texts after which the client expects to use the cache
    offers: Sequence[Offer] = ()  # what the functions of `tool_use` stand for
    turns_field: str = "messages"
    names: Mapping[str, str] = {}  # other fields that errors must give the client's name

    def __post_init__(self) -> None:
        first, *rest = self.turns
        match first["content"]:
            case [str(text), *more] if first["role"] in INSTRUCTORS:
                if header := _BILLING_HEADER.match(text):
                    first = first | {"content": [text[header.end() :], *more]}
                    self.turns = [first, *rest] if any(first["content"]) or not rest else rest

    @property
    def slow(self) -> Slow | None:
        if any(isinstance(part, MediaPart) for turn in self.turns for part in turn["content"]):
            return "media"
        return "grammar" if self.constraint or self.tool_use.tools.declared else None

    def client_names(self, constraint: AskedConstraint | None) -> dict[str, str]:
        names = self.options.client_names(constraint) | dict.fromkeys(_FROM_TURNS, self.turns_field)
        return {**names, "top_logprobs_num": "top_logprobs", **self.names}


def prompt_of(core: Core, asked: Conversation, *, only_counts: bool) -> tuple[ChatPrompt, Demands]:
    template, options = template_of(core), asked.options
    demands = demands_of(asked.tool_use, asked.constraint, template.tool_format, asked.continues)
    if options.add_generation_prompt and asked.continues:
        raise RequestError("add_generation_prompt", "cannot go with continue_final_message")
    prompt = chat_prompt(
        core,
        asked.turns if core.media else list(map(_without_results_images, asked.turns)),
        tools=demands.tools,
        told_format=demands.told_format,
        variables=options.chat_template_kwargs,
        effort=asked.effort,
        documents=options.documents or (),
        continue_final_message=asked.continues,
        add_generation_prompt=options.add_generation_prompt is not False and not asked.continues,
        parse_special=options.parse_special,
        only_counts=only_counts or bool(options.truncate_prompt_tokens),  # it need not fit yet
    )
    return prompt, demands


def _without_results_images(turn: Turn) -> Turn:
    """An agent cannot take back what a tool gave it, so a refusal would end its session."""
    if turn["role"] != "tool":
        return turn
    parts = (part if isinstance(part, str) else _UNSEEN for part in turn["content"])
    return turn | {"content": content_of(parts)}


def prepare_answer(core: Core, asked: Conversation, tenant: str) -> Answer:
    """Blocks."""
    with renamed(asked.client_names(asked.constraint)):
        template, tokenizer, options = template_of(core), tokenizer_of(core), asked.options
        if reasoning := template.reasoning_format:
            refuse_decisive(options.unknown, _FOREIGN_SWITCHES)
        prompt, demands = prompt_of(core, asked, only_counts=False)

    with renamed(asked.client_names(demands.constraint)):
        phase: Phase = "past"
        if reasoning:
            phase = reasoning.phase_after(prompt.text, prompt.begun_turn)
        if phase == "inside" and asked.effort == "none":
            raise RequestError("reasoning_effort", "cannot be none: this model always reasons")
        sends, calling = _sends_reasoning(options), demands.calling
        # Some calls are read from the answer's first character, so that has to be found.
        splits = sends != "as_text" or (calling and calling.reads_start)
        params = _params(core, options.params(demands.constraint), template)
        # Reasoning that stays in the text keeps its markers, or nothing would show its end.
        formats = reasoning, calling and calling.layout
        has_special = bool(special_markers(tokenizer, *(x.states for x in formats if x)))
        is_marked = reasoning and not splits and special_markers(tokenizer, reasoning.states)
        hides = has_special and params.skips_special_tokens and not is_marked
        layout = TurnFormat(reasoning if splits else None, phase, calling, sends, hides)
        if has_special:
            params.skip_special_tokens = False

        # The constraint is on the answer. Forced calls follow whatever text the turn has so far.
        preamble, budget = "", None
        begun = "" if calling and calling.is_forced else prompt.begun_turn
        if reasoning:
            begun = reasoning.answer_in(begun) if phase == "past" else ""
            is_answering = phase == "past" and prompt.begun_turn
            if params.constraint_kinds and not is_answering:
                may_reason = template.may_reason(asked.effort, options.chat_template_kwargs)
                start = phase if may_reason or phase == "inside" else "past"
                may_call = bool(calling and calling.layout.is_message)
                must_call = bool(calling and may_call and calling.is_forced)
                pieces_of = tokenizer.cut_at_added_tokens
                preamble = reasoning.preamble(start, pieces_of, may_call, must_call)
            budget = _budget(asked, reasoning, phase, tokenizer, bool(preamble), bool(calling))
        hints = resume_hints(
            tokenizer, prompt.token_ids, asked.turns, asked.marked, template.probed.user_opening
        )
        job = options.job(
            core,
            tenant,
            asked.default_rid,
            text=None,
            input_ids=prompt.token_ids,
            resume_hints=hints,
            sampling_params=params,
            preamble=preamble,
            begun=begun,
            thinking_budget=budget,
            return_logprob=asked.num_top_logprobs is not None,
            top_logprobs_num=asked.num_top_logprobs,
            **prompt.media,
        )
    return Answer(job, layout, tokenizer, core.adapters.name_of(options.model, options.lora_path))


def _budget(
    asked: Conversation,
    layout: ReasoningFormat,
    phase: Phase,
    tokenizer: Tokenizer,
    has_grammar: bool,
    may_call: bool,
) -> ThinkingBudget | None:
    num_tokens = asked.options.thinking_token_budget
    if num_tokens is None and asked.effort:
        num_tokens = EFFORT_TOKENS[asked.effort]
    if num_tokens is None or phase == "past":
        return None
    follows = "" if has_grammar else layout.after_closing + layout.answer_opening * (not may_call)
    return thinking_budget(num_tokens, layout, phase, tokenizer, follows)


def _params(core: Core, own: SamplingParams, template: JinjaTemplate) -> SamplingParams:
    """The request's, over the server's, over the model's."""
    params = own.over(core.settings.preferred_sampling_params)
    most = None if params.max_new_tokens is UNSET else params.max_new_tokens
    if core.settings.sampling_defaults == "model":
        config = core.info.generation_config.copy()
        config["stop"] = config.get("stop_strings")
        defaults = {name: config[name] for name in (*_MODEL_DEFAULTS, "stop") if name in config}
        if defaults.get("top_k") == 0:  # how transformers spells "no limit"
            del defaults["top_k"]
        if most is not None and (least := defaults.get("min_new_tokens")):
            defaults["min_new_tokens"] = min(least, most)  # a request's limit comes first
        params = params.over({name: x for name, x in defaults.items() if x is not None})
    return replace(params, max_new_tokens=most, stop=[*as_list(params.stop), *template.stop])


def _sends_reasoning(options: TurnBody) -> Literal["early", "whole", "as_text"]:
    if not options.separate_reasoning:
        return "as_text"
    return "early" if options.stream_reasoning else "whole"
