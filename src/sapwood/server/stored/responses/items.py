"""A conversation's items: as a client may write them, as they are stored, and as chat messages."""

from itertools import groupby, takewhile

from sapwood.engine.inputs.fields import shown
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.storage.folder import new_id
from sapwood.text.messages import kept_apart

MAX_ITEMS = 10_000
_GAP = "\n\n"  # between items that a template takes as one
_ROLES = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}


def items_of(given: object) -> list[Json]:
    """Checks `input`, and spells out each item in full."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, list) or len(given) > MAX_ITEMS:
        raise RequestError("input", f"must be a string, or a list of at most {MAX_ITEMS} items")
    return [_item(f"input[{place}]", item) for place, item in enumerate(given)]


def messages_of(instructions: str | None, items: list[Json]) -> list[Json]:
    answered = {item["call_id"] for item in items if item["type"] == "function_call_output"}
    items = [_as_text(x) if _is_cut_call(x) and x["call_id"] not in answered else x for x in items]
    opening = list(takewhile(lambda item: _role(item) == "system", items))
    # Many templates allow only one system message.
    system = _GAP.join(filter(None, [instructions, _text(opening)]))
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for role, run in groupby(items[len(opening) :], _role):
        if role == "assistant":
            messages.append(_assistant_turn(list(run)))
        elif role == "tool":
            messages += (
                {"role": role, "tool_call_id": x["call_id"], "content": _chat_content(x["output"])}
                for x in run
            )
        elif role == "system":
            messages += ({"role": role, "content": _text([x])} for x in run)
        else:
            messages += ({"role": role, "content": _chat_content(x["content"])} for x in run)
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


def _assistant_turn(items: list[Json]) -> Json:
    """One turn is several items: its reasoning, its text and its calls."""
    thoughts, messages, calls = (
        [item for item in items if item["type"] == kind]
        for kind in ("reasoning", "message", "function_call")
    )
    return {
        "role": "assistant",
        "reasoning_content": _text(thoughts) or None,
        "content": _text(messages),
        "tool_calls": [
            {"id": call["call_id"], "function": {key: call[key] for key in ("name", "arguments")}}
            for call in calls
        ],
    }


def _text(items: list[Json]) -> str:
    groups = (parts for item in items for parts in (item.get("summary", ()), item["content"]))
    return _GAP.join(filter(None, (kept_apart(part["text"] for part in each) for each in groups)))


def _chat_content(content: str | list[Json]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    if len(content) == 1 and "text" in content[0]:
        return str(content[0]["text"])
    return [
        {"type": "text", "text": part["text"]}
        if "text" in part
        else {"type": "image_url", "image_url": {"url": part["image_url"]}}
        for part in content
    ]


def _item(name: str, given: object) -> Json:
    if not isinstance(given, dict):
        raise RequestError(name, f"must be an object, not {shown(given)}")
    kind = given.get("type") or "message"
    item: Json
    match kind, given:
        case "message", {"role": str(role), "content": content} if role in _ROLES:
            prefix, item = (
                "msg_",
                {"role": role, "content": _parts(f"{name}.content", content, role)},
            )
        case "message", _:
            raise RequestError(name, f"needs content, and a role among {', '.join(_ROLES)}")
        case "function_call", {"call_id": str(), "name": str(), "arguments": str()}:
            prefix, item = "fc_", {key: given[key] for key in ("call_id", "name", "arguments")}
        case "function_call", _:
            raise RequestError(name, "needs call_id, name and arguments, each a string")
        case "function_call_output", {"call_id": str(call_id), "output": output}:
            if not isinstance(output, str):
                output = _parts(f"{name}.output", output, "tool")
            prefix, item = "fco_", {"call_id": call_id, "output": output}
        case "function_call_output", _:
            raise RequestError(name, "needs call_id and output")
        case "reasoning", _:
            summary = _texts(f"{name}.summary", given.get("summary"), "summary_text")
            content = _texts(f"{name}.content", given.get("content"), "reasoning_text")
            prefix, item = "rs_", {"summary": summary, "content": content}
        case _:
            kinds = "message, function_call, function_call_output or reasoning"
            raise RequestError(f"{name}.type", f"must be {kinds}, not {shown(kind)}")
    status = "incomplete" if given.get("status") == "incomplete" else "completed"
    return {"id": new_id(prefix), "type": kind, "status": status, **item}


def _parts(name: str, content: object, role: str) -> list[Json]:
    if isinstance(content, str):
        content = [{"type": "input_text", "text": content}]
    if not isinstance(content, list) or len(content) > MAX_ITEMS:
        raise RequestError(name, f"must be a string, or a list of at most {MAX_ITEMS} parts")
    return [_part(f"{name}[{place}]", part, role) for place, part in enumerate(content)]


def _part(name: str, part: object, role: str) -> Json:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)} | {
            "type": "refusal",
            "refusal": str(text),
        }:
            if role == "assistant":
                return {"type": "output_text", "text": text, "annotations": []}
            return {"type": "input_text", "text": text}
        case {"type": "input_image", "image_url": str(url)} if role in ("user", "tool"):
            return {"type": "input_image", "image_url": url, "detail": "auto"}
    raise RequestError(name, "must be text, or (from a user or a tool) an input_image by image_url")


def _texts(name: str, parts: object, kind: str) -> list[Json]:
    parts = [] if parts is None else parts
    if not isinstance(parts, list) or not all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts
    ):
        raise RequestError(name, f"must be a list of {kind} parts")
    return [{"type": kind, "text": part["text"]} for part in parts]
