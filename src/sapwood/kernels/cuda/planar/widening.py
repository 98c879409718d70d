"""Writes a planar matrix's rows in the model's dtype: for an embedding, or for cuBLAS."""

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import await_inputs
from sapwood.kernels.cuda.planar.tiles import BLOCK_IN, load_words, widen_tile


@triton.jit(do_not_specialize=["num_rows"])
def widen_rows_kernel(
    planes: tl.tuple,
    factors_ptr: tl.tensor | None,
    row_ids_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    WIDEN: tl.constexpr,
    M: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """All of them, or those chosen. Memory bounds it, so there is time to round only once."""
    num_blocks: tl.constexpr = (M.in_width + BLOCK_IN - 1) // BLOCK_IN
    block = tl.program_id(0) % num_blocks
    places = tl.program_id(0) // num_blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    rows = tl.minimum(places, num_rows - 1)
    await_inputs(DEPENDENT)
    if row_ids_ptr is not None:
        rows = tl.load(row_ids_ptr + rows)
    weights = widen_tile(load_words(planes, block, rows, M), block, WIDEN, M, tl.float32)
    if factors_ptr is not None:
        weights *= tl.load(factors_ptr + rows)[:, None]
    places, columns = places[:, None], block * BLOCK_IN + tl.arange(0, BLOCK_IN)[None, :]
    inside = (places < num_rows) & (columns < M.in_width)
    tl.store(out_ptr + places.to(tl.int64) * M.in_width + columns, weights, inside)
