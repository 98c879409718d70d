"""/v1/completions."""

import asyncio

from fastapi import APIRouter, Request, Response

from sapwood.engine.core import Core
from sapwood.engine.inputs import fields
from sapwood.engine.inputs.job import Dialect, Job
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.errors import RequestError
from sapwood.protocol.json import Json
from sapwood.protocol.messages import TokenLogprobs
from sapwood.server.common.spellings import constraint_of
from sapwood.server.http.body import Body, read_body
from sapwood.server.http.description import described
from sapwood.server.http.guard import caller_of
from sapwood.server.http.responses import respond
from sapwood.server.openai import shapes
from sapwood.server.openai.echo import Echo
from sapwood.server.openai.fields import (
    COMPLETION_FIELDS,
    client_names,
    native_request,
    tokenizer_of,
)
from sapwood.server.openai.replies import OpenAIReplies, end_of
from sapwood.text.parts import End

_DEFAULT_MAX_TOKENS = 16
_NAMES = {
    "text": "prompt",
    "input_ids": "prompt",
    "max_new_tokens": "max_tokens",
    "top_logprobs_num": "logprobs",
}


def routes(core: Core) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/completions")
    @described("Continues a prompt, or a list of them.", **shapes.COMPLETIONS)
    async def complete(request: Request) -> Response:
        replies = await asyncio.to_thread(
            prepare_completion, core, await read_body(request), caller_of(request).tenant
        )
        return await respond(request, core, replies)

    return router


def prepare_completion(core: Core, body: Body, tenant: str) -> "CompletionReplies":
    """Checks and tokenizes a body. Blocks."""
    tokenizer = tokenizer_of(core)
    request = native_request(core, body, COMPLETION_FIELDS, id_prefix="cmpl-")
    prompt = body.get("prompt")
    if not isinstance(prompt, str | list) or prompt == []:
        raise RequestError("prompt", "must be text, token ids, or a list of either")
    is_list = isinstance(prompt, list) and isinstance(prompt[0], str | list)
    prompts = prompt if is_list else [prompt]
    request["text" if isinstance(prompts[0], str) else "input_ids"] = prompt
    request |= {name: body.get(name) for name in ("image_data", "video_data", "add_special_tokens")}

    params = request["sampling_params"]
    params.setdefault("max_new_tokens", _DEFAULT_MAX_TOKENS)
    if body.get("max_tokens") is not None:
        params["max_new_tokens"] = body["max_tokens"]
    if constraint := constraint_of(body):
        params |= constraint.params
    echo = fields.flag("echo", body.get("echo"))
    if body.get("logprobs") is not None and body["logprobs"] is not False:
        request["return_logprob"] = True
        request["top_logprobs_num"] = body["logprobs"]
        request["logprob_start_len"] = 0 if echo else -1

    job = core.prepare(
        request, Dialect(client_names(constraint) | _NAMES, raw_logprobs=True), tenant
    )
    pairs = zip(job.prompts, prompts, strict=True)
    echoes = [Echo.of(checked, given, tokenizer) for checked, given in pairs] if echo else None
    return CompletionReplies(core, job, body, request["rid"], echoes)


class CompletionReplies(OpenAIReplies):
    whole_object = event_object = "text_completion"

    def __init__(
        self, core: Core, job: Job, body: Body, rid: object, echoes: list[Echo] | None
    ) -> None:
        super().__init__(core, job, body, rid)
        self._echoes = echoes  # one for each prompt

    def _contents(self, delta: Delta, is_first: bool) -> tuple[list[Json], End | None]:
        end = end_of(delta)
        echo = self._echoes[delta.index // self.job.n] if self._echoes else None
        content = {
            "text": echo.text + delta.text if echo and is_first else delta.text,
            "logprobs": self._logprobs(delta, echo, is_first) if self._has_logprobs else None,
        }
        return [content], end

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
