"""How each family of models writes its tool calls."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sapwood.protocol.errors import RequestError
from sapwood.text.markup import MarkupState, States
from sapwood.text.tools.values import FENCE, FENCED, PYTHON, Notation, bare


@dataclass(frozen=True)
class ToolFormat:
    states: States
    # How calls are written. $NAME, $ARGUMENTS, $KEY and $VALUE stand for those.
    call: str
    around: tuple[str, str] = ("", "")
    between: str = "\n"
    pair: str | None = None  # one argument, where they are not one JSON object
    pair_separator: str = ""
    # Markers that are ordinary text too, so that a tool's name alone after one is no call.
    unsure: tuple[str, ...] = ()
    # The one kind of id that the family's chat template takes.
    call_id: str | None = None
    notation: Notation | None = None  # of the value in a pair; with none it is bare text
    # What every call begins with. From there, a grammar can hold it to its schema...
    triggers: tuple[str, ...] = ()
    first_triggers: tuple[str, ...] = ()  # the same, but only at the answer's start
    # ...as `call` and `around` write it, or else in these spellings.
    held_calls: tuple[str, ...] = ()
    json_call: str | None = None  # in place of `call`, for a schema that pairs cannot be held to
    # States that forgive mistakes, beside the others or in their place. A grammar leaves none.
    slips: States = field(default_factory=dict)
    is_message: bool = False  # a call stands in place of the answer, and ends the turn

    @property
    def openers(self) -> set[str]:
        """The markers that lead from text towards a call, and are nothing else."""
        moves = self.states["text"].moves
        return {marker for marker, target in moves.items() if target != "text"} - {*self.unsure}

    @property
    def only_first(self) -> "ToolFormat | None":
        """For an answer that is either calls or JSON. None if its start cannot tell which."""
        if self.first_triggers or self.is_message:
            return None
        start = MarkupState("text", self.states["text"].moves, otherwise="answer")
        return replace(self, states={**self.states, "start": start, "answer": MarkupState("text")})

    def write(self, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
        written = (
            self.call.replace("$NAME", name).replace("$ARGUMENTS", self._arguments(arguments))
            for name, arguments in calls
        )
        return self.between.join(written).join(self.around)

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.pair is None:
            return json.dumps(arguments, ensure_ascii=False)
        spell = self.notation.write if self.notation else bare
        return self.pair_separator.join(
            self.pair.replace("$KEY", key).replace("$VALUE", spell(v))
            for key, v in arguments.items()
        )


def _gap(moves: Mapping[str, str]) -> MarkupState:
    """Between markers. Anything else there is text."""
    return MarkupState("gap", moves, otherwise="text")


def _json_call(then: str) -> States:
    """From after the brace of {"name": ..., "arguments": ...}, with its keys in any order."""
    ends = {",": "members", "}": then}
    spellings = ('"arguments"', '"parameters"', '"args"', '"input"')
    keys = {'"name"': "to_name", **dict.fromkeys(spellings, "to_arguments")}
    return {
        "members": MarkupState("stray", {**keys, ":": "other", **ends}, nests=True),
        "other": MarkupState("stray", ends, nests=True),
        "to_name": MarkupState("stray", {'"': "name", **ends}),
        "name": MarkupState("name", {'"': "members"}),
        "to_arguments": MarkupState("stray", {":": "arguments", **ends}, nests=True),
        "arguments": MarkupState("arguments", ends, nests=True),
    }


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


def _section(ends: tuple[str, str], call_ends: tuple[str, str], call: States) -> States:
    (begin, end), (call_begin, call_end), first = ends, call_ends, next(iter(call))
    # A call that was only mentioned ends where a section begins.
    leaving = {name: replace(s, moves={**s.moves, begin: "gap"}) for name, s in call.items()}
    return {
        "text": MarkupState("text", {begin: "gap", call_begin: first}),
        "gap": _gap({call_begin: first, call_end: "gap", end: "text"}),
        **leaving,
    }


_JSON_CALL = '{"name": "$NAME", "arguments": $ARGUMENTS}'
_PROSE = dict.fromkeys(" \n", "text")  # ends what might have been a name
_ARRAY = {
    "array": _gap({"{": "members", "]": "text", ",": "array", "}": "array"}),
    **_json_call("array"),
}

# What a grammar makes any model write when a call is forced.
JSON_ARRAY = ToolFormat(
    {
        "start": MarkupState("text", {"[": "array"}, otherwise="text"),
        "text": MarkupState("text"),
        **_ARRAY,
    },
    call=_JSON_CALL,
    around=("[", "]"),
    between=", ",
    unsure=("[",),
)

HERMES = ToolFormat(
    {
        "text": MarkupState("text", {"<tool_call>": "gap"}),
        "gap": _gap(
            {"{": "members", "</tool_call>": "text", "</tools>": "text", "```": "fence"}
            | dict.fromkeys(("<tool_call>", "[", "]", ",", "}"), "gap")
        ),
        "fence": MarkupState("gap", {"json": "gap"}, otherwise="gap"),
        **_json_call("gap"),
        # A model may leave out the last brace.
        "arguments": MarkupState(
            "arguments", {",": "members", "}": "gap", "</tool_call>": "text"}, True
        ),
    },
    call=f"<tool_call>\n{_JSON_CALL}\n</tool_call>",
    triggers=("<tool_call>",),
    # The opening tag is left out, or is the one that the prompt has around the tools.
    slips={
        "start": MarkupState("text", {"{": "members"}, otherwise="text"),
        "text": MarkupState("text", {"<tool_call>": "gap", "<tools>": "gap"}),
    },
    unsure=("{", "<tools>"),
)

_MISTRAL = ToolFormat(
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
    call=_JSON_CALL,
    around=("[TOOL_CALLS] [", "]"),
    between=", ",
    call_id="{index:09d}",
    triggers=("[TOOL_CALLS]",),
)
_MISTRAL_ARGS = replace(
    _MISTRAL, call="[TOOL_CALLS]$NAME[ARGS]$ARGUMENTS", around=("", ""), between=""
)

_GRANITE3 = ToolFormat(
    {
        "text": MarkupState("text", {"<|tool_call|>": "gap"}),
        "gap": _gap({"[": "array", "{": "members"}),
        **_ARRAY,
    },
    call=_JSON_CALL,
    around=("<|tool_call|>[", "]"),
    between=", ",
    triggers=("<|tool_call|>",),
    slips={"start": MarkupState("text", {"[": "array"}, otherwise="text")},
    unsure=("[",),
)

_LLAMA3_CALL = '{"name": "$NAME", "parameters": $ARGUMENTS}'
_LLAMA3 = ToolFormat(
    {
        # Llama 3 leaves the tag out when it calls a tool that is not built in.
        "start": MarkupState("text", {"{": "members"}, otherwise="text"),
        "text": MarkupState("text", {"<|python_tag|>": "gap"}),
        "gap": _gap({"{": "members", **dict.fromkeys((";", ",", "<|python_tag|>"), "gap")}),
        **_json_call("gap"),
    },
    call=_LLAMA3_CALL,
    around=("<|python_tag|>", ""),
    between="; ",
    unsure=("{",),
    triggers=("<|python_tag|>",),
    first_triggers=("{",),
    held_calls=(_LLAMA3_CALL, f"<|python_tag|>{_LLAMA3_CALL}"),
)

_PYTHON_TAGS = dict.fromkeys(("<|python_start|>", "<|python_end|>"), "text")
_PYTHON_CALL = {
    "name": MarkupState("name", {"(": "key", "]": "text"}),
    "key": MarkupState("key", {"=": "literal", ",": "key", ")": "gap", "]": "text"}, True),
    "literal": MarkupState("literal", {",": "key", ")": "gap", "]": "text"}, nests=True),
}
_PYTHONIC = ToolFormat(
    {
        "start": MarkupState("text", {"[": "name"}, otherwise="text"),
        "text": MarkupState("text", _PYTHON_TAGS),
        **_PYTHON_CALL,
        "gap": _gap({",": "name", "]": "text"}),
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

_LFM_CALLS = "<|tool_call_start|>", "<|tool_call_end|>"
_LFM_ENDS = {_LFM_CALLS[0]: "gap", _LFM_CALLS[1]: "text"}
_LFM2 = replace(
    _PYTHONIC,
    states={
        "text": MarkupState("text", _LFM_ENDS),
        **_PYTHON_CALL,
        # It writes JSON instead, if it is asked to.
        "gap": MarkupState(
            "gap", {**dict.fromkeys("[],", "gap"), "{": "members", **_LFM_ENDS}, otherwise="bare"
        ),
        "bare": MarkupState("name", {"(": "key", **_LFM_ENDS}),
        **_json_call("gap"),
    },
    around=(f"{_LFM_CALLS[0]}[", f"]{_LFM_CALLS[1]}"),
    unsure=(),
    triggers=_LFM_CALLS[:1],
    first_triggers=(),
    json_call=_JSON_CALL,
    slips={},
)

_GEMMA_CALL = "<|tool_call>", "<tool_call|>"
_GEMMA_ENDS = {_GEMMA_CALL[0]: "gap", _GEMMA_CALL[1]: "text"}
_GEMMA_NEXT = {",": "key", "}": "gap", **_GEMMA_ENDS}
_GEMMA4 = ToolFormat(
    {
        "text": MarkupState("text", {_GEMMA_CALL[0]: "gap"}),
        "gap": _gap({"call:": "name", **_GEMMA_ENDS}),
        "name": MarkupState("name", {"{": "key", **_GEMMA_ENDS}),
        "key": MarkupState("key", {":": "literal", **_GEMMA_NEXT}, True, quotes=(FENCE, '"')),
        "literal": MarkupState("literal", _GEMMA_NEXT, True, quotes=(FENCE, '"')),
    },
    call="call:$NAME{$ARGUMENTS}".join(_GEMMA_CALL),
    between="",
    pair="$KEY:$VALUE",
    pair_separator=",",
    notation=FENCED,
    triggers=_GEMMA_CALL[:1],
    json_call="call:$NAME$ARGUMENTS".join(_GEMMA_CALL),
    slips={  # the opening marker is left out
        "text": MarkupState("text", {_GEMMA_CALL[0]: "gap", "call:": "untagged"}),
        "untagged": MarkupState("name", {"{": "key", **_PROSE, **_GEMMA_ENDS}),
    },
    unsure=("call:",),
)

_NEMOTRON = ToolFormat(
    {
        "text": MarkupState("text", {"<TOOLCALL>": "gap"}),
        "gap": _gap(
            {"{": "members", "</TOOLCALL>": "text"}
            | dict.fromkeys(("<TOOLCALL>", "[", "]", ",", "}"), "gap")
        ),
        **_json_call("gap"),
    },
    call=_JSON_CALL,
    around=("<TOOLCALL>[", "]</TOOLCALL>"),
    between=", ",
    triggers=("<TOOLCALL>",),
)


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
            "gap": _gap({"<function=": "function", "{": "members", end: "text", begin: "gap"}),
            "function": MarkupState("name", {">": "body"}),
            **_body(follows),
            "key": MarkupState("key", {">": "value"}),
            "value": MarkupState("value", {"</parameter>": "value_end"}),
            "value_end": MarkupState("value_end", follows, otherwise="value"),
            **_json_call("gap"),
        },
        call=call,
        pair=pair,
        unsure=("<function=",),
        triggers=(begin, "<function="),
        held_calls=(call, untagged),
        json_call=call,
        slips={
            "text": MarkupState("text", {begin: "gap", "<function=": "untagged"}),
            "untagged": MarkupState("name", {**proofs, **_PROSE, begin: "gap"}),
            **_unclosed_value("</parameter>", "</function>", begin, end),
        },
    )


_QWEN3_CODER = _function_tags(
    "<tool_call>", "</tool_call>", "<parameter=$KEY>\n$VALUE\n</parameter>\n"
)
_SEED_OSS = _function_tags(
    "<seed:tool_call>", "</seed:tool_call>", "<parameter=$KEY>$VALUE</parameter>\n"
)

_GLM_NEXT = {"<arg_key>": "key", "</tool_call>": "text"}
_GLM_NAME_ENDS = _GLM_NEXT | {"<tool_call>": "name", "{": "object"}
_GLM = ToolFormat(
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
_GLM47 = replace(
    _GLM,
    call="<tool_call>$NAME$ARGUMENTS</tool_call>",
    between="",
    pair="<arg_key>$KEY</arg_key><arg_value>$VALUE</arg_value>",
)

_MINIMAX_CALLS = "<minimax:tool_call>", "</minimax:tool_call>"
_MINIMAX_NEXT = {"<parameter name=": "to_key", "</invoke>": "gap", _MINIMAX_CALLS[1]: "text"}
_QUOTES, _TAG_ENDS = "\"'", ('">', "'>", ">")  # a model may leave out a name's quotes
_MINIMAX_M2 = ToolFormat(
    {
        "text": MarkupState("text", {_MINIMAX_CALLS[0]: "gap"}),
        "gap": _gap(
            {"<invoke name=": "to_name", _MINIMAX_CALLS[0]: "gap", _MINIMAX_CALLS[1]: "text"}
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
    around=(f"{_MINIMAX_CALLS[0]}\n", f"\n{_MINIMAX_CALLS[1]}"),
    pair='<parameter name="$KEY">$VALUE</parameter>\n',
    triggers=_MINIMAX_CALLS[:1],
    json_call='<invoke name="$NAME">\n$ARGUMENTS</invoke>',
    slips=_unclosed_value("</parameter>", "</invoke>", *_MINIMAX_CALLS),
)

_CALLS = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_BEGIN, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_DEEPSEEK_V31 = ToolFormat(
    _section(
        _CALLS,
        (_BEGIN, _END),
        {
            "name": MarkupState("name", {_SEPARATOR: "arguments"}),
            "arguments": MarkupState("arguments", {_END: "gap"}, nests=True),
        },
    ),
    call=f"{_BEGIN}$NAME{_SEPARATOR}$ARGUMENTS{_END}",
    around=_CALLS,
    triggers=_CALLS[:1],
    between="",
)
_DEEPSEEK_V3 = ToolFormat(
    _section(
        _CALLS,
        (_BEGIN, _END),
        {
            "kind": MarkupState("call", {_SEPARATOR: "name"}),
            "name": MarkupState("name", {"```json": "arguments", _END: "gap"}),
            "arguments": MarkupState("arguments", {"```": "gap", _END: "gap"}, nests=True),
        },
    ),
    call=f"{_BEGIN}function{_SEPARATOR}$NAME\n```json\n$ARGUMENTS\n```{_END}",
    around=_CALLS,
    triggers=_CALLS[:1],
)

_KIMI_CALLS = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_KIMI_ARGUMENTS = "<|tool_call_argument_begin|>"
_KIMI_K2 = ToolFormat(
    _section(
        _KIMI_CALLS,
        ("<|tool_call_begin|>", "<|tool_call_end|>"),
        {
            "prefix": MarkupState("call", {"functions.": "name"}, otherwise="name"),
            "name": MarkupState("name", {":": "number", _KIMI_ARGUMENTS: "arguments"}),
            "number": MarkupState("call", {_KIMI_ARGUMENTS: "arguments"}),
            "arguments": MarkupState("arguments", {"<|tool_call_end|>": "gap"}, nests=True),
        },
    ),
    call=f"<|tool_call_begin|>functions.$NAME:0{_KIMI_ARGUMENTS}$ARGUMENTS<|tool_call_end|>",
    around=_KIMI_CALLS,
    triggers=_KIMI_CALLS[:1],
    between="",
    call_id="functions.{name}:{index}",
)

_TO = "to=functions."
_RECIPIENT = f"<|channel|>commentary {_TO}"
_GPT_OSS = ToolFormat(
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

# Under SGLang's names and vLLM's.
TOOL_FORMATS = {
    **dict.fromkeys(("hermes", "qwen", "qwen25", "granite4"), HERMES),
    "mistral": _MISTRAL,
    "mistral_args": _MISTRAL_ARGS,
    "granite": _GRANITE3,
    **dict.fromkeys(("llama3", "llama3_json"), _LLAMA3),
    **dict.fromkeys(("pythonic", "llama4_pythonic"), _PYTHONIC),
    "lfm2": _LFM2,
    "gemma4": _GEMMA4,
    "nemotron_json": _NEMOTRON,
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), _QWEN3_CODER),
    "seed_oss": _SEED_OSS,
    **dict.fromkeys(("glm", "glm45"), _GLM),
    "glm47": _GLM47,
    **dict.fromkeys(("minimax-m2", "minimax_m2"), _MINIMAX_M2),
    **dict.fromkeys(("deepseekv31", "deepseek_v31"), _DEEPSEEK_V31),
    **dict.fromkeys(("deepseekv3", "deepseek_v3"), _DEEPSEEK_V3),
    "kimi_k2": _KIMI_K2,
    **dict.fromkeys(("gpt-oss", "openai"), _GPT_OSS),
}
# The first format whose signs are all in a chat template is the model's.
TOOL_SIGNS = [
    ("gpt-oss", "<|channel|>", "functions."),
    ("gemma4", _GEMMA_CALL[0]),
    ("kimi_k2", _KIMI_CALLS[0]),
    ("deepseekv3", _BEGIN, "```json"),
    ("deepseekv31", _BEGIN),
    ("minimax-m2", _MINIMAX_CALLS[0]),
    ("seed_oss", "<seed:tool_call>"),
    ("qwen3_coder", "<tool_call>", "<function=", "<parameter="),
    ("glm47", "<tool_call>", "</arg_key><arg_value>"),
    ("glm45", "<tool_call>", "<arg_key>"),
    ("hermes", "<tool_call>"),
    ("nemotron_json", "<TOOLCALL>"),
    ("lfm2", _LFM_CALLS[0]),
    ("lfm2", "<|im_start|>", "List of tools: "),  # the earlier templates never write a call
    ("granite", "<|start_of_role|>", "<|tool_call|>"),
    ("mistral_args", "[TOOL_CALLS]", "[ARGS]"),
    ("mistral", "[TOOL_CALLS]"),
    ("pythonic", "<|python_start|>"),
    ("llama3", "<|start_header_id|>", '"parameters"'),
]


def tool_format(name: object) -> ToolFormat:
    if not isinstance(name, str) or name not in TOOL_FORMATS:
        raise RequestError("tool_call_parser", f"must be one of {', '.join(TOOL_FORMATS)}")
    return TOOL_FORMATS[name]
