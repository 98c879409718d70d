"""/v1/completions."""

import asyncio

from fastapi import APIRouter, Request, Response

from sapwood.engine import fields
from sapwood.engine.core import Core
from sapwood.engine.delta import Delta
from sapwood.engine.job import Dialect, Job
from sapwood.protocol.errors import RequestError
from sapwood.protocol.messages import TokenLogprobs
from sapwood.server.body import Body, read_body
from sapwood.server.openai.echo import Echo
from sapwood.server.openai.fields import (
    CLIENT_NAMES,
    COMPLETION_FIELDS,
    native_request,
    tokenizer_of,
)
from sapwood.server.openai.replies import Json, OpenAIReplies
from sapwood.server.responses import respond

_DEFAULT_MAX_TOKENS = 16
_DIALECT = Dialect(
    names={
        **CLIENT_NAMES,
        "text": "prompt",
        "input_ids": "prompt",
        "max_new_tokens": "max_tokens",
        "top_logprobs_num": "logprobs",
    },
    raw_logprobs=True,
)


def routes(core: Core) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/completions")
    async def complete(request: Request) -> Response:
        replies = await asyncio.to_thread(_prepare, core, await read_body(request))
        return await respond(request, core, replies)

    return router


def _prepare(core: Core, body: Body) -> "_CompletionReplies":
    tokenizer = tokenizer_of(core)
    request = native_request(body, COMPLETION_FIELDS, id_prefix="cmpl-")
    prompt = body.get("prompt")
    if not isinstance(prompt, str | list) or prompt == []:
        raise RequestError("prompt", "must be text, token ids, or a list of either")
    is_list = isinstance(prompt, list) and isinstance(prompt[0], str | list)
    prompts = prompt if is_list else [prompt]
    request["text" if isinstance(prompts[0], str) else "input_ids"] = prompt

    max_tokens = body.get("max_tokens")
    request["sampling_params"]["max_new_tokens"] = (
        _DEFAULT_MAX_TOKENS if max_tokens is None else max_tokens
    )
    echo = fields.flag("echo", body.get("echo"))
    if body.get("logprobs") is not None and body["logprobs"] is not False:
        request["return_logprob"] = True
        request["top_logprobs_num"] = body["logprobs"]
        request["logprob_start_len"] = 0 if echo else -1

    job = core.prepare(request, _DIALECT)
    pairs = zip(job.prompts, prompts, strict=True)
    echoes = [Echo.of(checked, given, tokenizer) for checked, given in pairs] if echo else None
    return _CompletionReplies(core, job, body, request["rid"], echoes)


class _CompletionReplies(OpenAIReplies):
    whole_object = event_object = "text_completion"

    def __init__(
        self, core: Core, job: Job, body: Body, rid: object, echoes: list[Echo] | None
    ) -> None:
        super().__init__(core, job, body, rid)
        self._echoes = echoes  # one for each prompt

    def _content(self, delta: Delta, is_first: bool) -> Json:
        echo = self._echoes[delta.index // self.job.n] if self._echoes else None
        return {
            "text": echo.text + delta.text if echo and is_first else delta.text,
            "logprobs": self._logprobs(delta, echo, is_first) if self._has_logprobs else None,
        }

    def _logprobs(self, delta: Delta, echo: Echo | None, is_first: bool) -> Json:
        token_ids, offsets = delta.token_ids, delta.text_offsets
        scores: list[TokenLogprobs | None] = [*delta.logprobs]
        if echo:
            offsets = [len(echo.text) + offset for offset in offsets]
        if echo and is_first:
            # The first token has no score. An abort leaves later ones unscored and unlisted.
            num_listed = 1 + len(delta.prompt_logprobs)
            token_ids = self.job.prompt_of(delta.index).token_ids[:num_listed].tolist() + token_ids
            offsets = echo.offsets[:num_listed] + offsets
            scores = [None, *delta.prompt_logprobs, *scores]
        return {
            "tokens": [self._token_name(token_id) for token_id in token_ids],
            "token_logprobs": [score and score.logprob for score in scores],
            "top_logprobs": [score and self._top(score) for score in scores],
            "text_offset": offsets,
        }

    def _top(self, score: TokenLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, logprob in zip(score.top_ids, score.top_logprobs, strict=True):
            top.setdefault(self._token_name(token_id), logprob)  # of two alike, the likelier
        return top
