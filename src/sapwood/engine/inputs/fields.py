"""Checks single values of a request. They come from JSON or Python, so they may be anything."""

import json
import struct
import sys
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sapwood.engine.inputs.context import TokenIds
from sapwood.protocol.errors import RequestError

INT64_MAX = 2**63 - 1
_IDLE_NUMBERS = {"beam_width": 1}  # values that ask nothing of a missing feature


def shown(value: object) -> str:
    """The value as an error message gives it: never at length."""
    if isinstance(value, str):
        return ascii(value[:40]) + ("..." if len(value) > 40 else "")
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"
    if value is None or isinstance(value, int | float | np.number):
        return str(value)
    return f"a {type(value).__name__}"


def flag(name: str, value: object, default: bool = False) -> bool:
    if value is None:
        return default
    if not isinstance(value, bool | np.bool_):
        raise RequestError(name, f"must be true or false, not {shown(value)}")
    return bool(value)


def integer(name: str, value: object, low: int, high: int, default: int | None = None) -> int:
    if value is None and default is not None:
        return default
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        span = f"of at least {low}" if low >= -1 and high == INT64_MAX else f"from {low} to {high}"
        raise RequestError(name, f"must be an integer {span}, not {shown(value)}")
    return int(value)


def number(
    name: str,
    value: Any,
    low: float,
    high: float,
    default: float | None = None,
    *,
    above_low: bool = False,
) -> float:
    if value is None and default is not None:
        return default
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if isinstance(value, np.floating):  # or the bounds would be rounded to its type
        value = float(value)
    if not is_number or not low <= value <= high or (above_low and value == low):  # NaN too
        span = f"above {low:g} and at most {high:g}" if above_low else f"from {low:g} to {high:g}"
        if high == sys.float_info.max and not above_low:
            span = f"that is finite and at least {low:g}"
        raise RequestError(name, f"must be a number {span}, not {shown(value)}")
    return float(value)


def string(name: str, value: object, max_characters: int) -> str:
    if not isinstance(value, str):
        raise RequestError(name, f"must be a string, not {shown(value)}")
    if len(value) > max_characters:
        raise RequestError(name, f"has {len(value)} characters, but the limit is {max_characters}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            problem = f"is not valid Unicode: character {error.start} is a lone surrogate"
            raise RequestError(name, problem) from None
    return str(value)


def strings(name: str, value: object, max_count: int, max_characters: int) -> list[str]:
    """Takes one string as a list of it."""
    if value is None or isinstance(value, str):
        value = [value] if value else []
    if not isinstance(value, list | tuple) or len(value) > max_count:
        raise RequestError(name, f"must be a string or a list of at most {max_count} strings")
    checked = [string(name, each, max_characters) for each in value]
    if "" in checked:
        raise RequestError(name, "holds an empty string, which would match at once")
    return checked


def json_text(name: str, value: object, max_characters: int) -> str:
    try:
        return string(name, json.dumps(value, allow_nan=False), max_characters)
    except RequestError:
        raise
    except (TypeError, ValueError, RecursionError):
        raise RequestError(name, "must hold only what JSON can") from None


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def token_ids(name: str, value: Any, vocab_size: int, max_count: int | None = None) -> TokenIds:
    """Checks them as an array. The result is a copy, which the caller cannot change."""
    if not is_list(value):
        raise RequestError(name, f"must be a list of token ids, not {shown(value)}")
    if max_count is not None and len(value) > max_count:
        raise RequestError(name, f"has {len(value)} token ids, but the limit is {max_count}")
    ids = _as_integers(value)
    if ids is not None and (not len(ids) or (ids.min() >= 0 and ids.max() < vocab_size)):
        return ids.astype(np.int32, copy=ids is value)
    for each in value:  # only to name the culprit
        integer(name, each, 0, vocab_size - 1)
    return np.array(value, np.int32)


def _as_integers(value: Any) -> NDArray[np.integer[Any]] | None:
    if isinstance(value, np.ndarray):
        return value if value.ndim == 1 and value.dtype.kind in "iu" else None
    try:
        ids = np.frombuffer(struct.pack(f"{len(value)}i", *value), np.int32)  # twice numpy's speed
    except (struct.error, TypeError):
        return None
    # True and False were packed as 1 and 0.
    suspects = map(value.__getitem__, np.flatnonzero(ids <= 1).tolist())
    return None if bool in map(type, suspects) else ids


def refuse_if_set(fields: Mapping[str, Any], names: Iterable[str]) -> None:
    """Clients send the fields of features they do not use, as null, empty, false or the default."""
    for name in names:
        value = fields.get(name)
        if is_set(value) and not (type(value) is int and value == _IDLE_NUMBERS.get(name)):
            raise unsupported(name)


def is_set(value: object) -> bool:
    if isinstance(value, list):
        return any(map(is_set, value))
    return not (value is None or value is False or (isinstance(value, str | dict) and not value))


def unsupported(name: str) -> RequestError:
    return RequestError(name, "is not supported by this version of Sapwood: leave it out")
