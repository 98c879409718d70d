"""The bodies of /api/chat and /api/generate, and the conversation that each stands for."""

import secrets
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.protocol.schema import HIDDEN, Count, convert, doc, is_set, shaped
from sapwood.server.common.conversation import Conversation, TurnBody
from sapwood.server.common.offers import Offer, client_tools, tool_use_of
from sapwood.server.ollama.residing import ResidingBody
from sapwood.text.efforts import Effort
from sapwood.text.messages import MAX_TURNS, checked_turns
from sapwood.text.tools.declared import ChatTool, ChatTools

# These say how Ollama loads a model or shifts its context. Here the operator decides the first.
_OF_THE_RUNNER = frozenset(
    (
        *("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "numa"),
        *("use_mmap", "use_mlock", "low_vram", "f16_kv", "draft_num_predict"),
    )
)
_LACKING = {
    "suffix": "write the model's own fill-in-the-middle prompt, and set raw",
    "template": "lay out the prompt yourself, and set raw",
    "context": "use /api/chat, whose earlier turns come from the cache",
}

_Images = Annotated[list[str], doc("Each in base64.")]


class OllamaMessage(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: _Images | None = None
    tool_calls: list[Json] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def in_openai_form(self) -> Json:
        urls = (f"data:image/*;base64,{each}" for each in self.images or ())
        images = [{"type": "image_url", "image_url": url} for url in urls]
        text = self.content or ""
        return {
            "role": self.role.lower(),
            "content": [*images, {"type": "text", "text": text}] if images else text,
            "reasoning_content": self.thinking or None,
            "tool_calls": self.tool_calls,
            "name": self.tool_name or None,
            "tool_call_id": self.tool_call_id or None,
        }


class AnsweringBody(ResidingBody, kw_only=True):
    stream: bool = True
    format: Annotated[Any, shaped(Literal["json", ""], Json)] = None
    think: bool | Effort | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    truncate: Annotated[Any, HIDDEN] = None  # a prompt that does not fit is always refused
    shift: Annotated[Any, HIDDEN] = None

    def turn_body(self) -> TurnBody:
        """The job always streams, since a reply says when its first token came."""
        given = {k: x for k, x in (self.options or {}).items() if k not in _OF_THE_RUNNER}
        return TurnBody.read(given | {"model": self.model, "format": self.format, "stream": True})

    @property
    def num_top_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        return self.top_logprobs if self.logprobs else None

    def _conversation(
        self, messages: list[OllamaMessage], offers: list[Offer], field: str
    ) -> Conversation:
        options, think = self.turn_body(), self.think
        return Conversation(
            options=options,
            turns=(turns := checked_turns([each.in_openai_form() for each in messages])),
            tool_use=tool_use_of(offers, "auto", is_parallel=True),
            offers=offers,
            constraint=options.asked_constraint,
            effort=("medium" if think else "none") if isinstance(think, bool) else think,
            default_rid=new_rid(),
            # As in Ollama, a last turn of the assistant's is the start of its answer.
            continues=turns[-1]["role"] == "assistant" and "tool_calls" not in turns[-1],
            num_top_logprobs=self.num_top_logprobs,
            turns_field=field,
            names={"reasoning_effort": "think", "max_new_tokens": "num_predict"},
        )


class OllamaChatBody(AnsweringBody, kw_only=True):
    """Without messages it only loads the model."""

    messages: Annotated[list[OllamaMessage], Meta(max_length=MAX_TURNS)] | None = None
    tools: Annotated[Any, shaped(ChatTools)] = None

    def conversation(self) -> Conversation:
        offers = []
        for name, tool in client_tools(self.tools, (None, "function"), "tools"):
            convert(tool, ChatTool, name)
            offers.append(Offer(tool["function"]))
        return self._conversation(self.messages or [], offers, "messages")


class OllamaGenerateBody(AnsweringBody, kw_only=True):
    """Without a prompt or an image it only loads the model."""

    prompt: str = ""
    system: str = ""
    images: _Images | None = None
    raw: Annotated[bool, doc("True leaves out the chat template.")] = False
    suffix: Annotated[Any, HIDDEN] = None
    template: Annotated[Any, HIDDEN] = None
    context: Annotated[Any, HIDDEN] = None

    def __post_init__(self) -> None:
        for name, advice in _LACKING.items():
            if is_set(getattr(self, name)):
                raise RequestError(name, f"is not supported by this version of Sapwood: {advice}")

    def conversation(self) -> Conversation:
        system = [OllamaMessage("system", self.system)] * bool(self.system)
        asked = OllamaMessage("user", self.prompt, images=self.images)
        return self._conversation([*system, asked], [], "prompt")


def new_rid() -> str:
    return f"ollama-{secrets.token_hex(16)}"
