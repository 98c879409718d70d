"""Turns the body of /v1/messages into that of a chat request."""

import json

from sapwood.engine.inputs import fields
from sapwood.protocol.errors import RequestError
from sapwood.server.http.body import Body
from sapwood.text.messages import kept_apart

MAX_MESSAGES = MAX_BLOCKS = 10_000

# Any other field goes to chat as it is, so its extras work here too.
_OWN_FIELDS = {
    *("messages", "system", "stop_sequences", "tools", "tool_choice", "thinking"),
    *("output_config", "output_format"),
    # These change nothing that is generated. Every prefix is cached unasked.
    *("metadata", "cache_control", "inference_geo", "speed", "context_management"),
}
_LACKING = ("container", "mcp_servers", "logprobs", "top_logprobs", "max_completion_tokens")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def chat_body(body: Body) -> Body:
    fields.refuse_if_set(body, _LACKING)
    if body.get("n") not in (None, 1):
        raise RequestError("n", "a message is one sample: leave it out")
    config = body.get("output_config") or {}
    if not isinstance(config, dict):
        raise RequestError("output_config", f"must be an object, not {fields.shown(config)}")
    messages = _system(body.get("system")) + _messages(body.get("messages"))
    return {
        # A last turn of the assistant's is the start of its answer.
        "continue_final_message": messages[-1]["role"] == "assistant",
        **_stop(body.get("stop_sequences")),
        **_tools(body.get("tools")),
        **_tool_choice(body.get("tool_choice")),
        **_format(config.get("format") or body.get("output_format")),
        **_thinking(body.get("thinking"), config.get("effort")),
        **{name: value for name, value in body.items() if name not in _OWN_FIELDS},
        "messages": messages,
        "n": 1,  # whatever the server prefers
    }


def client_names(body: Body) -> dict[str, str]:
    """Chat field -> the name under which the client sent it."""
    return {
        "messages": "messages",  # without chat's index, which counts the system prompt too
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "reasoning_effort": "thinking" if body.get("thinking") else "output_config.effort",
    }


def _system(system: object) -> list[Body]:
    if not system:
        return []
    texts = []
    for name, block in _blocks("system", system):
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise RequestError(name, "must be a text block")
    return [{"role": "system", "content": "\n\n".join(texts)}]


def _messages(given: object) -> list[Body]:
    if not isinstance(given, list) or not 0 < len(given) <= MAX_MESSAGES:
        raise RequestError("messages", f"must be a list of 1 to {MAX_MESSAGES} messages")
    # Messages of one role in a row are one turn.
    turns: list[tuple[str, list[tuple[str, object]]]] = []
    for place, message in enumerate(given):
        match message:
            case {"role": "user" | "assistant" | "system" as role, "content": content}:
                if not turns or turns[-1][0] != role:
                    turns.append((role, []))
                blocks = _blocks(f"messages[{place}].content", content)
                if turns[-1][1] and blocks and _is_text(turns[-1][1][-1]) and _is_text(blocks[0]):
                    turns[-1][1].append(("messages", {"type": "text", "text": "\n\n"}))
                turns[-1][1].extend(blocks)
            case _:
                problem = "must have content, and the role user, assistant or system"
                raise RequestError(f"messages[{place}]", problem)
    messages = []
    for role, blocks in turns:
        messages += [_assistant_turn(blocks)] if role == "assistant" else _turn(role, blocks)
    return messages


def _blocks(name: str, content: object) -> list[tuple[str, object]]:
    """Each with the name that an error gives it."""
    if isinstance(content, str):
        return [(name, {"type": "text", "text": content})]
    if not isinstance(content, list) or len(content) > MAX_BLOCKS:
        raise RequestError(name, f"must be a string, or a list of at most {MAX_BLOCKS} blocks")
    return [(f"{name}[{place}]", block) for place, block in enumerate(content)]


def _is_text(named: tuple[str, object]) -> bool:
    return isinstance(named[1], dict) and named[1].get("type") == "text"


def _assistant_turn(blocks: list[tuple[str, object]]) -> Body:
    texts, thoughts, calls = [], [], []
    for name, block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "redacted_thinking"}:
                pass  # only its maker could read it
            case {"type": "tool_use", "id": str(call_id), "name": str(tool), "input": dict(values)}:
                function = {"name": tool, "arguments": json.dumps(values, ensure_ascii=False)}
                calls.append({"id": call_id, "type": "function", "function": function})
            case _:
                raise RequestError(name, "must be a whole text, thinking or tool_use block")
    extras = {"reasoning_content": kept_apart(thoughts), "tool_calls": calls}
    present = {key: value for key, value in extras.items() if value}
    return {"role": "assistant", "content": kept_apart(texts), **present}


def _turn(role: str, blocks: list[tuple[str, object]]) -> list[Body]:
    """Chat has a message for each tool's result, and they come first."""
    messages, parts = [], []
    for name, block in blocks:
        match block:
            case {"type": "tool_result", "tool_use_id": str(call_id), **rest}:
                inner = _blocks(f"{name}.content", rest.get("content") or "")
                result = [_part(*each) for each in inner]
                if rest.get("is_error"):  # no template has a place for the flag
                    result.insert(0, {"type": "text", "text": "Error: "})
                messages.append(
                    {"role": "tool", "tool_call_id": call_id, "content": _plain(result)}
                )
            case _:
                parts.append(_part(name, block))
    if parts or not messages:
        messages.append({"role": role, "content": _plain(parts)})
    return messages


def _part(name: str, block: object) -> Body:
    match block:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "document", "source": {"type": "text", "data": str(text)}, **rest}:
            heads = [
                str(rest[key]) for key in ("title", "context") if isinstance(rest.get(key), str)
            ]
            return {"type": "text", "text": "\n\n".join([*heads, text, ""])}
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
    kinds = "text, image (base64 or url), document (plain text) or tool_result"
    raise RequestError(name, f"must be a whole block of {kinds}")


def _plain(parts: list[Body]) -> str | list[Body]:
    return parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts or ""


def _stop(sequences: object) -> Body:
    return {} if sequences is None else {"stop": sequences}


def _tools(tools: object) -> Body:
    if not isinstance(tools, list | None):
        raise RequestError("tools", f"must be a list, not {fields.shown(tools)}")
    functions = []
    for place, tool in enumerate(tools or []):
        match tool:
            case {"name": str(name), "input_schema": dict(schema), **rest}:
                function = {
                    "name": name,
                    "description": rest.get("description"),
                    "parameters": schema,
                    "strict": rest.get("strict"),
                }
                given = {key: value for key, value in function.items() if value is not None}
                functions.append({"type": "function", "function": given})
            case _:
                problem = "needs a name and an input_schema: no tool is built in"
                raise RequestError(f"tools[{place}]", problem)
    return {"tools": functions} if functions else {}


def _tool_choice(choice: object) -> Body:
    chosen: object
    match choice:
        case None:
            return {}
        case {"type": "auto" | "any" | "none" as kind, **rest}:
            chosen = _TOOL_CHOICES[kind]
        case {"type": "tool", "name": str(name), **rest}:
            chosen = {"type": "function", "function": {"name": name}}
        case _:
            raise RequestError(
                "tool_choice", "must be of type auto, any, none, or tool with a name"
            )
    name = "disable_parallel_tool_use"
    is_single = fields.flag(f"tool_choice.{name}", rest.get(name))
    return {"tool_choice": chosen, "parallel_tool_calls": not is_single}


def _format(given: object) -> Body:
    match given:
        case None:
            return {}
        case {"type": "json_schema", "schema": dict(schema)}:
            named = {"name": "output", "schema": schema}
            return {"response_format": {"type": "json_schema", "json_schema": named}}
    raise RequestError("output_config.format", "must be of type json_schema, with a schema")


def _thinking(thinking: object, effort: object) -> Body:
    """With no word on it, the model does as its template says."""
    match thinking:
        case None:
            return {"reasoning_effort": effort}
        case {"type": "disabled"}:
            return {"reasoning_effort": "none"}
        case {"type": "enabled" | "adaptive"}:
            return {"reasoning_effort": effort or "medium"}
    raise RequestError("thinking", "must be of type enabled, adaptive or disabled")
