"""Checks `sampling_params`."""

import difflib
import sys
from collections.abc import Mapping
from typing import Any

from sapwood.engine.inputs import fields
from sapwood.engine.inputs.fields import INT64_MAX
from sapwood.engine.inputs.job import Params
from sapwood.grammar.constraint import KINDS, Constraint
from sapwood.protocol.errors import RequestError
from sapwood.protocol.request import Sampling
from sapwood.text.stops import Stops

DEFAULT_NEW_TOKENS = 128
MAX_SAMPLES = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_PATTERNS = 8
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIAS = 1e9
MAX_CONSTRAINT_CHARACTERS = 1 << 20
MAX_CUSTOM_CHARACTERS = 1 << 20

_GREEDY_BELOW = 1e-6
# Past these two the distribution no longer changes, but float32 would overflow.
_HOTTEST = 1e20
_LEAST_REPETITION_PENALTY = 1e-20

SUPPORTED = (
    *("n", "max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p", "min_p"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias", "sampling_seed"),
    *("stop", "stop_regex", "stop_token_ids", "ignore_eos", "no_stop_trim", "stream_interval"),
    *("skip_special_tokens", "spaces_between_special_tokens", "custom_params", *KINDS),
)
_UNSUPPORTED = ("beam_width", "watermark")
_KNOWN = frozenset({*SUPPORTED, *_UNSUPPORTED})


def check_params(
    given: object,
    *,
    vocab_size: int,
    eos_ids: frozenset[int],
    stream_interval: int,
    preamble: str = "",
    begun: str = "",
) -> Params:
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise RequestError("sampling_params", f"must be an object, not {fields.shown(given)}")
    for name in given.keys() - _KNOWN:
        closest = difflib.get_close_matches(str(name)[:40], SUPPORTED, n=1)
        hint = f"; did you mean {closest[0]}?" if closest else ""
        raise RequestError("sampling_params", f"has no field {fields.shown(name)}{hint}")
    fields.refuse_if_set(given, _UNSUPPORTED)

    def flag(name: str, default: bool = False) -> bool:
        return fields.flag(name, given.get(name), default)

    def integer(name: str, low: int, high: int, default: int | None = None) -> int:
        return fields.integer(name, given.get(name), low, high, default)

    max_new_tokens = None
    if given.get("max_new_tokens", DEFAULT_NEW_TOKENS) is not None:
        max_new_tokens = integer("max_new_tokens", 0, INT64_MAX, DEFAULT_NEW_TOKENS)
    seed = None
    if given.get("sampling_seed") is not None:
        seed = integer("sampling_seed", -INT64_MAX - 1, INT64_MAX)
    stop_ids = eos_ids
    if (listed := given.get("stop_token_ids")) is not None:
        listed = [*listed] if isinstance(listed, set | frozenset) else listed
        listed = fields.token_ids("stop_token_ids", listed, vocab_size, MAX_STOP_TOKEN_IDS)
        stop_ids = stop_ids.union(listed.tolist())
    flag("spaces_between_special_tokens")  # a tokenizer.json adds none, whichever is asked

    return Params(
        n=integer("n", 1, MAX_SAMPLES, 1),
        max_new_tokens=max_new_tokens,
        min_new_tokens=integer(
            "min_new_tokens", 0, INT64_MAX if max_new_tokens is None else max_new_tokens, 0
        ),
        sampling=_sampling(given, vocab_size),
        seed=seed,
        stop_token_ids=frozenset() if flag("ignore_eos") else stop_ids,
        stops=_stops(given),
        no_stop_trim=flag("no_stop_trim"),
        skip_special_tokens=flag("skip_special_tokens", True),
        stream_interval=integer("stream_interval", 1, INT64_MAX, stream_interval),
        constraint=_constraint(given, preamble, begun),
        custom_params=_custom_params(given.get("custom_params")),
    )


def _constraint(given: Mapping[str, Any], preamble: str, begun: str) -> Constraint | None:
    kinds = [
        kind for kind in KINDS if not isinstance(given.get(kind), str | None) or given.get(kind)
    ]
    if len(kinds) > 1:
        raise RequestError(kinds[1], f"cannot be combined with {kinds[0]}: give one constraint")
    for kind in kinds:
        is_object = isinstance(given[kind], Mapping) and kind in ("json_schema", "structural_tag")
        check = fields.json_text if is_object else fields.string
        return Constraint(
            kind, check(kind, given[kind], MAX_CONSTRAINT_CHARACTERS), preamble, begun
        )
    return None


def _custom_params(given: object) -> str | None:
    if not isinstance(given, Mapping | None):
        raise RequestError("custom_params", f"must be an object, not {fields.shown(given)}")
    return fields.json_text("custom_params", given, MAX_CUSTOM_CHARACTERS) if given else None


def _sampling(given: Mapping[str, Any], vocab_size: int) -> Sampling:
    def number(
        name: str, low: float, high: float, default: float, above_low: bool = False
    ) -> float:
        return fields.number(name, given.get(name), low, high, default, above_low=above_low)

    temperature = number("temperature", 0, sys.float_info.max, 1.0)
    top_k = fields.integer("top_k", given.get("top_k"), -1, INT64_MAX, -1)
    if top_k == 0:
        raise RequestError("top_k", "must be at least 1, or -1 to keep every token")
    repetition_penalty = number("repetition_penalty", 0, 2, 1.0, above_low=True)
    return Sampling(
        temperature=0.0 if temperature < _GREEDY_BELOW else min(temperature, _HOTTEST),
        top_k=top_k if 0 < top_k < vocab_size else 0,
        top_p=number("top_p", 0, 1, 1.0, above_low=True),
        min_p=number("min_p", 0, 1, 0.0),
        frequency_penalty=number("frequency_penalty", -2, 2, 0.0),
        presence_penalty=number("presence_penalty", -2, 2, 0.0),
        repetition_penalty=max(repetition_penalty, _LEAST_REPETITION_PENALTY),
        logit_bias=_logit_bias(given.get("logit_bias"), vocab_size),
    )


def _logit_bias(given: object, vocab_size: int) -> dict[int, float]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or len(given) > vocab_size:
        raise RequestError("logit_bias", "must be an object that maps token ids to numbers")
    biases = {}
    for key, bias in given.items():
        if isinstance(key, str) and key.isdecimal() and len(key) <= 10:  # JSON's keys are strings
            key = int(key)
        token_id = fields.integer("logit_bias", key, 0, vocab_size - 1)
        if token_id in biases:
            raise RequestError("logit_bias", f"lists token {token_id} twice")
        biases[token_id] = fields.number("logit_bias", bias, -MAX_LOGIT_BIAS, MAX_LOGIT_BIAS)
    return biases


def _stops(given: Mapping[str, Any]) -> Stops | None:
    strings = fields.strings("stop", given.get("stop"), MAX_STOP_STRINGS, MAX_STOP_CHARACTERS)
    patterns = fields.strings(
        "stop_regex", given.get("stop_regex"), MAX_STOP_PATTERNS, MAX_STOP_CHARACTERS
    )
    return Stops(strings, patterns) if strings or patterns else None
