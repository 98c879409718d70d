"""The language's words, which `sapwood` exports."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, overload

from sapwood.global_config import global_config
from sapwood.lang.backend.resolve import resolve_backend
from sapwood.lang.choices import ChoicesSamplingMethod, token_length_normalized
from sapwood.lang.expressions import (
    Concat,
    Expr,
    Gen,
    Picture,
    RoleBegin,
    RoleEnd,
    Select,
    steps_of,
)
from sapwood.lang.program import Program
from sapwood.lang.sampling import DTYPES
from sapwood.lang.state import Body
from sapwood.text.reasoning import REASONING_FORMATS


@overload
def function(func: Body, num_api_spec_tokens: int | None = None) -> Program: ...
@overload
def function(
    *, num_api_spec_tokens: int | None = None, api_num_spec_tokens: int | None = None
) -> Callable[[Body], Program]: ...
def function(
    func: Body | None = None,
    num_api_spec_tokens: int | None = None,
    api_num_spec_tokens: int | None = None,
) -> Program | Callable[[Body], Program]:
    """Makes a program of a function whose first parameter is the state, `s`."""
    num_tokens = api_num_spec_tokens if num_api_spec_tokens is None else num_api_spec_tokens
    if func is None:
        return lambda func: Program(func, num_tokens)
    return Program(func, num_tokens)


def set_default_backend(backend: object) -> None:
    global_config.default_backend = backend


def flush_cache(backend: object = None) -> bool:
    """Whether the backend's prefix cache was emptied. It is not while requests run."""
    if backend is None and global_config.default_backend is None:
        return False
    return resolve_backend(backend).flush_cache()


def get_server_info(backend: object = None) -> dict[str, Any] | None:
    if backend is None and global_config.default_backend is None:
        return None
    return resolve_backend(backend).get_server_info()


get_server_args = get_server_info


def gen(
    name: str | None = None,
    max_tokens: int | None = None,
    min_tokens: int | None = None,
    n: int | None = None,
    stop: str | Sequence[str] | None = None,
    stop_token_ids: Sequence[int] | None = None,
    stop_regex: str | Sequence[str] | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    frequency_penalty: float | None = None,
    presence_penalty: float | None = None,
    ignore_eos: bool | None = None,
    return_logprob: bool | None = None,
    logprob_start_len: int | None = None,
    top_logprobs_num: int | None = None,
    return_text_in_logprobs: bool | None = None,
    dtype: type | str | None = None,
    choices: Sequence[str] | None = None,
    choices_method: ChoicesSamplingMethod | None = None,
    regex: str | None = None,
    json_schema: Any = None,
    lora_path: str | None = None,
) -> Expr:
    """Generates text, appends it, and keeps it under `name`. None means the run's default."""
    given = {key: value for key, value in locals().items() if value is not None}
    if choices and lora_path is not None:
        raise ValueError("lora_path: choices are scored under the run's adapter, so give it to run")
    if choices and (regex or json_schema or dtype):
        raise ValueError("choices: cannot be combined with regex, json_schema or dtype: give one")
    if choices:
        return select(name, choices, temperature or 0.0, choices_method or token_length_normalized)

    if regex is not None:
        re.compile(regex)  # so that a mistake is reported at the line that made it
    if dtype is not None:
        given["dtype"] = dtype.__name__ if isinstance(dtype, type) else dtype
        if given["dtype"] not in DTYPES:
            raise ValueError(f"dtype: must be one of {', '.join(DTYPES)}, not {dtype!r}")
        if given.pop("regex", None):
            raise ValueError("regex: cannot be combined with dtype, which is one too: give one")
    if isinstance(json_schema, type):  # a pydantic model
        json_schema = json_schema.model_json_schema()  # type: ignore[attr-defined]
    if isinstance(json_schema, dict):
        given["json_schema"] = json.dumps(json_schema)

    renamed = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
    for key in ("name", "choices", "choices_method"):
        given.pop(key, None)
    return Gen(name, {renamed.get(key, key): value for key, value in given.items()})


def gen_int(name: str | None = None, max_tokens: int | None = None, **options: Any) -> Expr:
    return gen(name, max_tokens, dtype=int, **options)


def gen_string(name: str | None = None, max_tokens: int | None = None, **options: Any) -> Expr:
    return gen(name, max_tokens, dtype=str, **options)


def select(
    name: str | None = None,
    choices: Iterable[str] | None = None,
    temperature: float = 0.0,
    choices_method: ChoicesSamplingMethod = token_length_normalized,
) -> Expr:
    """Appends the likeliest of `choices`, and keeps it under `name`."""
    listed = [] if choices is None or isinstance(choices, str) else [*choices]
    if not listed or not all(isinstance(choice, str) and choice for choice in listed):
        raise ValueError("choices: must be a list of one or more strings, none of them empty")
    return Select(name, listed, temperature, choices_method)


def image(expr: Any) -> Expr:
    """Takes a file's path, its bytes, a data URL or a PIL image."""
    return Picture(expr)


def video(path: Any, num_frames: int) -> Expr:
    """Takes `num_frames` evenly spaced frames of a file, given by its path or its bytes."""
    return Picture(path, num_frames)


def separate_reasoning(expr: Expr | None = None, model_type: str | None = None) -> Expr:
    """Moves the reasoning out of each named gen or select, into `<name>_reasoning_content`."""
    if model_type not in REASONING_FORMATS:
        names = ", ".join(REASONING_FORMATS)
        raise ValueError(f"model_type: must be one of {names}, not {model_type!r}")
    steps = [*steps_of(expr)]
    named = [step for step in steps if isinstance(step, Gen | Select) and step.name]
    if not named:
        raise ValueError("expr: separate_reasoning needs a gen or a select that has a name")
    marked = {id(step): replace(step, reasoning_parser=model_type) for step in named}
    return Concat([marked.get(id(step), step) for step in steps])


def system(expr: Expr | str | None = None) -> Expr:
    return _turn("system", expr)


def user(expr: Expr | str | None = None) -> Expr:
    return _turn("user", expr)


def assistant(expr: Expr | str | None = None) -> Expr:
    return _turn("assistant", expr)


def system_begin() -> Expr:
    return RoleBegin("system")


def system_end() -> Expr:
    return RoleEnd("system")


def user_begin() -> Expr:
    return RoleBegin("user")


def user_end() -> Expr:
    return RoleEnd("user")


def assistant_begin() -> Expr:
    return RoleBegin("assistant")


def assistant_end() -> Expr:
    return RoleEnd("assistant")


def _turn(role: str, expr: Expr | str | None) -> Expr:
    return RoleBegin(role) + ("" if expr is None else expr) + RoleEnd(role)
