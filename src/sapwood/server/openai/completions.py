"""/v1/completions."""

import secrets
from typing import Annotated, Any, Self

from msgspec import UNSET, Struct
from starlette.responses import Response

from sapwood.engine.core import Core
from sapwood.engine.inputs.generate_input import MediaData
from sapwood.engine.inputs.token_ids import is_one_prompt
from sapwood.engine.outputs.delta import Delta
from sapwood.protocol.errors import renamed
from sapwood.protocol.json import Json
from sapwood.protocol.messages import TokenLogprobs
from sapwood.protocol.schema import Count, doc, shaped
from sapwood.server.common.generating import (
    GeneratingBody,
    check_outcome,
    prompt_fields,
    token_name,
    tokenizer_of,
)
from sapwood.server.common.running import respond
from sapwood.server.http.call import HttpCall
from sapwood.server.http.intake import Slow
from sapwood.server.http.routing import Routes
from sapwood.server.openai.echo import Echo
from sapwood.server.openai.replies import BaseChoice, CompletionReply, OpenAIReplies

_DEFAULT_MAX_TOKENS = 16
_NAMES = {"text": "prompt", "input_ids": "prompt", "top_logprobs_num": "logprobs"}

routes = Routes()

TextsOrIds = Annotated[Any, shaped(str, list[str], list[Count], list[list[Count]])]


class CompletionBody(GeneratingBody, kw_only=True):
    prompt: TextsOrIds
    image_data: MediaData = None
    video_data: MediaData = None
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Annotated[Count, doc("How many of the likeliest tokens to list.")] | None = None

    @classmethod
    def read(cls, given: Json) -> Self:
        return super().read(given | {"logprobs": None} if given.get("logprobs") is False else given)

    @property
    def slow(self) -> Slow | None:
        if self.image_data or self.video_data:
            return "media"
        return "grammar" if self.asked_constraint else None


class TextLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(BaseChoice, kw_only=True):
    text: str
    logprobs: TextLogprobs | None


@routes.add(
    "POST",
    "/v1/completions",
    example={"prompt": "Oaks grow", "max_tokens": 8},
    reply=CompletionReply[TextChoice],
    events=CompletionReply[TextChoice],
)
async def complete(call: HttpCall, body: CompletionBody) -> Response:
    """Continues a prompt, or a list of them."""
    core = await call.model(body.model)
    has_more = body.echo or body.stop_regex or body.session_params
    is_plain = is_one_prompt(body.prompt) and not has_more
    return await respond(call, core, CompletionReplies, body, body.slow, is_plain=is_plain)


class CompletionReplies(OpenAIReplies):
    whole_object = event_object = "text_completion"

    def __init__(self, core: Core, body: CompletionBody, tenant: str) -> None:
        """Checks and tokenizes the body. Blocks."""
        self._tokenizer = tokenizer_of(core)
        with renamed(body.client_names(body.asked_constraint) | _NAMES):
            params = body.params(body.asked_constraint).over(
                core.settings.preferred_sampling_params
            )
            if params.max_new_tokens is UNSET:
                params.max_new_tokens = _DEFAULT_MAX_TOKENS
            job = body.job(
                core,
                tenant,
                f"cmpl-{secrets.token_hex(16)}",
                add_special_tokens=body.add_special_tokens,
                sampling_params=params,
                return_logprob=body.logprobs is not None,
                top_logprobs_num=body.logprobs,
                logprob_start_len=0 if body.echo else -1,
                **prompt_fields("prompt", body.prompt),
            )
        super().__init__(core, job, body)
        is_list = isinstance(body.prompt, list) and isinstance(body.prompt[0], str | list)
        pairs = zip(job.prompts, body.prompt if is_list else [body.prompt], strict=True)
        self._echoes = [Echo.of(*pair, self._tokenizer) for pair in pairs] if body.echo else None

    def _contents(self, delta: Delta, is_first: bool) -> list[BaseChoice]:
        check_outcome(delta)
        echo = self._echoes[delta.index // self.job.n] if self._echoes else None
        text = echo.text + delta.text if echo and is_first else delta.text
        logprobs = self._logprobs(delta, echo, is_first) if self._has_logprobs else None
        return [TextChoice(index=delta.index, text=text, logprobs=logprobs)]

    def _logprobs(self, delta: Delta, echo: Echo | None, is_first: bool) -> TextLogprobs:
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
        return TextLogprobs(
            tokens=[token_name(self._tokenizer, token_id) for token_id in token_ids],
            token_logprobs=[score.logprob if score else None for score in scores],
            top_logprobs=[self._top(score) if score else None for score in scores],
            text_offset=offsets,
        )

    def _top(self, score: TokenLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, logprob in zip(score.top_ids, score.top_logprobs, strict=True):
            top.setdefault(token_name(self._tokenizer, token_id), logprob)  # of two, the likelier
        return top
