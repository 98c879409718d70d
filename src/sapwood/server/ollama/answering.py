"""/api/chat and /api/generate."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from datetime import UTC, datetime
from typing import NotRequired, TypedDict

from msgspec import UNSET
from starlette.responses import Response

from sapwood.engine.core import Core
from sapwood.engine.outputs.delta import Delta
from sapwood.engine.outputs.generation import Generation
from sapwood.protocol.errors import RequestError, WorkerError, renamed
from sapwood.protocol.json import Json
from sapwood.server.common.answer import Answer
from sapwood.server.common.conversation import prepare_answer
from sapwood.server.common.generating import tokenizer_of
from sapwood.server.common.running import first_news
from sapwood.server.http.call import HttpCall
from sapwood.server.http.responses import (
    NDJSON,
    EventStream,
    json_line,
    json_response,
    while_connected,
)
from sapwood.server.http.routing import Routes
from sapwood.server.ollama.request import OllamaChatBody, OllamaGenerateBody, new_rid
from sapwood.server.ollama.residing import Stay
from sapwood.text.messages import arguments_of
from sapwood.text.parts import Arguments, CallStart, Message, Part
from sapwood.text.turn import TurnFormat


class OllamaReply(TypedDict):
    """The last of a stream also has counts of tokens, and durations in nanoseconds."""

    model: str
    created_at: str
    done: bool
    message: NotRequired[Json]  # from /api/chat
    response: NotRequired[str]  # these two from /api/generate
    thinking: NotRequired[str]
    done_reason: NotRequired[str]
    logprobs: NotRequired[list[Json]]


routes = Routes(reply=OllamaReply, events=OllamaReply, events_type=NDJSON)
_BRIEF = {"stream": False, "options": {"num_predict": 8}}


@routes.add(
    "POST",
    "/api/chat",
    example={"messages": [{"role": "user", "content": "Name a tree."}], **_BRIEF},
)
async def ollama_chat(call: HttpCall, body: OllamaChatBody) -> Response:
    """Writes the assistant's next message, in Ollama's format."""
    replies = _Replies(stay := Stay(call, body, "generate"), _as_message)
    if not body.messages:
        return json_response(replies.of(Message(), [], await stay.without_prompt()))
    asked, core = await call.read(body.conversation), await stay.core()
    answer = await call.run(prepare_answer, core, asked, call.tenant, slow=asked.slow)
    return await replies.respond(call, core, answer, streams=body.stream)


@routes.add("POST", "/api/generate", example={"prompt": "Name a tree.", **_BRIEF})
async def ollama_generate(call: HttpCall, body: OllamaGenerateBody) -> Response:
    """Answers a prompt, in Ollama's format."""
    replies = _Replies(stay := Stay(call, body, "generate"), _as_response)
    if not (body.prompt or body.images):
        return json_response(replies.of(Message(), [], await stay.without_prompt()))
    asked, core = await call.read(body.conversation), await stay.core()
    if body.raw or not core.chat_template:
        answer = await call.run(_prepare_raw, core, body, call.tenant, slow=asked.slow)
    else:
        answer = await call.run(prepare_answer, core, asked, call.tenant, slow=asked.slow)
    return await replies.respond(call, core, answer, streams=body.stream)


def _prepare_raw(core: Core, body: OllamaGenerateBody, tenant: str) -> Answer:
    if body.system:
        raise RequestError("system", "has no place without a chat template: put it in the prompt")
    options = body.turn_body()
    params = options.params(options.asked_constraint).over(core.settings.preferred_sampling_params)
    if params.max_new_tokens is UNSET:
        params.max_new_tokens = None
    names = {"text": "prompt", "image_data": "images", "max_new_tokens": "num_predict"}
    with renamed(options.client_names(options.asked_constraint) | names):
        job = options.job(
            core,
            tenant,
            new_rid(),
            text=body.prompt,
            image_data=[f"data:image/*;base64,{each}" for each in body.images or ()] or None,
            sampling_params=params,
            return_logprob=body.logprobs,
            top_logprobs_num=body.num_top_logprobs,
        )
    return Answer(job, TurnFormat(), tokenizer_of(core), core.adapters.base_name)


def _as_message(said: Message) -> Json:
    calls = [
        {
            "id": x.id,
            "function": {"index": i, "name": x.name, "arguments": arguments_of(x.arguments)},
        }
        for i, x in enumerate(said.calls)
    ]
    extras = _those_set(thinking=said.reasoning, tool_calls=calls)
    return {"message": {"role": "assistant", "content": said.text, **extras}}


def _as_response(said: Message) -> Json:
    return {"response": said.text, **_those_set(thinking=said.reasoning)}


def _those_set(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


class _Replies:
    def __init__(self, stay: Stay, shape: Callable[[Message], Json]) -> None:
        self._stay, self._shape = stay, shape
        self._first_token_ns = 0

    def of(self, said: Message, logprobs: list[Json], done_reason: str | None = None) -> Json:
        return {
            "model": self._stay.name,
            "created_at": datetime.now(UTC).isoformat(),
            **self._shape(said),
            "done": bool(done_reason),
            **_those_set(done_reason=done_reason, logprobs=logprobs),
        }

    async def respond(self, call: HttpCall, core: Core, answer: Answer, streams: bool) -> Response:
        if answer.job.num_choices > 1:
            raise RequestError("n", "Ollama's replies hold one answer: leave it out")
        generation = call.submit(core, answer.job)
        if not streams:
            whole = self._whole(answer, generation)
            return json_response(await while_connected(call.request.receive, whole))
        await first_news(call, generation)
        return EventStream(self._lines(answer, generation), NDJSON)

    async def _whole(self, answer: Answer, generation: Generation) -> Json:
        read = [each async for each in self._read(answer, generation)]
        said = Message.of(part for _, parts, _ in read for part in parts)
        return self._last(said, [entry for *_, entries in read for entry in entries], read[-1][0])

    async def _lines(self, answer: Answer, generation: Generation) -> AsyncGenerator[bytes, None]:
        """Calls are sent whole, and so at the end. Clients expect no text in the last line."""
        calls: list[Part] = []
        async with aclosing(self._read(answer, generation)) as read:
            async for delta, parts, logprobs in read:
                calls += [each for each in parts if isinstance(each, CallStart | Arguments)]
                said = Message.of(x for x in parts if not isinstance(x, CallStart | Arguments))
                said.calls = Message.of(calls).calls if delta.finish else []
                if said != Message() or logprobs:
                    yield json_line(self.of(said, logprobs))
                if delta.finish:
                    yield json_line(self._last(Message(), [], delta))

    async def _read(
        self, answer: Answer, generation: Generation
    ) -> AsyncGenerator[tuple[Delta, list[Part], list[Json]], None]:
        with generation:
            async for delta in generation:
                self._first_token_ns = self._first_token_ns or time.monotonic_ns()
                parts = answer.parts(delta)
                if delta.finish == "abort":  # for which Ollama has no `done_reason`
                    raise WorkerError(delta.error or "the request was aborted")
                yield delta, parts, answer.logprobs(delta) if delta.logprobs else []

    def _last(self, said: Message, logprobs: list[Json], delta: Delta) -> Json:
        return self.of(said, logprobs, "length" if delta.finish == "length" else "stop") | {
            "prompt_eval_count": delta.prompt_tokens,
            "prompt_eval_duration": self._first_token_ns - self._stay.loaded_ns,
            "eval_count": delta.completion_tokens,
            "eval_duration": time.monotonic_ns() - self._first_token_ns,
            **self._stay.durations(),
        }
