"""Turns the body of /v1/responses into a chat request."""

from sapwood.engine.core import Core
from sapwood.engine.inputs import fields
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.server.http.body import Body
from sapwood.server.openai.chat import prepare_chat
from sapwood.server.openai.fields import model_name
from sapwood.server.stored.access import metadata_of
from sapwood.server.stored.responses.items import items_of, messages_of
from sapwood.server.stored.responses.output import Output
from sapwood.storage.folder import new_id, now

_LOGPROBS = "message.output_text.logprobs"
# Any other field goes to chat as it is, so its extras work here too.
_OWN_FIELDS = {
    *("input", "instructions", "max_output_tokens", "previous_response_id", "store", "background"),
    *("tools", "tool_choice", "text", "reasoning", "include", "metadata", "truncation"),
    # These change nothing that is generated.
    *("stream_options", "max_tool_calls", "prompt_cache_retention", "prompt_cache_options"),
}
_INSTEAD = {
    "conversation": "use previous_response_id",
    "prompt": "use instructions and input",
    "messages": "use input",
    "max_tokens": "use max_output_tokens",
    "max_completion_tokens": "use max_output_tokens",
    "response_format": "use text.format",
    "logprobs": "use top_logprobs",
    "context_management": "leave it out",
    "moderation": "leave it out",
}
_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "verbosity": "text.verbosity",
}


def prepare_response(core: Core, body: Body, tenant: str, history: list[Json]) -> Output:
    """`history` holds the items of the previous response: its input, then its output."""
    _refuse_what_is_lacking(body)
    if body.get("input") is None and not history:
        raise RequestError("input", "is required: give a string, or a list of items")
    items = history + items_of([] if body.get("input") is None else body["input"])
    response = _new_response(body, can_store=not core.settings.disable_storage)
    text, tools = response["text"], response["tools"]
    functions, tool_choice = _chat_tools(tools, response["tool_choice"])
    verbosity = text.get("verbosity") or body.get("verbosity")
    wants_logprobs = _LOGPROBS in fields.strings("include", body.get("include"), 64, 256)

    chat_body = {
        "rid": response["id"],
        **{name: value for name, value in body.items() if name not in _OWN_FIELDS},
        "messages": messages_of(response["instructions"], items),
        "n": 1,  # whatever the server prefers
        "max_tokens": body.get("max_output_tokens"),
        "response_format": _chat_format(text["format"]),
        "verbosity": None if verbosity == "medium" else verbosity,
        "reasoning_effort": response["reasoning"]["effort"],
        "logprobs": wants_logprobs or bool(body.get("top_logprobs")),
        "tools": functions or None,
        "tool_choice": tool_choice,
    }
    chat = prepare_chat(core, chat_body, tenant, names=_NAMES)
    response["model"] = model_name(core, body)
    return Output(chat, response, items, core.settings.enable_cache_report)


def prepare_unstored(core: Core, body: Body, tenant: str) -> Output:
    """For a line of a batch, whose result is kept in the batch's output alone."""
    for name in ("store", "background", "previous_response_id"):
        if body.get(name):
            raise RequestError(name, "is not supported in a batch: leave it out")
    return prepare_response(core, body | {"store": False}, tenant, [])


def _refuse_what_is_lacking(body: Body) -> None:
    for name, advice in _INSTEAD.items():
        if body.get(name) is not None:
            raise RequestError(name, f"is not supported on this route: {advice}")
    if body.get("n") not in (None, 1):
        raise RequestError("n", "a response is one sample: leave it out")
    if body.get("truncation") not in (None, "auto", "disabled"):
        raise RequestError("truncation", "must be auto or disabled")


def _new_response(body: Body, can_store: bool) -> Json:
    """What it repeats unchecked, chat checks."""
    background = fields.flag("background", body.get("background"))
    store = fields.flag("store", body.get("store"), default=True) and can_store
    if background and not can_store:
        raise RequestError("background", "needs the store, which --disable-storage has turned off")
    if background and not store:
        raise RequestError("background", "needs store to be true, or nothing could be fetched")
    if not isinstance(body.get("instructions"), str | None):
        raise RequestError("instructions", "must be a string")
    text, reasoning = _object("text", body), _object("reasoning", body)
    effort = reasoning.get("effort", body.get("reasoning_effort"))
    repeated = ("instructions", "max_output_tokens", "previous_response_id", "temperature", "top_p")
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": now(),
        "completed_at": None,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        **{name: body.get(name) for name in (*repeated, "top_logprobs")},
        "background": background,
        "store": store,
        "metadata": metadata_of(body.get("metadata")) or {},
        "parallel_tool_calls": fields.flag(
            "parallel_tool_calls", body.get("parallel_tool_calls"), default=True
        ),
        "reasoning": {"effort": effort, "summary": None},
        "text": text | {"format": text.get("format") or {"type": "text"}},
        "tool_choice": body.get("tool_choice") or "auto",
        "tools": [] if body.get("tools") is None else body["tools"],
        "truncation": "disabled",
    }


def _object(name: str, body: Body) -> Json:
    value = body.get(name)
    if not isinstance(value, dict | None):
        raise RequestError(name, f"must be an object, not {fields.shown(value)}")
    return value or {}


def _chat_format(given: object) -> Json:
    match given:
        case {"type": "text" | "json_object" | "regex" | "grammar"} if isinstance(given, dict):
            return given  # chat knows every spelling of these
        case {"type": "json_schema", "schema": dict(schema), **rest}:
            return {"type": "json_schema", "json_schema": {**rest, "schema": schema}}
    raise RequestError(
        "text.format", "must be of type text, json_object, or json_schema with schema"
    )


def _chat_tools(tools: object, choice: object) -> tuple[list[Json], object]:
    if not isinstance(tools, list):
        raise RequestError("tools", f"must be a list, not {fields.shown(tools)}")
    functions: list[Json] = []
    for place, tool in enumerate(tools):
        match tool:
            case {"type": "function", "name": str()}:
                keys = ("name", "description", "parameters", "strict")
                function = {key: tool[key] for key in keys if tool.get(key) is not None}
                functions.append({"type": "function", "function": function})
            case _:
                problem = 'must be {"type": "function", "name": ...}: no tool is built in'
                raise RequestError(f"tools[{place}]", problem)
    match choice:
        case "auto" | "none" | "required":
            return functions, choice
        case {"type": "function", "name": str(name)}:
            return functions, {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(allowed)}:
            names = {str(each.get("name")) for each in allowed if isinstance(each, dict)}
            return [each for each in functions if each["function"]["name"] in names], mode
    raise RequestError("tool_choice", "must be auto, none, required, a function or allowed_tools")
