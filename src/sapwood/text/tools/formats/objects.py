"""Formats in which a call is a JSON object, with the name and the arguments."""

from dataclasses import replace

from sapwood.text.markup import MarkupState
from sapwood.text.tools.formats.base import JSON_CALL, ToolFormat, gap_state, json_states

_ARRAY = {
    "array": gap_state({"{": "members", "]": "text", ",": "array", "}": "array"}),
    **json_states("array"),
}

# What a grammar makes any model write when a call is forced.
JSON_ARRAY = ToolFormat(
    {
        "start": MarkupState("text", {"[": "array"}, otherwise="text"),
        "text": MarkupState("text"),
        **_ARRAY,
    },
    call=JSON_CALL,
    around=("[", "]"),
    between=", ",
    unsure=("[",),
)

HERMES = ToolFormat(
    {
        "text": MarkupState("text", {"<tool_call>": "gap"}),
        "gap": gap_state(
            {"{": "members", "</tool_call>": "text", "</tools>": "text", "```": "fence"}
            | dict.fromkeys(("<tool_call>", "[", "]", ",", "}"), "gap")
        ),
        "fence": MarkupState("gap", {"json": "gap"}, otherwise="gap"),
        **json_states("gap"),
        # A model may leave out the last brace.
        "arguments": MarkupState(
            "arguments", {",": "members", "}": "gap", "</tool_call>": "text"}, True
        ),
    },
    call=f"<tool_call>\n{JSON_CALL}\n</tool_call>",
    triggers=("<tool_call>",),
    # The opening tag is left out, or is the one that the prompt has around the tools.
    slips={
        "start": MarkupState("text", {"{": "members"}, otherwise="text"),
        "text": MarkupState("text", {"<tool_call>": "gap", "<tools>": "gap"}),
    },
    unsure=("{", "<tools>"),
)

MISTRAL = ToolFormat(
    {
        "text": MarkupState("text", {"[TOOL_CALLS]": "gap", "[/TOOL_CALLS]": "text"}),
        # Later models write [TOOL_CALLS]name[ARGS]{...} for each call.
        "gap": MarkupState("gap", {"[": "array"}, otherwise="bare_name"),
        "bare_name": MarkupState(
            "name", {"[ARGS]": "bare_arguments", "[CALL_ID]": "id", "[TOOL_CALLS]": "gap"}
        ),
        "id": MarkupState("call", {"[ARGS]": "bare_arguments"}),
        "bare_arguments": MarkupState(
            "arguments", {"[TOOL_CALLS]": "gap", "</s>": "text"}, nests=True
        ),
        **_ARRAY,
    },
    call=JSON_CALL,
    around=("[TOOL_CALLS] [", "]"),
    between=", ",
    call_id="{index:09d}",
    triggers=("[TOOL_CALLS]",),
)
MISTRAL_ARGS = replace(
    MISTRAL, call="[TOOL_CALLS]$NAME[ARGS]$ARGUMENTS", around=("", ""), between=""
)

GRANITE3 = ToolFormat(
    {
        "text": MarkupState("text", {"<|tool_call|>": "gap"}),
        "gap": gap_state({"[": "array", "{": "members"}),
        **_ARRAY,
    },
    call=JSON_CALL,
    around=("<|tool_call|>[", "]"),
    between=", ",
    triggers=("<|tool_call|>",),
    slips={"start": MarkupState("text", {"[": "array"}, otherwise="text")},
    unsure=("[",),
)

_LLAMA3_CALL = '{"name": "$NAME", "parameters": $ARGUMENTS}'
LLAMA3 = ToolFormat(
    {
        # Llama 3 leaves the tag out when it calls a tool that is not built in.
        "start": MarkupState("text", {"{": "members"}, otherwise="text"),
        "text": MarkupState("text", {"<|python_tag|>": "gap"}),
        "gap": gap_state({"{": "members", **dict.fromkeys((";", ",", "<|python_tag|>"), "gap")}),
        **json_states("gap"),
    },
    call=_LLAMA3_CALL,
    around=("<|python_tag|>", ""),
    between="; ",
    unsure=("{",),
    triggers=("<|python_tag|>",),
    first_triggers=("{",),
    held_calls=(_LLAMA3_CALL, f"<|python_tag|>{_LLAMA3_CALL}"),
)


NEMOTRON = ToolFormat(
    {
        "text": MarkupState("text", {"<TOOLCALL>": "gap"}),
        "gap": gap_state(
            {"{": "members", "</TOOLCALL>": "text"}
            | dict.fromkeys(("<TOOLCALL>", "[", "]", ",", "}"), "gap")
        ),
        **json_states("gap"),
    },
    call=JSON_CALL,
    around=("<TOOLCALL>[", "]</TOOLCALL>"),
    between=", ",
    triggers=("<TOOLCALL>",),
)
