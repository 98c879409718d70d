"""Formats in which a call is a name, and then its arguments as a language's literals."""

from dataclasses import replace

from sapwood.text.markup import MarkupState
from sapwood.text.tools.formats.base import JSON_CALL, PROSE, ToolFormat, gap_state, json_states
from sapwood.text.tools.values import FENCE, FENCED, PYTHON

_PYTHON_TAGS = dict.fromkeys(("<|python_start|>", "<|python_end|>"), "text")
_PYTHON_CALL = {
    "name": MarkupState("name", {"(": "key", "]": "text"}),
    "key": MarkupState("key", {"=": "literal", ",": "key", ")": "gap", "]": "text"}, True),
    "literal": MarkupState("literal", {",": "key", ")": "gap", "]": "text"}, nests=True),
}
PYTHONIC = ToolFormat(
    {
        "start": MarkupState("text", {"[": "name"}, otherwise="text"),
        "text": MarkupState("text", _PYTHON_TAGS),
        **_PYTHON_CALL,
        "gap": gap_state({",": "name", "]": "text"}),
    },
    call="$NAME($ARGUMENTS)",
    around=("[", "]"),
    between=", ",
    pair="$KEY=$VALUE",
    pair_separator=", ",
    notation=PYTHON,
    unsure=("[",),
    first_triggers=("[",),
    slips={"text": MarkupState("text", {"[": "name", **_PYTHON_TAGS})},  # calls after some text
)

LFM_CALLS = "<|tool_call_start|>", "<|tool_call_end|>"
_LFM_ENDS = {LFM_CALLS[0]: "gap", LFM_CALLS[1]: "text"}
LFM2 = replace(
    PYTHONIC,
    states={
        "text": MarkupState("text", _LFM_ENDS),
        **_PYTHON_CALL,
        # It writes JSON instead, if it is asked to.
        "gap": MarkupState(
            "gap", {**dict.fromkeys("[],", "gap"), "{": "members", **_LFM_ENDS}, otherwise="bare"
        ),
        "bare": MarkupState("name", {"(": "key", **_LFM_ENDS}),
        **json_states("gap"),
    },
    around=(f"{LFM_CALLS[0]}[", f"]{LFM_CALLS[1]}"),
    unsure=(),
    triggers=LFM_CALLS[:1],
    first_triggers=(),
    json_call=JSON_CALL,
    slips={},
)

GEMMA_CALL = "<|tool_call>", "<tool_call|>"
_GEMMA_ENDS = {GEMMA_CALL[0]: "gap", GEMMA_CALL[1]: "text"}
_GEMMA_NEXT = {",": "key", "}": "gap", **_GEMMA_ENDS}
GEMMA4 = ToolFormat(
    {
        "text": MarkupState("text", {GEMMA_CALL[0]: "gap"}),
        "gap": gap_state({"call:": "name", **_GEMMA_ENDS}),
        "name": MarkupState("name", {"{": "key", **_GEMMA_ENDS}),
        "key": MarkupState("key", {":": "literal", **_GEMMA_NEXT}, True, quotes=(FENCE, '"')),
        "literal": MarkupState("literal", _GEMMA_NEXT, True, quotes=(FENCE, '"')),
    },
    call="call:$NAME{$ARGUMENTS}".join(GEMMA_CALL),
    between="",
    pair="$KEY:$VALUE",
    pair_separator=",",
    notation=FENCED,
    triggers=GEMMA_CALL[:1],
    json_call="call:$NAME$ARGUMENTS".join(GEMMA_CALL),
    slips={  # the opening marker is left out
        "text": MarkupState("text", {GEMMA_CALL[0]: "gap", "call:": "untagged"}),
        "untagged": MarkupState("name", {"{": "key", **PROSE, **_GEMMA_ENDS}),
    },
    unsure=("call:",),
)
