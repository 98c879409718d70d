"""Checks token ids as an array, since a list may hold millions."""

from array import array
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sapwood.protocol.errors import RequestError, shown

TokenIds = NDArray[np.int32]


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def is_one_prompt(value: object) -> bool:
    """Whether it begins as a list of token ids does."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], int)


def checked_ids(name: str, value: Any, vocab_size: int, max_count: int | None = None) -> TokenIds:
    """The result is a copy, which the caller cannot change."""
    if not is_list(value):
        raise RequestError(name, f"must be a list of token ids, not {shown(value)}")
    if max_count is not None and len(value) > max_count:
        raise RequestError(name, f"has {len(value)} token ids, but the limit is {max_count}")
    ids = _as_integers(value)
    if ids is not None and (not len(ids) or (ids.min() >= 0 and ids.max() < vocab_size)):
        return ids.astype(np.int32, copy=ids is value)
    for each in value:  # only to name the culprit
        if isinstance(each, bool) or not (
            isinstance(each, Integral) and 0 <= int(each) < vocab_size
        ):
            problem = f"must hold integers from 0 to {vocab_size - 1}, not {shown(each)}"
            raise RequestError(name, problem)
    return np.array(value, np.int32)


def _as_integers(value: Any) -> NDArray[np.integer[Any]] | None:
    if isinstance(value, np.ndarray):
        return value if value.ndim == 1 and value.dtype.kind in "iu" else None
    try:
        ids = np.frombuffer(array("I", value), np.int32)  # thrice the speed of "i", or of numpy
    except (OverflowError, TypeError):
        return None
    # True and False were packed as 1 and 0.
    suspects = map(value.__getitem__, np.flatnonzero(ids <= 1).tolist())
    return None if bool in map(type, suspects) else ids
