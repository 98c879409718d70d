"""The body of /v1/responses, and the conversation that it holds."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

from sapwood.engine.core import Core
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.protocol.schema import HIDDEN, Count, convert, doc, shaped
from sapwood.server.common.conversation import Conversation, TurnBody, prepare_answer
from sapwood.server.common.generating import NOT_HERE
from sapwood.server.common.spellings import format_of, one_constraint
from sapwood.server.stored.access import Metadata
from sapwood.server.stored.responses.items import InputItems, items_of, turns_of
from sapwood.server.stored.responses.output import ResponseBuilder
from sapwood.server.stored.responses.tools import ResponseTools, tools_in_play
from sapwood.storage.folder import new_id, now
from sapwood.text.efforts import Effort

_LOGPROBS = "message.output_text.logprobs"


class _TextOptions(Struct):
    format: Annotated[Json, doc("Its type is text, json_object or json_schema.")] | None = None
    verbosity: Annotated[str, doc("Has no effect.")] | None = None


class _ReasoningOptions(Struct):
    effort: Effort | UnsetType | None = UNSET


class ResponsesBody(TurnBody, kw_only=True):
    inert = (
        *(*TurnBody.inert, "max_tool_calls", "client_metadata", "access_programs"),
        *("background_options", "image", "storage_routing"),
    )
    lacking = {  # noqa: RUF012
        "conversation": "use previous_response_id",
        "prompt": "use instructions and input",
        "messages": "use input",
        **dict.fromkeys(("max_tokens", "max_completion_tokens"), "use max_output_tokens"),
        "response_format": "use text.format",
        "logprobs": "use top_logprobs",
        **dict.fromkeys(("context_management", "moderation"), NOT_HERE),
    }

    input: Annotated[Any, shaped(str, InputItems)] = None
    instructions: str | None = None
    previous_response_id: Annotated[str, Meta(max_length=256)] | None = None
    max_new_tokens: Count | UnsetType | None = field(default=UNSET, name="max_output_tokens")
    n: Literal[1] = 1  # whatever the server prefers
    # The response repeats these three as they were given.
    tools: Annotated[Any, shaped(ResponseTools)] = None
    tool_choice: Annotated[Any, shaped(Literal["auto", "none", "required"], Json)] = None
    text: Annotated[Any, shaped(_TextOptions)] = None
    reasoning: _ReasoningOptions | None = None
    include: str | Annotated[list[str], Meta(max_length=64)] = ""
    top_logprobs: Count | None = None
    store: bool = True
    background: bool = False
    metadata: Metadata = field(default_factory=dict)
    truncation: Literal["auto", "disabled"] = "disabled"
    response_format: Annotated[Any, HIDDEN] = None

    @property
    def effort(self) -> Effort | None:
        given = self.reasoning.effort if self.reasoning else UNSET
        return self.reasoning_effort if given is UNSET else given

    def conversation(self, history: list[Json]) -> tuple[Conversation, list[Json]]:
        """With all its items. `history` has the previous response's input, and then its output."""
        if self.input is None and not history:
            raise RequestError("input", "is required: give a string, or a list of items")
        text: _TextOptions = convert(self.text, _TextOptions | None, "text") or _TextOptions()
        own = format_of("text.format", text.format or {"type": "text"})
        items = history + items_of([] if self.input is None else self.input)
        is_parallel = self.parallel_tool_calls is not False
        tool_use, offers = tools_in_play(self.tools, self.tool_choice, is_parallel, items)
        has_logprobs = self.top_logprobs or _LOGPROBS in self.include
        conversation = Conversation(
            options=self,
            turns=turns_of(self.instructions, items),
            tool_use=tool_use,
            offers=offers,
            constraint=one_constraint([self.asked_constraint, own]),
            effort=self.effort,
            default_rid=new_id("resp_"),
            continues=bool(self.continue_final_message),
            num_top_logprobs=(self.top_logprobs or 0) if has_logprobs else None,
            turns_field="input",
            names={"reasoning_effort": "reasoning.effort"},
        )
        return conversation, items

    def prepare(
        self, core: Core, tenant: str, asked: Conversation, items: list[Json]
    ) -> ResponseBuilder:
        """Blocks."""
        answer, response = prepare_answer(core, asked, tenant), self.response(core, asked)
        reports_cache = core.settings.enable_cache_report
        return ResponseBuilder(answer, response, items, asked.offers, reports_cache)

    def response(self, core: Core, asked: Conversation) -> Json:
        """As it is before its first token."""
        text = self.text or {}
        repeated = ("instructions", "previous_response_id", "temperature", "top_p", "top_logprobs")
        return {
            "id": asked.default_rid,
            "object": "response",
            "model": core.adapters.name_of(self.model, self.lora_path),
            "created_at": now(),
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **{
                name: getattr(self, name) for name in (*repeated, "background", "store", "metadata")
            },
            "max_output_tokens": None if self.max_new_tokens is UNSET else self.max_new_tokens,
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "reasoning": {"effort": self.effort, "summary": None},
            "text": text | {"format": text.get("format") or {"type": "text"}},
            "tool_choice": self.tool_choice or "auto",
            "tools": self.tools or [],
            "truncation": "disabled",
        }


class UnstoredBody(ResponsesBody, kw_only=True):
    """A line of a batch, whose result is kept in the batch's output alone."""

    lacking = ResponsesBody.lacking | dict.fromkeys(
        ("store", "background", "previous_response_id"), "leave it out of a batch"
    )

    store: bool = False


def prepare_unstored(core: Core, body: UnstoredBody, tenant: str) -> ResponseBuilder:
    return body.prepare(core, tenant, *body.conversation([]))
