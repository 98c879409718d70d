"""The chat route's parsers, for text that the client already has."""

import asyncio

from fastapi import APIRouter, Request, Response

from sapwood.engine.core import Core
from sapwood.engine.inputs import fields
from sapwood.server.common.unknown import warn_of_unknown
from sapwood.server.http.body import Body, read_body
from sapwood.server.http.description import described, noted
from sapwood.server.http.responses import json_response
from sapwood.server.openai import shapes
from sapwood.text.parts import Message
from sapwood.text.reasoning import REASONING_FORMATS, split_reasoning
from sapwood.text.tools.declared import Tools
from sapwood.text.tools.formats import TOOL_FORMATS, tool_format
from sapwood.text.tools.reader import CallReader

MAX_CHARACTERS = 1 << 20
_DEFAULT = "By default, the served model's."


def routes(core: Core) -> APIRouter:
    router = APIRouter()

    @router.post("/parse_function_call")
    @described(
        "Finds the tool calls in a model's output.",
        body={
            "text!": str,
            "tools!": [shapes.TOOL],
            "tool_call_parser": noted(tuple(TOOL_FORMATS), _DEFAULT),
        },
        example={
            "text": '<tool_call>{"name": "plant", "arguments": {}}</tool_call>',
            "tools": [{"type": "function", "function": {"name": "plant"}}],
            "tool_call_parser": "hermes",
        },
        reply={
            "normal_text!": str,
            "calls!": [{"tool_index!": int, "name!": str, "parameters!": str}],
        },
    )
    async def parse_function_call(request: Request) -> Response:
        return json_response(await asyncio.to_thread(_calls, core, await read_body(request)))

    @router.post("/separate_reasoning")
    @described(
        "Splits a model's output into its reasoning and its answer.",
        body={"text!": str, "reasoning_parser": noted(tuple(REASONING_FORMATS), _DEFAULT)},
        example={"text": "<think>Hm.</think>Oak.", "reasoning_parser": "qwen3"},
        reply={"reasoning_text!": str, "text!": str},
    )
    async def separate_reasoning(request: Request) -> Response:
        return json_response(await asyncio.to_thread(_reasoning, core, await read_body(request)))

    return router


def _calls(core: Core, body: Body) -> Body:
    warn_of_unknown(body, {"text", "tools", "tool_call_parser"})
    text, tools = _text(body), Tools.of(body.get("tools"))
    name, template = body.get("tool_call_parser"), core.chat_template
    layout = template.tool_format if template and name is None else tool_format(name)
    message = Message.of(CallReader(layout, tools.schemas).add(text, is_last=True))
    places = {name: place for place, name in enumerate(tools.schemas)}
    calls = [
        {"tool_index": places[call.name], "name": call.name, "parameters": call.arguments}
        for call in message.calls
    ]
    return {"normal_text": message.text, "calls": calls}


def _reasoning(core: Core, body: Body) -> Body:
    warn_of_unknown(body, {"text", "reasoning_parser"})
    name, template = body.get("reasoning_parser"), core.chat_template
    name = template.reasoning_parser if template and name is None else name
    reasoning, answer = split_reasoning(_text(body), name)
    return {"reasoning_text": reasoning, "text": answer}


def _text(body: Body) -> str:
    return fields.string("text", body.get("text"), MAX_CHARACTERS)
