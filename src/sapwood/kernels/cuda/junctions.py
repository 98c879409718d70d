"""What Gemma does between its products, each in one pass and in place."""

import triton
import triton.language as tl

from sapwood.kernels.cuda.launch import await_inputs


@triton.jit(do_not_specialize=["num_tokens"])
def add_branches_kernel(
    residual_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor | None,
    first_norm_ptr: tl.tensor | None,
    second_norm_ptr: tl.tensor | None,
    norm_ptr: tl.tensor,
    scale_ptr: tl.tensor | None,
    norm_a_ptr: tl.tensor | None,
    norm_b_ptr: tl.tensor | None,
    norm_c_ptr: tl.tensor | None,
    a_ptr: tl.tensor | None,
    b_ptr: tl.tensor | None,
    c_ptr: tl.tensor | None,
    eps: tl.tensor,
    num_tokens: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A, b and c are the next norms, which share one sum of squares."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    norm = tl.load(norm_ptr + columns, inside, 0.0)
    if second_ptr is not None:
        first_norm = tl.load(first_norm_ptr + columns, inside, 0.0)
        second_norm = tl.load(second_norm_ptr + columns, inside, 0.0)
    if scale_ptr is not None:
        scale = tl.load(scale_ptr)
    if a_ptr is not None:
        norm_a = tl.load(norm_a_ptr + columns, inside)
    if b_ptr is not None:
        norm_b = tl.load(norm_b_ptr + columns, inside)
    if c_ptr is not None:
        norm_c = tl.load(norm_c_ptr + columns, inside)
    await_inputs(DEPENDENT)

    for token in tl.range(tl.program_id(0), num_tokens, tl.num_programs(0), num_stages=STAGES):
        places = tl.cast(token, tl.int64) * WIDTH + columns
        added = tl.load(first_ptr + places, inside, 0.0)
        x = tl.load(residual_ptr + places, inside, 0.0).to(tl.float32)
        if second_ptr is not None:
            second = _unit(tl.load(second_ptr + places, inside, 0.0), eps, WIDTH)
            added = _unit(added, eps, WIDTH) * first_norm + second * second_norm
        x += _unit(added, eps, WIDTH) * norm
        if scale_ptr is not None:
            x *= scale
        tl.store(residual_ptr + places, x, inside)
        if a_ptr is not None:
            x = _unit(x, eps, WIDTH)
            tl.store(a_ptr + places, x * norm_a, inside)
        if b_ptr is not None:
            tl.store(b_ptr + places, x * norm_b, inside)
        if c_ptr is not None:
            tl.store(c_ptr + places, x * norm_c, inside)


@triton.jit
def multiply_kernel(
    x_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    factors_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x_ptrs, inside = x_ptr + token * WIDTH + columns, columns < WIDTH
    await_inputs(DEPENDENT)
    factors = tl.load(factors_ptr + token * factors_stride + columns, inside).to(tl.float32)
    tl.store(x_ptrs, tl.load(x_ptrs, inside) * factors, inside)


@triton.jit
def soft_cap_kernel(
    x_ptr: tl.tensor,
    cap: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x_ptrs, inside = x_ptr + tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    await_inputs(DEPENDENT)
    x = tl.load(x_ptrs, inside, 0.0).to(tl.float32)
    # tanh(z) is 2 sigmoid(2 z) - 1.
    tl.store(x_ptrs, cap * (2 * tl.sigmoid(x * (2 / cap)) - 1), inside)


@triton.jit
def _unit(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """In float32, with a mean square of 1."""
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
