"""A conversation's items: as a client may write them, as they are stored, and as turns."""

from itertools import groupby, takewhile
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.protocol.schema import convert, doc, shaped
from sapwood.storage.folder import new_id
from sapwood.text.messages import MediaPart, Turn, call_of, content_of, kept_apart

_MAX_ITEMS = 10_000
_MANY = Meta(max_length=_MAX_ITEMS)
_GAP = "\n\n"  # between items that a template takes as one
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


class _OutputItem(_BaseItem, tag="function_call_output"):
    call_id: str
    output: _Content


class _Thought(Struct):
    text: str


class _ReasoningItem(_BaseItem, tag="reasoning"):
    summary: list[_Thought] | None = None
    content: list[_Thought] | None = None


_ItemType = Literal["message", "function_call", "function_call_output", "reasoning"]
_Item = _MessageItem | _CallItem | _OutputItem | _ReasoningItem
InputItems = Annotated[list[_Item], _MANY]
StoredItem = Annotated[Any, shaped(_Item), doc("It also has an id.")]


def items_of(given: object) -> list[Json]:
    """Checks `input`, and spells out each item in full."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    for place, item in enumerate(given[:_MAX_ITEMS] if isinstance(given, list) else ()):
        if isinstance(item, dict):
            item["type"] = convert(item.get("type") or "message", _ItemType, f"input[{place}].type")
    items = convert(given, str | InputItems, "input")
    return [_stored(f"input[{place}]", item) for place, item in enumerate(items)]


def turns_of(instructions: str | None, items: list[Json]) -> list[Turn]:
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
            prefix, fields = "msg_", {"role": role, "content": parts}
        case _CallItem(call_id, tool, arguments):
            prefix, fields = "fc_", {"call_id": call_id, "name": tool, "arguments": arguments}
        case _OutputItem(call_id, output):
            result = output if isinstance(output, str) else _parts(f"{name}.output", output, "tool")
            prefix, fields = "fco_", {"call_id": call_id, "output": result}
        case _ReasoningItem(summary, thoughts):
            summed = [{"type": "summary_text", "text": x.text} for x in summary or ()]
            parts = [{"type": "reasoning_text", "text": x.text} for x in thoughts or ()]
            prefix, fields = "rs_", {"summary": summed, "content": parts}
    status = "incomplete" if item.status == "incomplete" else "completed"
    return {"id": new_id(prefix), "type": item.__struct_config__.tag, "status": status, **fields}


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
