"""The kinds of tool that clients offer. A model knows only functions, so each becomes one."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from msgspec import Struct

from sapwood.grammar.lark_patterns import pattern_of
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.protocol.schema import convert
from sapwood.server.common.demands import ToolMode, ToolUse
from sapwood.text.tools.declared import TOOL_LIST, Tools
from sapwood.text.tools.free_form import input_schema

MAX_GRAMMAR_CHARACTERS = 1 << 16  # of all of a request's custom tools

ToolKind = Literal["function", "custom", "tool_search"]

_ANCHORS = re.compile(r"\A\^|(?<!\\)\$\Z")
_Listed = Annotated[list[Json], TOOL_LIST]
_OF_FUNCTIONS = ("function", "parameters", "input_schema")
_OPAQUE = ("id", "status", "cache_control", "encrypted_content", "encrypted_stdout", "fingerprint")


class InputGrammar(Struct):
    syntax: Literal["lark", "regex"]
    definition: str

    def pattern(self, tool: str) -> str:
        """For a JSON Schema."""
        if self.syntax == "regex":
            return f"^(?:{_ANCHORS.sub('', self.definition)})$"
        try:
            return f"^(?:{pattern_of(self.definition)})$"
        except ValueError as error:
            raise RequestError("tools", f"the grammar of {tool} {error}") from None


@dataclass(frozen=True)
class Offer:
    function: Json  # with the fields of a `FunctionSpec`, as the model is shown it
    kind: ToolKind = "function"
    namespace: str | None = None
    is_deferred: bool = False  # its client has a search that shows it to the model when needed
    grammar: InputGrammar | None = None  # that a custom tool's text is held to

    @property
    def name(self) -> str:
        """The model's name for it."""
        return qualified(self.namespace, self.function["name"])

    @property
    def shown(self) -> Json:
        return {key: x for key, x in (self.function | {"name": self.name}).items() if x is not None}


def qualified(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_offer(name: str, description: str | None, grammar: InputGrammar | None) -> Offer:
    """A free-form tool is a function of one string."""
    about = "The tool's whole input, as plain text."
    if grammar:
        about += f" It must match this {grammar.syntax} grammar:\n{grammar.definition}"
    function = {
        "name": name,
        "description": description,
        "parameters": input_schema(description=about),
    }
    return Offer(function, "custom", grammar=grammar)


def client_tools(
    given: object, types: Collection[object], field: str
) -> Iterator[tuple[str, Json]]:
    """The tools of these types, each with its field's name.

    Any other is hosted: its provider runs it, or taught its own models what it takes. No list
    of those would stay whole, so only what looks like a mistyped function is refused.
    """
    for index, tool in enumerate(convert(given, _Listed | None, field) or ()):
        kind = convert(tool.get("type"), str | None, f"{field}[{index}].type")
        if kind in types:
            yield f"{field}[{index}]", tool
        elif kind is None or any(key in tool for key in _OF_FUNCTIONS):
            named = " or ".join(json.dumps(each) for each in types if each)
            raise RequestError(f"{field}[{index}].type", f"must be {named}")


def hosted_choice() -> RequestError:
    problem = "forces a hosted tool, and this server runs none: offer a function that does its work"
    return RequestError("tool_choice", problem)


def tool_use_of(
    offers: Iterable[Offer],
    mode: ToolMode,
    is_parallel: bool,
    *,
    named: str | None = None,
    allowed: Collection[str] | None = None,
    found: Collection[str] = (),
) -> ToolUse:
    """A deferred tool that a search has `found` is defined in that search's result.

    So it can be called, and yet the prompt's start stays as the cache has it.
    """
    offers = [each for each in offers if allowed is None or each.name in allowed]
    listed = {each.name for each in offers if not each.is_deferred or each.name == named}
    listed = listed or {each.name for each in offers}  # there is nothing to search with
    offers = [each for each in offers if each.name in listed or each.name in found]
    tools = Tools.of_functions(each.shown for each in offers)
    grammars = {each.name: each.grammar for each in offers if each.grammar}
    if sum(len(each.definition) for each in grammars.values()) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError("tools", f"have over {MAX_GRAMMAR_CHARACTERS} characters of grammars")
    held = {name: input_schema(pattern=each.pattern(name)) for name, each in grammars.items()}
    tools = replace(
        tools,
        declared=[each for each in tools.declared if each["function"]["name"] in listed],
        schemas=tools.schemas | held,
        strict=tools.strict.union(held),
    )
    return ToolUse(tools, mode, is_parallel, named)


def definition(offer: Offer) -> str:
    """What the model reads where a search has found the tool."""
    return f"You can now call this tool: {json.dumps(offer.shown, ensure_ascii=False)}\n"


def hosted_record(record: Json) -> str:
    """What a hosted tool did while another server had the conversation, as text."""

    def legible(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: legible(x) for k, x in value.items() if k not in _OPAQUE and x is not None}
        return list(map(legible, value)) if isinstance(value, list) else value

    return json.dumps(legible(record), ensure_ascii=False)
