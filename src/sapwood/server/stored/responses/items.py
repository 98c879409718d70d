"""A conversation's items: as a client may write them, as they are stored, and as turns."""

import json
import re
from collections.abc import Iterator
from itertools import groupby, takewhile
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict

from sapwood.protocol.errors import RequestError, shown
from sapwood.protocol.json import Json
from sapwood.protocol.schema import convert, doc, shaped
from sapwood.server.common.offers import definition, hosted_record, qualified
from sapwood.server.stored.responses.tools import SEARCH_NAME, offers_of
from sapwood.storage.folder import new_id
from sapwood.text.messages import MediaPart, Turn, call_of, content_of, kept_apart
from sapwood.text.tools.free_form import arguments_with

_MAX_ITEMS = 10_000
_MANY = Meta(max_length=_MAX_ITEMS)
_GAP = "\n\n"  # between items that a template takes as one
_ID_PREFIXES = {
    "message": "msg_",
    "reasoning": "rs_",
    "function_call": "fc_",
    "function_call_output": "fco_",
    "custom_tool_call": "ctc_",
    "custom_tool_call_output": "ctco_",
    "tool_search_call": "tsc_",
    "tool_search_output": "tso_",
    "additional_tools": "at_",
}
# The items that tools of OpenAI's own leave in a conversation.
_HOSTED = re.compile(r"\w+_call(_output)?|mcp_\w+|program(_output)?")
_ROLES = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}


class _Typed(Struct, tag_field="type"):
    pass


class _InputText(_Typed, tag="input_text"):
    text: str


class _OutputText(_InputText, tag="output_text"):
    pass


class _PlainText(_InputText, tag="text"):
    pass


class _Refusal(_Typed, tag="refusal"):
    refusal: str


class _InputImage(_Typed, tag="input_image"):
    image_url: str


_Content = (
    str | Annotated[list[_InputText | _OutputText | _PlainText | _Refusal | _InputImage], _MANY]
)


class _BaseItem(_Typed, kw_only=True):
    status: Any = None


class _MessageItem(_BaseItem, tag="message"):
    """Its type may be left out."""

    role: Literal["user", "assistant", "system", "developer"]
    content: _Content


class _CallItem(_BaseItem, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCallItem(_BaseItem, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _SearchItem(_BaseItem, tag="tool_search_call"):
    arguments: Any
    call_id: str | None = None
    execution: Literal["server", "client"] = "client"


class _OutputItem(_BaseItem, tag="function_call_output"):
    output: _Content
    call_id: str | None = None


class _CustomOutputItem(_OutputItem, tag="custom_tool_call_output"):
    pass


class _FoundItem(_BaseItem, tag="tool_search_output"):
    tools: list[Json]
    call_id: str | None = None
    execution: Literal["server", "client"] = "client"


class _ToolsItem(_BaseItem, tag="additional_tools"):
    tools: list[Json]
    role: Literal["developer"] = "developer"


class _ItemReference(_Typed, tag="item_reference"):
    """To an item of a stored response's output."""

    id: Annotated[str, Meta(max_length=256)]


class _Thought(Struct):
    text: str


class _ReasoningItem(_BaseItem, tag="reasoning"):
    summary: list[_Thought] | None = None
    content: list[_Thought] | None = None


_Item = (
    _MessageItem
    | _ReasoningItem
    | _CallItem
    | _OutputItem
    | _CustomCallItem
    | _CustomOutputItem
    | _SearchItem
    | _FoundItem
    | _ToolsItem
)
_Items = Annotated[list[_Item], _MANY]
InputItems = Annotated[list[_Item | _ItemReference], _MANY]
StoredItem = Annotated[Any, shaped(_Item), doc("It also has an id.")]


def items_of(given: object) -> list[Json]:
    """Checks `input`, and spells out each item in full."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    for place, item in _objects(given):
        given[place] = _typed(f"input[{place}]", item)  # type: ignore[index]
    items = convert(given, str | _Items, "input")
    return [_stored(f"input[{place}]", item) for place, item in enumerate(items)]


def output_id(kind: str, response_id: str, index: int) -> str:
    """It names its response, so that a reference needs no index of items."""
    return f"{_ID_PREFIXES[kind]}{response_id.removeprefix('resp_')}_{index}"


def response_id_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].rpartition("_")[0]


def references_in(given: object) -> dict[str, int]:
    """The ids that `input` refers to, with their places in it."""
    places: dict[str, int] = {}
    for place, item in _objects(given):
        if _type_of(item) == "item_reference":
            item_id = convert(item | {"type": None}, _ItemReference, f"input[{place}]").id
            if places.setdefault(item_id, place) != place:
                raise RequestError(f"input[{place}]", f"repeats input[{places[item_id]}]")
    return places


def _objects(given: object) -> Iterator[tuple[int, Json]]:
    listed = given[:_MAX_ITEMS] if isinstance(given, list) else ()
    return ((place, item) for place, item in enumerate(listed) if isinstance(item, dict))


def _type_of(item: Json) -> object:
    is_bare = "id" in item and item.keys() <= {"id", "type"}
    return item.get("type") or ("item_reference" if is_bare else "message")


def _typed(name: str, item: Json) -> Json:
    kind = convert(_type_of(item), str, f"{name}.type")
    if kind in _ID_PREFIXES:
        return item | {"type": kind}
    if kind == "current_time_reminder":
        return {"type": "message", "role": "system", "content": hosted_record(item)}
    if _HOSTED.fullmatch(kind):
        is_picture = kind in ("image_generation_call", "computer_call_output")
        told = hosted_record({"type": kind} if is_picture else item)
        return {"type": "message", "role": "assistant", "content": told}
    problem = f"must be one of {', '.join(_ID_PREFIXES)}, or outside a batch item_reference"
    raise RequestError(f"{name}.type", f"{problem}, not {shown(kind)}")


def _as_function(item: Json) -> Json:
    """Every kind of call and result as that of a function, under the model's name for it."""
    match item:
        case {"type": "function_call" | "custom_tool_call"}:
            name = qualified(item.get("namespace"), item["name"])
            arguments = arguments_with(item["input"]) if "input" in item else item["arguments"]
        case {"type": "tool_search_call", "arguments": given}:
            name, arguments = SEARCH_NAME, given if isinstance(given, str) else json.dumps(given)
        case {"type": "custom_tool_call_output"}:
            return item | {"type": "function_call_output"}
        case {"type": "tool_search_output"}:
            found = "".join(map(definition, offers_of(item["tools"], "input")))
            return item | {"type": "function_call_output", "output": found or "No tool was found."}
        case _:
            return item
    return item | {"type": "function_call", "name": name, "arguments": arguments}


def turns_of(instructions: str | None, items: list[Json]) -> list[Turn]:
    # What these others bring is in the prompt's list of tools.
    said = (x for x in items if x["type"] != "additional_tools" and x.get("execution") != "server")
    items = list(map(_as_function, said))
    answered = {item["call_id"] for item in items if item["type"] == "function_call_output"}
    items = [_as_text(x) if _is_cut_call(x) and x["call_id"] not in answered else x for x in items]
    opening = list(takewhile(lambda item: _role(item) == "system", items))
    # Many templates allow only one system message.
    system = _GAP.join(filter(None, [instructions, _text(opening)]))
    messages: list[Turn] = [{"role": "system", "content": [system]}] if system else []
    for role, run in groupby(items[len(opening) :], _role):
        if role == "assistant":
            messages.append(_assistant_turn(list(run)))
        elif role == "tool":
            messages += (
                {"role": role, "tool_call_id": x["call_id"], "content": _chat_content(x["output"])}
                for x in run
            )
        elif role == "system":
            messages += ({"role": role, "content": [_text([x])]} for x in run)
        else:
            messages += ({"role": role, "content": _chat_content(x["content"])} for x in run)
    if not messages:
        raise RequestError("input", "is empty: give a string, or a list of items")
    return messages


def _is_cut_call(item: Json) -> bool:
    return (item["type"], item["status"]) == ("function_call", "incomplete")


def _as_text(call: Json) -> Json:
    """A call that was cut short in its arguments was never made, but the model did write it."""
    text = f"{call['name']}({call['arguments']}"
    return {"type": "message", "role": "assistant", "content": [{"text": text}]}


def _role(item: Json) -> str:
    if item["type"] == "function_call_output":
        return "tool"
    return _ROLES[item.get("role", "assistant")]


def _assistant_turn(items: list[Json]) -> Turn:
    """One turn is several items: its reasoning, its text and its calls."""
    thoughts, messages, calls = (
        [item for item in items if item["type"] == kind]
        for kind in ("reasoning", "message", "function_call")
    )
    turn = {
        "role": "assistant",
        "reasoning_content": _text(thoughts),
        "content": [_text(messages)],
        "tool_calls": [call_of(x["call_id"], x["name"], x["arguments"]) for x in calls],
    }
    return {key: value for key, value in turn.items() if value}


def _text(items: list[Json]) -> str:
    groups = (parts for item in items for parts in (item.get("summary", ()), item["content"]))
    return _GAP.join(filter(None, (kept_apart(part["text"] for part in each) for each in groups)))


def _chat_content(content: str | list[Json]) -> list[str | MediaPart]:
    if isinstance(content, str):
        return [content]
    return content_of(
        x["text"] if "text" in x else MediaPart("image", x["image_url"]) for x in content
    )


def _stored(name: str, item: _BaseItem) -> Json:
    fields: Json
    match item:
        case _MessageItem(role, content):
            parts = _parts(f"{name}.content", content, role)
            fields = {"role": role, "content": parts}
        case _OutputItem(output, call_id):
            result = output if isinstance(output, str) else _parts(f"{name}.output", output, "tool")
            fields = {"call_id": call_id or "", "output": result}
        case _ReasoningItem(summary, thoughts):
            summed = [{"type": "summary_text", "text": x.text} for x in summary or ()]
            parts = [{"type": "reasoning_text", "text": x.text} for x in thoughts or ()]
            fields = {"summary": summed, "content": parts}
        case _:
            fields = {key: x for key, x in asdict(item).items() if x is not None}
            fields |= {} if isinstance(item, _ToolsItem) else {"call_id": fields.get("call_id", "")}
            for _ in offers_of(fields.get("tools"), f"{name}.tools"):  # checked while it has a name
                pass
    kind = str(item.__struct_config__.tag)
    status = "incomplete" if item.status == "incomplete" else "completed"
    return {"id": new_id(_ID_PREFIXES[kind]), "type": kind, **fields, "status": status}


def _parts(name: str, content: _Content, role: str) -> list[Json]:
    parts = [_InputText(content)] if isinstance(content, str) else content
    return [_part(f"{name}[{place}]", part, role) for place, part in enumerate(parts)]


def _part(name: str, part: _Typed, role: str) -> Json:
    match part:
        case _InputText(text) | _Refusal(text) if role == "assistant":
            return {"type": "output_text", "text": text, "annotations": []}
        case _InputText(text) | _Refusal(text):
            return {"type": "input_text", "text": text}
        case _InputImage(url) if role in ("user", "tool"):
            return {"type": "input_image", "image_url": url, "detail": "auto"}
    raise RequestError(name, "must be text: only a user or a tool may show an image")
