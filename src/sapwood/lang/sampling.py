"""How one `gen` samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

_WORD_ENDS = (" ", "\n")
# A type's name -> the regex of its values, and the stops that end one.
DTYPES: dict[str, tuple[str, tuple[str, ...]]] = {
    "int": (r"[-+]?[0-9]+[ \n]*", _WORD_ENDS),
    "float": (r"[-+]?[0-9]*\.?[0-9]+[ \n]*", _WORD_ENDS),
    "bool": ("(True|False)", ()),
    "str": (r'"[\w\s]*"', ()),
}


@dataclass(frozen=True, slots=True)
class GenOptions:
    """The names are those of a native request, save for `dtype`, a key of `DTYPES`."""

    max_new_tokens: int = 128
    min_new_tokens: int = 0
    n: int = 1
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    stop_regex: Sequence[str] = ()
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    ignore_eos: bool = False
    return_logprob: bool | None = None
    logprob_start_len: int | None = None
    top_logprobs_num: int | None = None
    return_text_in_logprobs: bool | None = None
    lora_path: str | None = None  # "" is the base model
    dtype: str | None = None
    regex: str | None = None
    json_schema: str | None = None
    skip_special_tokens: bool | None = None  # None: as `global_config` says

    def updated(self, values: Mapping[str, Any]) -> Self:
        """A value of None leaves its field as it is."""
        given = {name: value for name, value in values.items() if value is not None}
        for name in given.keys() & {"stop", "stop_regex", "stop_token_ids"}:
            items = [given[name]] if isinstance(given[name], str) else given[name]
            given[name] = tuple(item for item in items if item != "")
        return replace(self, **given)

    def with_stops(self, stops: Sequence[str]) -> Self:
        return replace(self, stop=tuple(dict.fromkeys([*self.stop, *stops])))

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _DEFAULTS}

    def changes(self) -> dict[str, Any]:
        """The fields that are not at their default."""
        return {name: value for name, value in self.values().items() if value != _DEFAULTS[name]}


_DEFAULTS = {field.name: field.default for field in fields(GenOptions)}
_GEN_ONLY = {"min_new_tokens", "dtype", "regex", "json_schema", "skip_special_tokens"}

# What `run` and `run_batch` take as defaults for every `gen`.
RUN_DEFAULTS = _DEFAULTS.keys() - _GEN_ONLY
