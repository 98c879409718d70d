"""The kernels that make one pass over each token: norm, activation, and rope with the KV store."""

import triton
import triton.language as tl
from torch import Tensor

from sapwood.kernels.cuda.launch import INTERPRETED, Launcher, await_inputs
from sapwood.kernels.cuda.operands import Ending


def finish_product(launch: Launcher, sums: Tensor, ending: Ending, out: Tensor) -> Tensor:
    """`sums` is [splits x tokens, weight rows]."""
    bias, gated, activation, residual, _ = ending
    (num_tokens, width), block = out.shape, 1024
    launch(
        activation_kernel,
        (num_tokens * -(-width // block),),
        *(sums, bias, residual, out, gated, activation, len(sums) // num_tokens, width, block),
    )
    return out


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """One instruction, which is good to 11 bits, as float16 is."""
    if INTERPRETED:
        x = 2 * tl.sigmoid(2 * tl.clamp(x, -30.0, 30.0)) - 1
    else:
        x = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )
    return x


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x *= _sigmoid(x, 1.0)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2 z)
        x *= _sigmoid(x + 0.044715 * x * x * x, 1.5957691216)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(0.7071067812 * x)
    elif ACTIVATION == "gelu_fitted":  # within 3e-5 of that, but for tanh's own error
        square = tl.minimum(x * x, 49.0)
        x *= 0.5 + 0.5 * _tanh(x * (0.7975027446 + square * (0.0370103053 - 3.522712e-4 * square)))
    elif ACTIVATION == "relu2":
        x *= tl.where(x < 0, 0.0, x)
    return x


@triton.jit
def activate_gate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "clamped_silu":
        gate = tl.minimum(gate, 7.0, tl.PropagateNan.ALL)
        y = gate * _sigmoid(gate, 1.702) * (tl.clamp(up, -7.0, 7.0, tl.PropagateNan.ALL) + 1)
    else:
        y = activate(gate, ACTIVATION) * up
    return y


@triton.jit
def _sigmoid(x: tl.tensor, SLOPE: tl.constexpr) -> tl.tensor:
    """Four instructions. `tl.sigmoid` takes ten more, for results under 2^-126."""
    if INTERPRETED:
        y = tl.sigmoid(SLOPE * x)
    else:
        y = tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;",
            "=f,f",
            [x.to(tl.float32) * (-1.4426950408889634 * SLOPE)],
            tl.float32,
            is_pure=True,
            pack=1,
        )
    return y


@triton.jit
def norm_kernel(
    x_ptr: tl.tensor,
    added_ptr: tl.tensor | None,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """norm(x + added) + residual"""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    weight = tl.load(weight_ptr + columns, inside).to(tl.float32)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + columns, inside)
    await_inputs(DEPENDENT)
    x = tl.load(x_ptr + places, inside, 0.0).to(tl.float32)
    if added_ptr is not None:
        x += tl.load(added_ptr + places, inside, 0.0).to(tl.float32)
    if CENTERED:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight
    if bias_ptr is not None:
        y += bias.to(tl.float32)
    if residual_ptr is not None:
        y += tl.load(residual_ptr + places, inside).to(tl.float32)
    tl.store(out_ptr + places, y, inside)


@triton.jit
def activation_kernel(
    x_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Ends a product, which is the sum of [splits, tokens, weight rows]."""
    num_blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // num_blocks).to(tl.int64)
    columns = tl.program_id(0) % num_blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x_width: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    x_ptrs = x_ptr + token * x_width + columns
    await_inputs(DEPENDENT)
    halves: tl.tuple = ()
    for half in tl.static_range(0, x_width, WIDTH):
        x = tl.load(x_ptrs + half, inside).to(tl.float32)
        for split in tl.static_range(1, NUM_SPLITS):
            x += tl.load(
                x_ptrs + split * (tl.num_programs(0) // num_blocks) * x_width + half, inside
            )
        if bias_ptr is not None:
            x += tl.load(bias_ptr + half + columns, inside)
        halves += (x,)
    if GATED:
        y = activate_gate(halves[0], halves[1], ACTIVATION)
    else:
        y = activate(halves[0], ACTIVATION)
    if residual_ptr is not None:
        y += tl.load(residual_ptr + token * WIDTH + columns, inside)
    tl.store(out_ptr + token * WIDTH + columns, y, inside)


@triton.jit
def rope_and_store_kernel(
    qkv_ptr: tl.tensor,
    rotation_ptr: tl.tensor | None,
    slots_ptr: tl.tensor,
    query_norm_ptr: tl.tensor | None,
    key_norm_ptr: tl.tensor | None,
    value_norm_ptr: tl.tensor | None,
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    query_eps: tl.tensor,
    key_eps: tl.tensor,
    value_eps: tl.tensor,
    HAS_GATES: tl.constexpr,
    NUM_KV_PARTS: tl.constexpr,
    NORMS_CENTERED: tl.constexpr,
    NORMS_BY_HEAD: tl.constexpr,
    NUM_QUERY: tl.constexpr,
    NUM_KV: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program takes some of one token's heads, be they queries, keys or values.

    A head is held as pairs (`dims`, `dims + gap`): first those that turn, then the rest.
    """
    num_heads: tl.constexpr = NUM_QUERY + (2 * NUM_KV if NUM_KV_PARTS else 0)
    row_heads: tl.constexpr = (2 if HAS_GATES else 1) * NUM_QUERY + NUM_KV_PARTS * NUM_KV
    num_blocks: tl.constexpr = (num_heads + BLOCK_HEADS - 1) // BLOCK_HEADS
    token = (tl.program_id(0) // num_blocks).to(tl.int64)
    heads = tl.program_id(0) % num_blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    is_dim, turns = dims < SIZE // 2, dims < ROTARY // 2
    if ROTARY == SIZE or ROTARY == 0:
        gap: tl.constexpr = SIZE // 2
    else:
        gap = tl.where(turns, ROTARY // 2, (SIZE - ROTARY) // 2)
        dims = tl.where(turns, dims, dims + ROTARY // 2)
    if BLOCK_HALF > 64:  # or Triton lays a single row out apart, and passes it by shared memory
        dims = tl.broadcast_to(dims, (BLOCK_HEADS, BLOCK_HALF))
    inside = (heads < num_heads) & is_dim
    is_query, is_value = heads < NUM_QUERY, heads >= NUM_QUERY + NUM_KV
    is_key = ~is_query & ~is_value
    slot = tl.load(slots_ptr + token).to(tl.int64)
    query_dims, key_dims = dims, dims
    if NORMS_BY_HEAD:
        query_dims += heads % NUM_QUERY * SIZE
        key_dims += heads % NUM_KV * SIZE
    query_low, query_high = _load_halves(query_norm_ptr, query_dims, gap, is_dim)
    key_low, key_high = _load_halves(key_norm_ptr, key_dims, gap, is_dim)
    value_low, value_high = _load_halves(value_norm_ptr, key_dims, gap, is_dim)
    sources = heads  # in the row
    if HAS_GATES:
        sources += tl.minimum(heads, NUM_QUERY)
    if NUM_KV_PARTS == 1:
        sources -= tl.where(is_value, NUM_KV, 0)
    await_inputs(DEPENDENT)

    low, high = _load_halves(qkv_ptr, (token * row_heads + sources) * SIZE + dims, gap, inside)
    cos, sin = _load_halves(rotation_ptr, token * ROTARY + dims, ROTARY // 2, turns)
    if NORMS_CENTERED:
        centers = is_dim & ~is_value if value_norm_ptr is None else is_dim
        mean = tl.where(centers, tl.sum(low + high, 1, keep_dims=True) / SIZE, 0.0)
        low, high = low - mean, high - mean
    mean_square = tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE
    if query_norm_ptr is not None:
        scale = tl.rsqrt(mean_square + query_eps)
        low = tl.where(is_query, low * scale * query_low, low)
        high = tl.where(is_query, high * scale * query_high, high)
    if key_norm_ptr is not None:
        scale = tl.rsqrt(mean_square + key_eps)
        low = tl.where(is_key, low * scale * key_low, low)
        high = tl.where(is_key, high * scale * key_high, high)
    if value_norm_ptr is not None:
        scale = tl.rsqrt(mean_square + value_eps)
        low = tl.where(is_value, low * scale * value_low, low)
        high = tl.where(is_value, high * scale * value_high, high)
    stays = is_value if ROTARY == SIZE else is_value | ~turns
    low, high = (
        tl.where(stays, low, low * cos - high * sin),
        tl.where(stays, high, high * cos + low * sin),
    )

    first_row = slot // PAGE_SIZE * PAGE_ROWS + (heads - NUM_QUERY) % NUM_KV * PAGE_SIZE
    cached = (first_row + slot % PAGE_SIZE) * SIZE + dims
    queried = (token * NUM_QUERY + heads) * SIZE + dims
    _store_halves(queries_ptr + queried, gap, low, high, inside & is_query)
    if NUM_KV_PARTS:
        _store_halves(keys_ptr + cached, gap, low, high, inside & is_key & (slot >= 0))
        _store_halves(values_ptr + cached, gap, low, high, inside & is_value & (slot >= 0))


@triton.jit
def store_latent_kernel(
    queries_ptr: tl.tensor,
    latents_ptr: tl.tensor,
    rotation_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    out_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    eps: tl.tensor,
    queries_stride: tl.tensor,
    latents_stride: tl.tensor,
    NUM_HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEY_ROWS: tl.constexpr,
    VALUE_ROWS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Stores a token's normed latent and turned key, and turns the end of each of its queries."""
    half: tl.constexpr = ROTARY // 2
    token = tl.program_id(0).to(tl.int64)
    heads, dims = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    columns = tl.arange(0, BLOCK_LATENT)
    is_dim, is_column = dims < half, columns < LATENT
    slot = tl.load(slots_ptr + token).to(tl.int64)
    weight = tl.load(norm_ptr + columns, is_column).to(tl.float32)
    await_inputs(DEPENDENT)

    cos, sin = _load_halves(rotation_ptr, token * ROTARY + dims, half, is_dim)
    inside = (heads < NUM_HEADS) & is_dim
    places = token * queries_stride + heads * (PLAIN + ROTARY) + PLAIN + dims
    low, high = _load_halves(queries_ptr, places, half, inside)
    out_ptrs = out_ptr + (token * NUM_HEADS + heads) * (LATENT + ROTARY) + LATENT + dims
    _store_halves(out_ptrs, half, low * cos - high * sin, high * cos + low * sin, inside)
    if slot >= 0:
        latents_ptr += token * latents_stride
        x = tl.load(latents_ptr + columns, is_column, 0.0).to(tl.float32)
        normed = x * tl.rsqrt(tl.sum(x * x) / LATENT + eps) * weight
        page, place = slot // PAGE_SIZE, slot % PAGE_SIZE
        _store(values_ptr + (page * VALUE_ROWS + place) * LATENT + columns, normed, is_column)
        a, b = _load_halves(latents_ptr, LATENT + dims, half, is_dim)
        key_ptrs = keys_ptr + (page * KEY_ROWS + place) * ROTARY + dims
        _store_halves(key_ptrs, half, a * cos - b * sin, b * cos + a * sin, is_dim)


@triton.jit
def _load_halves(
    pointer: tl.tensor | None, places: tl.tensor, gap: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    if pointer is None:
        low, high = 1.0, 1.0
    else:
        low = tl.load(pointer + places, mask, 0.0).to(tl.float32)
        high = tl.load(pointer + places + gap, mask, 0.0).to(tl.float32)
    return low, high


@triton.jit
def _store_halves(
    pointers: tl.tensor, gap: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor
) -> None:
    _store(pointers, low, mask)
    _store(pointers + gap, high, mask)


@triton.jit
def _store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """The conversion to e4m3 saturates on every card that has it, but that to e5m2 does not."""
    if pointers.dtype.element_ty == tl.float8e5:
        x = tl.clamp(x, -57344.0, 57344.0, propagate_nan=tl.PropagateNan.ALL)
    tl.store(pointers, x, mask)
