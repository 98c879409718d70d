"""/v1/messages."""

from typing import TypedDict

from starlette.responses import Response

from sapwood.engine.core import Core
from sapwood.server.anthropic.reply import MessageBuilder, MessageEvent, MessageReply
from sapwood.server.anthropic.request import CountBody, MessagesBody
from sapwood.server.common.conversation import Conversation, prepare_answer, prompt_of
from sapwood.server.common.running import first_news
from sapwood.server.http.call import HttpCall
from sapwood.server.http.responses import EventStream, json_response, while_connected
from sapwood.server.http.routing import Routes

_EXAMPLE = {"messages": [{"role": "user", "content": "Name a tree."}]}

routes = Routes()


class TokenCount(TypedDict):
    input_tokens: int


@routes.add(
    "POST",
    "/v1/messages",
    example=_EXAMPLE | {"max_tokens": 8},
    reply=MessageReply,
    events=MessageEvent,
)
async def create_message(call: HttpCall, body: MessagesBody) -> Response:
    """Anthropic's Messages: answers a conversation."""
    asked, core = await call.read(body.conversation), await call.model(body.model)
    answer = await call.run(prepare_answer, core, asked, call.tenant, slow=asked.slow)
    builder = MessageBuilder(answer, asked.default_rid, core.settings.enable_cache_report)
    generation = call.submit(core, answer.job)
    if body.stream:
        await first_news(call, generation)
        return EventStream(builder.events(generation))
    return json_response(await while_connected(call.request.receive, builder.whole(generation)))


@routes.add("POST", "/v1/messages/count_tokens", example=_EXAMPLE)
async def count_tokens(call: HttpCall, body: CountBody) -> TokenCount:
    """Counts the tokens of a conversation's prompt."""
    asked, core = await call.read(body.conversation), await call.model(body.model)
    return {"input_tokens": await call.run(_count, core, asked, call.tenant, slow=asked.slow)}


def _count(core: Core, asked: Conversation, tenant: str) -> int:
    prompt, _ = prompt_of(core, asked, only_counts=True)
    if not prompt.media:
        return len(prompt.token_ids)
    # Only a whole request has its images' placeholders expanded.
    asked.options.max_new_tokens = 0
    return len(prepare_answer(core, asked, tenant).job.prompts[0].token_ids)
