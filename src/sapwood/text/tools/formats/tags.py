"""Formats in which each argument is bare text between tags."""

from collections.abc import Mapping
from dataclasses import replace

from sapwood.text.markup import MarkupState, States
from sapwood.text.tools.formats.base import PROSE, ToolFormat, gap_state, json_states


def _body(moves: Mapping[str, str]) -> States:
    """Between a call's tags, where a JSON object may stand in place of its pairs."""
    return {
        "body": MarkupState("stray", {**moves, "{": "object"}),
        "object": MarkupState("stray", {"}": "body"}, nests=True),
    }


def _unclosed_value(closing: str, body_end: str | None, begin: str, end: str) -> States:
    """A value without its closing tag ends where the call does, unless more text follows."""
    ends = {closing: "value_end", end: "calls_end", **({body_end: "body_end"} if body_end else {})}
    return {
        "value": MarkupState("value", ends),
        "body_end": MarkupState("value_end", {end: "text"}, otherwise="value"),
        "calls_end": MarkupState(
            "value_end", {begin: "gap" if body_end else "name"}, otherwise="value"
        ),
    }


def _function_tags(begin: str, end: str, pair: str) -> ToolFormat:
    """Qwen3-Coder's, whose models often leave out `begin`, and sometimes write JSON after it."""
    follows = {"<parameter=": "key", "</function>": "gap", end: "text"}
    # Without `begin`, it takes more than a name to tell a call from a mention of one.
    proofs = {f">{gap}{marker}": follows[marker] for marker in follows for gap in ("", "\n")}
    untagged = f"<function=$NAME>\n$ARGUMENTS</function>\n{end}"
    call = f"{begin}\n{untagged}"
    return ToolFormat(
        {
            "text": MarkupState("text", {begin: "gap", "<function=": "function"}),
            "gap": gap_state({"<function=": "function", "{": "members", end: "text", begin: "gap"}),
            "function": MarkupState("name", {">": "body"}),
            **_body(follows),
            "key": MarkupState("key", {">": "value"}),
            "value": MarkupState("value", {"</parameter>": "value_end"}),
            "value_end": MarkupState("value_end", follows, otherwise="value"),
            **json_states("gap"),
        },
        call=call,
        pair=pair,
        unsure=("<function=",),
        triggers=(begin, "<function="),
        held_calls=(call, untagged),
        json_call=call,
        slips={
            "text": MarkupState("text", {begin: "gap", "<function=": "untagged"}),
            "untagged": MarkupState("name", {**proofs, **PROSE, begin: "gap"}),
            **_unclosed_value("</parameter>", "</function>", begin, end),
        },
    )


QWEN3_CODER = _function_tags(
    "<tool_call>", "</tool_call>", "<parameter=$KEY>\n$VALUE\n</parameter>\n"
)
SEED_OSS = _function_tags(
    "<seed:tool_call>", "</seed:tool_call>", "<parameter=$KEY>$VALUE</parameter>\n"
)

_GLM_NEXT = {"<arg_key>": "key", "</tool_call>": "text"}
_GLM_NAME_ENDS = _GLM_NEXT | {"<tool_call>": "name", "{": "object"}
GLM = ToolFormat(
    {
        "text": MarkupState("text", {"<tool_call>": "name"}),
        "name": MarkupState("name", _GLM_NAME_ENDS),
        **_body(_GLM_NEXT),
        "key": MarkupState("key", {"</arg_key>": "to_value"}),
        "to_value": MarkupState("call", {"<arg_value>": "value"}, otherwise="value"),
        "value": MarkupState("value", {"</arg_value>": "value_end"}),
        "value_end": MarkupState("value_end", _GLM_NEXT, otherwise="value"),
    },
    call="<tool_call>$NAME\n$ARGUMENTS</tool_call>",
    pair="<arg_key>$KEY</arg_key>\n<arg_value>$VALUE</arg_value>\n",
    triggers=("<tool_call>",),
    json_call="<tool_call>$NAME\n$ARGUMENTS</tool_call>",
    slips={
        "name": MarkupState(
            "name", _GLM_NAME_ENDS | {"</arg_key>": "to_value", "</arg_value>": "body"}
        ),
        **_unclosed_value("</arg_value>", None, "<tool_call>", "</tool_call>"),
    },
)
GLM47 = replace(
    GLM,
    call="<tool_call>$NAME$ARGUMENTS</tool_call>",
    between="",
    pair="<arg_key>$KEY</arg_key><arg_value>$VALUE</arg_value>",
)

MINIMAX_CALLS = "<minimax:tool_call>", "</minimax:tool_call>"
_MINIMAX_NEXT = {"<parameter name=": "to_key", "</invoke>": "gap", MINIMAX_CALLS[1]: "text"}
_QUOTES, _TAG_ENDS = "\"'", ('">', "'>", ">")  # a model may leave out a name's quotes
MINIMAX_M2 = ToolFormat(
    {
        "text": MarkupState("text", {MINIMAX_CALLS[0]: "gap"}),
        "gap": gap_state(
            {"<invoke name=": "to_name", MINIMAX_CALLS[0]: "gap", MINIMAX_CALLS[1]: "text"}
        ),
        "to_name": MarkupState("call", dict.fromkeys(_QUOTES, "name"), otherwise="name"),
        "name": MarkupState("name", dict.fromkeys(_TAG_ENDS, "body")),
        **_body(_MINIMAX_NEXT),
        "to_key": MarkupState("call", dict.fromkeys(_QUOTES, "key"), otherwise="key"),
        "key": MarkupState("key", dict.fromkeys(_TAG_ENDS, "value")),
        "value": MarkupState("value", {"</parameter>": "value_end"}),
        "value_end": MarkupState("value_end", _MINIMAX_NEXT, otherwise="value"),
    },
    call='<invoke name="$NAME">\n$ARGUMENTS</invoke>',
    around=(f"{MINIMAX_CALLS[0]}\n", f"\n{MINIMAX_CALLS[1]}"),
    pair='<parameter name="$KEY">$VALUE</parameter>\n',
    triggers=MINIMAX_CALLS[:1],
    json_call='<invoke name="$NAME">\n$ARGUMENTS</invoke>',
    slips=_unclosed_value("</parameter>", "</invoke>", *MINIMAX_CALLS),
)
