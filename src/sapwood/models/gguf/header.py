"""The start of a file: its metadata, and where its tensors lie. Every size in it is checked.

The `gguf` package's own reader takes seconds on a large vocabulary, and trusts the file.
"""

import math
import mmap
import struct
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from sapwood.models.config_files import first_line
from sapwood.protocol.blocks import BLOCK_TYPES, BlockType
from sapwood.protocol.errors import StartupError

MAGIC = b"GGUF"
_MAX_BYTES = 128 << 20
_MAX_ENTRIES = 1 << 16  # of keys, and of tensors
_MAX_ITEMS = 1 << 22  # in all arrays together. Gemma 4's vocabulary has 1.3 million.
_MAX_DIMENSIONS = 4
_USUAL_ALIGNMENT = 32
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # by type, for `struct`
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class TensorInfo(NamedTuple):
    path: Path
    type: BlockType
    shape: tuple[int, ...]  # in PyTorch's order, which is the reverse of the file's
    start: int  # in the file

    @property
    def num_bytes(self) -> int:
        return self.type.bytes_of(math.prod(self.shape))


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    def read_floats(self, name: str) -> list[float]:
        """Those of a short float32 tensor."""
        info = self.tensors[name]
        if info.type.name != "F32" or info.num_bytes > 4 * _MAX_ENTRIES:
            raise StartupError(f"{name} in {info.path} must be a short run of float32")
        with info.path.open("rb") as file:
            file.seek(info.start)
            return list(struct.unpack(f"<{math.prod(info.shape)}f", file.read(info.num_bytes)))


def read_header(path: Path) -> GgufHeader:
    """The result is shared, and must not be changed."""
    try:
        status = path.stat()
        return _read(path, status.st_size, status.st_mtime_ns, status.st_ino)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except (struct.error, EOFError) as error:
        raise StartupError(f"{path} is cut off or damaged: download it again") from error
    except ValueError as error:
        raise StartupError(f"{path} cannot be read as GGUF: {first_line(error)}") from error


@lru_cache(maxsize=4)
def _read(path: Path, size: int, *_version: int) -> GgufHeader:
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise ValueError("it does not start as one does. Download it again")
        with mmap.mmap(file.fileno(), min(size, _MAX_BYTES), access=mmap.ACCESS_READ) as data:
            try:
                header = _HeaderReader(data).header(path)
            except (struct.error, EOFError):
                if size <= _MAX_BYTES:
                    raise
                limit = f"{_MAX_BYTES >> 20} MiB"
                raise ValueError(f"it is damaged, or its header is over {limit}") from None
    if any(each.start + each.num_bytes > size for each in header.tensors.values()):
        raise EOFError
    return header


class _HeaderReader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._at = len(MAGIC)
        self._items_left = _MAX_ITEMS

    def header(self, path: Path) -> GgufHeader:
        (version,) = self._numbers("I")
        if version not in (2, 3):
            raise ValueError("only versions 2 and 3, little-endian, are read. Convert it again")
        num_tensors, num_keys = self._numbers("Q", 2)
        if max(num_tensors, num_keys) > _MAX_ENTRIES:
            raise ValueError(f"it is damaged, or has over {_MAX_ENTRIES:,} tensors or keys")
        metadata = {self._strings(1)[0]: self._value() for _ in range(num_keys)}
        listed = dict(self._tensor(path) for _ in range(num_tensors))
        if len(metadata) < num_keys or len(listed) < num_tensors:
            raise ValueError("it holds a key or a tensor twice")
        alignment = metadata.get("general.alignment", _USUAL_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 8 or alignment.bit_count() != 1:
            raise ValueError("its general.alignment is no power of two from 8 on")
        first = end = self._at + -self._at % alignment
        tensors = {name: x._replace(start=first + x.start) for name, x in listed.items()}
        # Tensors that overlapped could make a small file ask for any amount of memory.
        for name, info in sorted(tensors.items(), key=lambda each: each[1].start):
            if info.start < end or info.start % alignment:
                raise ValueError(f"its tensor {name[:80]!r} is out of place. Download it again")
            end = info.start + info.num_bytes
        return GgufHeader(metadata, tensors)

    def _tensor(self, path: Path) -> tuple[str, TensorInfo]:
        (name,), (count,) = self._strings(1), self._numbers("I")
        if not 0 < count <= _MAX_DIMENSIONS:
            raise ValueError(f"its tensor {name[:80]!r} has {count} dimensions")
        shape, (number,), (offset,) = self._numbers("Q", count), *map(self._numbers, "IQ")
        if (type := BLOCK_TYPES.get(number)) is None:
            raise ValueError(
                f"its tensor {name[:80]!r} has type {number}, which is not supported: "
                "use another quantisation, such as Q4_K_M"
            )
        if 0 in shape or shape[0] % type.num_weights:
            raise ValueError(f"its tensor {name[:80]!r} has no whole blocks of {type.name}")
        return name, TensorInfo(path, type, shape[::-1], offset)

    def _value(self) -> Any:
        (kind,) = self._numbers("I")
        if kind != _ARRAY:
            return self._several(kind, 1)[0]
        (kind,), (count,) = map(self._numbers, "IQ")
        self._items_left -= count
        if self._items_left < 0:
            raise ValueError(f"it is damaged, or its arrays have over {_MAX_ITEMS:,} items")
        return self._several(kind, count)

    def _several(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind not in _NUMBERS:
            raise ValueError(f"it holds a value of type {kind}. Download it again")
        return list(self._numbers(_NUMBERS[kind], count))

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        numbers = layout.unpack_from(self._data, self._at)
        self._at += layout.size
        return numbers

    def _strings(self, count: int) -> list[str]:
        data, at, end, length_at, texts = self._data, self._at, len(self._data), _LENGTH, []
        for _ in range(count):
            start = at + 8
            if (at := start + length_at.unpack_from(data, at)[0]) > end:
                raise EOFError
            texts.append(data[start:at].decode("utf-8", "replace"))
        self._at = at
        return texts
