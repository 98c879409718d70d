"""`sampling_params`: how to choose each token, and when to stop."""

import json
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Self

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from sapwood.engine.inputs.token_ids import checked_ids
from sapwood.grammar.constraint import KINDS, Constraint
from sapwood.protocol.errors import RequestError, unsupported
from sapwood.protocol.json import Json
from sapwood.protocol.request import Sampling
from sapwood.protocol.schema import HIDDEN, INT64_MAX, Count, Positive, convert, doc, is_set
from sapwood.text.stops import Stops

MAX_TEXT_CHARACTERS = 1 << 20  # of a constraint, or of custom_params as JSON

_GREEDY_BELOW = 1e-6
# Past these two the distribution no longer changes, but float32 would overflow.
_HOTTEST = 1e20
_LEAST_REPETITION_PENALTY = 1e-20

_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]  # an empty one would match at once
_OneStop = Annotated[str, Meta(max_length=1024)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Grammar = Annotated[str, Meta(max_length=MAX_TEXT_CHARACTERS)]
_Bias = Annotated[float, Meta(ge=-1e9, le=1e9)]
Seed = Annotated[int, Meta(ge=-INT64_MAX - 1, le=INT64_MAX)]
StopStrings = _OneStop | Annotated[list[_Stop], Meta(max_length=64)]


class SamplingParams(Struct, kw_only=True, forbid_unknown_fields=True):
    """What is left out comes from --preferred-sampling-params, or else has its default."""

    max_new_tokens: Annotated[
        Count | UnsetType | None, doc("128 if absent. Null: as many as fit.")
    ] = UNSET
    min_new_tokens: Count | None = None
    n: Annotated[int, doc("Samples for each prompt.", ge=1, le=1024)] | None = None
    temperature: Annotated[float, doc("0 is greedy.", ge=0, le=sys.float_info.max)] | None = None
    top_k: Annotated[int, doc("-1 and 0 keep every token.", ge=-1, le=INT64_MAX)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None
    logit_bias: Annotated[dict[Any, _Bias], doc("By token id: added to its logit.")] | None = None
    sampling_seed: Seed | None = None
    stop: StopStrings | None = None
    stop_regex: _OneStop | Annotated[list[_Stop], Meta(max_length=8)] | None = None
    stop_token_ids: Annotated[list[Count], Meta(max_length=1024)] | None = None
    no_stop_trim: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: Annotated[bool, doc("Has no effect.")] | None = None
    stream_interval: Positive | None = None
    regex: Annotated[_Grammar, doc("To match. Give at most one constraint.")] | None = None
    json_schema: Annotated[_Grammar | Json | None, doc("A JSON Schema.")] = None
    ebnf: Annotated[_Grammar, doc("A grammar, in GBNF or Lark.")] | None = None
    structural_tag: Annotated[_Grammar | Json | None, doc("Schemas for tagged parts.")] = None
    custom_params: Annotated[dict[Any, Any], doc("For the logit processor.")] | None = None
    beam_width: Annotated[Any, HIDDEN] = None
    watermark: Annotated[Any, HIDDEN] = None

    def __post_init__(self) -> None:
        if is_set(self.beam_width) and (type(self.beam_width), self.beam_width) != (int, 1):
            raise unsupported("beam_width")
        if is_set(self.watermark):
            raise unsupported("watermark")

    def updated(self, values: Mapping[str, Any]) -> Self:
        """With these in place of its own. They are checked here."""
        checked = convert(values, SamplingParams)
        return replace(self, **{name: getattr(checked, name) for name in values})

    def over(self, defaults: Mapping[str, Any] | None) -> Self:
        missing = {
            name: value
            for name, value in (defaults or {}).items()
            if getattr(self, name, None) in (None, UNSET)
        }
        return self.updated(missing) if missing else self

    @property
    def skips_special_tokens(self) -> bool:
        return self.skip_special_tokens is not False

    @property
    def constraint_kinds(self) -> list[Any]:
        """An empty string is none, and keeps a preferred one away."""
        return [kind for kind in KINDS if getattr(self, kind) not in (None, "")]

    def constraint(self, preamble: str = "", begun: str = "") -> Constraint | None:
        match self.constraint_kinds:
            case [kind]:
                return Constraint(kind, as_text(kind, getattr(self, kind)), preamble, begun)
            case [first, second, *_]:
                raise RequestError(second, f"cannot be combined with {first}: give one constraint")
        return None

    def stops(self) -> Stops | None:
        strings, patterns = as_list(self.stop), as_list(self.stop_regex)
        return Stops(strings, patterns) if strings or patterns else None

    def sampling(self, vocab_size: int) -> Sampling:
        """Within the worker's ranges. The seed is filled in when a sample is submitted."""
        temperature = 1.0 if self.temperature is None else self.temperature
        return Sampling(
            temperature=0.0 if temperature < _GREEDY_BELOW else min(temperature, _HOTTEST),
            top_k=self.top_k if self.top_k and 0 < self.top_k < vocab_size else 0,
            top_p=self.top_p or 1.0,
            min_p=self.min_p or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            presence_penalty=self.presence_penalty or 0.0,
            repetition_penalty=max(self.repetition_penalty or 1.0, _LEAST_REPETITION_PENALTY),
            logit_bias=_by_token_id(self.logit_bias, vocab_size) if self.logit_bias else {},
        )


def as_list(strings: str | list[str] | None) -> list[str]:
    return [strings] if strings and isinstance(strings, str) else [*(strings or ())]


def as_text(name: str, value: str | Json) -> str:
    """An object as its JSON."""
    try:
        text = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise RequestError(name, "must hold only what JSON can") from None
    if len(text) > MAX_TEXT_CHARACTERS:
        problem = f"has {len(text)} characters, but the limit is {MAX_TEXT_CHARACTERS}"
        raise RequestError(name, problem)
    return text


def _by_token_id(biases: dict[Any, float], vocab_size: int) -> dict[int, float]:
    if len(biases) > vocab_size:
        raise RequestError("logit_bias", f"lists more than the model's {vocab_size} tokens")
    keys = [  # JSON's keys are strings
        int(key) if isinstance(key, str) and key.isdecimal() and len(key) <= 10 else key
        for key in biases
    ]
    ids = checked_ids("logit_bias", keys, vocab_size).tolist()
    by_id = dict(zip(ids, biases.values(), strict=True))
    if len(by_id) < len(biases):
        raise RequestError("logit_bias", "lists a token twice")
    return by_id
