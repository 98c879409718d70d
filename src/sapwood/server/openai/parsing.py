"""The chat route's parsers, for text that the client already has."""

from typing import Annotated, Any, TypedDict

from msgspec import Meta, Struct

from sapwood.protocol.schema import doc, shaped
from sapwood.server.http.call import HttpCall
from sapwood.server.http.routing import Routes
from sapwood.text.parts import Message
from sapwood.text.reasoning import REASONING_FORMATS, split_reasoning
from sapwood.text.tools.declared import ChatTools, Tools
from sapwood.text.tools.formats import TOOL_FORMATS, tool_format
from sapwood.text.tools.reader import CallReader

routes = Routes()

_Output = Annotated[str, Meta(max_length=1 << 20)]
_DEFAULT = "By default, the served model's."


class CallsBody(Struct):
    text: _Output
    tools: Annotated[Any, shaped(ChatTools)] = None
    tool_call_parser: Annotated[str | None, doc(f"{', '.join(TOOL_FORMATS)}. {_DEFAULT}")] = None


class FoundCall(Struct):
    tool_index: int
    name: str
    parameters: str


class FoundCalls(TypedDict):
    normal_text: str
    calls: list[FoundCall]


class ReasoningBody(Struct):
    text: _Output
    reasoning_parser: Annotated[str | None, doc(f"{', '.join(REASONING_FORMATS)}. {_DEFAULT}")] = (
        None
    )


class FoundReasoning(Struct):
    reasoning_text: str
    text: str


@routes.add(
    "POST",
    "/parse_function_call",
    example={
        "text": '<tool_call>{"name": "plant", "arguments": {}}</tool_call>',
        "tools": [{"type": "function", "function": {"name": "plant"}}],
        "tool_call_parser": "hermes",
    },
)
async def parse_function_call(call: HttpCall, body: CallsBody) -> FoundCalls:
    """Finds the tool calls in a model's output."""
    tools = await call.read(Tools.of, body.tools)
    name, template = body.tool_call_parser, (await call.model()).chat_template
    layout = template.tool_format if template and name is None else tool_format(name)
    reader = CallReader(layout, tools.schemas)
    message = await call.run(lambda: Message.of(reader.add(body.text, is_last=True)))
    places = {name: place for place, name in enumerate(tools.schemas)}
    calls = [FoundCall(places[each.name], each.name, each.arguments) for each in message.calls]
    return {"normal_text": message.text, "calls": calls}


@routes.add(
    "POST",
    "/separate_reasoning",
    example={"text": "<think>Hm.</think>Oak.", "reasoning_parser": "qwen3"},
)
async def separate_reasoning(call: HttpCall, body: ReasoningBody) -> FoundReasoning:
    """Splits a model's output into its reasoning and its answer."""
    name, template = body.reasoning_parser, (await call.model()).chat_template
    name = template.reasoning_parser if template and name is None else name
    return FoundReasoning(*await call.run(split_reasoning, body.text, name))
