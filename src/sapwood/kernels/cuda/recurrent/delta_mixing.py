"""Makes each block's `reads` and `writes` for the delta rule.

One warp takes a block, so it waits at no barrier. It holds a *triangle* as the squares of 16 that
touch or lie below the diagonal: a tuple of rows, of which the i-th has i + 1 squares.
"""

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import await_inputs
from sapwood.kernels.cuda.recurrent.by_block import MIN_LOG_DECAY, dot
from sapwood.kernels.cuda.recurrent.gates import find_columns, load_gates, open_gates
from sapwood.kernels.cuda.recurrent.tables import BLOCKS, find_runs, read_run

_SIDE = tl.constexpr(16)  # of a square


@triton.jit
def delta_mixing_kernel(
    layout_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    log_rates_ptr: tl.tensor,
    step_bias_ptr: tl.tensor,
    skip_ptr: tl.tensor | None,
    min_step: tl.tensor,
    max_step: tl.tensor,
    GATES_STRIDE: tl.constexpr,
    decays_ptr: tl.tensor,
    reads_ptr: tl.tensor,
    writes_ptr: tl.tensor,
    DELTA: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """For heads that share their keys, writes (d, -d), `reads` and `writes`: [tokens, heads, ...].

    The first d and `reads` make results, so they include the queries' scale.
    """
    channels: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    num_groups: tl.constexpr = HEADS // BLOCK_HEADS
    scale: tl.constexpr = KEY_SIZE**-0.5
    is_wide: tl.constexpr = mixed_ptr.dtype.element_ty == tl.float32
    # Where keys are alike, products of triangles nearly cancel, so they need a few more bits than
    # the inputs have. Keys have a length of 1, so no entry is above 1 and float16 has the range.
    dtype: tl.constexpr = tl.float16 if mixed_ptr.dtype.element_ty == tl.bfloat16 else tl.float32
    splits: tl.constexpr = mixed_ptr.dtype.element_ty == tl.float16
    size: tl.constexpr = BLOCK // _SIDE
    depth: tl.constexpr = min(32, BLOCK_KEY)
    num_blocks, blocks_ptr = find_runs(layout_ptr, BLOCKS)
    for work in tl.range(
        tl.program_id(0), num_blocks * num_groups, tl.num_programs(0), disable_licm=True
    ):
        start, stop, _, _, _ = read_run(blocks_ptr, work // num_groups)
        first_head, first, count = work % num_groups * BLOCK_HEADS, start.to(tl.int64), stop - start
        query_at, key_at, _ = find_columns(
            first_head, DELTA, HEADS, KEY_HEADS, KEY_SIZE, VALUE_SIZE
        )
        tokens = tl.arange(0, BLOCK)
        rows, columns = tl.arange(0, _SIDE)[:, None], tl.arange(0, _SIDE)[None, :]
        await_inputs(DEPENDENT)
        scores, overlaps = _zeros(size), _zeros(size)
        for first_dim in tl.range(0, KEY_SIZE, depth, num_stages=3):
            dims = first_dim + tl.arange(0, depth)[None, :]
            pointers = mixed_ptr + first * channels + (rows * channels + dims)
            is_dim = dims < KEY_SIZE if KEY_SIZE % depth else True
            queries: tl.tuple = ()
            keys: tl.tuple = ()
            for i in tl.static_range(size):
                inside = (i * _SIDE + rows < count) & is_dim
                queries += (tl.load(pointers + i * _SIDE * channels + query_at, inside, 0.0),)
                keys += (tl.load(pointers + i * _SIDE * channels + key_at, inside, 0.0),)
            scores = _add_products(scores, queries, keys)
            overlaps = _add_products(overlaps, keys, keys)

        for head in tl.range(first_head, first_head + BLOCK_HEADS, disable_licm=True):
            rate, bias = tl.load(log_rates_ptr + head), tl.load(step_bias_ptr + head)
            own_ptrs = gates_ptr + (first + tl.minimum(tokens, count - 1)) * GATES_STRIDE + head
            gates = load_gates(own_ptrs, DELTA, HEADS)
            log_decays, strengths = open_gates(gates, (rate, bias, min_step, max_step), DELTA)
            log_decays = tl.maximum(log_decays, MIN_LOG_DECAY, tl.PropagateNan.ALL)
            log_decays = tl.where(tokens < count, log_decays, 0.0)
            sums = tl.cumsum(log_decays.to(tl.float64 if is_wide else tl.float32), 0)
            at = first * HEADS + head
            decays, decay_ptrs = (
                tl.exp2(sums.to(tl.float32)),
                decays_ptr + (at + tokens * HEADS) * 2,
            )
            tl.store(decay_ptrs, decays * scale, tokens < count)
            tl.store(decay_ptrs + 1, -decays, tokens < count)

            total, sums, strengths = tl.min(sums, 0), _cut(sums), _cut(strengths)
            inverse: tl.tuple = ()
            for i in tl.static_range(size):
                between: tl.tuple = ()  # from each column's token to each row's
                for j in tl.static_range(i + 1):
                    gaps = (sums[i][:, None] - sums[j][None, :]).to(tl.float32)
                    if i == j:
                        gaps = tl.where(rows >= columns, gaps, -float("inf"))
                    between += (tl.exp2(gaps),)
                seen = _times(scores[i], between, dtype)
                lower = _times(overlaps[i], between, dtype)
                inverse += (_next_row(inverse, lower, strengths[i], splits),)
                reads: tl.tuple = ()
                writes: tl.tuple = ()
                for j in tl.static_range(i + 1):
                    reads += (_row_by_column(seen, inverse, j, splits) * scale,)
                    writes += (inverse[i][j].to(tl.float32),)
                remaining = tl.exp2((total - sums[i]).to(tl.float32))[:, None]  # to the block's end
                places = at * BLOCK + ((i * _SIDE + rows) * (HEADS * BLOCK) + tokens[None, :])
                is_row = i * _SIDE + rows < count
                tl.store(reads_ptr + places, _join(reads, size), is_row)
                tl.store(writes_ptr + places, _join(writes, size) * remaining, is_row)
    if tl.program_id(0) == 0:
        await_inputs(DEPENDENT)


@triton.jit
def _zeros(SIZE: tl.constexpr) -> tl.tuple:
    triangle: tl.tuple = ()
    for i in tl.static_range(SIZE):
        triangle += ((tl.zeros((_SIDE, _SIDE), tl.float32),) * (i + 1),)
    return triangle


@triton.jit
def _add_products(triangle: tl.tuple, vectors: tl.tuple, keys: tl.tuple) -> tl.tuple:
    sums: tl.tuple = ()
    for i in tl.static_range(len(triangle)):
        row: tl.tuple = ()
        for j in tl.static_range(i + 1):
            row += (dot(vectors[i], keys[j].T, triangle[i][j]),)
        sums += (row,)
    return sums


@triton.jit
def _times(row: tl.tuple, factors: tl.tuple, dtype: tl.constexpr) -> tl.tuple:
    scaled: tl.tuple = ()
    for j in tl.static_range(len(row)):
        scaled += ((row[j] * factors[j]).to(dtype),)
    return scaled


@triton.jit
def _product(
    left: tl.tensor, right: tl.tensor, sums: tl.tensor | None, SPLITS: tl.constexpr
) -> tl.tensor:
    """If it SPLITS, each side is a float16 and what that rounds away, which keeps 22 bits."""
    if SPLITS:
        left_high, right_high = left.to(tl.float16), right.to(tl.float16)
        sums = dot((left - left_high).to(tl.float16), right_high, sums)
        sums = dot(left_high, (right - right_high).to(tl.float16), sums)
        sums = dot(left_high, right_high, sums)
    else:
        sums = dot(left, right, sums)
    return sums


@triton.jit
def _row_by_column(
    row: tl.tuple, triangle: tl.tuple, COLUMN: tl.constexpr, SPLITS: tl.constexpr
) -> tl.tensor:
    sums = tl.zeros((_SIDE, _SIDE), tl.float32)
    for k in tl.static_range(COLUMN, len(triangle)):
        sums = _product(row[k], triangle[k][COLUMN], sums, SPLITS)
    return sums


@triton.jit
def _next_row(
    inverse: tl.tuple, lower: tl.tuple, strengths: tl.tensor, SPLITS: tl.constexpr
) -> tl.tuple:
    """Of the inverse of diag(1 / `strengths`) + `lower`, given the rows above it."""
    corner = _invert(strengths, -lower[len(inverse)], SPLITS)
    row: tl.tuple = ()
    for j in tl.static_range(len(inverse)):
        sums = _row_by_column(lower, inverse, j, SPLITS).to(corner.dtype)
        row += (-_product(corner, sums, None, SPLITS).to(corner.dtype),)
    return row + (corner,)  # noqa: RUF005


@triton.jit
def _invert(strengths: tl.tensor, lower: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """Inverts diag(1 / `strengths`) - `lower`, of which only what is below the diagonal counts.

    It substitutes in squares along the diagonal, which double in size. A series in powers of
    `lower` would take as many products, and on similar keys its terms are huge.
    """
    dtype: tl.constexpr = lower.dtype
    rows, columns = tl.arange(0, _SIDE)[:, None], tl.arange(0, _SIDE)[None, :]
    pairs = tl.where(rows ^ 1 == columns, lower * strengths[None, :], 0.0)
    inverse = (strengths[:, None] * tl.where(rows == columns, 1.0, pairs)).to(dtype)
    for level in tl.static_range(1, 4):
        is_corner = tl.where((rows >> level) ^ 1 == columns >> level, 1.0, 0.0).to(dtype)
        corners = _product(inverse, lower, None, SPLITS).to(dtype) * is_corner
        inverse += _product(corners, inverse, None, SPLITS).to(dtype)
    return inverse


@triton.jit
def _cut(x: tl.tensor) -> tl.tuple:
    """A block's numbers, by square."""
    if x.shape[0] == _SIDE:
        parts = (x,)
    else:
        first, second = x.reshape(2, x.shape[0] // 2).T.split()
        parts = _cut(first) + _cut(second)
    return parts


@triton.jit
def _join(row: tl.tuple, SIZE: tl.constexpr, FIRST: tl.constexpr = 0) -> tl.tensor:
    """So many of its squares side by side, with zeros beyond the diagonal."""
    if SIZE > 1:
        halves = tl.join(_join(row, SIZE // 2, FIRST), _join(row, SIZE // 2, FIRST + SIZE // 2))
        joined = halves.permute(0, 2, 1).reshape(_SIDE, SIZE * _SIDE)
    elif len(row) > FIRST:
        joined = row[FIRST]
    else:
        joined = tl.zeros((_SIDE, _SIDE), tl.float32)
    return joined
