"""/v1/chat/completions."""

import secrets
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace
from starlette.responses import Response

from sapwood.engine.core import Core
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.errors import RequestError, shown
from sapwood.protocol.json import Json
from sapwood.protocol.schema import Count, convert, doc, shaped
from sapwood.server.common.conversation import Conversation, TurnBody, prepare_answer
from sapwood.server.common.demands import ToolUse
from sapwood.server.common.generating import NOT_HERE
from sapwood.server.common.offers import (
    InputGrammar,
    Offer,
    client_tools,
    custom_offer,
    hosted_choice,
    tool_use_of,
)
from sapwood.server.common.running import respond
from sapwood.server.common.spellings import limit_of
from sapwood.server.http.call import HttpCall
from sapwood.server.http.routing import Routes
from sapwood.server.openai.replies import BaseChoice, CompletionReply, OpenAIReplies
from sapwood.text.messages import MAX_TURNS, ChatMessages, checked_turns
from sapwood.text.parts import Arguments, CallStart, Content, Message, Part, Reasoning
from sapwood.text.tools.declared import ChatTool, ChatTools, ToolName
from sapwood.text.tools.free_form import CustomCalls, arguments_with

routes = Routes()

_Logprobs = Annotated[
    dict[str, list[Json]] | None,
    doc("In `content`, each token, logprob, bytes, top_logprobs and, under a constraint, forced."),
]
_Calls = Annotated[list[Json], doc("Each id, type and function, which has name and arguments.")]


class _Named(Struct):
    name: str


class _NamedChoice(Struct):
    function: _Named
    type: Literal["function"] = "function"


class _InputFormat(Struct):
    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None


class _CustomSpec(Struct):
    name: ToolName
    description: str | None = None
    format: _InputFormat | None = None


class _CustomChatTool(Struct):
    type: Literal["custom"]
    custom: _CustomSpec


class ChatBody(TurnBody, kw_only=True):
    inert = (*TurnBody.inert, "store")  # no route would fetch a stored completion
    lacking = {"moderation": NOT_HERE}  # noqa: RUF012

    messages: Annotated[Any, shaped(ChatMessages)]
    tools: Annotated[Any, shaped(ChatTools, list[_CustomChatTool])] = None
    tool_choice: Annotated[Any, shaped(Literal["auto", "none", "required"], _NamedChoice, Json)] = (
        None
    )
    max_completion_tokens: Annotated[Count, doc("Outranks max_tokens.")] | None = None
    logprobs: bool = False
    top_logprobs: Count = 0

    @classmethod
    def read(cls, given: Json) -> Self:
        """Clients that serve old and new servers alike send both names of the limit."""
        if (limit := given.get("max_completion_tokens")) is not None:
            given = given | {"max_tokens": None, "max_completion_tokens": limit_of(limit)}
        return super().read(given)

    def conversation(self) -> Conversation:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        limit, offers = self.max_completion_tokens, [*self._offers()]
        return Conversation(
            options=self if limit is None else replace(self, max_new_tokens=limit),
            turns=checked_turns(_with_function_calls(self.messages)),
            tool_use=self._tool_use(offers),
            offers=offers,
            constraint=self.asked_constraint,
            effort=self.reasoning_effort,
            default_rid=f"chatcmpl-{secrets.token_hex(16)}",
            continues=bool(self.continue_final_message),
            num_top_logprobs=self.top_logprobs if self.logprobs else None,
            names={} if limit is None else {"max_new_tokens": "max_completion_tokens"},
        )

    def _offers(self) -> Iterator[Offer]:
        for name, tool in client_tools(self.tools, (None, "function", "custom"), "tools"):
            if tool.get("type") == "custom":
                spec = convert(tool, _CustomChatTool, name).custom
                grammar = spec.format.grammar if spec.format else None
                yield custom_offer(spec.name, spec.description, grammar)
            else:
                convert(tool, ChatTool, name)
                yield Offer(tool["function"])  # whose other keys reach the template too

    def _tool_use(self, offers: list[Offer]) -> ToolUse:
        is_parallel = self.parallel_tool_calls is not False
        match self.tool_choice:
            case None | "auto" | "none" | "required" as mode:
                return tool_use_of(offers, mode or "auto", is_parallel)
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*listed]}}:
                allowed = {*filter(None, map(_name_in, listed))}
                if unknown := allowed - {offer.name for offer in offers}:
                    problem = f"allows {shown(min(unknown))}, which `tools` does not declare"
                    raise RequestError("tool_choice", problem)
                return tool_use_of(offers, mode, is_parallel, allowed=allowed)
            case choice if name := _name_in(choice):
                return tool_use_of(offers, "required", is_parallel, named=name)
            case {"type": str(kind)} if kind not in ("function", "custom", "allowed_tools"):
                raise hosted_choice()
        problem = 'must be auto, none, required or {"type": "function", "function": {"name": ...}}'
        raise RequestError("tool_choice", f"{problem}, or else a custom tool or allowed_tools")


def _name_in(choice: object) -> str:
    match choice:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
    return ""


def _with_function_calls(messages: Any) -> Any:
    """In place of calls to custom tools. Whatever is malformed is left for `checked_turns`."""

    def call(given: Any) -> Any:
        match given:
            case {"custom": {"name": name, "input": str(text)}}:
                function = {"name": name, "arguments": arguments_with(text)}
                return {"id": given.get("id"), "function": function}
        return given

    def message(given: Any) -> Any:
        match given:
            case {"tool_calls": [*calls]}:
                return given | {"tool_calls": list(map(call, calls))}
        return given

    is_listed = isinstance(messages, list) and len(messages) <= MAX_TURNS
    return list(map(message, messages)) if is_listed else messages


class AssistantMessage(Struct):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None
    tool_calls: _Calls | None


class MessageChoice(BaseChoice, kw_only=True):
    message: AssistantMessage
    logprobs: _Logprobs = None


class Change(Struct):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: _Calls | UnsetType = UNSET
    hidden_states: list[float] | UnsetType = UNSET


class ChangeChoice(BaseChoice, kw_only=True):
    delta: Change
    logprobs: _Logprobs = None

    def add_states(self, states: list[float]) -> None:
        self.delta.hidden_states = states


@routes.add(
    "POST",
    "/v1/chat/completions",
    "/invocations",  # SageMaker's name
    example={"messages": [{"role": "user", "content": "Name a tree."}], "max_tokens": 8},
    reply=CompletionReply[MessageChoice],
    events=CompletionReply[ChangeChoice],
)
async def chat(call: HttpCall, body: ChatBody) -> Response:
    """Writes the assistant's next message."""
    asked = await call.read(body.conversation)
    return await respond(call, await call.model(body.model), ChatReplies, asked, asked.slow)


class ChatReplies(OpenAIReplies):
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(self, core: Core, asked: Conversation, tenant: str) -> None:
        """Checks and tokenizes the conversation. Blocks."""
        self._answer = prepare_answer(core, asked, tenant)
        super().__init__(core, self._answer.job, asked.options)
        self._is_plain &= self._answer.layout.is_plain
        custom = {offer.name for offer in asked.offers if offer.kind == "custom"}
        self._custom_calls: dict[int, CustomCalls] = defaultdict(lambda: CustomCalls(custom))

    def _ends_in_calls(self, last: Delta) -> bool:
        return self._answer.ends_in_calls(last)

    def _num_reasoning_tokens(self) -> int:
        return self._answer.num_reasoning_tokens

    def _contents(self, delta: Delta, is_first: bool) -> list[BaseChoice]:
        calls = self._custom_calls[delta.index]
        parts = [*calls.unwrapped(self._answer.parts(delta), is_last=bool(delta.finish))]
        logprobs = {"content": self._answer.logprobs(delta)} if self._has_logprobs else None
        if not self.job.stream:
            message = _message(parts, calls.indices)
            return [MessageChoice(index=delta.index, message=message, logprobs=logprobs)]
        changes = list(_changes(parts, calls.indices))
        changes = changes or [Change(content="")] * bool(delta.finish or logprobs)
        opening = [Change("assistant", "")] * is_first
        choices = [ChangeChoice(index=delta.index, delta=each) for each in opening + changes]
        if changes:
            choices[-1].logprobs = logprobs
        return [*choices]


def _message(parts: list[Part], custom: set[int]) -> AssistantMessage:
    said = Message.of(parts)
    calls = [_call(x.id, x.name, x.arguments, i in custom) for i, x in enumerate(said.calls)]
    content = said.text or (None if calls else "")
    return AssistantMessage("assistant", content, said.reasoning or None, calls or None)


def _call(call_id: str, name: str, arguments: str, is_custom: bool) -> Json:
    if is_custom:
        return {"id": call_id, "type": "custom", "custom": {"name": name, "input": arguments}}
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _changes(parts: list[Part], custom: set[int]) -> Iterator[Change]:
    """One for each event. Many clients read only one kind of change from an event."""

    def kind(part: Part) -> object:
        return part.index if isinstance(part, CallStart | Arguments) else type(part)

    for _, group in groupby(parts, kind):
        run = list(group)
        text = "".join(p.text for p in run if isinstance(p, Reasoning | Content | Arguments))
        match run[0]:
            case Reasoning():
                yield Change(reasoning_content=text)
            case Content():
                yield Change(content=text)
            case CallStart(index, call_id, name):
                call = _call(call_id, name, text, index in custom)
                yield Change(tool_calls=[{"index": index, **call}])
            case Arguments(index) if index in custom:
                yield Change(tool_calls=[{"index": index, "custom": {"input": text}}])
            case Arguments(index):
                yield Change(tool_calls=[{"index": index, "function": {"arguments": text}}])
