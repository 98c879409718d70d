"""Loads tiles of a planar matrix, and widens them in the registers that the matrix units read."""

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import prefetch
from sapwood.kernels.cuda.planar import matrix
from sapwood.kernels.cuda.pointwise import activate, activate_gate

BLOCK_IN = tl.constexpr(matrix.BLOCK)


@triton.jit
def tile_rows(
    out_block: tl.tensor,
    indices: tl.tensor,
    BLOCK_OUT: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """A thread has the sums of rows 8 apart, so that is where a gate and what it gates go."""
    first = out_block * BLOCK_OUT
    if GATED:
        outputs = first // 2 + indices // 16 * 8 + indices % 8
        rows = tl.minimum(outputs, OUT_WIDTH - 1) + indices // 8 % 2 * OUT_WIDTH
    else:
        rows = tl.minimum(first + indices, OUT_WIDTH - 1)
    return rows


@triton.jit
def activate_tile(y: tl.tensor, GATED: tl.constexpr, ACTIVATION: tl.constexpr) -> tl.tensor:
    """[weight rows, rows] -> [rows, outputs]"""
    if GATED:
        gate, up = y.reshape(y.shape[0] // 16, 2, 8, y.shape[1]).permute(0, 2, 3, 1).split()
        y = activate_gate(gate, up, ACTIVATION).reshape(y.shape[0] // 2, y.shape[1])
    else:
        y = activate(y, ACTIVATION)
    return y.T


@triton.jit
def member_planes(stacks: tl.tuple, member: tl.tensor, M: tl.constexpr) -> tl.tuple:
    planes: tl.tuple = ()
    for index in tl.static_range(len(stacks)):
        planes += (stacks[index] + tl.cast(member, tl.int64) * M.planes[index].member_stride,)
    return planes


@triton.jit
def prefetch_blocks(
    planes: tl.tuple, blocks: tl.tensor, rows: tl.tensor, M: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    for index in tl.static_range(len(planes)):
        prefetch(_pointers(planes, blocks, rows, M, index), DEPENDENT)


@triton.jit
def load_words(planes: tl.tuple, block: tl.tensor, rows: tl.tensor, M: tl.constexpr) -> tl.tuple:
    """As `widen` takes them."""
    words: tl.tuple = ()
    for index in tl.static_range(len(planes)):
        words += _load_plane(_pointers(planes, block, rows, M, index), M.planes[index].num_words)
    return words


@triton.jit
def _pointers(
    planes: tl.tuple, block: tl.tensor, rows: tl.tensor, M: tl.constexpr, INDEX: tl.constexpr
) -> tl.tensor:
    P: tl.constexpr = M.planes[INDEX]
    return planes[INDEX] + (block // P.num_blocks * P.entry_stride + rows * P.num_words)


@triton.jit
def _load_plane(pointers: tl.tensor, NUM_WORDS: tl.constexpr) -> tl.tuple:
    size: tl.constexpr = pointers.shape[0]
    words: tl.tuple
    if NUM_WORDS == 1:
        words = (tl.load(pointers)[:, None, None],)
    elif NUM_WORDS == 4:  # threads go along the first dimension, if none is contiguous
        pointers = pointers[None, :] + tl.arange(0, 4)[:, None]
        words = (tl.load(tl.max_contiguous(pointers, (1, 1))).T[:, :, None],)
    else:  # a wider load would give a thread the words of another j
        pointers = pointers[:, None] + tl.arange(0, NUM_WORDS)[None, :]
        loaded = tl.load(tl.max_contiguous(pointers, (1, NUM_WORDS // 4)))
        words = (
            loaded.reshape(size, 4, 1, 2).split()
            if NUM_WORDS == 8
            else (loaded.reshape(size, 4, 4),)
        )
    return words


@triton.jit
def widen_tile(
    words: tl.tuple, block: tl.tensor, WIDEN: tl.constexpr, M: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    coding: tl.constexpr = M.coding
    return joined(WIDEN(words, tl.arange(0, 4)[None, None, :], block, coding, DTYPE))


@triton.jit
def joined(by_n: tl.tuple) -> tl.tensor:
    """What `widen` gives, as [rows, 128]."""
    n0, n1, n2, n3 = by_n
    wide = tl.join(tl.join(n0, n2), tl.join(n1, n3))  # [rows, j, r, h, n // 2, n % 2]
    return wide.permute(0, 2, 4, 5, 1, 3).reshape(n0.shape[0], BLOCK_IN)


@triton.jit
def load_order(SIZE: tl.constexpr, NUM_WARPS: tl.constexpr) -> tl.tensor:
    """A load deals rows out to the warps 8 at a time, and the matrix units 16 at a time.

    So they are loaded in the order that leaves each with the thread that needs it.
    """
    i, turn = tl.arange(0, SIZE), 8 * NUM_WARPS
    return i // (2 * turn) * (2 * turn) + i % turn // 8 * 16 + i // turn % 2 * 8 + i % 8


@triton.jit
def in_own_order(weights: tl.tensor, NUM_WARPS: tl.constexpr) -> tl.tensor:
    """Puts back rows that were loaded in `load_order`."""
    size: tl.constexpr = weights.shape[0]
    weights = weights.reshape(size // (16 * NUM_WARPS), 2, NUM_WARPS, 8, BLOCK_IN)
    return weights.permute(0, 2, 1, 3, 4).reshape(size, BLOCK_IN)
