"""csrc/module.cpp. An `int` that names a tensor is its address, and 0 stands for none."""

from enum import Enum
from typing import TypeAlias

PAGE_SIZE: int
MAX_HEAD_SIZE: int

class Type(Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2

class Format(Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    int8_weights = 3
    int8_dynamic = 4

_Values: TypeAlias = tuple[int, Type]
_Norm: TypeAlias = tuple[int, Type, float]
_Cache: TypeAlias = tuple[int, int, Type, int, int, int]

def levels() -> list[str]: ...

class Matrix:
    def __init__(self, format: Format, outputs: int, inputs: int, gated: bool, /) -> None: ...

class Kernels:
    def __init__(self, level: str, num_threads: int, /) -> None: ...
    @property
    def level(self) -> str: ...
    @property
    def num_threads(self) -> int: ...
    def matrix_bytes(self, matrix: Matrix, /) -> int: ...
    def pack(
        self, matrix: Matrix, storage: int, source: _Values, previous: Matrix | None, /
    ) -> None: ...
    def embed(self, matrix: Matrix, ids: int, count: int, out: int, /) -> None: ...
    def norm(self, x: int, rows: int, width: int, norm: _Norm, out: int, /) -> None: ...
    def linear(
        self, matrix: Matrix, x: int, rows: int, norm: _Norm, bias: _Values, out: int, adds: bool, /
    ) -> None: ...
    def rope_and_store(
        self,
        cache: _Cache,
        qkv: int,
        rotation: int,
        slots: int,
        tokens: int,
        query_norm: _Norm,
        key_norm: _Norm,
        queries: int,
        /,
    ) -> None: ...
    def attend(
        self,
        cache: _Cache,
        spans: int,
        num_spans: int,
        readers: int,
        pages: int,
        first_parts: int,
        tokens: int,
        parts: int,
        queries: int,
        scale: float,
        window: int,
        out: int,
        /,
    ) -> None: ...
    def sample(
        self,
        logits: int,
        draws: int,
        num_draws: int,
        vocab_size: int,
        seen: int,
        bias: int,
        last_token_ids: int,
        scores: int,
        token_ids: int,
        /,
    ) -> None: ...
