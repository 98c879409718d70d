"""The body of /v1/messages, and the conversation that it holds."""

import json
import secrets
from collections.abc import Iterator
from functools import reduce
from itertools import groupby
from operator import or_
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, Struct, defstruct, field, to_builtins

from sapwood.engine.inputs.params import StopStrings
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.protocol.request import Retention
from sapwood.protocol.schema import HIDDEN, Count, Positive, convert, shaped
from sapwood.server.common.conversation import Conversation, TurnBody
from sapwood.server.common.demands import ToolMode, ToolUse
from sapwood.server.common.generating import NOT_HERE
from sapwood.server.common.offers import (
    Offer,
    client_tools,
    definition,
    hosted_choice,
    hosted_record,
    tool_use_of,
)
from sapwood.server.common.retention import longest_ttl_s
from sapwood.server.common.spellings import format_of, one_constraint
from sapwood.text.efforts import Effort
from sapwood.text.messages import MediaPart, Turn, call_of, content_of, kept_apart
from sapwood.text.tools.declared import TOOL_LIST, ToolName

_MANY = Meta(max_length=10_000)
_MODES: dict[str, ToolMode] = {"auto": "auto", "none": "none"}  # the others require a call


class Block(Struct, tag_field="type"):
    pass


class TextBlock(Block, tag="text", omit_defaults=True):
    text: str
    cache_control: Json | None = None


class ThinkingBlock(Block, tag="thinking"):
    thinking: str
    signature: str | None = None


class _RedactedBlock(Block, tag="redacted_thinking"):
    pass


class ToolUseBlock(Block, tag="tool_use"):
    id: str
    name: str
    input: Json


class _Source(Struct):
    """An image has a url, or a media_type and base64 data. A document has text as its data."""

    type: str | None = None
    url: str | None = None
    media_type: str | None = None
    data: str | None = None
    content: str | list[Json] | None = None  # of a document that is made of blocks


class _ImageBlock(Block, tag="image"):
    source: _Source
    cache_control: Json | None = None


class _DocumentBlock(Block, tag="document"):
    source: _Source
    title: str | None = None
    context: str | None = None
    cache_control: Json | None = None


class _SearchResultBlock(Block, tag="search_result"):
    source: str
    title: str
    content: Annotated[list[TextBlock], _MANY]


class _ReferenceBlock(Block, tag="tool_reference"):
    tool_name: str


class _HostedBlock(Block):
    """What a tool of Anthropic's own did, while another server had the conversation."""

    name: Any = None
    input: Any = None
    content: Any = None


class _BrowserBlock(Block, tag="browser_state"):
    tabs: Any = None
    state_changes: Any = None


_HOSTED_TYPES = (
    *("server_tool_use", "mcp_tool_use", "mcp_tool_result", "advisor_tool_result"),
    *("web_search_tool_result", "web_fetch_tool_result", "tool_search_tool_result"),
    *(f"{kind}code_execution_tool_result" for kind in ("", "bash_", "text_editor_")),
)
if TYPE_CHECKING:
    _Hosted = _HostedBlock
else:
    _Hosted = reduce(or_, (defstruct(x, [], bases=(_HostedBlock,), tag=x) for x in _HOSTED_TYPES))
_Shown = TextBlock | _ImageBlock | _DocumentBlock | _SearchResultBlock
_Written = ThinkingBlock | _RedactedBlock | ToolUseBlock | _Hosted


class _ResultBlock(Block, tag="tool_result"):
    tool_use_id: str
    content: str | Annotated[list[_Shown | _ReferenceBlock | _BrowserBlock], _MANY] | None = None
    is_error: bool | None = None
    cache_control: Json | None = None


_Markable = TextBlock | _ImageBlock | _DocumentBlock | _ResultBlock


class _Said(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[_Shown | _ResultBlock | _Written], _MANY]


class _SchemaTool(Struct):
    name: ToolName
    input_schema: Json
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    input_examples: list[Json] | None = None

    def offer(self, can_defer: bool) -> Offer:
        examples = (json.dumps(each, ensure_ascii=False) for each in self.input_examples or ())
        about = [self.description, *(f"Example input: {each}" for each in examples)]
        function = {
            "name": self.name,
            "description": "\n".join(filter(None, about)) or self.description,
            "parameters": self.input_schema,
            "strict": self.strict,
        }
        return Offer(function, is_deferred=can_defer and bool(self.defer_loading))


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Positive | None = None


class _SchemaFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct):
    effort: Effort | None = None
    format: _SchemaFormat | None = None


class _References:
    """Says what a `tool_reference` stands for: the first to a deferred tool defines it."""

    def __init__(self, offers: list[Offer]) -> None:
        self.found: set[str] = set()
        self._deferred = {offer.name: offer for offer in offers if offer.is_deferred}

    def text(self, name: str) -> str:
        self.found.add(name)
        offer = self._deferred.pop(name, None)
        return definition(offer) if offer else f"Found the tool {name}.\n"


class CountBody(TurnBody, kw_only=True):
    inert = (
        *(*TurnBody.inert, "inference_geo", "speed", "context_management"),
        *("diagnostics", "billing_policy", "fallbacks", "fallback_credit_token"),
        *("server_timeout_minutes", "user_profile_id", "workspace_id", "betas"),
        *("container", "mcp_servers"),  # hosted tools, which are merely offered
    )
    lacking = dict.fromkeys(("compaction", "resumption", "thread"), NOT_HERE)
    generates = False

    messages: Annotated[list[_Said], Meta(min_length=1, max_length=10_000)]
    system: str | Annotated[list[TextBlock], _MANY] = ""
    tools: Annotated[Any, shaped(Annotated[list[_SchemaTool], TOOL_LIST])] = None
    tool_choice: _ToolChoice | None = None
    cache_control: Json | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: Annotated[_SchemaFormat | None, HIDDEN] = None  # its earlier name
    stop: StopStrings | None = field(default=None, name="stop_sequences")
    n: Literal[1] = 1  # whatever the server prefers

    def conversation(self) -> Conversation:
        offers = self._offers()
        references = _References(offers)
        config, turns = self.output_config or _OutputConfig(), [*self._turns(references)]
        wanted, constraints = config.format or self.output_format, [self.asked_constraint]
        if wanted:
            given = {"type": wanted.type, "schema": wanted.schema}
            constraints.append(format_of("output_config.format", given))
        effort = config.effort  # with no word on it, the model does as its template says
        if self.thinking:
            effort = "none" if self.thinking.type == "disabled" else effort or "medium"
            if self.thinking_token_budget is None and effort != "none":
                self.thinking_token_budget = self.thinking.budget_tokens
        continues = self.continue_final_message
        return Conversation(
            options=self,
            turns=turns,
            tool_use=self._tool_use(offers, references.found),
            constraint=one_constraint(constraints),
            effort=self.reasoning_effort or effort,
            default_rid=f"msg_{secrets.token_hex(16)}",
            # A last turn of the assistant's is the start of its answer.
            continues=turns[-1]["role"] == "assistant" if continues is None else continues,
            marked=[*self._marked()],
            names={"reasoning_effort": "thinking" if self.thinking else "output_config.effort"},
        )

    def retention(self) -> Retention:
        """The longest time of any mark holds for the whole prompt."""
        contents = self.system, *(message.content for message in self.messages)
        blocks = (block for each in contents if not isinstance(each, str) for block in each)
        marks = [block.cache_control for block in blocks if isinstance(block, _Markable)]
        marks += [tool.get("cache_control") for tool in self.tools or ()]
        given = [each for each in (self.cache_control, *marks) if isinstance(each, dict)]
        own = super().retention()
        duration_s = max(own.duration_s, longest_ttl_s("cache_control", given, "5m"))
        return Retention(duration_s, own.in_memory)

    def _turns(self, references: _References) -> Iterator[Turn]:
        """Messages of one role in a row are one turn."""
        if self.system:
            texts = [self.system] if isinstance(self.system, str) else [x.text for x in self.system]
            yield {"role": "system", "content": ["\n\n".join(texts)]}
        for role, run in groupby(enumerate(self.messages), lambda pair: pair[1].role):
            blocks: list[tuple[str, Block]] = []
            for place, message in run:
                own = _blocks(f"messages[{place}].content", message.content)
                if blocks and own and {type(blocks[-1][1]), type(own[0][1])} == {TextBlock}:
                    blocks.append(("messages", TextBlock("\n\n")))
                blocks += own
            if role == "assistant":
                yield _assistant_turn(blocks)
            else:
                yield from _turns(role, blocks, references)

    def _marked(self) -> Iterator[str]:
        """The texts of the blocks that have `cache_control`."""
        for content in self.system, *(message.content for message in self.messages):
            for block in () if isinstance(content, str) else content:
                match block:
                    case (
                        TextBlock(text, cache_control={})
                        | _DocumentBlock(_Source(data=str(text)), cache_control={})
                        | _ResultBlock(content=str(text) | [*_, TextBlock(text)], cache_control={})
                    ):
                        yield text

    def _offers(self) -> list[Offer]:
        own = [*client_tools(self.tools, (None, "custom"), "tools")]
        # The search that would find the deferred ones may be a hosted tool.
        can_defer = not any("tool_search" in (x.get("type") or "") for x in self.tools or ())
        return [convert(tool, _SchemaTool, name).offer(can_defer) for name, tool in own]

    def _tool_use(self, offers: list[Offer], found: set[str]) -> ToolUse:
        choice, is_parallel = self.tool_choice or _ToolChoice("auto"), self.parallel_tool_calls
        if choice.type == "tool" and choice.name is None:
            raise RequestError("tool_choice", "of the type tool needs a name")
        is_parallel = not choice.disable_parallel_tool_use if is_parallel is None else is_parallel
        named = choice.name if choice.type == "tool" else None
        is_listed = named and any(tool.get("name") == named for tool in self.tools or ())
        if is_listed and all(offer.name != named for offer in offers):
            raise hosted_choice()
        mode = _MODES.get(choice.type, "required")
        return tool_use_of(offers, mode, is_parallel, named=named, found=found)


class MessagesBody(CountBody, kw_only=True):
    inert = (*CountBody.inert, "output_format")
    generates = True

    max_new_tokens: Count = field(name="max_tokens")


def _blocks(name: str, content: str | list[Any]) -> list[tuple[str, Block]]:
    """Each with the name that an error gives it."""
    if isinstance(content, str):
        return [(name, TextBlock(content))]
    return [(f"{name}[{place}]", block) for place, block in enumerate(content)]


def _assistant_turn(blocks: list[tuple[str, Block]]) -> Turn:
    texts, thoughts, calls = [], [], []
    for name, block in blocks:
        match block:
            case TextBlock(text):
                texts.append(text)
            case ThinkingBlock(text):
                thoughts.append(text)
            case ToolUseBlock(call_id, tool, values):
                calls.append(call_of(call_id, tool, values))
            case _HostedBlock():
                texts.append(hosted_record(to_builtins(block)))
            case _RedactedBlock():
                pass  # only its maker could read it
            case _:
                raise RequestError(name, "must be a text, thinking or tool_use block")
    extras = {"reasoning_content": kept_apart(thoughts), "tool_calls": calls}
    present = {key: value for key, value in extras.items() if value}
    return {"role": "assistant", "content": [kept_apart(texts)], **present}


def _turns(role: str, blocks: list[tuple[str, Block]], references: _References) -> list[Turn]:
    """Each tool's result has a turn of its own, and they come first."""
    turns: list[Turn] = []
    parts: list[str | MediaPart] = []
    for name, block in blocks:
        if isinstance(block, _ResultBlock):
            held = _blocks(f"{name}.content", block.content or "")
            result = [part for each in held for part in _result_parts(*each, references)]
            if block.is_error:  # no template has a place for the flag
                result.insert(0, "Error: ")
            turns.append(
                {"role": "tool", "tool_call_id": block.tool_use_id, "content": content_of(result)}
            )
        else:
            parts += _parts(name, block)
    if parts or not turns:
        turns.append({"role": role, "content": content_of(parts or [""])})
    return turns


def _result_parts(name: str, block: Block, references: _References) -> list[str | MediaPart]:
    match block:
        case _ReferenceBlock(tool):
            return [references.text(tool)]
        case _BrowserBlock():
            return [hosted_record(to_builtins(block))]
        case _DocumentBlock(_Source("base64" | "url" | "file")):  # an agent cannot take it back
            return ["[A PDF is left out here: this model cannot read one.]"]
    return _parts(name, block)


def _parts(name: str, block: Block) -> list[str | MediaPart]:
    match block:
        case _DocumentBlock(_Source("content", content=str() | list() as given), title, context):
            name += ".source.content"
            held = _blocks(name, convert(given, str | list[TextBlock | _ImageBlock], name))
            return [*filter(None, (title, context)), *(_part(*each) for each in held)]
    return [_part(name, block)]


def _part(name: str, block: Block) -> str | MediaPart:
    match block:
        case TextBlock(text):
            return text
        case _DocumentBlock(_Source("text", data=str(text)), title, context):
            return "\n\n".join(x for x in (title, context, text, "") if x is not None)
        case _SearchResultBlock(source, title, content):
            return f"{title} ({source})\n{kept_apart(each.text for each in content)}\n\n"
        case _ImageBlock(_Source("url", url=str(url))):
            return MediaPart("image", url)
        case _ImageBlock(_Source(media_type=str(kind), data=str(data))):
            return MediaPart("image", f"data:{kind};base64,{data}")
    kinds = "text, image (base64 or url), document (plain text), search_result or tool_result"
    raise RequestError(name, f"must be a whole block of {kinds}")
