"""Makes a `Context` of each prompt: from text, ids or embeddings, with its images and videos."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace

from sapwood.engine.inputs.context import Context
from sapwood.engine.inputs.encoding import TextEncoder, encode_lazily, overlong_start
from sapwood.engine.inputs.generate_input import (
    MAX_PROMPT_CHARACTERS,
    GenerateInput,
    Inputs,
    listed,
    naming_item,
)
from sapwood.engine.inputs.job import JobOptions
from sapwood.engine.inputs.media import MediaExpander
from sapwood.engine.inputs.token_ids import checked_ids, is_list
from sapwood.protocol.errors import ContextOverflowError, RequestError
from sapwood.protocol.messages import WorkerInfo
from sapwood.protocol.request import Array, Span
from sapwood.protocol.schema import is_set, valid_text
from sapwood.protocol.settings import ModelSettings
from sapwood.text.tokenizer import Tokenizer

MAX_COUNTED_TOKENS = 1 << 19  # of a text that is not run, unless twice the context is more
_LEAST_LONGEST_TOKEN = 32  # characters: room for what a tokenizer drops, such as white space
MAX_EMBEDDING_VALUE = 1e4  # well within float16


class PromptReader:
    def __init__(
        self,
        settings: ModelSettings,
        info: WorkerInfo,
        tokenizer: Tokenizer | None,
        media: MediaExpander | None,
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

    def contexts(self, given: Inputs, options: JobOptions) -> Iterator[Context]:
        """Lazily, so that the caller can refuse an early prompt before later ones cost anything."""
        inputs = listed(given)
        source = inputs[0].source
        values: Any = [getattr(each, source) for each in inputs]
        if source == "text":
            is_cut, adds = bool(inputs[0].truncate_prompt_tokens), options.add_special_tokens
            if len(values) > 1 and not (self._truncates or is_cut):
                self._try_longest(values, adds)
            values = self.encode(source, values, add_special_tokens=adds, only_counts=is_cut)
        media = None if source == "input_embeds" else self._media
        reader = media and media.reader(is_trusted=options.is_trusted)
        for index, (value, each) in enumerate(zip(values, inputs, strict=True)):
            with naming_item(index, given is inputs):
                if not media:
                    self._refuse_media(each)
                if source == "input_embeds":
                    yield _embedded(value, self._info)
                    continue
                if each.truncate_prompt_tokens and is_list(value):
                    value, each = self._truncated(value, each)
                ids = checked_ids(source, self._bounded(source, value), self._num_ids)
                if not (media and reader):
                    yield Context(ids, resume_hints=each.resume_hints)
                    continue
                shown, limit = (each.image_data, each.video_data), self._info.max_request_tokens
                ids, spans, positions, hints = media.expand(
                    ids, *shown, each.modalities, limit, reader, each.resume_hints
                )
                if self._num_ids > self._info.vocab_size:
                    ids = checked_ids(source, ids, self._info.vocab_size)
                yield Context(ids, tuple(spans), positions, hints)

    def encode(
        self,
        name: str,
        texts: list[str],
        *,
        add_special_tokens: bool = True,
        only_counts: bool = False,
        encoder: TextEncoder | None = None,
    ) -> Iterator[list[int]]:
        """Lazily. With `only_counts` they need not fit the context, but share one limit."""
        encoder = encoder or self.require_tokenizer(name)
        for index, text in enumerate(texts):
            with naming_item(index, len(texts) > 1):
                if len(valid_text(text, name)) > MAX_PROMPT_CHARACTERS:
                    problem = f"has {len(text)} characters, but the limit is"
                    raise RequestError(name, f"{problem} {MAX_PROMPT_CHARACTERS}")
        if only_counts:
            limit = max(MAX_COUNTED_TOKENS, 2 * self._info.max_request_tokens)
            if overlong_start(encoder, "".join(texts), limit):
                raise RequestError(name, f"has over {limit} tokens, too many to count: split it")
            return encode_lazily(encoder, texts, add_special_tokens=add_special_tokens)
        bounded = self._bounded_texts(name, texts, encoder)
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

    def too_long(self, source: str, count: int | None) -> ContextOverflowError:
        """With no `count`, the prompt was read only until it was known not to fit."""
        limit = self._info.max_request_tokens
        problem = f"has {count or f'over {limit}'} tokens, but {self.capacity}, output included"
        return ContextOverflowError(source, f"{problem}: shorten it", count or limit + 1, limit)

    def _bounded_texts(self, name: str, texts: list[str], encoder: TextEncoder) -> list[str]:
        """Longest first, so that a batch is most likely refused before much of it is read."""
        limit, bounded = self._info.max_request_tokens, texts.copy()
        long = [index for index, text in enumerate(texts) if 4 * len(text) > limit]
        for index in sorted(long, key=lambda index: -len(texts[index])):
            with naming_item(index, len(texts) > 1):
                text = texts[index]
                is_long = len(text) > limit * _LEAST_LONGEST_TOKEN
                if is_long and len(text) > (most := limit * self._longest_token):
                    if not self._truncates:
                        problem = f"has {len(text)} characters, but {self.capacity} tokens"
                        problem += f", so at most {most} fit: shorten it"
                        raise ContextOverflowError(name, problem, limit + 1, limit)
                    text = text[:most]
                start = overlong_start(encoder, text, limit)
                if start and not self._truncates:
                    raise self.too_long(name, None)
                bounded[index] = start or text
        return bounded

    @cached_property
    def _longest_token(self) -> int:
        return max(self.require_tokenizer("text").longest_token(), _LEAST_LONGEST_TOKEN)

    def _try_longest(self, texts: list[str], add_special_tokens: bool) -> None:
        """Refuses a batch at once for the text that is likeliest not to fit."""
        index = max(range(len(texts)), key=lambda index: len(texts[index]))
        if len(texts[index]) > self._info.max_request_tokens:
            with naming_item(index, in_batch=True):
                (ids,) = self.encode("text", [texts[index]], add_special_tokens=add_special_tokens)
                if len(ids) > self._info.max_request_tokens:
                    raise self.too_long("text", len(ids))

    def _truncated(self, ids: Any, given: GenerateInput) -> tuple[Any, GenerateInput]:
        """As vLLM does: a model that generates keeps the end, and one that pools the start."""
        generates, kept = self._info.task == "generate", given.truncate_prompt_tokens
        if kept == -1:
            wanted = given.sampling_params and given.sampling_params.max_new_tokens
            reserved = wanted if isinstance(wanted, int) else 1
            limit = self._info.max_request_tokens
            kept = limit - (reserved if reserved < limit else 1) * generates
        if is_set(given.image_data) or is_set(given.video_data):
            raise RequestError("truncate_prompt_tokens", "could cut an image: leave it out")
        side = given.truncation_side or ("left" if generates else "right")
        start = max(len(ids) - kept, 0) if side == "left" else 0
        hints = tuple(each - start for each in given.resume_hints if 0 < each - start <= kept)
        return ids[start : start + kept], replace(given, resume_hints=hints)

    def _bounded(self, source: str, ids: Any) -> Any:
        """Checking millions of ids would hold the GIL, and they cannot fit anyway."""
        limit = self._info.max_request_tokens
        if not is_list(ids) or len(ids) <= 2 * limit:
            return ids
        if self._truncates and not self._media:  # a cut could part an image from its placeholder
            return ids[: 2 * limit]
        raise self.too_long(source, len(ids))

    def _in_vocabulary(self, name: str, ids: list[int]) -> list[int]:
        if (highest := max(ids, default=0)) >= self._num_ids:
            problem = f"holds token {highest}, but the model has only {self._num_ids} tokens"
            raise RequestError(name, f"{problem}: remove it, or check --tokenizer-path")
        return ids

    def _refuse_media(self, given: GenerateInput) -> None:
        for name in ("image_data", "video_data"):
            if is_set(getattr(given, name)):
                reason = (
                    "cannot go with input_embeds" if self._media else "this model reads only text"
                )
                raise RequestError(name, f"{reason}: leave it out")


def _embedded(value: object, info: WorkerInfo) -> Context:
    if info.needs_token_ids:
        problem = "cannot be used, since each of this model's layers also looks up a token's id"
        raise RequestError("input_embeds", f"{problem}: send text or input_ids")
    hidden_size = info.hidden_size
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
