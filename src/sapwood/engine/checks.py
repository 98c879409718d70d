"""Turns the body of a native request into a `Job`, or refuses the whole of it."""

import json
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sapwood.engine import fields
from sapwood.engine.encoding import encode_lazily, overlong_start
from sapwood.engine.fields import INT64_MAX
from sapwood.engine.job import Dialect, Job, Params, Prompt, TokenIds
from sapwood.engine.params import check_params
from sapwood.protocol.errors import RequestError
from sapwood.protocol.messages import WorkerInfo
from sapwood.protocol.request import LogprobOptions
from sapwood.protocol.settings import Settings
from sapwood.text.tokenizer import Tokenizer

MAX_PROMPT_CHARACTERS = 1 << 23
MAX_TOP_LOGPROBS = 1024
MAX_ASKED_LOGPROBS = 1024
MAX_NAME_CHARACTERS = 256  # in a rid or a cache salt

# Sums over a request's choices, so that a small body cannot claim much memory or time.
MAX_CHOICES = 16_384
MAX_TOTAL_PROMPT_TOKENS = 1 << 26
MAX_TOTAL_LOGPROBS = 1 << 25
MAX_TOTAL_LISTED_IDS = 1 << 22  # the worker holds a copy of each list for each choice
MAX_PATTERN_LISTS = 64  # each item with sampling parameters of its own has its own matching time

UNSUPPORTED_FIELDS = (
    *("input_embeds", "image_data", "video_data", "audio_data", "modalities", "lora_path"),
    *("custom_logit_processor", "return_hidden_states", "return_routed_experts"),
    *("session_params", "session_id", "priority"),
)
# One value for the whole batch, or a list with one for each item.
_PER_ITEM = (
    *("sampling_params", "rid", "cache_salt", "extra_key"),
    *("return_logprob", "logprob_start_len", "top_logprobs_num", "token_ids_logprob"),
)
NATIVE_FIELDS = frozenset(
    {"text", "input_ids", "stream", "return_text_in_logprobs", "add_special_tokens"}
    | {*_PER_ITEM, *UNSUPPORTED_FIELDS}
)
_LISTS_OF_IDS: dict[str, Callable[[Prompt], int]] = {
    "logit_bias": lambda prompt: len(prompt.params.sampling.logit_bias),
    "stop_token_ids": lambda prompt: len(prompt.params.stop_token_ids),
    "token_ids_logprob": lambda prompt: len(prompt.logprobs.token_ids) if prompt.logprobs else 0,
}


class Checker:
    """Stands between callers and the worker, which trusts whatever gets past."""

    def __init__(self, settings: Settings, info: WorkerInfo, tokenizer: Tokenizer | None) -> None:
        self._settings = settings
        self._info = info
        self._tokenizer = tokenizer
        eos_ids = {*info.eos_token_ids, *(tokenizer.eos_ids if tokenizer else ())}
        self._eos_ids = frozenset(each for each in eos_ids if 0 <= each < info.vocab_size)
        is_pool = info.max_request_tokens < info.context_length
        holder = "the KV cache (--max-total-tokens)" if is_pool else "the model's context"
        self._capacity = f"{holder} holds {info.max_request_tokens}"

    def job(self, body: Mapping[str, Any], dialect: Dialect) -> Job:
        fields.refuse_if_set(body, UNSUPPORTED_FIELDS)
        stream = fields.flag("stream", body.get("stream"))
        name = "return_text_in_logprobs"
        if text_in_logprobs := fields.flag(name, body.get(name)):
            self._require_tokenizer(name)

        source, inputs, is_list = _inputs(body)
        _check_total(source, len(inputs), MAX_CHOICES, "choices", dialect)
        items = _items(body, len(inputs), is_list)
        params = self._all_params(items, is_list, dialect)
        n = params[0].n
        _check_total("n", len(inputs) * n, MAX_CHOICES, "choices", dialect)
        adds_special = fields.flag("add_special_tokens", body.get("add_special_tokens"), True)
        all_ids = iter(inputs)
        if source == "text":
            all_ids = self.encode(source, inputs, add_special_tokens=adds_special)

        prompts = []
        for index, item in enumerate(items):
            with _naming_item(index, is_list):
                ids = fields.token_ids(source, next(all_ids), self._info.vocab_size)
                prompts.append(self._prompt(source, ids, params[index], item, dialect))
        if len({prompt.rids[0] for prompt in prompts}) < len(prompts):
            raise RequestError("rid", "must differ between the items of a batch")
        num_tokens = n * sum(len(prompt.token_ids) for prompt in prompts)
        _check_total(source, num_tokens, MAX_TOTAL_PROMPT_TOKENS, "prompt tokens", dialect)
        num_logprobs = n * sum(map(_most_logprobs, prompts))
        _check_total("top_logprobs_num", num_logprobs, MAX_TOTAL_LOGPROBS, "logprobs", dialect)
        for name, count in _LISTS_OF_IDS.items():
            _check_total(name, n * sum(map(count, prompts)), MAX_TOTAL_LISTED_IDS, "ids", dialect)
        return Job(prompts, n, is_list or n > 1, stream, text_in_logprobs)

    def encode(
        self, name: str, texts: list[Any], *, add_special_tokens: bool = True
    ) -> Iterator[list[int]]:
        tokenizer = self._require_tokenizer(name)
        checked = []
        for index, text in enumerate(texts):
            with _naming_item(index, len(texts) > 1):
                text = fields.string(name, text, MAX_PROMPT_CHARACTERS)
                start = overlong_start(tokenizer, text, self._info.max_request_tokens)
                if start and not self._settings.allow_auto_truncate:
                    raise self._too_long(name, f"over {2 * self._info.max_request_tokens}")
                checked.append(start or text)
        encoded = encode_lazily(tokenizer, checked, add_special_tokens=add_special_tokens)
        return (self._in_vocabulary(name, ids) for ids in encoded)

    def _in_vocabulary(self, name: str, ids: list[int]) -> list[int]:
        if (highest := max(ids, default=0)) >= self._info.vocab_size:
            problem = (
                f"holds token {highest}, but the model has only {self._info.vocab_size} tokens"
            )
            raise RequestError(name, f"{problem}: remove it, or check --tokenizer-path")
        return ids

    def _require_tokenizer(self, name: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(name, "needs a tokenizer: use token ids under --skip-tokenizer-init")
        return self._tokenizer

    def _all_params(
        self, items: list[dict[str, Any]], is_list: bool, dialect: Dialect
    ) -> list[Params]:
        by_identity: dict[int, Params] = {}  # a batch usually shares one object
        all_params: list[Params] = []
        num_pattern_lists = 0
        for index, item in enumerate(items):
            given = item["sampling_params"]
            if id(given) not in by_identity:
                with _naming_item(index, is_list):
                    params = by_identity[id(given)] = self._params(given)
                num_pattern_lists += bool(params.stops and params.stops.patterns)
                _check_total("stop_regex", num_pattern_lists, MAX_PATTERN_LISTS, "lists", dialect)
            all_params.append(by_identity[id(given)])
        if len({params.n for params in by_identity.values()}) > 1:
            raise RequestError("n", "must be the same for every item of a batch")
        return all_params

    def _params(self, given: object) -> Params:
        params = check_params(
            given,
            vocab_size=self._info.vocab_size,
            eos_ids=self._eos_ids,
            stream_interval=self._settings.stream_interval,
        )
        if params.stops:
            self._require_tokenizer("stop" if params.stops.strings else "stop_regex")
        if params.min_new_tokens and len(params.stop_token_ids) == self._info.vocab_size:
            raise RequestError("min_new_tokens", "cannot be met when every token is a stop token")
        return params

    def _prompt(
        self, source: str, ids: TokenIds, params: Params, item: dict[str, Any], dialect: Dialect
    ) -> Prompt:
        if not len(ids) and not (dialect.allows_empty_prompt and params.max_new_tokens == 0):
            raise RequestError(source, "is empty: a prompt needs at least one token")
        ids, max_new_tokens = self._fit(source, ids, params)
        logprobs, logprob_start = self._logprobs(item, len(ids), dialect)
        rid = secrets.token_hex(16) if item["rid"] is None else _name("rid", item["rid"])
        if not rid:
            raise RequestError("rid", "is empty: give an id, or leave it out")
        salts = [_name(name, item[name]) for name in ("cache_salt", "extra_key")]
        return Prompt(
            rids=[rid] if params.n == 1 else [f"{rid}_{sample}" for sample in range(params.n)],
            token_ids=ids,
            params=params,
            max_new_tokens=max_new_tokens,
            min_new_tokens=min(params.min_new_tokens, max_new_tokens),
            logprobs=logprobs,
            logprob_start=logprob_start,
            cache_salt=json.dumps(salts) if any(salts) else "",  # no two pairs give one salt
        )

    def _fit(self, source: str, ids: TokenIds, params: Params) -> tuple[TokenIds, int]:
        """The prompt and its most new tokens, which together fit a request."""
        limit = self._info.max_request_tokens
        if self._settings.allow_auto_truncate:
            ids = ids[: limit - 1]
        elif len(ids) >= limit:
            raise self._too_long(source, len(ids))

        room = limit - len(ids)
        wanted = room if params.max_new_tokens is None else params.max_new_tokens
        for name, count in ("max_new_tokens", wanted), ("min_new_tokens", params.min_new_tokens):
            if count > room and not self._settings.allow_auto_truncate:
                raise RequestError(
                    name,
                    f"{len(ids)} prompt tokens and {count} new ones make {len(ids) + count}, "
                    f"but {self._capacity}: ask for at most {room}, or shorten the prompt",
                )
        return ids, min(wanted, room)

    def _too_long(self, source: str, count: int | str) -> RequestError:
        problem = f"has {count} tokens, but {self._capacity}, output included: shorten it"
        return RequestError(source, problem)

    def _logprobs(
        self, item: dict[str, Any], num_tokens: int, dialect: Dialect
    ) -> tuple[LogprobOptions | None, int]:
        is_wanted = fields.flag("return_logprob", item["return_logprob"])
        last_start = num_tokens if is_wanted else INT64_MAX
        start = fields.integer("logprob_start_len", item["logprob_start_len"], -1, last_start, -1)
        most_top = min(MAX_TOP_LOGPROBS, self._info.vocab_size)
        num_top = fields.integer("top_logprobs_num", item["top_logprobs_num"], 0, most_top, 0)
        asked_ids: list[int] = []
        if (asked := item["token_ids_logprob"]) is not None:
            asked_ids = fields.token_ids(
                "token_ids_logprob", asked, self._info.vocab_size, MAX_ASKED_LOGPROBS
            ).tolist()
        if not is_wanted:
            return None, num_tokens
        start = num_tokens if start == -1 else start
        prompt_start = start if start < num_tokens - 1 else None  # else no token follows it
        return LogprobOptions(prompt_start, num_top, asked_ids, dialect.raw_logprobs), start


def _inputs(body: Mapping[str, Any]) -> tuple[str, list[Any], bool]:
    """The field that holds the prompts, the prompts, and whether they came as a list."""
    text, ids = body.get("text"), body.get("input_ids")
    if (text is None) == (ids is None):
        raise RequestError("text", "give either this field or input_ids, and not both")
    if text is None:
        is_list = _is_nested(ids)
        return "input_ids", [*body["input_ids"]] if is_list else [ids], is_list
    if not fields.is_list(text):
        return "text", [text], False
    if not len(text):
        raise RequestError("text", "is an empty list: give at least one prompt")
    return "text", [*text], True


def _is_nested(value: Any) -> bool:
    return fields.is_list(value) and len(value) > 0 and fields.is_list(value[0])


def _check_total(name: str, total: int, limit: int, unit: str, dialect: Dialect) -> None:
    if total > limit and not dialect.is_trusted:
        problem = f"the request asks for {total} {unit} in all, but the limit is {limit}"
        raise RequestError(name, f"{problem}: split it, or ask for less")


def _most_logprobs(prompt: Prompt) -> int:
    if prompt.logprobs is None:
        return 0
    num_positions = len(prompt.token_ids) - prompt.logprob_start + prompt.max_new_tokens
    return num_positions * (1 + prompt.logprobs.num_top + len(prompt.logprobs.token_ids))


def _items(body: Mapping[str, Any], count: int, is_list: bool) -> list[dict[str, Any]]:
    """Each prompt's values of the fields that may differ within a batch."""
    columns = []
    for name in _PER_ITEM:
        value: Any = body.get(name)
        is_column = is_list and fields.is_list(value)
        if is_column and name == "token_ids_logprob":  # one item's value is a list already
            is_column = len(value) > 0 and (value[0] is None or _is_nested(value))
        if is_column and len(value) != count:
            raise RequestError(name, f"has {len(value)} values for {count} prompts")
        if name == "rid" and is_list and isinstance(value, str) and value:
            columns.append([f"{value}_{index}" for index in range(count)])
        else:
            columns.append(value if is_column else [value] * count)
    return [dict(zip(_PER_ITEM, row, strict=True)) for row in zip(*columns, strict=True)]


def _name(field: str, value: object) -> str:
    return "" if value is None else fields.string(field, value, MAX_NAME_CHARACTERS)


@contextmanager
def _naming_item(index: int, in_batch: bool) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if not in_batch:
            raise
        raise RequestError(error.field, f"{error.problem} (item {index} of the batch)") from None
