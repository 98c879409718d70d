"""/v1/chat/completions."""

import secrets
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace
from starlette.responses import Response

from sapwood.engine.core import Core
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.protocol.schema import Count, doc, shaped
from sapwood.server.common.conversation import Conversation, TurnBody, prepare_answer
from sapwood.server.common.demands import ToolUse
from sapwood.server.common.running import respond
from sapwood.server.http.call import HttpCall
from sapwood.server.http.routing import Routes
from sapwood.server.openai.replies import BaseChoice, CompletionReply, OpenAIReplies
from sapwood.text.messages import ChatMessages, checked_turns
from sapwood.text.parts import Arguments, CallStart, Content, Message, Part, Reasoning
from sapwood.text.tools.declared import ChatTools, Tools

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


class ChatBody(TurnBody, kw_only=True):
    messages: Annotated[Any, shaped(ChatMessages)]
    tools: Annotated[Any, shaped(ChatTools)] = None
    tool_choice: Annotated[Any, shaped(Literal["auto", "none", "required"], _NamedChoice)] = None
    max_completion_tokens: Annotated[Count, doc("Outranks max_tokens.")] | None = None
    logprobs: bool = False
    top_logprobs: Count = 0

    @classmethod
    def read(cls, given: Json) -> Self:
        """Clients that serve old and new servers alike send both names of the limit."""
        has_newer = given.get("max_completion_tokens") is not None
        return super().read(given | {"max_tokens": None} if has_newer else given)

    def conversation(self) -> Conversation:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        limit = self.max_completion_tokens
        return Conversation(
            options=self if limit is None else replace(self, max_new_tokens=limit),
            turns=checked_turns(self.messages),
            tool_use=self._tool_use(),
            constraint=self.asked_constraint,
            effort=self.reasoning_effort,
            default_rid=f"chatcmpl-{secrets.token_hex(16)}",
            continues=bool(self.continue_final_message),
            num_top_logprobs=self.top_logprobs if self.logprobs else None,
            names={} if limit is None else {"max_new_tokens": "max_completion_tokens"},
        )

    def _tool_use(self) -> ToolUse:
        tools, is_parallel = Tools.of(self.tools), self.parallel_tool_calls is not False
        match self.tool_choice:
            case None | "auto" | "none" | "required" as mode:
                return ToolUse(tools, mode or "auto", is_parallel)
            case {"function": {"name": str(name)}}:
                return ToolUse(tools, "required", named=name)
        problem = 'must be auto, none, required or {"type": "function", "function": {"name": ...}}'
        raise RequestError("tool_choice", problem)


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
    return await respond(call, call.model(body.model), ChatReplies, asked, asked.slow)


class ChatReplies(OpenAIReplies):
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(self, core: Core, asked: Conversation, tenant: str) -> None:
        """Checks and tokenizes the conversation. Blocks."""
        self._answer = prepare_answer(core, asked, tenant)
        super().__init__(core, self._answer.job, asked.options)
        self._is_plain &= self._answer.layout.is_plain

    def _ends_in_calls(self, last: Delta) -> bool:
        return self._answer.ends_in_calls(last)

    def _num_reasoning_tokens(self) -> int:
        return self._answer.num_reasoning_tokens

    def _contents(self, delta: Delta, is_first: bool) -> list[BaseChoice]:
        parts = self._answer.parts(delta)
        logprobs = {"content": self._answer.logprobs(delta)} if self._has_logprobs else None
        if not self.job.stream:
            return [MessageChoice(index=delta.index, message=_message(parts), logprobs=logprobs)]
        changes = list(_changes(parts)) or [Change(content="")] * bool(delta.finish or logprobs)
        opening = [Change("assistant", "")] * is_first
        choices = [ChangeChoice(index=delta.index, delta=each) for each in opening + changes]
        if changes:
            choices[-1].logprobs = logprobs
        return [*choices]


def _message(parts: list[Part]) -> AssistantMessage:
    said = Message.of(parts)
    calls = [_call(call.id, call.name, call.arguments) for call in said.calls]
    content = said.text or (None if calls else "")
    return AssistantMessage("assistant", content, said.reasoning or None, calls or None)


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _changes(parts: list[Part]) -> Iterator[Change]:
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
                yield Change(tool_calls=[{"index": index, **_call(call_id, name, text)}])
            case Arguments(index):
                yield Change(tool_calls=[{"index": index, "function": {"arguments": text}}])
