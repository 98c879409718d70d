"""Walks the SDKs' typed parameters. Whatever a new release adds fails here, until it is decided."""

from collections import abc
from types import UnionType
from typing import Literal, Required, Union, get_args, get_origin

import pytest
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses
from typing_extensions import get_type_hints, is_typeddict

from sapwood.protocol.errors import RequestError
from sapwood.protocol.schema import json_schema
from sapwood.server.anthropic.request import MessagesBody
from sapwood.server.openai.chat import ChatBody
from sapwood.server.openai.completions import CompletionBody
from sapwood.server.stored.responses.request import ResponsesBody

CHAT = chat.CompletionCreateParamsStreaming
RESPONSES = responses.ResponseCreateParamsStreaming
MESSAGES = messages.MessageCreateParamsStreaming
BETA = beta_messages.MessageCreateParamsStreaming
ASK = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
BODIES = {
    completions.CompletionCreateParamsStreaming: (CompletionBody, {"prompt": "Hi"}),
    CHAT: (ChatBody, ASK),
    RESPONSES: (ResponsesBody, {"input": "Hi"}),
    MESSAGES: (MessagesBody, ASK),
    BETA: (MessagesBody, ASK),
}


def members(kind):
    """The alternatives of a union, or of a list's items."""
    if get_origin(kind) in (Union, UnionType, abc.Iterable, list):
        return [leaf for each in get_args(kind) for leaf in members(each)]
    return [kind]


def objects_at(kind, *path):
    kinds = [kind]
    for name in path:
        hints = [get_type_hints(each) for each in kinds]
        kinds = [x for each in hints if name in each for x in members(each[name])]
        kinds = list(dict.fromkeys(filter(is_typeddict, kinds)))
    assert kinds
    return kinds


def sample(kind):
    """A value with only the fields that it needs, and its type."""
    origin, inner = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        marked = get_type_hints(kind, include_extras=True)
        needed = {"type", *(name for name, x in marked.items() if get_origin(x) is Required)}
        return {name: sample(x) for name, x in get_type_hints(kind).items() if name in needed}
    if origin is Literal:
        return inner[0]
    if origin in (Union, UnionType):
        return sample(inner[0])
    if origin not in (None, dict):
        return [sample(inner[0])]
    return {str: "a", int: 2, float: 0.5, bool: True}.get(kind, {})


def read(params, **fields):
    kind, least = BODIES[params]
    body = kind.read(least | fields)
    return body.conversation([])[0] if kind is ResponsesBody else body.conversation()


def refusal(params, **fields):
    try:
        read(params, **fields).tool_use.forced_names()
    except RequestError as error:
        return error
    return None


@pytest.mark.parametrize("params", BODIES, ids=lambda params: params.__module__)
def test_each_field_is_read_or_inert_or_refused(params):
    kind, least = BODIES[params]
    taken = {*json_schema(kind)["properties"], *kind.inert}
    for name, hint in get_type_hints(params).items():
        if name not in taken:
            value = {"function_call": {"name": "a"}, "modalities": ["audio"]}.get(name)
            with pytest.raises(RequestError, match=f"^{name}: is not supported"):
                kind.read(least | {name: value or sample(hint) or {"a": 1}})
        elif name in kind.inert:
            assert kind.read(least | {name: sample(hint)}) == kind.read(least)


# In objects within a request: the fields that are read, and then those that only hint.
INNER = [
    (CHAT, "stream_options", "include_usage", "include_obfuscation"),
    (CHAT, "tools.function", "name description parameters strict", ""),
    (CHAT, "tools.custom", "name description format", ""),
    (RESPONSES, "text", "format", "verbosity"),
    (RESPONSES, "reasoning", "effort", "summary generate_summary context mode experimental"),
    (
        RESPONSES,
        "tools.tools",
        "type name description parameters strict format defer_loading",
        "async allowed_callers output_schema",
    ),
    (MESSAGES, "thinking", "type budget_tokens", "display"),
    (MESSAGES, "tool_choice", "type name disable_parallel_tool_use", ""),
    (BETA, "output_config", "effort format", "task_budget"),
]


@pytest.mark.parametrize(("params", "path", "obeyed", "hints"), INNER, ids=[x[1] for x in INNER])
def test_each_inner_field_is_known(params, path, obeyed, hints):
    fields = {x for each in objects_at(params, *path.split(".")) for x in get_type_hints(each)}
    assert fields <= {*obeyed.split(), *hints.split()}


@pytest.mark.parametrize(
    ("params", "shown"),
    [
        (CHAT, {"function", "custom"}),
        (RESPONSES, {"function", "custom", "namespace"}),
        (MESSAGES, {"custom"}),
        (BETA, {"custom"}),
    ],
)
def test_any_tool_may_be_offered_and_a_hosted_one_is_left_out(params, shown):
    tools = list(map(sample, objects_at(params, "tools")))
    assert {x["type"] for x in tools if read(params, tools=[x]).tool_use.tools.declared} == shown


def test_a_hosted_tool_cannot_be_forced():
    tools = [{"type": "function", "name": "a"}, {"type": "web_search"}]
    for choice in map(sample, objects_at(RESPONSES, "tool_choice")):
        error = refusal(RESPONSES, tools=tools, tool_choice=choice)
        is_hosted = choice["type"] not in ("function", "custom", "allowed_tools")
        assert "hosted" in error.problem if is_hosted else error is None
    assert refusal(RESPONSES, tools=tools[1:], tool_choice="required").field == "tool_choice"
    search = {"type": "web_search_20250305", "name": "web_search"}
    error = refusal(MESSAGES, tools=[search], tool_choice={"type": "tool", "name": "web_search"})
    assert "hosted" in error.problem


def test_every_item_is_taken_but_these():
    items = map(sample, objects_at(RESPONSES, "input"))
    refused = {x["type"] for x in items if refusal(RESPONSES, input=[*ASK["messages"], x])}
    stored = {"item_reference"}  # which the route looks up before this
    of_openai = {"compaction", "compaction_trigger", "configuration_update", "reasoning_deadline"}
    assert refused == stored | of_openai


@pytest.mark.parametrize(
    ("params", "refused"),
    [
        (MESSAGES, set()),
        (BETA, {"compaction", "tool_addition", "tool_removal", "mcp_tool_listing", "fallback"}),
    ],
)
def test_every_block_is_taken_but_these(params, refused):
    def is_taken(block):
        said = ([{"role": role, "content": [block]}] for role in ("user", "assistant"))
        return any(refusal(params, messages=each) is None for each in said)

    blocks = map(sample, objects_at(params, "messages", "content"))
    files = {"document", "container_upload"}  # the first kind of document is a PDF
    assert {x["type"] for x in blocks if not is_taken(x)} == refused | files


def test_whatever_a_tool_gives_is_taken():
    (result,) = (
        x
        for x in objects_at(MESSAGES, "messages", "content")
        if x.__name__ == "ToolResultBlockParam"
    )
    for block in map(sample, objects_at(result, "content")):
        said = [{"role": "user", "content": [sample(result) | {"content": [block]}]}]
        assert read(MESSAGES, messages=said).turns[0]["content"] != [""]


def test_every_way_to_think_is_taken():
    for thinking in map(sample, objects_at(BETA, "thinking")):
        assert (read(BETA, thinking=thinking).effort == "none") == (thinking["type"] == "disabled")
