"""The kernels that make one pass over each token: norm, gate, and rope with the KV store."""

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import await_inputs


@triton.jit
def silu_times(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up


@triton.jit
def norm_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    weight = tl.load(weight_ptr + columns, inside).to(tl.float32)
    await_inputs(DEPENDENT)
    x = tl.load(x_ptr + places, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + places, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight, inside)


@triton.jit
def gate_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    num_blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // num_blocks).to(tl.int64)
    columns = tl.program_id(0) % num_blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    await_inputs(DEPENDENT)
    gate = tl.load(x_ptr + token * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(x_ptr + (token * 2 + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out_ptr + token * WIDTH + columns, silu_times(gate, up), inside)


@triton.jit
def rope_and_store_kernel(
    qkv_ptr: tl.tensor,
    rotation_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    query_norm_ptr: tl.tensor | None,
    key_norm_ptr: tl.tensor | None,
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    query_eps: tl.tensor,
    key_eps: tl.tensor,
    NUM_QUERY: tl.constexpr,
    NUM_KV: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program takes some of one token's heads, be they queries, keys or values."""
    half: tl.constexpr = SIZE // 2
    num_heads: tl.constexpr = NUM_QUERY + 2 * NUM_KV
    num_blocks: tl.constexpr = (num_heads + BLOCK_HEADS - 1) // BLOCK_HEADS
    token = (tl.program_id(0) // num_blocks).to(tl.int64)
    heads = tl.program_id(0) % num_blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    is_dim = dims < half
    inside = (heads < num_heads) & is_dim
    is_query, is_value = heads < NUM_QUERY, heads >= NUM_QUERY + NUM_KV
    is_key = ~is_query & ~is_value
    slot = tl.load(slots_ptr + token).to(tl.int64)
    query_low, query_high = _load_halves(query_norm_ptr, dims, half, is_dim)
    key_low, key_high = _load_halves(key_norm_ptr, dims, half, is_dim)
    await_inputs(DEPENDENT)

    low, high = _load_halves(qkv_ptr, (token * num_heads + heads) * SIZE + dims, half, inside)
    cos, sin = _load_halves(rotation_ptr, token * SIZE + dims, half, is_dim)
    mean_square = tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE
    if query_norm_ptr is not None:
        scale = tl.rsqrt(mean_square + query_eps)
        low = tl.where(is_query, low * scale * query_low, low)
        high = tl.where(is_query, high * scale * query_high, high)
    if key_norm_ptr is not None:
        scale = tl.rsqrt(mean_square + key_eps)
        low = tl.where(is_key, low * scale * key_low, low)
        high = tl.where(is_key, high * scale * key_high, high)
    low, high = (
        tl.where(is_value, low, low * cos - high * sin),
        tl.where(is_value, high, high * cos + low * sin),
    )

    page_head = slot // PAGE_SIZE * NUM_KV + (heads - NUM_QUERY) % NUM_KV
    cached = (page_head * PAGE_SIZE + slot % PAGE_SIZE) * SIZE + dims
    queried = (token * NUM_QUERY + heads) * SIZE + dims
    _store_halves(queries_ptr + queried, half, low, high, inside & is_query)
    _store_halves(keys_ptr + cached, half, low, high, inside & is_key & (slot >= 0))
    _store_halves(values_ptr + cached, half, low, high, inside & is_value & (slot >= 0))


@triton.jit
def _load_halves(
    pointer: tl.tensor | None, places: tl.tensor, half: tl.constexpr, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    if pointer is None:
        low, high = 1.0, 1.0
    else:
        low = tl.load(pointer + places, mask, 0.0).to(tl.float32)
        high = tl.load(pointer + places + half, mask, 0.0).to(tl.float32)
    return low, high


@triton.jit
def _store_halves(
    pointers: tl.tensor, half: tl.constexpr, low: tl.tensor, high: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(pointers, low, mask)
    tl.store(pointers + half, high, mask)
