"""Between text and token ids: /v1/tokenize, /v1/detokenize and /tokenizer_info."""

import asyncio
from collections.abc import Callable

from fastapi import APIRouter, Request, Response

from sapwood.engine.core import Core
from sapwood.engine.inputs import fields
from sapwood.engine.inputs.checks import MAX_CHOICES
from sapwood.protocol.errors import RequestError
from sapwood.server.common.unknown import warn_of_unknown
from sapwood.server.http.body import Body, read_body
from sapwood.server.http.description import described
from sapwood.server.http.responses import json_response
from sapwood.server.openai import shapes
from sapwood.server.openai.chat import prompt_of
from sapwood.server.openai.fields import tokenizer_of

MAX_CHARACTERS = 1 << 21  # in all of a request's texts, which need not fit the model's context
MAX_TOKENS = 1 << 21

_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
_IDS = ([int], [[int]])
_TOKENIZE = {
    "model": str,
    "prompt": (str, [str]),
    "add_special_tokens": bool,
    "messages": shapes.MESSAGES,
    **shapes.PROMPT_OPTIONS,
}
_DETOKENIZE = {"model": str, "tokens!": _IDS, "skip_special_tokens": bool}


def routes(core: Core) -> APIRouter:
    router = APIRouter()

    async def answer(request: Request, work: Callable[[Core, Body], Body]) -> Response:
        return json_response(await asyncio.to_thread(work, core, await read_body(request)))

    @router.post("/tokenize")
    @router.post("/v1/tokenize")
    @described(
        "Gives the token ids of a prompt, of a list of prompts, or of chat messages.",
        body=_TOKENIZE,
        example={"prompt": "Oaks grow"},
        reply={"tokens!": _IDS, "count!": (int, [int]), "max_model_len!": int},
    )
    async def tokenize(request: Request) -> Response:
        return await answer(request, _tokenize)

    @router.post("/detokenize")
    @router.post("/v1/detokenize")
    @described(
        "Gives the text of token ids, or of a list of lists of them.",
        body=_DETOKENIZE,
        example={"tokens": [5, 6]},
        reply=dict.fromkeys(("text!", "prompt!"), (str, [str])),
    )
    async def detokenize(request: Request) -> Response:
        return await answer(request, _detokenize)

    @router.get("/tokenizer_info")
    @described(
        "Gives the special tokens and the chat template, for clients that load no tokenizer.",
        reply=dict.fromkeys((*_NAMED_TOKENS, "chat_template"), str),
    )
    async def tokenizer_info() -> Response:
        named, template = tokenizer_of(core).named_tokens, core.chat_template
        info = {name: named.get(name) for name in _NAMED_TOKENS}
        return json_response(info | {"chat_template": template and template.source})

    return router


def _tokenize(core: Core, body: Body) -> Body:
    warn_of_unknown(body, _TOKENIZE.keys())
    prompt = body.get("prompt")
    adds = fields.flag("add_special_tokens", body.get("add_special_tokens"), prompt is not None)
    if (prompt is None) == (body.get("messages") is None):
        raise RequestError("prompt", "give either this field or messages, and not both")
    if prompt is None:
        if adds:
            raise RequestError("add_special_tokens", "the chat template adds those: leave it out")
        all_ids = [prompt_of(core, body, only_counts=True)[0].token_ids]
    else:
        texts = prompt if isinstance(prompt, list) else [prompt]
        if len(texts) > MAX_CHOICES:
            raise RequestError("prompt", f"has {len(texts)} texts, but the limit is {MAX_CHOICES}")
        if sum(len(fields.string("prompt", t, MAX_CHARACTERS)) for t in texts) > MAX_CHARACTERS:
            raise RequestError("prompt", f"has over {MAX_CHARACTERS} characters in all: split it")
        all_ids = list(core.encode("prompt", texts, add_special_tokens=adds, only_counts=True))
    is_list = isinstance(prompt, list)
    return {
        "tokens": all_ids if is_list else all_ids[0],
        "count": list(map(len, all_ids)) if is_list else len(all_ids[0]),
        "max_model_len": core.info.max_request_tokens,
    }


def _detokenize(core: Core, body: Body) -> Body:
    warn_of_unknown(body, {name.removesuffix("!") for name in _DETOKENIZE})
    tokenizer, tokens = tokenizer_of(core), body.get("tokens")
    skips = fields.flag("skip_special_tokens", body.get("skip_special_tokens"), True)
    is_list = isinstance(tokens, list) and bool(tokens) and isinstance(tokens[0], list)
    rows = tokens if isinstance(tokens, list) and is_list else [tokens]
    if len(rows) > MAX_CHOICES:
        raise RequestError("tokens", f"has {len(rows)} lists, but the limit is {MAX_CHOICES}")
    all_ids = [fields.token_ids("tokens", row, core.info.vocab_size, MAX_TOKENS) for row in rows]
    if sum(map(len, all_ids)) > MAX_TOKENS:
        raise RequestError("tokens", f"has over {MAX_TOKENS} token ids in all: split it")
    texts = [tokenizer.decode(ids.tolist(), skip_special_tokens=skips) for ids in all_ids]
    # SGLang's clients read the first name, and vLLM's the second.
    return dict.fromkeys(("text", "prompt"), texts if is_list else texts[0])
