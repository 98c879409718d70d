"""Lays chat messages out with a chat template, in the form that the template reads."""

import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property
from itertools import groupby, pairwise
from typing import Any, Literal, Self

from sapwood.protocol.errors import RequestError
from sapwood.text import arranging
from sapwood.text.messages import INSTRUCTORS, MediaPart, Turn, checked_turns, text_of
from sapwood.text.sandbox import RESERVED_NAMES, Template
from sapwood.text.tools import history
from sapwood.text.tools.formats import HERMES, TOOL_FORMATS, ToolFormat

_PROBE = "sapwood_probe"
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": f"{_PROBE}_tool",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}
_NUM_PROBE_ROUNDS = 16  # some templates keep only the last few
_OPENING_CHARACTERS = 8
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
        self._template = Template(self.source)
        self._tool_template = Template(self.tool_source) if self.tool_source else self._template
        self.variables = self._template.variables | self._tool_template.variables
        self._shows, self._keeps = cache(self._shown), cache(self._is_kept)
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
        continue_final_message: bool = False,
        add_generation_prompt: bool = True,
    ) -> str:
        """Ends with the opening of the assistant's turn, or inside the last message if asked.

        With `told_format`, the model is told to write its calls so, in place of its own way.
        """
        variables = {**self.defaults, **self._checked_variables("chat_template_kwargs", variables)}
        end_mark = secrets.token_hex(16) if continue_final_message else ""
        if continue_final_message:
            last = turns[-1]
            if last["role"] != "assistant" or "tool_calls" in last:
                problem = "needs a final assistant message, with no tool calls"
                raise RequestError("continue_final_message", problem)
            turns = [*turns[:-1], last | {"content": [*last["content"], end_mark]}]
        elif not add_generation_prompt and self._always_prompts:
            problem = "cannot be false: this model's template always opens the assistant's turn"
            raise RequestError("add_generation_prompt", problem)
        variables["add_generation_prompt"] = add_generation_prompt and not continue_final_message
        turns, tools = self._arranged(turns, tools, told_format)
        with_documents = variables | {"documents": list(documents) or None}
        text = self._laid_out(turns, tools, with_documents)
        if self.conversation_fault and (lost := self._first_lost(turns, tools, with_documents)):
            problem = f"this model's template would drop one of the {lost['role']}'s: send fewer"
            raise RequestError("messages", f"{problem}, or pass --chat-template")
        if documents and text == self._laid_out(turns, tools, variables):
            problem = "this model's template has no place for them: put them in a message"
            raise RequestError("documents", problem)

        if continue_final_message:
            text, found, _ = text.partition(end_mark)
            if not found:
                raise RequestError("continue_final_message", "the template drops that message")
        return text

    def lay_out_as_given(self, turns: list[Turn], add_generation_prompt: bool) -> str:
        """For turns of any roles, which are not rearranged."""
        variables = {**self.defaults, "add_generation_prompt": add_generation_prompt}
        return self._laid_out(turns, (), variables)

    def drops(self, role: str) -> bool:
        """Whether a lone message of that role is lost without an error."""
        shown = self._shows(role)
        return _PROBE not in shown if shown is not None else "messages" not in self.variables

    @cached_property
    def conversation_fault(self) -> str | None:
        """Why it cannot lay out an ordinary conversation, if it cannot."""
        roles = ["user", *["assistant", "user"] * _NUM_PROBE_ROUNDS]
        turns: list[Turn] = [{"role": role, "content": ["?"]} for role in roles]
        try:
            lost = self._first_lost(turns, (), {**self.defaults, "add_generation_prompt": True})
        except RequestError as error:
            return str(error)
        return None if lost is None else f"it drops a message of the {lost['role']}'s"

    @property
    def shows_pairs(self) -> bool:
        """Whether it lays out a query and a document, as a reranker's does."""
        shown = self._shows("query", "document") or ""
        return f"{_PROBE}0" in shown and f"{_PROBE}1" in shown

    @cached_property
    def user_opening(self) -> str:
        """The last few characters before a user's text."""
        before, found, _ = (self._shows("user", "assistant", "user") or "").partition(f"{_PROBE}2")
        return before[-_OPENING_CHARACTERS:] if found else ""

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
        layout = told_format or self.tool_format
        has_format = self.tool_call_parser is not None and told_format is None
        if not self._reads_names:
            turns = arranging.with_names(turns)
        if has_format and self._reads_calls and (tools or not self.tool_source):
            turns = history.with_ids(turns, layout)
            turns = turns if self._reads_several_calls else history.one_call_a_turn(turns)
        else:
            turns = history.as_plain_turns(turns, layout)
        has_system = self._has_place_for_system(turns)
        if tools and not (has_format and self._reads_tools):
            role = "system" if has_system else "user"
            turns, tools = history.with_description(turns, tools, layout, role), ()
        if self._keeps("user"):  # or else trying it tells nothing
            turns = arranging.with_instructions_folded(turns, self._keeps, has_system)
            turns = arranging.with_runs_merged(turns, self._keeps)
        return turns, tools

    def _has_place_for_system(self, turns: list[Turn]) -> bool:
        """Many templates show a system prompt only if the user speaks next, or last."""
        speakers = [turn["role"] for turn in turns if turn["role"] not in INSTRUCTORS]
        ending = {"assistant": ["assistant"], "tool": ["call", "tool"]}
        roles = ["user", *ending.get(speakers[-1], [])] if "user" in speakers else []
        shapes = [roles]
        if speakers and speakers[0] != "user":  # an answer may be laid out by what follows it
            shapes = [["assistant", *roles], ["assistant", "user"]]
        texts = (self._shows("system", *shape) or "" for shape in shapes)
        return all(f"{_PROBE}0" in text and f"{_PROBE}0{_PROBE}" not in text for text in texts)

    def _first_lost(
        self, turns: list[Turn], tools: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> Turn | None:
        """Raises RequestError if the template fails."""
        marks = [secrets.token_hex(8) for _ in turns]
        pairs = list(zip(turns, marks, strict=True))
        marked = [turn | {"content": [*turn["content"], mark]} for turn, mark in pairs]
        text = self._laid_out(marked, tools, variables)
        return next((turn for turn, mark in pairs if text_of(turn) and mark not in text), None)

    def _laid_out(
        self, turns: list[Turn], tools: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> str:
        try:
            return self._run(list(map(self._message, turns)), tools, variables)
        except Exception as error:  # a template can raise anything
            raise RequestError("messages", f"the chat template failed: {error!s:.300}") from None

    def _message(self, turn: Turn) -> dict[str, Any]:
        message = turn | {"content": self._content(turn["content"])}
        # Many templates drop, without a word, a message whose role they do not know.
        is_known = "'developer'" in self.source or '"developer"' in self.source
        if turn["role"] == "developer" and not is_known:
            message["role"] = "system"
        if "tool_calls" in turn and self._reads_arguments == "json":
            message["tool_calls"] = list(map(_with_json_arguments, turn["tool_calls"]))
        return message

    def _content(self, parts: list[str | MediaPart]) -> str | list[dict[str, Any]]:
        has_media = any(isinstance(part, MediaPart) for part in parts)
        if self._reads_only_parts or (has_media and self._reads_media):
            return list(_as_parts(parts))
        return "".join(part if isinstance(part, str) else self.media_text for part in parts)

    def _run(
        self,
        messages: list[dict[str, Any]],
        tools: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
    ) -> str:
        template = self._tool_template if tools else self._template
        arguments = {"messages": messages, "tools": list(tools) or None}
        return template.render({"documents": None, **variables, **self.named_tokens, **arguments})

    # What a template reads is found by trying it.

    def _trial(self, *messages: dict[str, Any], tools: Sequence[Mapping[str, Any]] = ()) -> str:
        try:
            return self._run(list(messages), tools, self.defaults)
        except Exception:
            return ""

    def _shown(self, *roles: str) -> str | None:
        """A conversation of numbered probes, or None if that is refused.

        The roles "call" and "calls" are the assistant's, with one call and with two.
        """
        turns: list[Turn] = []
        for place, role in enumerate(roles):
            turn: Turn = {"role": role, "content": [f"{_PROBE}{place}"]}
            if role in ("call", "calls"):
                calls = [
                    _probe_call(n, f"{_PROBE}{place}_{n}") for n in range(1 + (role == "calls"))
                ]
                turn = {"role": "assistant", "content": [""], "tool_calls": calls}
            elif role == "tool":
                number = roles[:place].count("tool")
                turn |= {"tool_call_id": f"{number:09d}", "name": f"{_PROBE}_tool"}
            turns.append(turn)
        tools = [_PROBE_TOOL] if "tool" in roles else []
        try:
            return self._laid_out(turns, tools, {**self.defaults, "add_generation_prompt": True})
        except RequestError:
            return None

    def _is_kept(self, *roles: str) -> bool:
        """Whether each message is shown, in its order and apart from the next."""
        text = self._shows(*roles) or ""
        starts = [text.find(f"{_PROBE}{place}") for place in range(len(roles))]
        return starts[0] >= 0 and all(a + len(_PROBE) + 1 < b for a, b in pairwise(starts))

    @cached_property
    def _always_prompts(self) -> bool:
        """A template without the switch may have no opening to write, or may always write it."""
        if "add_generation_prompt" in self.variables:
            return False
        answered, continued = (self._shows("user", "assistant", *more) for more in ([], ["user"]))
        ended = (answered or "").rstrip().removesuffix(self.named_tokens.get("eos_token", ""))
        return continued is not None and not continued.startswith(ended)

    @cached_property
    def _reads_names(self) -> bool:
        return _PROBE in self._trial(
            self._message({"role": "user", "content": ["?"], "name": _PROBE})
        )

    @cached_property
    def _reads_tools(self) -> bool:
        question = self._message({"role": "user", "content": ["?"]})
        return _PROBE in self._trial(question, tools=[_PROBE_TOOL])

    @cached_property
    def _reads_calls(self) -> bool:
        """And their results."""
        shown = self._shows("user", "call", "tool") or ""
        return self._reads_arguments is not None and f"{_PROBE}2" in shown

    @cached_property
    def _reads_several_calls(self) -> bool:
        shown = self._shows("user", "calls", "tool", "tool") or ""
        return all(f"{_PROBE}{each}" in shown for each in ("1_0", "1_1", "2", "3"))

    @cached_property
    def _reads_only_parts(self) -> bool:
        as_text, as_parts = (
            _PROBE in self._trial({"role": "user", "content": content})
            for content in (_PROBE, [{"type": "text", "text": _PROBE}])
        )
        return as_parts and not as_text

    @cached_property
    def _reads_media(self) -> bool:
        text = {"type": "text", "text": _PROBE}
        without, with_image = (
            self._trial({"role": "user", "content": content})
            for content in ([text], [{"type": "image"}, text])
        )
        is_dumped = repr(text) in with_image or json.dumps(text) in with_image
        return _PROBE in with_image and with_image != without and not is_dumped

    @cached_property
    def _reads_arguments(self) -> Literal["object", "json"] | None:
        """Most templates take an object. Some join the arguments to other text, or drop calls."""
        key = f"{_PROBE}_key"
        call = _probe_call(0, key)
        question, answer = (
            self._message({"role": role, "content": [""]}) for role in ("user", "assistant")
        )
        as_object, as_json = (
            self._trial(question, answer | {"tool_calls": [each]}, tools=[_PROBE_TOOL])
            for each in (call, _with_json_arguments(call))
        )
        if key in as_object and repr(key) not in as_object:
            return "object"
        return "json" if key in as_json else None


def _probe_call(number: int, key: str) -> dict[str, Any]:
    function = {"name": f"{_PROBE}_tool", "arguments": {key: 1}}
    return {"id": f"{number:09d}", "type": "function", "function": function}


def _as_parts(parts: list[str | MediaPart]) -> Iterator[dict[str, Any]]:
    """Neighbouring texts are joined, since some templates read only a message's first."""
    for is_text, run in groupby(parts or [""], lambda part: isinstance(part, str)):
        if is_text:
            yield {"type": "text", "text": "".join(map(str, run))}
        else:
            yield from ({"type": part.kind} for part in run if isinstance(part, MediaPart))


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
