"""Checks `GenerateInput`s against the model, and makes a `Job` of them, or refuses them all."""

import json
import logging
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from sapwood.engine.inputs.context import Context, span_bytes
from sapwood.engine.inputs.generate_input import (
    MAX_CHOICES,
    GenerateInput,
    Inputs,
    listed,
    naming_item,
)
from sapwood.engine.inputs.grammars import Grammars
from sapwood.engine.inputs.job import Job, JobOptions, Prompt
from sapwood.engine.inputs.params import SamplingParams, as_text
from sapwood.engine.inputs.reading import PromptReader
from sapwood.engine.inputs.sessions import NoSuchTurnError, Sessions, SessionTurn
from sapwood.engine.inputs.token_ids import checked_ids
from sapwood.grammar.constraint import Constraint
from sapwood.protocol.adapters import Adapter
from sapwood.protocol.errors import RequestError, StartupError
from sapwood.protocol.messages import WorkerInfo
from sapwood.protocol.request import Array, LogprobOptions, Request, ThinkingBudget
from sapwood.protocol.settings import ModelSettings
from sapwood.protocol.tenants import ANONYMOUS
from sapwood.text.stops import Stops
from sapwood.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

DEFAULT_NEW_TOKENS = 128
MAX_TOP_LOGPROBS = 1024
MAX_ASKED_LOGPROBS = 1024

# Sums over a request's choices, so that a small body cannot claim much memory or time.
MAX_TOTAL_PROMPT_TOKENS = 1 << 26
MAX_TOTAL_LOGPROBS = 1 << 25
MAX_TOTAL_LISTED_IDS = 1 << 22  # the worker holds a copy of each list for each choice
MAX_PATTERN_LISTS = 64  # each item with sampling parameters of its own has its own matching time
MAX_CONSTRAINTS = 256  # and each constraint its own time to compile
MAX_TOTAL_BYTES = 1 << 30
MAX_TOTAL_VECTOR_VALUES = 1 << 25
ANSWER_TOKENS = 4096  # a thinking budget leaves so many, or else a quarter of the output

_DEFAULTS = SamplingParams()
_POOLING = SamplingParams(max_new_tokens=0, min_new_tokens=0, n=1)


def _most_logprobs(prompt: Prompt) -> int:
    if (logprobs := prompt.request.logprobs) is None:
        return 0
    num_positions = len(prompt.token_ids) - prompt.logprob_start + prompt.request.max_new_tokens
    return num_positions * (1 + logprobs.num_top + len(logprobs.token_ids))


def _num_asked(prompt: Prompt) -> int:
    return len(prompt.request.logprobs.token_ids) if prompt.request.logprobs else 0


def _num_bytes(prompt: Prompt) -> int:
    request = prompt.request
    return span_bytes(request.spans) + len(request.grammar) + len(request.custom_params)


# Field, what one choice claims through it, the limit of a request, and its unit.
_TOTALS: list[tuple[str, Callable[[Prompt], int], int, str]] = [
    ("top_logprobs_num", _most_logprobs, MAX_TOTAL_LOGPROBS, "logprobs"),
    ("logit_bias", lambda p: len(p.request.sampling.logit_bias), MAX_TOTAL_LISTED_IDS, "ids"),
    ("stop_token_ids", lambda p: len(p.request.stop_token_ids), MAX_TOTAL_LISTED_IDS, "ids"),
    ("token_ids_logprob", _num_asked, MAX_TOTAL_LISTED_IDS, "ids"),
    ("n", _num_bytes, MAX_TOTAL_BYTES, "bytes of media, grammars and custom_params"),
]


class _Resolved(NamedTuple):
    """What follows from sampling parameters alone. A batch usually has one for all its prompts."""

    params: SamplingParams
    request: Request  # as yet without a prompt
    stops: Stops | None
    constraint: Constraint | None


class Checker:
    """Stands between callers and the worker, which trusts whatever gets past."""

    def __init__(
        self,
        settings: ModelSettings,
        info: WorkerInfo,
        tokenizer: Tokenizer | None,
        reader: PromptReader,
        sessions: Mapping[str, Sessions],
        find_adapter: Callable[[str, str | None], Adapter | None],
    ) -> None:
        self._settings = settings
        self._info = info
        self._reader = reader
        self._sessions = sessions
        self._find_adapter = find_adapter
        eos_ids = {*info.eos_token_ids, *(tokenizer.eos_ids if tokenizer else ())}
        self._eos_ids = frozenset(each for each in eos_ids if 0 <= each < info.vocab_size)
        pattern = settings.constrained_json_whitespace_pattern
        self.grammars = tokenizer and Grammars(tokenizer, info.vocab_size, self._eos_ids, pattern)
        with _blaming_preferred_params():
            self._grammar(self._shared(_DEFAULTS).constraint)

    def job(self, given: Inputs, options: JobOptions) -> Job:
        self._check_task(options.pools)
        if options.text_in_logprobs:
            self._reader.require_tokenizer("return_text_in_logprobs")
        inputs, is_list = listed(given), isinstance(given, list)
        all_shared = self._all_shared(inputs, is_list, options)
        n = all_shared[0].params.n or 1
        _check_total("n", len(inputs) * n, MAX_CHOICES, "choices", options)
        prompts, num_tokens = [], 0
        for index, context in enumerate(self._reader.contexts(given, options)):
            with naming_item(index, is_list):
                prompts.append(self._prompt(inputs[index], context, all_shared[index], options))
            num_tokens += n * len(prompts[-1].token_ids)
            source = inputs[index].source
            _check_total(source, num_tokens, MAX_TOTAL_PROMPT_TOKENS, "prompt tokens", options)
        self._check_totals(prompts, n, options)
        has_grammar = any(prompt.request.grammar for prompt in prompts)
        vocabulary = self.grammars.vocabulary if self.grammars and has_grammar else None
        return Job(prompts, n, is_list or n > 1, options, vocabulary)

    def _check_task(self, pools: bool) -> None:
        generates = self._info.task == "generate"
        if pools and generates:
            raise RequestError("model", "generates text: start it with --is-embedding to embed")
        if not (pools or generates):
            raise cannot_generate(self._info)

    def _check_totals(self, prompts: list[Prompt], n: int, options: JobOptions) -> None:
        if len({prompt.rid for prompt in prompts}) < len(prompts):
            raise RequestError("rid", "must differ between the items of a batch")
        if options.is_trusted:
            return
        for name, count, limit, unit in _TOTALS:
            _check_total(name, n * sum(map(count, prompts)), limit, unit, options)
        name, num_vectors = "text", len(prompts)
        if not options.pools:
            name, asking = "return_hidden_states", [p for p in prompts if p.request.wants_states]
            num_vectors = n * sum(len(p.token_ids) + p.request.max_new_tokens for p in asking)
        num_values = num_vectors * self._info.hidden_size
        _check_total(name, num_values, MAX_TOTAL_VECTOR_VALUES, "numbers", options)

    def _all_shared(
        self, inputs: list[GenerateInput], is_list: bool, options: JobOptions
    ) -> list[_Resolved]:
        known: dict[object, _Resolved] = {}
        all_shared, num_pattern_lists = [], 0
        for index, each in enumerate(inputs):
            params = _POOLING if options.pools else each.sampling_params or _DEFAULTS
            if (key := (id(params), each.preamble, each.begun)) not in known:
                with naming_item(index, is_list):
                    shared = known[key] = self._shared(params, each.preamble, each.begun)
                num_pattern_lists += bool(shared.stops and shared.stops.patterns)
                _check_total("stop_regex", num_pattern_lists, MAX_PATTERN_LISTS, "lists", options)
            all_shared.append(known[key])
        if len({shared.params.n or 1 for shared in known.values()}) > 1:
            raise RequestError("n", "must be the same for every item of a batch")
        constraints = {shared.constraint for shared in known.values()} - {None}
        _check_total("sampling_params", len(constraints), MAX_CONSTRAINTS, "constraints", options)
        return all_shared

    def _shared(self, given: SamplingParams, preamble: str = "", begun: str = "") -> _Resolved:
        params = given.over(self._settings.preferred_sampling_params)
        vocab_size = self._info.vocab_size
        most = DEFAULT_NEW_TOKENS if params.max_new_tokens is UNSET else params.max_new_tokens
        interval = params.stream_interval or self._settings.stream_interval
        params = replace(params, max_new_tokens=most, stream_interval=interval)
        if most is not None and (params.min_new_tokens or 0) > most:
            raise RequestError("min_new_tokens", f"must be at most {most}, the most new tokens")
        stop_ids = self._eos_ids
        if params.stop_token_ids:
            stop_ids |= {*checked_ids("stop_token_ids", params.stop_token_ids, vocab_size).tolist()}
        if params.ignore_eos:
            stop_ids = frozenset()
        if params.min_new_tokens and len(stop_ids) == vocab_size:
            raise RequestError("min_new_tokens", "cannot be met when every token is a stop token")
        if stops := params.stops():
            self._reader.require_tokenizer("stop" if stops.strings else "stop_regex")
        if constraint := params.constraint(preamble, begun):
            self._reader.require_tokenizer(constraint.kind)
        request = Request(
            id=0,
            prompt=b"",
            max_new_tokens=0,
            stop_token_ids=stop_ids,
            sampling=params.sampling(vocab_size),
            custom_params=as_text("custom_params", params.custom_params or "{}"),
        )
        return _Resolved(params, request, stops, constraint)

    def _prompt(
        self, given: GenerateInput, context: Context, shared: _Resolved, options: JobOptions
    ) -> Prompt:
        params, session, lost_turn = shared.params, given.session_params, None
        if session and session.id is None:  # an empty object
            session = None
        try:
            if session and (history := self._sessions[options.tenant].history(session)) is not None:
                context = history + self._reader.without_bos(context)
        except NoSuchTurnError as error:
            lost_turn = str(error)
        may_be_empty = lost_turn or (options.allows_empty_prompt and params.max_new_tokens == 0)
        if not (len(context) or may_be_empty):
            raise RequestError(given.source, "is empty: a prompt needs at least one token")
        context, max_new_tokens = self._fit(given.source, context, params, options)
        logprobs, logprob_start = self._logprobs(given, len(context), options.raw_logprobs)
        self._check_flags(given)
        tenant = ANONYMOUS if self._settings.share_cache else options.tenant
        salts = [given.cache_salt or "", given.extra_key or "", tenant]
        adapter = self._find_adapter("lora_path", given.lora_path)
        positions = context.rope_positions
        request = replace(
            shared.request,
            prompt=context.token_ids.tobytes(),
            second_start=given.second_start,
            pooled_start=given.pooled_start,
            spans=context.spans,
            resume_hints=context.resume_hints,
            rope_positions=None if positions is None else Array.of(positions),
            max_new_tokens=max_new_tokens,
            min_new_tokens=min(params.min_new_tokens or 0, max_new_tokens),
            logprobs=logprobs,
            cache_salt=json.dumps(salts) if any(salts) else "",  # no two lists give one salt
            adapter=adapter.id if adapter else 0,
            priority=given.priority,
            tenant=options.tenant,
            is_streamed=options.stream,
            retention=options.retention,
            processor=self._processor(given.custom_logit_processor, params),
            wants_states=given.return_hidden_states,
            grammar=self._grammar(shared.constraint) if max_new_tokens else "",
            thinking_budget=self._thinking_budget(given.thinking_budget, max_new_tokens),
        )
        prompt = Prompt(
            request=request,
            params=params,
            stops=shared.stops,
            token_ids=context.token_ids,
            rid=given.rid or secrets.token_hex(16),
            batch_rid=given.batch_rid,
            logprob_start=logprob_start,
            adapter=adapter,
            lost_turn=lost_turn,
        )
        if session and not lost_turn:
            rids = map(prompt.rid_of, range(prompt.n))
            prompt.turns = tuple(SessionTurn(session, rid, context, max_new_tokens) for rid in rids)
        return prompt

    def _thinking_budget(self, asked: ThinkingBudget | None, most: int) -> ThinkingBudget | None:
        if asked is None:
            return None
        checked_ids("reasoning_effort", [*asked.closing_ids], self._info.vocab_size)
        room = most - min(ANSWER_TOKENS, -(-most // 4)) - len(asked.closing_ids)
        return replace(asked, num_tokens=max(0, min(asked.num_tokens, room)))

    def _fit(
        self, source: str, context: Context, params: SamplingParams, options: JobOptions
    ) -> tuple[Context, int]:
        """The prompt and its most new tokens, which together fit a request."""
        limit, truncates = self._info.max_request_tokens, self._settings.allow_auto_truncate
        longest = limit - (self._info.task == "generate")  # which needs room for a token
        if len(context) > longest:
            if not truncates:
                raise self._reader.too_long(source, len(context))
            context = context.cut(longest, source)

        length = len(context)
        room, least = limit - length, params.min_new_tokens or 0
        wanted = params.max_new_tokens if isinstance(params.max_new_tokens, int) else room
        if options.fits_new_tokens:
            wanted = min(wanted, room)
        for name, count in ("max_new_tokens", wanted), ("min_new_tokens", least):
            if count > room and not truncates:
                raise RequestError(
                    name,
                    f"{length} prompt tokens and {count} new ones make {length + count}, "
                    f"but {self._reader.capacity}: ask for at most {room}, or shorten the prompt",
                )
        return context, min(wanted, room)

    def _grammar(self, constraint: Constraint | None) -> str:
        return self.grammars.compile(constraint) if self.grammars and constraint else ""

    def _check_flags(self, given: GenerateInput) -> None:
        if given.priority and not self._settings.enable_priority_scheduling:
            raise RequestError("priority", "needs the flag --enable-priority-scheduling")
        if given.return_hidden_states and not self._settings.enable_return_hidden_states:
            problem = "needs the flag --enable-return-hidden-states"
            raise RequestError("return_hidden_states", problem)

    def _processor(self, name: str | None, params: SamplingParams) -> str:
        if not name:
            if params.custom_params:
                _warn_of_unread_params()
            return ""
        if name in (names := self._info.logit_processors):
            return name
        is_code = str(name).lstrip().startswith("{")
        raise RequestError(
            "custom_logit_processor",
            f"{'is serialised code, which never runs' if is_code else 'is not registered'}. "
            "Register the class at start-up with --custom-logit-processors module:Class, or with "
            "Engine(custom_logit_processors=[Class]), and send its name. "
            f"Registered: {', '.join(names) or 'none'}",
        )

    def _logprobs(
        self, given: GenerateInput, num_tokens: int, is_raw: bool
    ) -> tuple[LogprobOptions | None, int]:
        start, num_top = given.logprob_start_len, given.top_logprobs_num
        vocab_size = self._info.vocab_size
        if num_top > (most_top := min(MAX_TOP_LOGPROBS, vocab_size)):
            raise RequestError("top_logprobs_num", f"must be at most {most_top}, not {num_top}")
        ids: list[int] = []
        if (asked := given.token_ids_logprob) is not None:
            ids = checked_ids("token_ids_logprob", asked, vocab_size, MAX_ASKED_LOGPROBS).tolist()
        if not given.return_logprob:
            return None, num_tokens
        if start > num_tokens:
            raise RequestError("logprob_start_len", f"must be at most {num_tokens}, not {start}")
        start = num_tokens if start == -1 else start
        if given.source == "input_embeds" and start < num_tokens:
            raise RequestError("logprob_start_len", "embeddings have no logprobs: leave it at -1")
        prompt_start = start if start < num_tokens - 1 else None  # else no token follows it
        return LogprobOptions(prompt_start, num_top, ids, is_raw), start


def cannot_generate(info: WorkerInfo) -> RequestError:
    routes = "/v1/embeddings" if info.task == "embed" else "/v1/classify, /rerank"
    return RequestError("model", f"cannot generate, only {info.task}: use {routes} or /encode")


def check_preferred_params(settings: ModelSettings) -> None:
    """As far as that can be done before the model loads."""
    with _blaming_preferred_params():
        params = _DEFAULTS.over(settings.preferred_sampling_params)
        params.stops()
        params.constraint()


@contextmanager
def _blaming_preferred_params() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        reason = str(error).removeprefix("body: ")
        raise StartupError(f"--preferred-sampling-params: {reason}") from None


@cache
def _warn_of_unread_params() -> None:
    """No refusal: trainers send them with every request, for servers that they have patched."""
    logger.warning("A request's custom_params have no effect without a custom_logit_processor")


def _check_total(name: str, total: int, limit: int, unit: str, options: JobOptions) -> None:
    if total > limit and not options.is_trusted:
        problem = f"the request asks for {total} {unit} in all, but the limit is {limit}"
        raise RequestError(name, f"{problem}: split it, or ask for less")
