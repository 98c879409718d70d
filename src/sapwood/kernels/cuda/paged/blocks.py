"""The loops over a tile's blocks of keys.

`state` holds for each row the weighted sum of values, the highest score and the total weight.
`query` is the queries, the first and last key that each sees, the first that any does, the scale
and the cap. `cache` is the keys, the values, the page table and the KV head.
"""

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import prefetch


@triton.jit
def attend_clear(
    state: tl.tuple,
    query: tl.tuple,
    cache: tl.tuple,
    blocks: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    G: tl.constexpr,
) -> tl.tuple:
    """Through the copy engine, up to the first block that reaches ahead of some row.

    Returns the state, and where that block starts.
    """
    queries, firsts, lasts, _, scale, cap = query
    clear_end = tl.minimum(end, tl.min(lasts) + 1) // G.block_keys * G.block_keys
    clear = tl.max(firsts) if G.windowed else start
    for first in range(start, clear_end, G.block_keys):
        row = _cache_row(cache, first, G.value_stride, G)
        keys = blocks[0].load([row, 0]).to(queries.dtype)
        scores = capped(tl.dot(queries, keys.T), cap)
        if G.windowed and first < clear:
            scores = _masked(scores, firsts - first, lasts - first, G)
        state = _accumulate(state, scores, scale, blocks[1].load([row, 0]).to(queries.dtype))
    return state, tl.maximum(start, clear_end)


@triton.jit
def attend_masked(
    state: tl.tuple,
    query: tl.tuple,
    cache: tl.tuple,
    blocks: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    G: tl.constexpr,
) -> tl.tuple:
    queries, firsts, lasts, lowest, scale, cap = query
    offsets, dims = tl.arange(0, G.block_keys), tl.arange(0, G.block_size)[None, :]
    clear = tl.max(firsts) if G.windowed else start  # every row sees the keys between these two
    clear_end = tl.min(lasts) + 1
    for first in range(start, end, G.block_keys):
        row = _cache_row(cache, first, G.value_stride, G)
        # Past `end` a page holds whatever its last owner left, and 0 x NaN is NaN.
        written = offsets[:, None] < end - first
        if G.bulk_copies:
            keys = blocks[0].load([row, 0])
            values = tl.where(written, blocks[1].load([row, 0]).to(queries.dtype), 0.0)
        else:
            block, places = row.to(tl.int64) * G.value_size, offsets[:, None] * G.value_size + dims
            inside = written & (dims < G.value_size)
            if G.windowed:  # of a short window, whole blocks would be half as much again to read
                inside &= offsets[:, None] >= lowest - first
            keys = tl.load(cache[0] + block + places, inside, 0.0, cache_modifier=".cg")
            values = tl.load(cache[1] + block + places, inside, 0.0, cache_modifier=".cg")
        keys, values = keys.to(queries.dtype), values.to(queries.dtype)
        scores = capped(tl.dot(queries, keys.T, input_precision="ieee"), cap)
        # Seeing one product feed another, Triton shares the first among warps by its rows alone,
        # and the largest heads have too few for that. A branch hides the second from it.
        if G.value_size <= 256 or (first < clear) | (first + G.block_keys > clear_end):
            scores = _masked(scores, firsts - first, lasts - first, G)
        state = _accumulate(state, scores, scale, values)
    return state


@triton.jit
def attend_latent(
    state: tl.tuple,
    query: tl.tuple,
    cache: tl.tuple,
    rotary_queries: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    G: tl.constexpr,
) -> tl.tuple:
    """Each block of latents is loaded once, and serves both products."""
    queries, firsts, lasts, _, scale, cap = query
    offsets, dims = tl.arange(0, G.block_keys)[:, None], tl.arange(0, G.block_size)[None, :]
    rotary_dims = tl.arange(0, G.block_rotary)[None, :]
    # The matrix units want 64 rows on the left, so with fewer queries the latents go there.
    swapped: tl.constexpr = G.block_rows < 64 and G.block_keys >= 64
    for first in range(start, end, G.block_keys):
        row = _cache_row(cache, first, G.value_stride, G).to(tl.int64)
        key_row = _cache_row(cache, first, G.key_stride, G).to(tl.int64)
        written = offsets < end - first
        latent_ptrs = cache[1] + row * G.value_size + (offsets * G.value_size + dims)
        key_ptrs = cache[0] + key_row * G.stored_size + (offsets * G.stored_size + rotary_dims)
        latents = tl.load(latent_ptrs, written & (dims < G.value_size), 0.0, cache_modifier=".cg")
        keys = tl.load(key_ptrs, written & (rotary_dims < G.stored_size), 0.0, cache_modifier=".cg")
        keys, latents = keys.to(queries.dtype), latents.to(queries.dtype)
        if swapped:
            scores = tl.dot(latents, queries.T, tl.dot(keys, rotary_queries.T)).T
        else:
            scores = tl.dot(rotary_queries, keys.T, input_precision="ieee")
            scores = tl.dot(queries, latents.T, scores, input_precision="ieee")
        scores = _masked(capped(scores, cap), firsts - first, lasts - first, G)
        state = _accumulate(state, scores, scale, latents, swapped)
    return state


@triton.jit
def prefetch_keys(
    cache: tl.tuple, start: tl.tensor, end: tl.tensor, G: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    """Asks for a page's worth of keys and values, from `start` on. More would overflow L2."""
    if start < end:
        wanted = tl.minimum(start + tl.arange(0, G.page_size), end - 1)
        block_stored: tl.constexpr = G.block_rotary if G.latent else G.block_size
        rows = _cache_row(cache, wanted, G.key_stride, G)
        _prefetch_rows(cache[0], rows, G.stored_size, block_stored, DEPENDENT)
        rows = _cache_row(cache, wanted, G.value_stride, G)
        _prefetch_rows(cache[1], rows, G.value_size, G.block_size, DEPENDENT)


@triton.jit
def _prefetch_rows(
    pointer: tl.tensor,
    rows: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    line: tl.constexpr = 1024 // pointer.dtype.element_ty.primitive_bitwidth  # in numbers
    dims = tl.minimum(tl.arange(0, (BLOCK_SIZE + line - 1) // line) * line, SIZE - 1)
    prefetch(pointer + rows[:, None].to(tl.int64) * SIZE + dims[None, :], DEPENDENT)


@triton.jit
def _cache_row(
    cache: tl.tuple, position: tl.tensor, STRIDE: tl.constexpr, G: tl.constexpr
) -> tl.tensor:
    """In a layer's cache seen as rows of one key or value, STRIDE of them for each page."""
    page_size: tl.constexpr = G.page_size.value
    page = tl.load(cache[2] + position // page_size * G.table_width)
    return page * STRIDE + (0 if G.latent else cache[3] * page_size) + position % page_size


@triton.jit
def capped(scores: tl.tensor, cap: tl.tensor | None) -> tl.tensor:
    if cap is not None:  # tanh(z) is 2 sigmoid(2 z) - 1
        scores = 2 * cap * tl.sigmoid(scores * (2 / cap)) - cap
    return scores


@triton.jit
def _masked(scores: tl.tensor, firsts: tl.tensor, lasts: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """The first and the last key that each row sees are counted from the block's first."""
    offsets = tl.arange(0, scores.shape[1])[None, :]
    visible = offsets <= lasts[:, None]
    if G.windowed:
        visible &= offsets >= firsts[:, None]
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def _accumulate(
    state: tl.tuple,
    scores: tl.tensor,
    scale: tl.tensor,
    values: tl.tensor,
    SWAPPED: tl.constexpr = False,
) -> tl.tuple:
    """One step of the online softmax."""
    sums, peaks, totals = state
    new_peaks = tl.maximum(peaks, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peaks[:, None])
    decay = tl.exp2(peaks - new_peaks)
    if SWAPPED:
        sums = tl.dot(values.T, weights.to(values.dtype).T, sums.T * decay[None, :]).T
    else:
        sums *= decay[:, None]
        sums = tl.dot(weights.to(values.dtype), values, sums, input_precision="ieee")
    return sums, new_peaks, totals * decay + tl.sum(weights, 1)
