"""csrc/module.cpp. An `int` that names a tensor is its address, and 0 stands for none."""

from enum import Enum
from typing import TypeAlias

PAGE_SIZE: int
MAX_HEAD_SIZE: int
PIECE_QUERIES: int
MAX_TAPS: int

class Type(Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    fp8_e4m3 = 3
    fp8_e5m2 = 4

class Format(Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    int16 = 3
    int8_weights = 4
    int8_dynamic = 5
    int8_groups = 6
    int4_groups = 7
    fp8_groups = 8
    fp4_groups = 9
    q4_0 = 10
    q4_1 = 11
    q5_0 = 12
    q5_1 = 13
    q2_k = 14
    q3_k = 15
    q4_k = 16
    q5_k = 17
    q6_k = 18
    mxfp4 = 19
    q8_0 = 20
    iq4_nl = 21
    iq4_xs = 22

class Activation(Enum):
    none = 0
    silu = 1
    gelu = 2
    gelu_tanh = 3
    relu2 = 4
    clamped_silu = 5

_Values: TypeAlias = tuple[int, Type]
_Norm: TypeAlias = tuple[_Values, float, _Values, bool]
_Cache: TypeAlias = tuple[int, int, Type, int, int, int, int, int, int]
_Routing: TypeAlias = tuple[int, bool, bool, float, int, int, int, int, float, int, int]
_Adapters: TypeAlias = tuple[_Values, int, int, int, int, list[int], int, int, int]
_Heads: TypeAlias = tuple[int, ...]  # an address, and the strides of tokens and heads
_Rows: TypeAlias = tuple[int, ...]  # an address, and their stride
_Pieces: TypeAlias = tuple[int, int, int, int, int]
_Recurrence: TypeAlias = tuple[tuple[int, ...], _Rows, _Values, _Values, int, int, _Pieces, int]
_Scan: TypeAlias = tuple[_Pieces, _Pieces, int, int, int, int, int, int, _Rows]

def levels() -> list[str]: ...

class Matrix:
    def __init__(
        self, format: Format, outputs: int, inputs: int, group: int, gated: bool, count: int, /
    ) -> None: ...
    def continue_with(self, rest: Matrix, /) -> None: ...

class Kernels:
    def __init__(self, level: str, num_threads: int, /) -> None: ...
    @property
    def level(self) -> str: ...
    @property
    def num_threads(self) -> int: ...
    def stack_bytes(self, matrix: Matrix, /) -> int: ...
    def place(self, matrix: Matrix, storage: int, previous: Matrix | None, /) -> None: ...
    def pack(self, stack: Matrix, index: int, values: int, scales: int, /) -> None: ...
    def unpack(self, stack: Matrix, index: int, values: int, scales: int, /) -> None: ...
    def embed(self, matrix: Matrix, ids: int, count: int, out: int, /) -> None: ...
    def norm(self, x: int, rows: int, width: int, norm: _Norm, out: int, adds: bool, /) -> None: ...
    def post_norm(self, x: int, rows: int, width: int, norm: _Norm, residual: int, /) -> None: ...
    def add_branches(
        self,
        residual: int,
        first: int,
        second: int,
        rows: int,
        width: int,
        norms: list[_Values],
        eps: float,
        scale: int,
        normed: list[int],
        /,
    ) -> None: ...
    def soft_cap(self, x: int, count: int, cap: float, /) -> None: ...
    def linear(
        self,
        matrix: Matrix,
        x: int,
        rows: int,
        norm: _Norm,
        bias: _Values,
        update: int,
        activation: Activation,
        out: int,
        adds: bool,
        /,
    ) -> None: ...
    def low_rank_update(self, adapters: _Adapters, x: int, tokens: int, out: int, /) -> None: ...
    def linear_by_head(self, stack: Matrix, x: _Heads, rows: int, out: _Heads, /) -> None: ...
    def experts(
        self,
        up: Matrix,
        down: Matrix,
        up_bias: _Values,
        down_bias: _Values,
        routing: _Routing,
        activation: Activation,
        x: int,
        logits: int,
        rows: int,
        inner: int,
        results: int,
        shared: int,
        is_weighed: bool,
        adapters: list[_Adapters],
        updates: int,
        out: int,
        /,
    ) -> None: ...
    def store_latent(
        self,
        cache: _Cache,
        queries: int,
        latents: int,
        rotation: int,
        slots: int,
        queries_stride: int,
        latents_stride: int,
        tokens: int,
        plain_size: int,
        norm: _Norm,
        out: int,
        /,
    ) -> None: ...
    def rope_and_store(
        self,
        cache: _Cache,
        qkv: int,
        rotation: int,
        slots: int,
        tokens: int,
        rotary_size: int,
        query_norm: _Norm,
        key_norm: _Norm,
        value_norm: _Norm,
        norms_by_head: bool,
        has_gates: bool,
        has_keys: bool,
        has_values: bool,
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
        table_width: int,
        first_parts: int,
        tokens: int,
        parts: int,
        column: int,
        queries: int,
        scale: float,
        soft_cap: float,
        sinks: int,
        gates: int,
        gates_token_stride: int,
        gates_head_stride: int,
        out: int,
        rounds_weights: bool,
        in_words: bool,
        /,
    ) -> None: ...
    def attend_packed(
        self,
        qkv: int,
        pieces: int,
        num_pieces: int,
        heads: tuple[int, int, int],
        scale: float,
        reach: int,
        query_norm: _Norm,
        key_norm: _Norm,
        rotation: int,
        rotary_size: int,
        biases: int,
        num_distances: int,
        out: int,
        /,
    ) -> None: ...
    def short_conv(self, layer: _Recurrence, /) -> None: ...
    def gated_delta(
        self, layer: _Recurrence, scan: _Scan, norm: _Norm, gates: _Rows, /
    ) -> None: ...
    def ssd(
        self,
        layer: _Recurrence,
        scan: _Scan,
        norm: _Norm,
        skip: int,
        min_step: float,
        max_step: float,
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
