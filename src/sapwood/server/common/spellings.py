"""Sampling parameters and constraints, in the spelling of whichever engine a client knows."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Struct

from sapwood.engine.inputs.params import SamplingParams
from sapwood.grammar.constraint import KINDS
from sapwood.grammar.schemas import unwrapped
from sapwood.protocol.errors import RequestError, shown
from sapwood.protocol.json import Json
from sapwood.protocol.schema import convert, doc, is_set, json_schema

_LIMITS = ("n_predict", "num_predict", "max_output_tokens", "max_gen_len", "max_tokens_to_sample")
# Field -> the parameter that it is.
SAMPLING_FIELDS = {
    **{name: name for name in json_schema(SamplingParams)["properties"] if name not in KINDS},
    **dict.fromkeys(_LIMITS, "max_new_tokens"),
    **dict.fromkeys(("seed", "random_seed"), "sampling_seed"),
    **dict.fromkeys(("stop_sequences", "stop_sequence", "stopping_strings"), "stop"),
    "min_tokens": "min_new_tokens",
    "include_stop_str_in_output": "no_stop_trim",
    "repeat_penalty": "repetition_penalty",
}

# Clients that serve several engines send these beside our spelling, which then outranks them.
_OFF = {"repeat_penalty": 1, "include_stop_str_in_output": False}
_BANNED = -1e9

_ANY_OBJECT = {"type": "object"}
# A field -> what its value is: one of `KINDS`, or something that `_read` turns into one.
_FIELDS: dict[str, str] = {
    **{kind: kind for kind in KINDS},
    "guided_json": "json_schema",
    **dict.fromkeys(("guided_regex", "regex_pattern"), "regex"),
    **dict.fromkeys(("guided_grammar", "grammar_string"), "ebnf"),
    "guided_choice": "choice",
    **{name: name for name in ("grammar", "format", "response_format")},
}
_VLLM_FIELDS = {
    **{name: name for name in ("regex", "structural_tag", "choice", "json_object")},
    "json": "json_schema",
    "grammar": "ebnf",
}
# Objects that hold such fields.
_HOLDERS = {"structured_outputs": _VLLM_FIELDS, "guided_decoding": _VLLM_FIELDS, "nvext": _FIELDS}
# vLLM's options that ask for what is done anyway.
_VLLM_OPTIONS = (
    *("disable_fallback", "disable_any_whitespace", "disable_additional_properties"),
    *("backend", "_backend", "_backend_was_auto"),
)
# The type of a format -> the kind of its constraint.
_TYPES = {
    **dict.fromkeys(("json_object", "json_schema", "json"), "json_schema"),
    **dict.fromkeys(("grammar", "ebnf"), "ebnf"),
    "regex": "regex",
}
_IN_FORMATS = ("json_schema", "schema", "grammar", "ebnf", "regex", "pattern", "value")
CONSTRAINT_FIELDS = frozenset({*_FIELDS, *_HOLDERS})


class ResponseFormat(Struct):
    """OpenAI's spelling. Other engines' work too."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: Annotated[Json, doc("Has the `schema`.")] | None = None
    structures: Annotated[list[Json], doc("Each has begin, schema and end.")] | None = None
    triggers: list[str] | None = None


@dataclass(frozen=True)
class AskedConstraint:
    """A native sampling parameter, which the client's field `origin` asks for."""

    origin: str
    parameter: str
    value: Any  # as plain data, if it was not given as a string
    is_format: bool = False  # of a reply, which tools may take the place of

    @property
    def names(self) -> dict[str, str]:
        return {self.parameter: self.origin}

    @property
    def params(self) -> Json:
        text = json.dumps(self.value) if isinstance(self.value, dict) else self.value
        return {**dict.fromkeys(KINDS, ""), self.parameter: text}  # in place of a preferred one


def sampling_of(body: Json, spellings: dict[str, str] = SAMPLING_FIELDS) -> Json:
    """The parameters at the top of a body, by their own names, less the constraint."""
    params: Json = {}
    for name, native in spellings.items():
        if (value := body.get(name)) is None or (value == [] and native in params):
            continue
        if native in params and value == _OFF.get(name):
            continue
        match native, value:
            case "max_new_tokens", _:
                value = limit_of(value)
            case "sampling_seed", -1 if name == "seed":  # to llama.cpp and vLLM, a random one
                continue
            case "logit_bias", list():
                value = _biases_of(value)
        if params.get(native) not in (None, [], value):
            raise RequestError(name, f"disagrees with another spelling of {native}: give one")
        params[native] = value
    if body.get("do_sample") is False and params.setdefault("temperature", 0) != 0:
        raise RequestError("do_sample", "false means a temperature of 0: drop one of the two")
    if body.get("repeat_penalty") not in (None, 1) and body.get("repeat_last_n") not in (None, -1):
        raise RequestError("repeat_last_n", "a penalty counts the whole context: give -1")
    return params


def limit_of(value: Any) -> Any:
    """llama.cpp and Ollama say "as many as fit" with -1 or -2."""
    return None if value in (-1, -2) else value


def _biases_of(pairs: list[Any]) -> dict[int, Any]:
    """llama.cpp's form, in which false bans a token."""
    if not all(isinstance(x, list) and len(x) == 2 and type(x[0]) is int for x in pairs):
        raise RequestError("logit_bias", "must be an object, or a list of [token id, bias] pairs")
    return {token_id: _BANNED if bias is False else bias for token_id, bias in pairs}


def constraint_of(body: Json) -> AskedConstraint | None:
    given = [*_constraints(body, _FIELDS)]
    for name, inner_fields in _HOLDERS.items():
        if not isinstance(holder := body.get(name) or {}, dict):
            raise RequestError(name, f"must be an object, not {shown(holder)}")
        for key in holder.keys() - {*inner_fields, *_VLLM_OPTIONS}:
            if inner_fields is _VLLM_FIELDS and is_set(holder[key]):
                raise RequestError(name, f"takes {', '.join(inner_fields)}, not {key[:40]!r}")
        given += _constraints(holder, inner_fields, f"{name}.")
    return one_constraint(given)


def one_constraint(constraints: Iterable[AskedConstraint | None]) -> AskedConstraint | None:
    """Clients that serve several engines send one constraint in each one's spelling."""
    given = list(filter(None, constraints))
    for other in given[1:]:
        if other.params != given[0].params:
            raise RequestError(other.origin, f"cannot be combined with {given[0].origin}: give one")
    return given[-1] if given else None


def format_of(name: str, given: object) -> AskedConstraint | None:
    """For an API's own field that does what `response_format` does."""
    read = _format(name, given)
    return AskedConstraint(name, *read, is_format=True) if read else None


def without_constraints(body: Json) -> Json:
    """The fields that `constraint_of` does not read."""
    rest = {name: value for name, value in body.items() if name not in CONSTRAINT_FIELDS}
    if isinstance(nvext := body.get("nvext"), dict):
        rest["nvext"] = {name: value for name, value in nvext.items() if name not in _FIELDS}
    return rest


def _constraints(
    holder: Json, meanings: dict[str, str], prefix: str = ""
) -> Iterator[AskedConstraint]:
    for name, meaning in meanings.items():
        value = holder.get(name)
        if value not in (None, "") and (read := _read(prefix + name, meaning, value)):
            yield AskedConstraint(prefix + name, *read, prefix + name == "response_format")


def _read(name: str, meaning: str, value: Any) -> tuple[str, Any] | None:
    match meaning, value:
        case "choice", [*words] if all(isinstance(word, str) for word in words):
            literals = " | ".join(json.dumps(word, ensure_ascii=False) for word in words)
            return ("ebnf", f"root ::= {literals}") if words else None
        case "choice", _:
            raise RequestError(name, "must be a list of strings")
        case "json_object", _:
            return ("json_schema", _ANY_OBJECT) if convert(value, bool, name) else None
        case "grammar", str():
            return "ebnf", value
        case "format", "json":
            return "json_schema", _ANY_OBJECT
        case "format", "text":
            return None
        case "format", dict():
            return "json_schema", value
        case "format", _:
            raise RequestError(name, 'must be "json", or a JSON schema')
        case "grammar" | "response_format", _:
            return _format(name, value)
    return meaning, value


def _format(name: str, given: object) -> tuple[str, Any] | None:
    """An object with a `type`, as in `response_format`."""
    match given:
        case {"type": "structural_tag"}:
            return "structural_tag", given
        case {"type": "json_object", "json_schema": {"schema": dict(schema)}} if not schema:
            return "json_schema", _ANY_OBJECT
        case {"type": "json_schema" | "json_object", "json_schema": {"schema": dict(schema)}}:
            return "json_schema", unwrapped(schema)
        case {"type": str(kind), **rest} if kind == "text" or kind in _TYPES:
            held = [rest[key] for key in _IN_FORMATS if rest.get(key) is not None]
        case _:
            problem = "must have the type text, json_object, json_schema, regex, grammar"
            raise RequestError(name, f"{problem} or structural_tag")
    match kind, held:
        case "text", []:
            return None
        case "json_object", [] | [{}] if not any(held):
            return "json_schema", _ANY_OBJECT
        case "json_object" | "json_schema" | "json", [dict(schema)]:
            if "json_schema" not in rest or "type" in schema:  # else a wrapper that holds none
                return "json_schema", unwrapped(schema)
        case "regex" | "grammar" | "ebnf", [str(text)]:
            return _TYPES[kind], text
    raise RequestError(
        name,
        'must be {"type": "json_schema", "json_schema": {"schema": {...}}}, '
        '{"type": "regex", "pattern": ...} or {"type": "grammar", "grammar": ...}',
    )
