"""Of products with plain matrices, and of the passes around them."""

import math
from typing import NamedTuple

from triton import next_power_of_2

from sapwood.kernels.cuda.launch import Card

MAX_VECTOR_ROWS = 2


class VectorShape(NamedTuple):
    block_out: int
    block_in: int
    num_warps: int
    # Of a thread. Left alone, the compiler may load so far ahead that few programs fit a processor.
    max_registers: int | None = None


class MatrixShape(NamedTuple):
    block_rows: int
    block_out: int
    block_in: int
    num_warps: int
    num_stages: int
    prefetch: int  # columns of its weights that a program asks for before its input is ready
    band: int = 16  # row blocks that are worked on together
    persistent: bool = False


class DiagonalShape(NamedTuple):
    warp_rows: int  # of weights
    num_warps: int


class StagedShape(NamedTuple):
    block_rows: int
    block_out: int
    block_in: int  # of one warp
    num_warps: int
    shared: bool = False  # whether the weights wait in shared memory, or else in registers


class ListedShape(NamedTuple):
    """Of a product that gathers its rows, such as the pairs on an expert's list."""

    block_rows: int
    block_out: int
    block_in: int
    num_warps: int
    num_stages: int
    halves: bool = False  # whether a block that is at most half full does half the arithmetic


def vector_shape(
    num_rows: int, num_weight_rows: int, in_width: int, normed: bool, gated: bool
) -> VectorShape:
    if in_width <= 1024 and gated:
        return VectorShape(8, 512, 2)
    if in_width <= 1024:
        return VectorShape(8, 1024, 2 if num_rows == 1 and num_weight_rows <= 8192 else 4)
    if num_rows == 2:
        return VectorShape(4, 2048, 4)
    if normed and 2048 < in_width <= 3072 and num_weight_rows <= 8192:  # blocks are part empty
        return VectorShape(2, 1024, 1) if num_weight_rows >= 4096 else VectorShape(4, 4096, 4)
    if not normed and in_width == 4096 and 2048 < num_weight_rows < 4096:  # or a wave and a bit
        return VectorShape(2, 2048, 4)
    if normed or in_width < 4096:
        return VectorShape(2, min(4096, next_power_of_2(in_width)), 4)
    return VectorShape(4, 2048, 8)


def diagonal_shape(
    card: Card, num_weight_rows: int, in_width: int, normed: bool, gated: bool
) -> DiagonalShape | None:
    """For one row of 16 bits. None where the weights would mostly have to stream."""
    if not card.is_hopper_class or not 512 <= in_width <= (2048 if normed else 4096):
        return None
    max_size = 8 << 20 if in_width > 3072 else 24 << 20 if gated else 12 << 20
    if in_width % 8 or num_weight_rows * in_width > max_size:
        return None
    if in_width <= 1024:
        return DiagonalShape(8, 2) if gated else DiagonalShape(4, 4)
    if in_width <= 2048:
        return DiagonalShape(4, 2) if gated else DiagonalShape(4 if normed else 2, 4)
    return DiagonalShape(2, 2 if in_width <= 3072 else 4)


def staged_shape(
    card: Card, num_rows: int, num_weight_rows: int, in_width: int, normed: bool, gated: bool
) -> StagedShape | None:
    """None where the weights would mostly have to stream, which other kernels do better.

    A layer's products take registers and shared memory in turn, so that most of them fit at once.
    """
    if not card.is_hopper_class or not 2 <= num_rows <= 16 or in_width < 512 or in_width % 8:
        return None
    size, is_narrow_gate = num_weight_rows * in_width, gated and in_width <= 1024
    block_in = 256 if in_width % 2048 == 0 else 128
    if size > 6 << 20 or in_width > (1024 if normed else 3072):
        max_width = 2048 if num_rows == 2 else 4096 if normed else 6144
        pays = num_rows <= 8 and size <= 24 << 20 and 1024 < in_width <= max_width
        return StagedShape(8, 16, block_in, 8, shared=True) if pays else None
    if num_rows > 8:
        return StagedShape(16, 32 if is_narrow_gate else 16, block_in, 8)
    return StagedShape(8, 16, 256, 4, True) if is_narrow_gate else StagedShape(8, 16, block_in, 8)


# By area. Each keeps a processor's shared memory full of loads in flight.
_MATRIX_SHAPES = (
    MatrixShape(64, 16, 256, 4, 4, 512),
    MatrixShape(64, 32, 256, 4, 4, 512),
    MatrixShape(128, 32, 128, 4, 5, 512),
    MatrixShape(64, 64, 128, 4, 6, 512),
    MatrixShape(128, 64, 128, 4, 4, 512),
    MatrixShape(128, 128, 64, 8, 6, 512),
)
_LARGEST_MATRIX_SHAPES = {
    64: MatrixShape(64, 128, 128, 4, 4, 512),
    128: MatrixShape(128, 128, 64, 4, 3, 512),
    256: MatrixShape(128, 256, 64, 8, 4, 0),
}
_SHORT_SHAPE = MatrixShape(256, 128, 64, 8, 4, 0, band=16, persistent=True)
_LONG_SHAPE = MatrixShape(128, 256, 64, 8, 3, 0, band=8, persistent=True)


def suits_cublas(num_rows: int, num_weight_rows: int, in_width: int, gated: bool) -> bool:
    """Whether it is faster than the matrix kernel, even with a separate pass for the gate."""
    rows = next_power_of_2(num_rows)
    size = num_weight_rows * in_width
    if rows > (256 if gated or size < 1 << 24 else 128):
        # With many tiles, the last wave costs less than cuBLAS's poor choices for some sizes do.
        # Up to 512 rows, that holds only while each block of rows is one wave.
        is_large = num_weight_rows >= 24576 and (rows > 512 or num_weight_rows <= 32768)
        has_many_tiles = rows > 2048 or is_large
        return not (gated and (has_many_tiles or _is_short(num_weight_rows, in_width)))
    return size > 1 << 23 and num_rows > 64 and num_rows != rows  # it needs no power of two


def suits_fused_gelu(num_rows: int, in_width: int) -> bool:
    """Whether a pass of its own would cost more than cuBLAS saves, if a tile's is a cheap one."""
    return num_rows > 2048 and in_width <= 2048


def matrix_shape(
    card: Card,
    num_rows: int,
    num_weight_rows: int,
    in_width: int,
    gated: bool,
    item_bytes: int,
    out_bytes: int,
) -> MatrixShape:
    shape = _matrix_shape(card, next_power_of_2(num_rows), num_weight_rows, in_width, gated)
    # A persistent program stores through what its loads leave of shared memory.
    if shape.persistent and (out_bytes == 4 or (not gated and num_weight_rows % 16)):
        shape = _LARGEST_MATRIX_SHAPES[256]
    if item_bytes == 2:
        return shape
    if gated and shape == _LONG_SHAPE:
        shape = shape._replace(num_stages=4, persistent=False)
    # As many bytes in flight. The copy engine takes at most 256 columns at a time.
    if shape.block_in == 256:
        return shape._replace(num_stages=2 * shape.num_stages, prefetch=2 * shape.prefetch)
    return shape._replace(block_in=2 * shape.block_in, prefetch=2 * shape.prefetch)


def _matrix_shape(
    card: Card, rows: int, num_weight_rows: int, in_width: int, gated: bool
) -> MatrixShape:
    if rows <= 32:
        return MatrixShape(max(16, rows), 64, 256, 4, 4, 1024)
    if rows > 256 and gated and _is_short(num_weight_rows, in_width):
        return _SHORT_SHAPE
    if rows > 2048:  # the narrower tile, where the wider would leave each row's last half empty
        return _SHORT_SHAPE if gated and num_weight_rows % 256 == 128 else _LONG_SHAPE
    # The smallest tile that needs no second wave.
    for shape in _MATRIX_SHAPES:
        num_programs = rows // shape.block_rows * -(-num_weight_rows // shape.block_out)
        if 0 < num_programs <= card.num_processors:
            return shape
    return _LARGEST_MATRIX_SHAPES[min(256, rows)]


def _is_short(num_weight_rows: int, in_width: int) -> bool:
    # Storing unaligned rows takes more shared memory than the short shape leaves.
    return in_width <= 2048 and num_weight_rows % 32 == 0


def tiled_shape(card: Card, rows: int, group: int, item_bytes: int, widens: bool) -> ListedShape:
    """For about that many rows. Only the first two sizes follow them, so sums keep their order."""
    block_rows = min(128 if card.is_hopper_class else 64, max(16, next_power_of_2(rows)))
    if item_bytes == 4:
        return ListedShape(min(32, block_rows), 64, 32, 4, 2)
    if widens and card.is_hopper_class:  # a tile of 16 rows takes longer than one of 32
        block_rows = max(32, block_rows)
    block_in = within_group(128 if widens or item_bytes == 1 else 64, group)
    if block_rows == 128:
        return ListedShape(128, 128, block_in, 8, 3)
    return ListedShape(block_rows, 64, block_in, 4, 4 if block_rows < 64 else 3)


def split_width(card: Card, num_tiles: int, in_width: int, shape: ListedShape) -> int:
    num_splits = count_splits(card, num_tiles, in_width, shape.num_warps)
    return -(-in_width // (num_splits * shape.block_in)) * shape.block_in


def count_splits(card: Card, num_tiles: int, in_width: int, num_warps: int) -> int:
    """Inputs are split until each processor has a few programs, to hide each other's waits."""
    return max(1, min(16 // num_warps * card.num_processors // num_tiles, 8, in_width // 512))


def within_group(limit: int, group: int) -> int:
    """The largest power of two that divides both."""
    return math.gcd(limit, group)


def rope_shape(num_tokens: int, size: int) -> tuple[int, int]:
    """Heads and warps to a program. In a large step, more heads share the loads of a rotation."""
    if num_tokens > 2048 and size == 256:
        return 32, 8
    return min(16, max(1, 2048 // next_power_of_2(size))), 4
