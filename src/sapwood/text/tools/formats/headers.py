"""Formats in which control tokens part a call's name from its arguments, in JSON."""

from dataclasses import replace

from sapwood.text.markup import MarkupState, States
from sapwood.text.tools.formats.base import ToolFormat, gap_state


def _section(ends: tuple[str, str], call_ends: tuple[str, str], call: States) -> States:
    (begin, end), (call_begin, call_end), first = ends, call_ends, next(iter(call))
    # A call that was only mentioned ends where a section begins.
    leaving = {name: replace(s, moves={**s.moves, begin: "gap"}) for name, s in call.items()}
    return {
        "text": MarkupState("text", {begin: "gap", call_begin: first}),
        "gap": gap_state({call_begin: first, call_end: "gap", end: "text"}),
        **leaving,
    }


_CALLS = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
DEEPSEEK_BEGIN, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
DEEPSEEK_V31 = ToolFormat(
    _section(
        _CALLS,
        (DEEPSEEK_BEGIN, _END),
        {
            "name": MarkupState("name", {_SEPARATOR: "arguments"}),
            "arguments": MarkupState("arguments", {_END: "gap"}, nests=True),
        },
    ),
    call=f"{DEEPSEEK_BEGIN}$NAME{_SEPARATOR}$ARGUMENTS{_END}",
    around=_CALLS,
    triggers=_CALLS[:1],
    between="",
)
DEEPSEEK_V3 = ToolFormat(
    _section(
        _CALLS,
        (DEEPSEEK_BEGIN, _END),
        {
            "kind": MarkupState("call", {_SEPARATOR: "name"}),
            "name": MarkupState("name", {"```json": "arguments", _END: "gap"}),
            "arguments": MarkupState("arguments", {"```": "gap", _END: "gap"}, nests=True),
        },
    ),
    call=f"{DEEPSEEK_BEGIN}function{_SEPARATOR}$NAME\n```json\n$ARGUMENTS\n```{_END}",
    around=_CALLS,
    triggers=_CALLS[:1],
)

KIMI_CALLS = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_KIMI_ARGUMENTS = "<|tool_call_argument_begin|>"
KIMI_K2 = ToolFormat(
    _section(
        KIMI_CALLS,
        ("<|tool_call_begin|>", "<|tool_call_end|>"),
        {
            "prefix": MarkupState("call", {"functions.": "name"}, otherwise="name"),
            "name": MarkupState("name", {":": "number", _KIMI_ARGUMENTS: "arguments"}),
            "number": MarkupState("call", {_KIMI_ARGUMENTS: "arguments"}),
            "arguments": MarkupState("arguments", {"<|tool_call_end|>": "gap"}, nests=True),
        },
    ),
    call=f"<|tool_call_begin|>functions.$NAME:0{_KIMI_ARGUMENTS}$ARGUMENTS<|tool_call_end|>",
    around=KIMI_CALLS,
    triggers=KIMI_CALLS[:1],
    between="",
    call_id="functions.{name}:{index}",
)

_TO = "to=functions."
_RECIPIENT = f"<|channel|>commentary {_TO}"
GPT_OSS = ToolFormat(
    {
        # The recipient follows the channel, or else the role.
        "text": MarkupState(
            "text",
            dict.fromkeys((_RECIPIENT, "<|channel|>analysis to=functions.", _TO), "name")
            | {"<|start|>assistant": "text"},
        ),
        "name": MarkupState(
            "name",
            dict.fromkeys((" ", "<|constrain|>", "<|channel|>"), "header")
            | {"<|message|>": "arguments"},
        ),
        "header": MarkupState("call", {"<|message|>": "arguments"}),
        "arguments": MarkupState(
            "arguments", dict.fromkeys(("<|call|>", "<|end|>", "<|start|>"), "text"), nests=True
        ),
    },
    call=f"{_RECIPIENT}$NAME<|constrain|>json<|message|>$ARGUMENTS<|call|>",
    between="<|start|>assistant",
    triggers=(_RECIPIENT, _TO),
    held_calls=(
        f"{_RECIPIENT}$NAME <|constrain|>json<|message|>$ARGUMENTS",
        f"{_TO}$NAME<|channel|>commentary json<|message|>$ARGUMENTS",
    ),
    is_message=True,
)
