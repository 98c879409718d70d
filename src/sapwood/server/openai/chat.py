"""/v1/chat/completions."""

import asyncio

from fastapi import APIRouter, Request, Response

from sapwood.engine import fields
from sapwood.engine.core import Core
from sapwood.engine.delta import Delta
from sapwood.engine.job import Dialect
from sapwood.protocol.errors import RequestError
from sapwood.server.body import Body, read_body
from sapwood.server.openai.fields import CHAT_FIELDS, CLIENT_NAMES, native_request
from sapwood.server.openai.replies import Json, OpenAIReplies
from sapwood.server.responses import respond

_NAMES = {**CLIENT_NAMES, "input_ids": "messages", "top_logprobs_num": "top_logprobs"}
_MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def routes(core: Core) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        replies = await asyncio.to_thread(_prepare, core, await read_body(request))
        return await respond(request, core, replies)

    return router


def _prepare(core: Core, body: Body) -> "_ChatReplies":
    request = native_request(body, CHAT_FIELDS, id_prefix="chatcmpl-")
    # Clients that serve old and new servers alike send both names, and then the newer counts.
    has_newer = body.get("max_completion_tokens") is not None
    limit_name = "max_completion_tokens" if has_newer else "max_tokens"
    request["sampling_params"] = {
        **_default_sampling(core),
        **request["sampling_params"],
        "max_new_tokens": body.get(limit_name),  # None: all the room that is left
    }
    request["return_logprob"] = fields.flag("logprobs", body.get("logprobs"))
    request["top_logprobs_num"] = body.get("top_logprobs")
    if request["top_logprobs_num"] and not request["return_logprob"]:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    continues = fields.flag("continue_final_message", body.get("continue_final_message"))
    request["input_ids"] = core.chat_prompt(
        body.get("messages"),
        template_kwargs=body.get("chat_template_kwargs"),
        continue_final_message=continues,
    )
    dialect = Dialect(names={**_NAMES, "max_new_tokens": limit_name}, raw_logprobs=True)
    return _ChatReplies(core, core.prepare(request, dialect), body, request["rid"])


def _default_sampling(core: Core) -> Body:
    if core.settings.sampling_defaults == "openai":
        return {}
    config = core.info.generation_config
    defaults = {name: config[name] for name in _MODEL_DEFAULTS if config.get(name) is not None}
    if defaults.get("top_k") == 0:  # how transformers spells "no limit"
        del defaults["top_k"]
    return defaults


class _ChatReplies(OpenAIReplies):
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def _opening(self, index: int) -> Json:
        delta = {"role": "assistant", "content": ""}
        ending = {"finish_reason": None, "matched_stop": None}
        return {"index": index, "delta": delta, "logprobs": None, **ending}

    def _content(self, delta: Delta, is_first: bool) -> Json:
        logprobs = {"content": self._logprobs(delta)} if self._has_logprobs else None
        if self.job.stream:
            return {"delta": {"content": delta.text}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": delta.text}, "logprobs": logprobs}

    def _logprobs(self, delta: Delta) -> list[Json]:
        return [
            {
                **self._entry(token_id, score.logprob),
                "top_logprobs": list(map(self._entry, score.top_ids, score.top_logprobs)),
            }
            for token_id, score in zip(delta.token_ids, delta.logprobs, strict=True)
        ]

    def _entry(self, token_id: int, logprob: float) -> Json:
        """A special token that the text skips has no bytes, so that the bytes join to the text."""
        skips_special = self.job.prompts[0].params.skip_special_tokens
        spelling = self._tokenizer.join_bytes([token_id], skip_special_tokens=skips_special)
        return {"token": self._token_name(token_id), "logprob": logprob, "bytes": list(spelling)}
