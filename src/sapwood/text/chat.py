"""Lays chat messages out with a chat template, in the form that the template reads."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from sapwood.protocol.errors import RequestError
from sapwood.text import arranging, efforts
from sapwood.text.efforts import Effort
from sapwood.text.messages import Turn, checked_turns
from sapwood.text.probing import ProbedTemplate
from sapwood.text.reasoning import REASONING_FORMATS, ReasoningFormat
from sapwood.text.sandbox import RESERVED_NAMES
from sapwood.text.tools import history
from sapwood.text.tools.formats import TOOL_FORMATS
from sapwood.text.tools.formats.base import ToolFormat
from sapwood.text.tools.formats.objects import HERMES

_ARGUMENTS = frozenset({"messages", "tools", "documents", "add_generation_prompt"})


@dataclass
class JinjaTemplate:
    """Its fields are plain data. Raises jinja2.TemplateSyntaxError."""

    source: str
    named_tokens: Mapping[str, str]
    tool_source: str | None = None  # serves requests with tools, where a checkpoint has two
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of its variables
    stop: Sequence[str] = ()  # strings that end a turn
    leaves_bos_to_tokenizer: bool = False
    media_text: str = "<image>\n"  # stands for an image or a video, if the source reads only text

    def __post_init__(self) -> None:
        self.probed = ProbedTemplate(
            self.source, self.tool_source, self.named_tokens, self.defaults, self.media_text
        )
        self.variables = self.probed.variables
        self._checked_variables("--default-chat-template-kwargs", self.defaults)

    def published(self) -> dict[str, Any]:
        """JSON from which a client can make the same template."""
        return asdict(self)

    @classmethod
    def from_published(cls, published: Mapping[str, Any]) -> Self:
        return cls(**published)

    @property
    def tool_format(self) -> ToolFormat:
        """With no format of its own, the model is told to use one that most have met."""
        return TOOL_FORMATS.get(self.tool_call_parser or "", HERMES)

    @property
    def reasoning_format(self) -> ReasoningFormat | None:
        return REASONING_FORMATS.get(self.reasoning_parser or "")

    def may_reason(self, effort: Effort | None, variables: object) -> bool:
        """False if the prompt that `lay_out` makes with these tells the model not to."""
        if effort == "none" and self.reasoning_format and self.reasoning_format.efforts:
            return False
        return not efforts.is_switched_off(self._variables(effort, variables), self.variables)

    def wants_special_tokens(self, text: str) -> bool:
        """Whether the tokenizer should add its own to a rendered text, which must have one BOS."""
        bos = self.named_tokens.get("bos_token")
        return self.leaves_bos_to_tokenizer and not (bos and text.startswith(bos))

    def render(self, messages: object, **options: Any) -> str:
        """`lay_out`, for messages that are still to be checked."""
        return self.lay_out(checked_turns(messages), **options)

    def lay_out(
        self,
        turns: list[Turn],
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        told_format: ToolFormat | None = None,
        documents: Sequence[Mapping[str, Any]] = (),
        variables: object = None,
        effort: Effort | None = None,
        continue_final_message: bool = False,
        add_generation_prompt: bool = True,
    ) -> str:
        """Ends with the opening of the assistant's turn, or inside the last message if asked.

        With `told_format`, the model is told to write its calls so, in place of its own way.
        """
        variables = self._variables(effort, variables)
        if self.variables.isdisjoint(efforts.SWITCHES):
            is_on = variables.get("enable_thinking", effort and effort != "none")
            if isinstance(is_on, bool):
                turns = efforts.with_spoken_switch(turns, self.source, is_on)
        end_mark = secrets.token_hex(16) if continue_final_message else ""
        if continue_final_message:
            last = turns[-1]
            if last["role"] != "assistant" or "tool_calls" in last:
                problem = "needs a final assistant message, with no tool calls"
                raise RequestError("continue_final_message", problem)
            turns = [*turns[:-1], last | {"content": [*last["content"], end_mark]}]
        elif not add_generation_prompt and self.probed.always_prompts:
            problem = "cannot be false: this model's template always opens the assistant's turn"
            raise RequestError("add_generation_prompt", problem)
        variables["add_generation_prompt"] = add_generation_prompt and not continue_final_message
        turns, tools = self._arranged(turns, tools, told_format)
        with_documents = variables | {"documents": list(documents) or None}
        text = self.probed.laid_out(turns, tools, with_documents)
        if self.probed.conversation_fault and (
            lost := self.probed.first_lost(turns, tools, with_documents)
        ):
            problem = f"this model's template would drop one of the {lost['role']}'s: send fewer"
            raise RequestError("messages", f"{problem}, or pass --chat-template")
        if documents and text == self.probed.laid_out(turns, tools, variables):
            problem = "this model's template has no place for them: put them in a message"
            raise RequestError("documents", problem)

        if continue_final_message:
            text, found, _ = text.partition(end_mark)
            if not found:
                raise RequestError("continue_final_message", "the template drops that message")
        elif add_generation_prompt and effort == "none" and self.reasoning_format:
            text += self.reasoning_format.skipped
        return text

    def lay_out_as_given(self, turns: list[Turn], add_generation_prompt: bool) -> str:
        """For turns of any roles, which are not rearranged."""
        variables = {**self.defaults, "add_generation_prompt": add_generation_prompt}
        return self.probed.laid_out(turns, (), variables)

    def _variables(self, effort: Effort | None, given: object) -> dict[str, Any]:
        """A request's, over what its effort means to this template, over the defaults."""
        levels = self.reasoning_format and self.reasoning_format.efforts
        is_known = levels.__contains__ if levels else self.probed.takes_effort
        meant = efforts.variables_for(effort, self.variables, is_known) if effort else {}
        return {**self.defaults, **meant, **self._checked_variables("chat_template_kwargs", given)}

    def _checked_variables(self, name: str, variables: object) -> dict[str, Any]:
        variables = {} if variables is None else variables
        if not isinstance(variables, dict) or not all(isinstance(key, str) for key in variables):
            raise RequestError(name, "must be an object")
        if taken := variables.keys() & (_ARGUMENTS | RESERVED_NAMES | self.named_tokens.keys()):
            raise RequestError(name, f"cannot set {min(taken)}")
        return variables

    def _arranged(
        self, turns: list[Turn], tools: Sequence[Mapping[str, Any]], told_format: ToolFormat | None
    ) -> tuple[list[Turn], Sequence[Mapping[str, Any]]]:
        """What the template would drop, move or run together is written into other turns."""
        layout, probed = told_format or self.tool_format, self.probed
        has_format = self.tool_call_parser is not None and told_format is None
        turns = history.with_results_paired(turns)
        if (marked := self.reasoning_format) and not probed.takes_answer(marked.opening):
            turns = arranging.with_reasoning_split(turns, marked)
        if probed.takes_answer(".") and not probed.takes_answer(""):
            turns = arranging.without_silences(turns)
        if not probed.reads_names:
            turns = arranging.with_names(turns)
        if has_format and probed.reads_calls and (tools or not self.tool_source):
            turns = self._with_own_calls(turns, layout)
        elif has_format and probed.reads_tools and probed.reads_results and not self.tool_source:
            turns = history.with_calls_as_text(turns, layout)
        else:
            turns = history.with_results_as_text(history.with_calls_as_text(turns, layout))
        turns = arranging.with_media_moved(turns, probed.shows_media)
        has_system = probed.has_place_for_system(turns, bool(tools))
        if tools and not (has_format and probed.reads_tools):
            role = "system" if has_system else "user"
            turns, tools = history.with_description(turns, tools, layout, role), ()
        if probed.keeps("user"):  # or else trying it tells nothing
            turns = arranging.with_instructions_folded(turns, probed.keeps, has_system)
            turns = arranging.with_runs_merged(turns, probed.keeps)
            turns = arranging.with_gaps_filled(turns, probed.keeps)
        return turns, list(map(probed.repaired, tools))

    def _with_own_calls(self, turns: list[Turn], layout: ToolFormat) -> list[Turn]:
        """The template writes them, but for those that it has no place for."""
        probed = self.probed
        if not all(probed.keeps("user", "call", *more, "user") for more in ([], ["assistant"])):
            turns = history.with_open_calls_as_text(turns, layout)
        turns = arranging.with_calls_joined(history.with_ids(turns, layout), probed.keeps)
        turns = turns if probed.reads_several_calls else history.one_call_a_turn(turns)
        match probed.text_beside_calls:
            case "kept":
                return turns
            case "apart" | "reasoning" as place:
                return history.with_text_placed(turns, place)
        keeps_results = probed.keeps("user", "assistant", "tool", "assistant", "user")
        return history.with_spoken_calls_as_text(turns, layout, keeps_results)
