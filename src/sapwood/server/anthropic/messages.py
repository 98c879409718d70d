"""/v1/messages."""

import asyncio
import secrets

from fastapi import APIRouter, Request, Response

from sapwood.engine.core import Core
from sapwood.protocol.errors import RequestError
from sapwood.server.anthropic.budget import budget_of, start
from sapwood.server.anthropic.reply import Reply
from sapwood.server.anthropic.request import chat_body, client_names
from sapwood.server.http.body import Body, read_body
from sapwood.server.http.description import described, noted
from sapwood.server.http.guard import caller_of
from sapwood.server.http.named_events import NamedEvents
from sapwood.server.http.responses import first_news, json_response, while_connected
from sapwood.server.openai.chat import prepare_chat, prompt_of
from sapwood.server.openai.chat_replies import ChatReplies
from sapwood.server.openai.fields import model_name

_TEXT = {"type!": "text", "text!": str}
_THINKING = {"type!": "thinking", "thinking!": str, "signature": str}
_TOOL_USE = {"type!": "tool_use", "id!": str, "name!": str, "input!": dict}
_SOURCE = {"type!": ("base64", "url", "text"), "media_type": str, "data": str, "url": str}
_MEDIA = {"type!": ("image", "document"), "source!": _SOURCE}
_TOOL_RESULT = {
    "type!": "tool_result",
    "tool_use_id!": str,
    "content": (str, [(_TEXT, _MEDIA)]),
    "is_error": bool,
}
_CONTENT = (str, [(_TEXT, _MEDIA, _THINKING, _TOOL_USE, _TOOL_RESULT)])
_PROMPT = {
    "model": str,
    "messages!": [{"role!": ("user", "assistant", "system"), "content!": _CONTENT}],
    "system": (str, [_TEXT]),
    "tools": [{"name!": str, "description": str, "input_schema!": dict}],
    "tool_choice": {
        "type!": ("auto", "any", "tool", "none"),
        "name": str,
        "disable_parallel_tool_use": bool,
    },
    "thinking": {"type!": ("enabled", "adaptive", "disabled"), "budget_tokens": int},
    "output_config": {"effort": str, "format": {"type!": "json_schema", "schema!": dict}},
}
_REQUEST = {
    **_PROMPT,
    "max_tokens!": noted(int, minimum=0),
    "stop_sequences": [str],
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "stream": bool,
}
_MESSAGE = {
    "id!": str,
    "type!": "message",
    "role!": "assistant",
    "model!": str,
    "content!": [(_TEXT, _THINKING, _TOOL_USE)],
    "stop_reason": ("end_turn", "max_tokens", "stop_sequence", "tool_use"),
    "stop_sequence": str,
    "usage!": {"input_tokens!": int, "cache_read_input_tokens!": int, "output_tokens!": int},
}
_EVENT = {"type!": str, "message": _MESSAGE, "index": int, "content_block": dict, "delta": dict}
_EXAMPLE = {"messages": [{"role": "user", "content": "Name a tree."}]}


def routes(core: Core) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/messages")
    @described(
        "Anthropic's Messages: answers a conversation.",
        body=noted(_REQUEST, "The sampling fields of /v1/chat/completions work here too."),
        example=_EXAMPLE | {"max_tokens": 8},
        reply=_MESSAGE,
        events=_EVENT,
    )
    async def create_message(request: Request) -> Response:
        body, message_id = await read_body(request), f"msg_{secrets.token_hex(16)}"
        budget = budget_of(body.get("thinking"))
        translated, chat = await asyncio.to_thread(
            _prepare, core, body, caller_of(request).tenant, message_id
        )
        reply = Reply(chat, message_id, model_name(core, body), core.settings.enable_cache_report)
        generation, deltas = start(core, chat, translated, budget)
        if chat.job.stream:
            await first_news(request, generation)
            return NamedEvents(reply.events(deltas))
        return json_response(await while_connected(request.receive, reply.whole(deltas)))

    @router.post("/v1/messages/count_tokens")
    @described(
        "Counts the tokens of a conversation's prompt.",
        body=_PROMPT,
        example=_EXAMPLE,
        reply={"input_tokens!": int},
    )
    async def count_tokens(request: Request) -> Response:
        count = await asyncio.to_thread(
            _count_tokens, core, await read_body(request), caller_of(request).tenant
        )
        return json_response({"input_tokens": count})

    return router


def _prepare(core: Core, body: Body, tenant: str, message_id: str) -> tuple[Body, ChatReplies]:
    if body.get("max_tokens") is None:
        raise RequestError("max_tokens", "is required")
    translated = {"rid": message_id, **chat_body(body)}
    return translated, prepare_chat(core, translated, tenant, client_names(body))


def _count_tokens(core: Core, body: Body, tenant: str) -> int:
    translated = chat_body(body) | {"max_tokens": 0}
    prompt, _ = prompt_of(core, translated, only_counts=True)
    if not any(prompt.media.values()):
        return len(prompt.token_ids)
    # Only a whole request has its images' placeholders expanded.
    return len(prepare_chat(core, translated, tenant, client_names(body)).job.prompts[0].token_ids)
