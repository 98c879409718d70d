"""A response's `tools` and `tool_choice`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any, Literal

from msgspec import Struct

from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.protocol.schema import convert
from sapwood.server.common.demands import ToolUse
from sapwood.server.common.offers import (
    InputGrammar,
    Offer,
    client_tools,
    custom_offer,
    hosted_choice,
    qualified,
    tool_use_of,
)
from sapwood.text.tools.declared import TOOL_LIST, FunctionSpec, Schema, ToolName

SEARCH_NAME = "tool_search"
_MAX_TOOLS = TOOL_LIST.max_length or 0
_MEMBERS = ("function", "custom")
_QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


class _FunctionTool(FunctionSpec, tag_field="type", tag="function"):
    defer_loading: bool | None = None


class _AnyText(Struct, tag_field="type", tag="text"):
    pass


class _GrammarFormat(InputGrammar, tag_field="type", tag="grammar"):
    pass


class _CustomTool(Struct, tag_field="type", tag="custom"):
    name: ToolName
    description: str | None = None
    format: _AnyText | _GrammarFormat | None = None
    defer_loading: bool | None = None


class _Namespace(Struct, tag_field="type", tag="namespace"):
    name: ToolName
    tools: Annotated[list[Json], TOOL_LIST]
    description: str | None = None


class _SearchTool(Struct, tag_field="type", tag="tool_search"):
    execution: Literal["server", "client"] | None = None
    description: str | None = None
    parameters: Schema | None = None


_Tool = _FunctionTool | _CustomTool | _Namespace | _SearchTool
ResponseTools = Annotated[list[_Tool], TOOL_LIST]


def offers_of(given: object, field: str, *, is_nested: bool = False) -> Iterator[Offer]:
    types = _MEMBERS if is_nested else (*_MEMBERS, "namespace", "tool_search")
    for name, each in client_tools(given, types, field):
        match tool := convert(each, _Tool, name):
            case _FunctionTool():
                function = {key: getattr(tool, key) for key in FunctionSpec.__struct_fields__}
                yield Offer(function, is_deferred=bool(tool.defer_loading))
            case _CustomTool():
                grammar = tool.format if isinstance(tool.format, InputGrammar) else None
                offer = custom_offer(tool.name, tool.description, grammar)
                yield replace(offer, is_deferred=bool(tool.defer_loading))
            case _Namespace():
                yield from _members(tool, name)
            case _SearchTool("client", description, parameters):
                function = {"name": SEARCH_NAME, "description": description}
                yield Offer(function | {"parameters": parameters or _QUERY}, "tool_search")


def _members(namespace: _Namespace, field: str) -> Iterator[Offer]:
    """No template has a place for a namespace, so its first tool tells what it is for."""
    about = namespace.description
    for offer in offers_of(namespace.tools, f"{field}.tools", is_nested=True):
        description = "\n\n".join(filter(None, [about, offer.function["description"]]))
        function, about = offer.function | {"description": description or None}, None
        yield replace(offer, function=function, namespace=namespace.name)


def tools_in_play(
    tools: object, choice: Any, is_parallel: bool, items: list[Json]
) -> tuple[ToolUse, list[Offer]]:
    """The request's own tools, and those that the conversation has brought in."""
    offers, found = [*islice(offers_of(tools, "tools"), _MAX_TOOLS + 1)], set[str]()
    own, brought = {each.name for each in offers}, dict[str, Offer]()
    for item in items:
        is_found = item["type"] == "tool_search_output" and item["execution"] == "client"
        for offer in offers_of(item.get("tools"), "input"):
            brought[offer.name] = replace(offer, is_deferred=is_found)
            found.add(offer.name)
    offers += (offer for name, offer in brought.items() if name not in own)
    if len(offers) > _MAX_TOOLS:
        raise RequestError("tools", f"are over {_MAX_TOOLS}, with those of namespaces and items")
    if not any(each.kind == "tool_search" for each in offers):
        offers = [replace(each, is_deferred=False) for each in offers]

    match choice or "auto":
        case "auto" | "none" | "required" as mode:
            use = tool_use_of(offers, mode, is_parallel, found=found)
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [*listed]}:
            allowed = _names(listed, offers)
            use = tool_use_of(offers, mode, is_parallel, allowed=allowed, found=found)
        case {"type": "function" | "custom", "name": str(name)}:
            names = _names([choice], offers)
            named = name if name in names else min(names, default=name)
            use = tool_use_of(offers, "required", is_parallel, named=named, found=found)
        case {"type": str(kind)} if kind not in (*_MEMBERS, "allowed_tools"):
            raise hosted_choice()
        case _:
            problem = "must be auto, none, required, a function, a custom tool or allowed_tools"
            raise RequestError("tool_choice", problem)
    return use, offers


def _names(listed: list[Any], offers: list[Offer]) -> set[str]:
    """The model's names for what a choice lists: tools, with or without a namespace, or those."""
    tools, namespaces = set[str](), set[str]()
    for each in listed:
        match each:
            case {"type": "namespace", "name": str(name)}:
                namespaces.add(name)
            case {"name": str(name), "namespace": str(namespace)}:
                tools.add(qualified(namespace, name))
            case {"name": str(name)} | {"type": "tool_search" as name}:
                tools.add(name)
    bare = tools - {each.name for each in offers}
    return {
        each.name
        for each in offers
        if each.name in tools or each.function["name"] in bare or each.namespace in namespaces
    }
