"""Checks the tensors that a caller gives or announces. They travel as plain bytes."""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta

from sapwood.protocol.errors import RequestError, shown
from sapwood.protocol.schema import Positive, as_plain, convert

MAX_TENSORS = 1 << 17  # in one update: a large mixture has some 50,000
MAX_VALUES = 1 << 34
_PIECE_BYTES = 16 << 20
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}


TensorName = Annotated[str, Meta(max_length=1024)]
Shape = Annotated[list[Positive], Meta(min_length=1, max_length=5)]


class Header(NamedTuple):
    name: str
    dtype: str
    shape: list[int]


class TensorPiece(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    start: int  # in bytes
    data: bytes


def pieces_of_tensors(named_tensors: Any) -> Iterator[TensorPiece]:
    """From PyTorch's tensors or NumPy's arrays. Only one at a time is copied to the host."""
    field = "named_tensors"
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    if not isinstance(pairs, Iterable):
        raise RequestError(field, "must be pairs of a name and a tensor, or a dict")
    seen = _Seen(field)
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise RequestError(field, "must be pairs of a name and a tensor, or a dict")
        name, x = pair
        raw = _bytes_of(x)
        yield from _cut(seen.add(name, x.dtype, list(x.shape)), raw)
    seen.finish()


def pieces_of_file(content: bytes) -> Iterator[TensorPiece]:
    """From the bytes of a safetensors file."""
    from safetensors import SafetensorError, deserialize

    try:
        entries = deserialize(content)
    except SafetensorError:
        problem = "must be a safetensors file. Pickled tensors could run code, and are never read"
        raise RequestError("body", problem) from None
    seen = _Seen("body")
    for name, entry in entries:
        dtype = _DTYPES.get(entry["dtype"], entry["dtype"])
        yield from _cut(seen.add(name, dtype, entry["shape"]), memoryview(entry["data"]))
    seen.finish()


def announced(names: Any, dtypes: Any, shapes: Any) -> list[Header]:
    """From three lists, or from one name with its dtype and its shape."""
    if isinstance(names, str):
        names, dtypes, shapes = [names], [dtypes], [shapes]
    for field, given in ("names", names), ("dtypes", dtypes), ("shapes", shapes):
        if not isinstance(given, list | tuple) or len(given) != len(names):
            raise RequestError(field, "must be a list, with an entry for each tensor")
    seen = _Seen("names", "dtypes", "shapes")
    headers = list(map(seen.add, names, dtypes, shapes))
    seen.finish()
    return headers


class _Seen:
    """The tensors of one update."""

    def __init__(self, field: str, dtype_field: str = "", shape_field: str = "") -> None:
        self._fields = field, dtype_field or field, shape_field or field
        self._names: set[str] = set()

    def add(self, name: Any, dtype: object, shape: Any) -> Header:
        field, dtype_field, shape_field = self._fields
        name = convert(as_plain(name, field), TensorName, field)
        if name in self._names:
            raise RequestError(field, f"has {name!a} twice")
        if len(self._names) == MAX_TENSORS:
            raise RequestError(field, f"has over {MAX_TENSORS} tensors: send them in parts")
        self._names.add(name)
        if (dtype := str(dtype).removeprefix("torch.")) not in _DTYPES.values():
            problem = f"{name!a} is {shown(dtype)}: use {', '.join(_DTYPES.values())}"
            raise RequestError(dtype_field, problem)
        shape = convert(as_plain(shape, shape_field), Shape, shape_field)
        if math.prod(shape) > MAX_VALUES:
            raise RequestError(shape_field, f"{name!a} has over {MAX_VALUES} values")
        return Header(name, dtype, shape)

    def finish(self) -> None:
        if not self._names:
            raise RequestError(self._fields[0], "holds no tensor")


def _bytes_of(x: Any) -> memoryview:
    if isinstance(x, np.ndarray) and x.dtype.kind in "fiu":
        return np.ascontiguousarray(x).reshape(-1).view(np.uint8).data
    torch = sys.modules.get("torch")  # whoever has a tensor has imported it
    if torch is None or not isinstance(x, torch.Tensor):
        raise RequestError("named_tensors", f"must hold tensors, not {shown(x)}")
    try:
        return memoryview(x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    except (RuntimeError, TypeError):
        problem = "holds a tensor without plain values: gather a sharded one with full_tensor()"
        raise RequestError("named_tensors", problem) from None


def _cut(header: Header, raw: memoryview) -> Iterator[TensorPiece]:
    for start in range(0, len(raw), _PIECE_BYTES):
        yield TensorPiece(*header, start, bytes(raw[start : start + _PIECE_BYTES]))
