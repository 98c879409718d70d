"""Between text and token ids: /v1/tokenize, /v1/detokenize and /tokenizer_info."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from sapwood.engine.core import Core
from sapwood.engine.inputs.generate_input import MAX_CHOICES
from sapwood.engine.inputs.token_ids import checked_ids
from sapwood.protocol.errors import RequestError
from sapwood.protocol.schema import Count, doc, shaped
from sapwood.server.common.conversation import prompt_of
from sapwood.server.common.generating import tokenizer_of
from sapwood.server.http.call import HttpCall
from sapwood.server.http.routing import Routes
from sapwood.server.openai.chat import ChatBody
from sapwood.text.messages import ChatMessages

MAX_CHARACTERS = 1 << 21  # in all of a request's texts, which need not fit the model's context
MAX_TOKENS = 1 << 21

routes = Routes()

_Ids = Annotated[Any, shaped(list[Count], list[list[Count]])]


class TokenizeBody(ChatBody, kw_only=True):
    """Give `prompt`, or else the body of a chat request."""

    generates = False

    prompt: str | Annotated[list[str], Meta(max_length=MAX_CHOICES)] | None = None
    add_special_tokens: Annotated[bool, doc("Only for `prompt`. True by default.")] | None = None
    messages: Annotated[Any, shaped(ChatMessages)] = None


class Tokenized(Struct):
    tokens: _Ids
    count: int | list[int]
    max_model_len: int


class DetokenizeBody(Struct):
    tokens: _Ids
    model: str | None = None
    skip_special_tokens: bool = True


class Detokenized(Struct):
    text: str | list[str]  # which SGLang's clients read
    prompt: str | list[str]  # and vLLM's


class TokenizerInfo(Struct):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None


@routes.add("POST", "/v1/tokenize", "/tokenize", example={"prompt": "Oaks grow"})
async def tokenize(call: HttpCall, body: TokenizeBody) -> Tokenized:
    """Gives the token ids of a prompt, of a list of prompts, or of chat messages."""
    core = await call.model(body.model)
    all_ids = await call.run(_tokenize, core, body)
    length = core.info.recipe.longest(core.info.max_request_tokens)
    if isinstance(body.prompt, list):
        return Tokenized(all_ids, list(map(len, all_ids)), length)
    return Tokenized(all_ids[0], len(all_ids[0]), length)


@routes.add("POST", "/v1/detokenize", "/detokenize", example={"tokens": [5, 6]})
async def detokenize(call: HttpCall, body: DetokenizeBody) -> Detokenized:
    """Gives the text of token ids, or of a list of lists of them."""
    text = await call.run(_detokenize, await call.model(body.model), body)
    return Detokenized(text, text)


@routes.add("GET", "/tokenizer_info")
async def tokenizer_info(call: HttpCall) -> TokenizerInfo:
    """Gives the special tokens and the chat template, for clients that load no tokenizer."""
    core = await call.model()
    named, template = tokenizer_of(core).named_tokens, core.chat_template
    bos, eos, pad, unk = (named.get(f"{kind}_token") for kind in ("bos", "eos", "pad", "unk"))
    return TokenizerInfo(bos, eos, pad, unk, template.source if template else None)


def _tokenize(core: Core, body: TokenizeBody) -> list[list[int]]:
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("prompt", "give either this field or messages, and not both")
    if body.prompt is None:
        if body.add_special_tokens:
            raise RequestError("add_special_tokens", "the chat template adds those: leave it out")
        return [prompt_of(core, body.conversation(), only_counts=True)[0].token_ids]
    texts = body.prompt if isinstance(body.prompt, list) else [body.prompt]
    if sum(map(len, texts)) > MAX_CHARACTERS:
        raise RequestError("prompt", f"has over {MAX_CHARACTERS} characters in all: split it")
    adds = body.add_special_tokens is not False
    return list(core.encode("prompt", texts, add_special_tokens=adds, only_counts=True))


def _detokenize(core: Core, body: DetokenizeBody) -> str | list[str]:
    tokenizer, tokens, skips = tokenizer_of(core), body.tokens, body.skip_special_tokens
    is_list = isinstance(tokens, list) and bool(tokens) and isinstance(tokens[0], list)
    rows = tokens if is_list else [tokens]
    if len(rows) > MAX_CHOICES:
        raise RequestError("tokens", f"has {len(rows)} lists, but the limit is {MAX_CHOICES}")
    all_ids = [checked_ids("tokens", row, core.info.vocab_size, MAX_TOKENS) for row in rows]
    if sum(map(len, all_ids)) > MAX_TOKENS:
        raise RequestError("tokens", f"has over {MAX_TOKENS} token ids in all: split it")
    texts = [tokenizer.decode(ids.tolist(), skip_special_tokens=skips) for ids in all_ids]
    return texts if is_list else texts[0]
