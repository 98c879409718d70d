"""Makes a `Context` of each prompt: from text, ids or embeddings, with its images and videos."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from sapwood.engine.inputs import fields
from sapwood.engine.inputs.context import Context
from sapwood.engine.inputs.encoding import Encoder, encode_lazily, overlong_start
from sapwood.engine.inputs.items import MEDIA_FIELDS, Inputs, Item, naming_item
from sapwood.engine.inputs.media import Media
from sapwood.protocol.errors import RequestError
from sapwood.protocol.messages import WorkerInfo
from sapwood.protocol.request import Array, Span
from sapwood.protocol.settings import Settings
from sapwood.text.tokenizer import Tokenizer

MAX_PROMPT_CHARACTERS = 1 << 23
MAX_COUNTED_TOKENS = 1 << 19  # of a text that is not run, unless twice the context is more
MAX_EMBEDDING_VALUE = 1e4  # well within float16


class PromptReader:
    def __init__(
        self, settings: Settings, info: WorkerInfo, tokenizer: Tokenizer | None, media: Media | None
    ) -> None:
        self._truncates = settings.allow_auto_truncate
        self._info = info
        self._tokenizer = tokenizer
        self._media = media
        self._num_ids = media.vocab_size(info.vocab_size) if media else info.vocab_size
        holder = {
            info.max_total_tokens: "the KV cache (--max-total-tokens)",
            info.context_length: "the model's context",
        }.get(info.max_request_tokens, "one step (--max-prefill-tokens, and free memory)")
        self.capacity = f"{holder} holds {info.max_request_tokens}"

    def contexts(
        self, inputs: Inputs, items: list[Item], *, add_special_tokens: bool, is_trusted: bool
    ) -> Iterator[Context]:
        """Lazily, so that the caller can refuse an early prompt before later ones cost anything."""
        source, prompts, is_list = inputs
        values: Iterator[Any] = iter(prompts)
        if source == "text":
            values = self.encode(source, prompts, add_special_tokens=add_special_tokens)
        media = None if source == "input_embeds" else self._media
        reader = media and media.reader(is_trusted=is_trusted)
        for index, (value, item) in enumerate(zip(values, items, strict=True)):
            with naming_item(index, is_list):
                if not media:
                    self._refuse_media(item)
                if source == "input_embeds":
                    yield _embedded(value, self._info.hidden_size)
                    continue
                ids = fields.token_ids(source, self._bounded(source, value), self._num_ids)
                if not (media and reader):
                    yield Context(ids)
                    continue
                images, videos, modalities = (item[name] for name in MEDIA_FIELDS)
                limit = self._info.max_request_tokens
                ids, spans, positions = media.expand(ids, images, videos, modalities, limit, reader)
                if self._num_ids > self._info.vocab_size:
                    ids = fields.token_ids(source, ids, self._info.vocab_size)
                yield Context(ids, tuple(spans), positions)

    def encode(
        self,
        name: str,
        texts: list[Any],
        *,
        add_special_tokens: bool = True,
        only_counts: bool = False,
        encoder: Encoder | None = None,
    ) -> Iterator[list[int]]:
        """Lazily. With `only_counts` they need not fit the context, but share one limit."""
        encoder = encoder or self.require_tokenizer(name)
        checked = []
        for index, text in enumerate(texts):
            with naming_item(index, len(texts) > 1):
                checked.append(fields.string(name, text, MAX_PROMPT_CHARACTERS))
        if only_counts:
            limit = max(MAX_COUNTED_TOKENS, 2 * self._info.max_request_tokens)
            if overlong_start(encoder, "".join(checked), limit):
                raise RequestError(name, f"has over {limit} tokens, too many to count: split it")
            return encode_lazily(encoder, checked, add_special_tokens=add_special_tokens)
        bounded = self._bounded_texts(name, checked, encoder)
        encoded = encode_lazily(encoder, bounded, add_special_tokens=add_special_tokens)
        return (self._in_vocabulary(name, ids) for ids in encoded)

    def without_bos(self, context: Context) -> Context:
        """Only a token that the tokenizer itself puts first counts: a chat may start with any."""
        bos = self._tokenizer.encode([""])[0][:1] if self._tokenizer else []
        starts_with_span = context.spans and context.spans[0].start == 0
        if not bos or starts_with_span or context.token_ids[:1].tolist() != bos:
            return context
        return context.without_first()

    def require_tokenizer(self, name: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(name, "needs a tokenizer: use token ids under --skip-tokenizer-init")
        return self._tokenizer

    def too_long(self, source: str, count: int | str) -> RequestError:
        problem = f"has {count} tokens, but {self.capacity}, output included: shorten it"
        return RequestError(source, problem)

    def _bounded_texts(self, name: str, texts: list[str], encoder: Encoder) -> Iterator[str]:
        limit = self._info.max_request_tokens
        for index, text in enumerate(texts):
            with naming_item(index, len(texts) > 1):
                start = overlong_start(encoder, text, limit)
                if start and not self._truncates:
                    raise self.too_long(name, f"over {limit}")
            yield start or text

    def _bounded(self, source: str, ids: Any) -> Any:
        """Checking millions of ids would hold the GIL, and they cannot fit anyway."""
        limit = self._info.max_request_tokens
        if not fields.is_list(ids) or len(ids) <= 2 * limit:
            return ids
        if self._truncates and not self._media:  # a cut could part an image from its placeholder
            return ids[: 2 * limit]
        raise self.too_long(source, len(ids))

    def _in_vocabulary(self, name: str, ids: list[int]) -> list[int]:
        if (highest := max(ids, default=0)) >= self._num_ids:
            problem = f"holds token {highest}, but the model has only {self._num_ids} tokens"
            raise RequestError(name, f"{problem}: remove it, or check --tokenizer-path")
        return ids

    def _refuse_media(self, item: Item) -> None:
        for name in ("image_data", "video_data"):
            if fields.is_set(item[name]):
                reason = (
                    "cannot go with input_embeds" if self._media else "this model reads only text"
                )
                raise RequestError(name, f"{reason}: leave it out")


def _embedded(value: object, hidden_size: int) -> Context:
    try:
        rows = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):  # ragged, or a tensor that numpy cannot view
        rows = np.zeros(0)
    if (
        rows.dtype.kind not in "fi"
        or rows.ndim != 2
        or rows.shape[1] != hidden_size
        or not len(rows)
    ):
        raise RequestError("input_embeds", f"must be one or more rows of {hidden_size} numbers")
    if not np.abs(rows, dtype=float).max() <= MAX_EMBEDDING_VALUE:  # NaN too
        raise RequestError("input_embeds", f"must lie within ±{MAX_EMBEDDING_VALUE:g}")
    array = Array.of(rows.astype(np.float32))
    span = Span(0, len(rows), hashlib.sha256(array.data).digest(), {"embeddings": array})
    return Context(np.zeros(len(rows), np.int32), (span,))
