"""Splits a model's reasoning from its answer. Imports only the standard library."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from sapwood.protocol.errors import RequestError
from sapwood.text.markup import MarkupState, Move, Scanner, States, Trimmer
from sapwood.text.parts import Content, Message, Reasoning

# Where an output begins: free to open its reasoning, inside it, or past it.
Phase = Literal["free", "inside", "past"]


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    begins: Phase = "free"  # when the prompt does not say
    after_closing: str = ""  # what must follow the closing; by default, a little white space
    answer_opening: str = ""
    remark_opening: str = ""  # of text before a call, which is closed as reasoning is
    efforts: tuple[str, ...] = ()  # those that the model knows, if it cannot be told not to reason
    own_states: States = field(default_factory=dict)  # beside the usual ones, or in their place

    @cached_property
    def states(self) -> States:
        opens = {self.opening: "reasoning"}
        return {
            "free": MarkupState("text", opens, otherwise="past"),
            "inside": MarkupState("reasoning", opens, otherwise="reasoning"),
            "reasoning": MarkupState("reasoning", {self.closing: "past"}),
            "past": MarkupState("text"),
            **self.own_states,
        }

    @property
    def skipped(self) -> str:
        """Empty reasoning, for the prompt of a model that cannot be told not to reason."""
        return self.opening + self.closing + self.after_closing if self.efforts else ""

    def marks(self, text: str) -> bool:
        return any(marker and marker in text for marker in (self.opening, self.answer_opening))

    def split(self, text: str, prompt: str = "") -> tuple[str, str]:
        """The reasoning and the answer of a whole output. Its prompt may have opened the first."""
        message = Message.of(
            ReasoningReader(self, self.phase_after(prompt)).add(text, is_last=True)
        )
        return message.reasoning, message.text

    def phase_after(self, prompt: str, begun_turn: str = "") -> Phase:
        """`begun_turn` is the text of a message that the output continues."""
        before = prompt.removesuffix(begun_turn).rstrip()
        is_open = before.endswith(self.opening) or begun_turn.lstrip().startswith(self.opening)
        if is_open:
            return "past" if self.closing in begun_turn else "inside"
        return "past" if before.endswith(self.closing) or begun_turn.strip() else self.begins

    def answer_in(self, begun_turn: str) -> str:
        """What follows the reasoning of a turn that is past it."""
        _, closing, rest = begun_turn.partition(self.closing)
        if not closing:
            return begun_turn
        return rest.removeprefix(self.after_closing).removeprefix(self.answer_opening).lstrip()

    def preamble(
        self,
        phase: Phase,
        pieces_of: Callable[[str], Sequence[str | int]],
        may_call: bool = False,
        must_call: bool = False,
    ) -> str:
        """A Lark grammar of all that may come before the answer, or before a call in its place.

        `pieces_of` cuts a marker into text and the ids of added tokens, which no text matches.
        """
        if phase == "past" and (must_call or not self.answer_opening):
            return ""

        def spelled(marker: str) -> str:
            return " ".join(
                f"<[{piece}]>" if isinstance(piece, int) else json.dumps(piece)
                for piece in pieces_of(marker)
            )

        is_token = isinstance(pieces_of(self.closing)[0], int)
        thought = f"thought{'' if is_token else '[lazy]'}: /(?s:.*)/ {spelled(self.closing)}"
        opening = spelled(self.opening)
        rest = "thought " + (spelled(self.after_closing) or r"/\s{0,4}/")
        reasoning = {
            "free": f'("\\n"? {opening} {rest})?',
            # The model may repeat the opening, which as text is part of any thought.
            "inside": f"({opening})? {rest}" if is_token else rest,
            "past": "",
        }[phase]
        answer = "" if must_call else spelled(self.answer_opening)
        if answer and may_call and self.remark_opening:
            answer = f"({answer} | {spelled(self.remark_opening)} {rest})?"
        return f"start: {reasoning} {answer}\n{thought}"


_THINK = ReasoningFormat("<think>", "</think>")
_ALWAYS = ReasoningFormat("<think>", "</think>", begins="inside")

# Gemma 4 may open its channel again, or only close it, even when it was told not to think.
_THOUGHT, _CHANNEL_END = "<|channel>thought", "<channel|>"
_GEMMA4 = ReasoningFormat(
    _THOUGHT,
    _CHANNEL_END,
    own_states={"past": MarkupState("text", {_THOUGHT: "reasoning", _CHANNEL_END: "past"})},
)

# Granite 3.3 puts its answer between tags too.
_GRANITE33 = ReasoningFormat(
    "<think>",
    "</think>",
    own_states={
        "past": MarkupState("text", {"<response>": "response"}, otherwise="answer"),
        "response": MarkupState("text", {"</response>": "answer"}),
        "answer": MarkupState("text"),
    },
)

# A Harmony turn is messages: <|start|>assistant, a header, <|message|>, a text and <|end|>. The
# header has a channel and, in a call, a recipient either before or after that.
_MESSAGE_ENDS = dict.fromkeys(("<|end|>", "<|start|>"), "header")
_TO_HEADER = _MESSAGE_ENDS | dict.fromkeys(("<|channel|>", "<|return|>"), "header")
_OPENED = MarkupState("text", {**_TO_HEADER, "to=": "call"}, otherwise="answer")
_HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    after_closing="<|start|>assistant",
    answer_opening="<|channel|>final<|message|>",
    remark_opening="<|channel|>commentary<|message|>",
    efforts=("low", "medium", "high"),
    own_states={
        "free": _OPENED,
        "past": _OPENED,
        "header": MarkupState(
            "gap",
            _TO_HEADER
            | dict.fromkeys(("assistant", "commentary", "final", "json"), "header")
            | {"analysis": "analysis", "<|constrain|>": "type"}
            | {"to=": "call", "<|message|>": "answer"},
            otherwise="answer",
        ),
        "analysis": MarkupState(
            "gap", {"to=": "call", "<|message|>": "reasoning"}, otherwise="reasoning"
        ),
        "type": MarkupState("gap", {"to=": "call", "<|message|>": "answer"}),
        "reasoning": MarkupState("reasoning", _TO_HEADER),
        "answer": MarkupState("text", _TO_HEADER),
        "call": MarkupState("call", _MESSAGE_ENDS, nests=True),
    },
)

# Under SGLang's names and vLLM's.
REASONING_FORMATS = {
    **dict.fromkeys(("deepseek-r1", "qwen3-thinking", "step3", "minimax"), _ALWAYS),
    **dict.fromkeys(("minimax-append-think", "deepseek_r1", "minimax_m2"), _ALWAYS),
    "minimax_m2_append_think": _ALWAYS,
    **dict.fromkeys(("qwen3", "glm45", "deepseek-v3", "nemotron_3", "nano_v3"), _THINK),
    **dict.fromkeys(("glm47", "deepseek_v3", "nemotron_v3"), _THINK),
    "kimi": ReasoningFormat("◁think▷", "◁/think▷"),
    "gemma4": _GEMMA4,
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "seed_oss": ReasoningFormat("<seed:think>", "</seed:think>"),
    "granite": ReasoningFormat("Here is my thought process:", "Here is my response:"),
    "granite33": _GRANITE33,
    **dict.fromkeys(("gpt-oss", "openai_gptoss"), _HARMONY),
}
# The first format whose signs are all in a chat template is the model's.
REASONING_SIGNS = [
    ("gpt-oss", "<|channel|>", "analysis"),
    ("gemma4", _CHANNEL_END),
    ("kimi", "◁think▷"),
    ("mistral", "[THINK]"),
    ("seed_oss", "<seed:think>"),
    ("granite", "Here is my thought process:"),
    ("granite33", "<think></think>", "<response></response>"),
    # A template that opens the reasoning shows it in each prompt, so these two serve those too.
    ("deepseek-v3", "think>", "<｜Assistant｜>"),
    ("qwen3", "think>"),
]


def reasoning_format(name: object) -> ReasoningFormat:
    if not isinstance(name, str) or name not in REASONING_FORMATS:
        raise RequestError("reasoning_parser", f"must be one of {', '.join(REASONING_FORMATS)}")
    return REASONING_FORMATS[name]


class ReasoningReader:
    """Reads one output. An output with no markup comes back exactly."""

    def __init__(self, layout: ReasoningFormat, phase: Phase) -> None:
        self._scanner = Scanner(layout.states, phase)
        self._reasoning, self._answer = Trimmer(trims=True), Trimmer()

    def add(self, text: str, *, is_last: bool = False) -> Iterator[Reasoning | Content]:
        for piece in self._scanner.add(text, is_last=is_last):
            if isinstance(piece, Move):
                self._answer.trims |= bool(piece.marker)
                is_of_call = "call" in (piece.left.holds, piece.entered.holds)
                holds, said = "call", piece.marker * is_of_call  # left for the calls' reader
            else:
                holds, said = self._scanner.state.holds, piece
            if holds == "reasoning":
                if settled := self._reasoning.add(said):
                    yield Reasoning(settled)
            elif holds != "gap" and (settled := self._answer.add(said)):
                yield Content(settled)
        if is_last and (spaces := self._answer.flush()):
            yield Content(spaces)


class ReasoningCounter:
    """Counts the tokens of the reasoning that opens an output, its markers included."""

    def __init__(self, layout: ReasoningFormat, phase: Phase) -> None:
        self.phase = phase
        self.num_tokens = 0
        self._opening, self._closing = layout.opening.encode(), layout.closing.encode()
        self._num_read = 0
        self._unsettled = b""  # may be the start of a marker

    def add(self, spellings: Iterable[bytes]) -> None:
        """Takes each token's bytes, and reads no further than it must."""
        for spelling in spellings:
            if self.phase == "past":
                return
            self._num_read += 1
            text = self._unsettled + spelling
            if self.phase == "free":
                self._unsettled = text = text.lstrip()
                if not text.startswith(self._opening):
                    self.phase = "free" if self._opening.startswith(text) else "past"
                    continue
            self.num_tokens = self._num_read
            self.phase = "past" if self._closing in text else "inside"
            self._unsettled = text[-len(self._closing) :]


def split_reasoning(text: str, parser_name: object, prompt: str = "") -> tuple[str, str]:
    return reasoning_format(parser_name).split(text, prompt)
