"""Turns the body of a native request into a `Job`, or refuses the whole of it."""

import json
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from sapwood.engine.adapters import Adapters
from sapwood.engine.inputs import fields
from sapwood.engine.inputs.context import Context
from sapwood.engine.inputs.fields import INT64_MAX
from sapwood.engine.inputs.grammars import Grammars
from sapwood.engine.inputs.items import (
    MEDIA_FIELDS,
    PER_ITEM,
    SOURCES,
    Item,
    inputs_of,
    items_of,
    naming_item,
)
from sapwood.engine.inputs.job import MAX_PRIORITY, Dialect, Job, Params, Prompt
from sapwood.engine.inputs.params import check_params
from sapwood.engine.inputs.reading import PromptReader
from sapwood.engine.inputs.sessions import NoSuchTurnError, Sessions, Turn, check_continuation
from sapwood.protocol.errors import RequestError, StartupError
from sapwood.protocol.messages import WorkerInfo
from sapwood.protocol.request import LogprobOptions
from sapwood.protocol.settings import Settings
from sapwood.protocol.tenants import ANONYMOUS
from sapwood.text.tokenizer import Tokenizer

MAX_TOP_LOGPROBS = 1024
MAX_ASKED_LOGPROBS = 1024
MAX_NAME_CHARACTERS = 256  # in a rid or a cache salt

# Sums over a request's choices, so that a small body cannot claim much memory or time.
MAX_CHOICES = 16_384
MAX_TOTAL_PROMPT_TOKENS = 1 << 26
MAX_TOTAL_LOGPROBS = 1 << 25
MAX_TOTAL_LISTED_IDS = 1 << 22  # the worker holds a copy of each list for each choice
MAX_PATTERN_LISTS = 64  # each item with sampling parameters of its own has its own matching time
MAX_CONSTRAINTS = 256  # and each constraint its own time to compile
MAX_TOTAL_BYTES = 1 << 30
MAX_TOTAL_VECTOR_VALUES = 1 << 25

UNSUPPORTED_FIELDS = ("audio_data", "return_routed_experts", "session_id")
_COMMON_FIELDS = (*SOURCES, "add_special_tokens", "log_metrics", *UNSUPPORTED_FIELDS)
NATIVE_FIELDS = frozenset({*_COMMON_FIELDS, *PER_ITEM, "stream", "return_text_in_logprobs"})
POOLING_FIELDS = frozenset(
    {*_COMMON_FIELDS, *MEDIA_FIELDS, "rid", "cache_salt", "extra_key", "priority", "lora_path"}
)


def _most_logprobs(prompt: Prompt) -> int:
    if prompt.logprobs is None:
        return 0
    num_positions = len(prompt.token_ids) - prompt.logprob_start + prompt.max_new_tokens
    return num_positions * (1 + prompt.logprobs.num_top + len(prompt.logprobs.token_ids))


# Field, what one choice claims through it, the limit of a request, and its unit.
_TOTALS: list[tuple[str, Callable[[Prompt], int], int, str]] = [
    ("top_logprobs_num", _most_logprobs, MAX_TOTAL_LOGPROBS, "logprobs"),
    ("logit_bias", lambda p: len(p.params.sampling.logit_bias), MAX_TOTAL_LISTED_IDS, "ids"),
    ("stop_token_ids", lambda p: len(p.params.stop_token_ids), MAX_TOTAL_LISTED_IDS, "ids"),
    (
        "token_ids_logprob",
        lambda p: len(p.logprobs.token_ids) if p.logprobs else 0,
        MAX_TOTAL_LISTED_IDS,
        "ids",
    ),
    (
        "n",
        lambda p: p.context.span_bytes + len(p.grammar) + len(p.params.custom_params or ""),
        MAX_TOTAL_BYTES,
        "bytes of media, grammars and custom_params",
    ),
]


class Checker:
    """Stands between callers and the worker, which trusts whatever gets past."""

    def __init__(
        self,
        settings: Settings,
        info: WorkerInfo,
        tokenizer: Tokenizer | None,
        reader: PromptReader,
        sessions: Mapping[str, Sessions],
        adapters: Adapters,
    ) -> None:
        self._settings = settings
        self._info = info
        self._reader = reader
        self._sessions = sessions
        self._adapters = adapters
        eos_ids = {*info.eos_token_ids, *(tokenizer.eos_ids if tokenizer else ())}
        self._eos_ids = frozenset(each for each in eos_ids if 0 <= each < info.vocab_size)
        pattern = settings.constrained_json_whitespace_pattern
        self.grammars = tokenizer and Grammars(tokenizer, info.vocab_size, self._eos_ids, pattern)
        with _blaming_preferred_params():
            self._grammar(self._params(None, Dialect()))

    def job(self, body: Mapping[str, Any], dialect: Dialect, tenant: str = ANONYMOUS) -> Job:
        body = self._for_task(body, dialect)
        fields.refuse_if_set(body, UNSUPPORTED_FIELDS)

        def flag(name: str, default: bool = False) -> bool:
            return fields.flag(name, body.get(name), default)

        stream, log_metrics = flag("stream"), flag("log_metrics", True)
        if text_in_logprobs := flag("return_text_in_logprobs"):
            self._reader.require_tokenizer("return_text_in_logprobs")
        source, _, is_list = inputs = inputs_of(body)
        _check_total(source, len(inputs.prompts), MAX_CHOICES, "choices", dialect)
        items = items_of(body, inputs)
        params = self._all_params(items, is_list, dialect)
        n = params[0].n
        _check_total("n", len(items) * n, MAX_CHOICES, "choices", dialect)
        contexts = self._reader.contexts(
            inputs,
            items,
            add_special_tokens=flag("add_special_tokens", True),
            is_trusted=dialect.is_trusted,
        )
        prompts, num_tokens = [], 0
        for index, context in enumerate(contexts):
            with naming_item(index, is_list):
                prompts.append(
                    self._prompt(source, context, params[index], items[index], dialect, tenant)
                )
            num_tokens += n * len(prompts[-1].context)
            _check_total(source, num_tokens, MAX_TOTAL_PROMPT_TOKENS, "prompt tokens", dialect)
        self._check_totals(prompts, n, dialect)
        has_grammar = any(prompt.grammar for prompt in prompts)
        vocabulary = self.grammars.vocabulary if self.grammars and has_grammar else None
        rid = body["rid"] if isinstance(body.get("rid"), str) else None
        return Job(
            prompts, n, is_list or n > 1, stream, text_in_logprobs, log_metrics, vocabulary, rid
        )

    def _for_task(self, body: Mapping[str, Any], dialect: Dialect) -> Mapping[str, Any]:
        generates = self._info.task == "generate"
        if dialect.pools and generates:
            raise RequestError("model", "generates text: start it with --is-embedding to embed")
        if not (dialect.pools or generates):
            raise RequestError("model", f"can only {self._info.task}: use /encode")
        if generates:
            return body
        kept = {name: body[name] for name in POOLING_FIELDS & body.keys()}
        return kept | {"sampling_params": {"max_new_tokens": 0, "min_new_tokens": 0, "n": 1}}

    def _check_totals(self, prompts: list[Prompt], n: int, dialect: Dialect) -> None:
        if len({prompt.rid for prompt in prompts}) < len(prompts):
            raise RequestError("rid", "must differ between the items of a batch")
        if dialect.is_trusted:
            return
        for name, count, limit, unit in _TOTALS:
            _check_total(name, n * sum(map(count, prompts)), limit, unit, dialect)
        name, num_vectors = "text", len(prompts)
        if not dialect.pools:
            name = "return_hidden_states"
            num_vectors = n * sum(
                len(p.context) + p.max_new_tokens for p in prompts if p.wants_states
            )
        num_values = num_vectors * self._info.hidden_size
        _check_total(name, num_values, MAX_TOTAL_VECTOR_VALUES, "numbers", dialect)

    def _all_params(self, items: list[Item], is_list: bool, dialect: Dialect) -> list[Params]:
        by_identity: dict[int, Params] = {}  # a batch usually shares one object
        all_params: list[Params] = []
        num_pattern_lists = 0
        for index, item in enumerate(items):
            given = item["sampling_params"]
            if id(given) not in by_identity:
                with naming_item(index, is_list):
                    params = by_identity[id(given)] = self._params(given, dialect)
                num_pattern_lists += bool(params.stops and params.stops.patterns)
                _check_total("stop_regex", num_pattern_lists, MAX_PATTERN_LISTS, "lists", dialect)
            all_params.append(by_identity[id(given)])
        if len({params.n for params in by_identity.values()}) > 1:
            raise RequestError("n", "must be the same for every item of a batch")
        constraints = {params.constraint for params in by_identity.values()} - {None}
        _check_total("sampling_params", len(constraints), MAX_CONSTRAINTS, "constraints", dialect)
        return all_params

    def _params(self, given: object, dialect: Dialect) -> Params:
        preferred = self._settings.preferred_sampling_params
        if preferred and isinstance(given, Mapping | None):
            given = dict(given or {})
            given |= {name: value for name, value in preferred.items() if given.get(name) is None}
        params = check_params(
            given,
            vocab_size=self._info.vocab_size,
            eos_ids=self._eos_ids,
            stream_interval=self._settings.stream_interval,
            preamble=dialect.preamble,
            begun=dialect.begun,
        )
        if params.stops:
            self._reader.require_tokenizer("stop" if params.stops.strings else "stop_regex")
        if params.constraint:
            self._reader.require_tokenizer(params.constraint.kind)
        if params.min_new_tokens and len(params.stop_token_ids) == self._info.vocab_size:
            raise RequestError("min_new_tokens", "cannot be met when every token is a stop token")
        return params

    def _prompt(
        self,
        source: str,
        context: Context,
        params: Params,
        item: Item,
        dialect: Dialect,
        tenant: str,
    ) -> Prompt:
        continuation, lost_turn = check_continuation(item["session_params"]), None
        try:
            if (
                continuation
                and (history := self._sessions[tenant].history(continuation)) is not None
            ):
                context = history + self._reader.without_bos(context)
        except NoSuchTurnError as error:
            lost_turn = str(error)
        may_be_empty = lost_turn or (dialect.allows_empty_prompt and params.max_new_tokens == 0)
        if not (len(context) or may_be_empty):
            raise RequestError(source, "is empty: a prompt needs at least one token")
        context, max_new_tokens = self._fit(source, context, params)
        logprobs, logprob_start = self._logprobs(item, len(context), dialect)
        if source == "input_embeds" and logprob_start < len(context):
            raise RequestError("logprob_start_len", "embeddings have no logprobs: leave it at -1")
        rid = secrets.token_hex(16) if item["rid"] is None else _name("rid", item["rid"])
        if not rid:
            raise RequestError("rid", "is empty: give an id, or leave it out")
        salts = [_name(name, item[name]) for name in ("cache_salt", "extra_key")]
        salts.append(ANONYMOUS if self._settings.share_cache else tenant)
        prompt = Prompt(
            rid=rid,
            tenant=tenant,
            context=context,
            params=params,
            max_new_tokens=max_new_tokens,
            min_new_tokens=min(params.min_new_tokens, max_new_tokens),
            logprobs=logprobs,
            logprob_start=logprob_start,
            cache_salt=json.dumps(salts) if any(salts) else "",  # no two lists give one salt
            adapter=self._adapters.find("lora_path", item["lora_path"]),
            priority=self._priority(item["priority"]),
            processor=self._processor(item["custom_logit_processor"], params),
            wants_states=self._wants_states(item["return_hidden_states"]),
            grammar=self._grammar(params) if max_new_tokens else "",
            lost_turn=lost_turn,
        )
        if continuation is None or lost_turn:
            return prompt
        turns = (Turn(continuation, each, context, max_new_tokens) for each in prompt.rids)
        return replace(prompt, turns=tuple(turns))

    def _fit(self, source: str, context: Context, params: Params) -> tuple[Context, int]:
        """The prompt and its most new tokens, which together fit a request."""
        limit, truncates = self._info.max_request_tokens, self._settings.allow_auto_truncate
        longest = limit - (self._info.task == "generate")  # which needs room for a token
        if len(context) > longest:
            if not truncates:
                raise self._reader.too_long(source, len(context))
            context = context.cut(longest, source)

        length = len(context)
        room = limit - length
        wanted = room if params.max_new_tokens is None else params.max_new_tokens
        for name, count in ("max_new_tokens", wanted), ("min_new_tokens", params.min_new_tokens):
            if count > room and not truncates:
                raise RequestError(
                    name,
                    f"{length} prompt tokens and {count} new ones make {length + count}, "
                    f"but {self._reader.capacity}: ask for at most {room}, or shorten the prompt",
                )
        return context, min(wanted, room)

    def _grammar(self, params: Params) -> str:
        return (
            self.grammars.compile(params.constraint) if self.grammars and params.constraint else ""
        )

    def _priority(self, given: object) -> int:
        priority = fields.integer("priority", given, -MAX_PRIORITY, MAX_PRIORITY, 0)
        if priority and not self._settings.enable_priority_scheduling:
            raise RequestError("priority", "needs the flag --enable-priority-scheduling")
        return priority

    def _wants_states(self, given: object) -> bool:
        wanted = fields.flag("return_hidden_states", given)
        if wanted and not self._settings.enable_return_hidden_states:
            raise RequestError(
                "return_hidden_states", "needs the flag --enable-return-hidden-states"
            )
        return wanted

    def _processor(self, given: object, params: Params) -> str:
        if not fields.is_set(given):
            if params.custom_params:
                raise RequestError("custom_params", "are for a custom_logit_processor: name one")
            return ""
        names = self._info.logit_processors
        if isinstance(given, str) and given in names:
            return given
        is_code = isinstance(given, str) and given.lstrip().startswith("{")
        raise RequestError(
            "custom_logit_processor",
            f"{'is serialised code, which never runs' if is_code else 'is not registered'}. "
            "Register the class at start-up with --custom-logit-processors module:Class, or with "
            "Engine(custom_logit_processors=[Class]), and send its name. "
            f"Registered: {', '.join(names) or 'none'}",
        )

    def _logprobs(
        self, item: Item, num_tokens: int, dialect: Dialect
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


def check_preferred_params(settings: Settings) -> None:
    """As far as that can be done before the model loads."""
    with _blaming_preferred_params():
        given = settings.preferred_sampling_params
        check_params(given, vocab_size=2**31, eos_ids=frozenset(), stream_interval=1)


@contextmanager
def _blaming_preferred_params() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise StartupError(f"--preferred-sampling-params: {error}") from None


def _check_total(name: str, total: int, limit: int, unit: str, dialect: Dialect) -> None:
    if total > limit and not dialect.is_trusted:
        problem = f"the request asks for {total} {unit} in all, but the limit is {limit}"
        raise RequestError(name, f"{problem}: split it, or ask for less")


def _name(field: str, value: object) -> str:
    return "" if value is None else fields.string(field, value, MAX_NAME_CHARACTERS)
