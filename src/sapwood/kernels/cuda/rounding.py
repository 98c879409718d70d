"""To 8 bits and back: rounds a product's inputs, and widens the matrices that `packing` lays out.

In these kernels GROUP is the columns that share a scale, or 0 for a whole row, ZEROS says whether
the scales come with zero points, and DEALT whether bytes are dealt. Weights never pass through the
instruction that converts an integer, which has an eighth of an addition's rate.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from sapwood.kernels.cuda import packing
from sapwood.kernels.cuda.launch import Launcher, await_inputs
from sapwood.kernels.cuda.shapes.quantized import widening_shape
from sapwood.kernels.interface import Norm

RUN = tl.constexpr(packing.RUN)
# Near 1.5 x 2^23 floats are whole numbers, and their bits count along with them.
_WHOLE = tl.constexpr(12582912.0)
_WHOLE_BITS = tl.constexpr(0x4B400000)


def prepare_inputs(
    launch: Launcher, x: Tensor, weight: packing.PackedQuantized, norm: Norm | None
) -> tuple[Tensor, Tensor | None]:
    """Rounded, with their scales, or else in the matrix's order."""
    num_rows, width = x.shape
    if weight.multiplies_bytes:
        out, group = weight.values.new_empty(num_rows, weight.values.shape[-1]), weight.group
        scales = x.new_empty(num_rows, weight.scales.shape[-1], dtype=torch.float32)
    else:
        out, group, scales = torch.empty_like(x), 0, None
    block_groups = next_power_of_2(cdiv(width, group or width))
    block = next_power_of_2(group or out.shape[1])
    launch(
        inputs_kernel,
        (num_rows,),
        *(x, norm and norm.weight, weight.order, out, scales, norm.eps if norm else 0.0),
        *(width, out.shape[1], group, block_groups, block),
        num_warps=min(16, max(1, block_groups * block // 512)),
    )
    return out, scales


def widen_matrix(
    launch: Launcher, weight: packing.PackedQuantized, row_ids: Tensor | None = None
) -> Tensor:
    """Its columns stay in the order in which they are stored."""
    num_rows = len(weight.values if row_ids is None else row_ids)
    out = weight.values.new_empty(num_rows, weight.in_width, dtype=weight.dtype)
    block_rows, block_in = widening_shape(weight.group)
    launch(
        widen_kernel,
        (cdiv(num_rows, block_rows) * cdiv(weight.in_width, block_in),),
        *(*weight[:2], row_ids, out, num_rows, weight.in_width, weight.group),
        *(weight.has_zeros, weight.is_dealt, block_rows, block_in),
    )
    return out


@triton.jit
def inputs_kernel(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor | None,
    order_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor | None,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A token's inputs as a matrix wants them: RMS-normed, reordered, rounded and padded."""
    size: tl.constexpr = GROUP if GROUP else OUT_WIDTH
    token = tl.program_id(0).to(tl.int64)
    groups, offsets = tl.arange(0, BLOCK_GROUPS)[:, None], tl.arange(0, BLOCK)[None, :]
    columns = groups * size + offsets
    inside = (offsets < size) & (columns < WIDTH)
    sources = columns if order_ptr is None else tl.load(order_ptr + columns, inside, 0)
    if norm_ptr is not None:
        norm_weight = tl.load(norm_ptr + sources, inside, 0.0).to(tl.float32)
    await_inputs(DEPENDENT)
    x = tl.load(x_ptr + token * WIDTH + sources, inside, 0.0).to(tl.float32)
    if norm_ptr is not None:
        x *= tl.rsqrt(tl.sum(tl.sum(x * x, 1)) / WIDTH + eps) * norm_weight
    if scales_ptr is not None:
        is_int8: tl.constexpr = out_ptr.dtype.element_ty == tl.int8
        peaks = tl.reduce(tl.abs(x), 1, _larger, keep_dims=True)
        scales = tl.div_rn(_larger(peaks, 1e-12), 127.0 if is_int8 else 448.0)
        num_groups: tl.constexpr = (WIDTH + size - 1) // size
        tl.store(scales_ptr + token * num_groups + groups, scales, groups < num_groups)
        # An exact quotient, by one correction: inputs of 16 bits often lie just between two steps.
        inverses = tl.div_rn(tl.full(scales.shape, 1.0, tl.float32), scales)
        x = tl.fma(tl.fma(-x * inverses, scales, x), inverses, x * inverses)
        if is_int8:
            x = (x + _WHOLE).to(tl.int32, bitcast=True).to(tl.int8)
    tl.store(out_ptr + token * OUT_WIDTH + columns, x, (offsets < size) & (columns < OUT_WIDTH))


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A NaN must spoil the token's results."""
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["num_rows"])
def widen_kernel(
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row_ids_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    IN_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
    DEALT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Writes a matrix's rows, or those chosen, in the model's dtype."""
    num_blocks: tl.constexpr = (IN_WIDTH + BLOCK_IN - 1) // BLOCK_IN
    start = tl.program_id(0) % num_blocks * BLOCK_IN
    places = tl.program_id(0) // num_blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    rows, columns = tl.minimum(places, num_rows - 1), start + tl.arange(0, BLOCK_IN)[None, :]
    await_inputs(DEPENDENT)
    if row_ids_ptr is not None:
        rows = tl.load(row_ids_ptr + rows)
    rows = rows.to(tl.int64)
    values = load_values(values_ptr, rows, start, IN_WIDTH, BLOCK_IN, "")
    plain = widen(values, scales_ptr, scale_places(rows, start, IN_WIDTH, GROUP), ZEROS, DEALT)
    inside = (places < num_rows) & (columns < IN_WIDTH)
    tl.store(out_ptr + places.to(tl.int64) * IN_WIDTH + columns, plain, inside)


@triton.jit
def widen(
    values: tl.tensor,
    scales_ptr: tl.tensor,
    places: tl.tensor,
    ZEROS: tl.constexpr,
    DEALT: tl.constexpr,
) -> tl.tensor:
    """What `load_values` read from one group, in float32. `places` is a column."""
    scales, zeros = load_scales(scales_ptr, places, ZEROS)
    factors = scales
    if values.dtype == tl.int32:
        num_rows: tl.constexpr = values.shape[0]
        num_runs: tl.constexpr = values.shape[1] // 4
        words = values.reshape(num_rows, num_runs, 4)
        # [rows, runs, j, h, i // 2, i % 2]
        wide = tl.join(
            tl.join(_nibbles(words, 0), _nibbles(words, 2)),
            tl.join(_nibbles(words, 1), _nibbles(words, 3)),
        )
        wide = wide.permute(0, 1, 4, 5, 2, 3).reshape(num_rows, num_runs * RUN)
        factors *= 2.0**22
    else:
        wide = widen_bytes(values)
        if DEALT:
            wide = wide.reshape(wide.shape[0], wide.shape[1] // 16, 8, 2).permute(0, 1, 3, 2)
            wide = wide.reshape(values.shape)
    return tl.fma(wide, factors, -scales * zeros) if ZEROS else wide * factors


@triton.jit
def load_values(
    values_ptr: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    IN_WIDTH: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    POLICY: tl.constexpr,
) -> tl.tensor:
    """The bytes or words of those columns, and zeros past the rows' end."""
    per_item: tl.constexpr = 8 if values_ptr.dtype.element_ty == tl.int32 else 1
    width: tl.constexpr = (IN_WIDTH + RUN - 1) // RUN * RUN // per_item
    items = start // BLOCK_IN * (BLOCK_IN // per_item) + tl.arange(0, BLOCK_IN // per_item)[None, :]
    pointers = values_ptr + rows * width + items
    if width * per_item % BLOCK_IN:
        values = tl.load(pointers, items < width, 0.0, eviction_policy=POLICY)
    else:
        values = tl.load(pointers, eviction_policy=POLICY)
    return values


@triton.jit
def load_scales(scales_ptr: tl.tensor, places: tl.tensor, ZEROS: tl.constexpr) -> tl.tuple:
    """With their zero points, in float32."""
    dtype: tl.constexpr = scales_ptr.dtype.element_ty
    if not ZEROS:
        scales = tl.load(scales_ptr + places)
        zeros = tl.zeros_like(scales)
    elif dtype == tl.float32:
        scales, zeros = tl.load(scales_ptr + 2 * places), tl.load(scales_ptr + 2 * places + 1)
    else:
        words = tl.load(scales_ptr.to(tl.pointer_type(tl.int32)) + places)
        scales = words.to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
        zeros = (words >> 16).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
    return scales, zeros


@triton.jit
def scale_places(
    rows: tl.tensor, columns: tl.tensor, IN_WIDTH: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """Columns past the end take the last group's."""
    if GROUP:
        num_groups: tl.constexpr = (IN_WIDTH + GROUP - 1) // GROUP
        rows = rows * num_groups + tl.minimum(columns // GROUP, num_groups - 1)
    return rows


@triton.jit
def widen_bytes(values: tl.tensor) -> tl.tensor:
    if values.dtype == tl.int8:
        wide = (values.to(tl.int32) + _WHOLE_BITS).to(tl.float32, bitcast=True) - _WHOLE
    elif values.dtype == tl.uint8:  # e4m3, moved to the places of a float16's bits
        bits = values.to(tl.uint16)
        halves = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)
        wide = halves.to(tl.float32) * 256
    else:
        wide = values.to(tl.float16).to(tl.float32)
    return wide


@triton.jit
def subnormal_of(words: tl.tensor, NIBBLE: tl.constexpr) -> tl.tensor:
    """That nibble x 2^(`height_of` it - 149), for the price of a mask."""
    moved = words >> (4 * NIBBLE - height_of(NIBBLE))
    return (moved & (15 << height_of(NIBBLE))).to(tl.float32, bitcast=True)


@triton.constexpr_function
def height_of(nibble: int) -> int:
    """The smallest floats count evenly in 24 bits, so a word's top byte has to move down."""
    return 4 * nibble if nibble < 6 else 4 * nibble - 8


@triton.jit
def _nibbles(words: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """Nibbles INDEX and INDEX + 4, x 2^-22."""
    low = subnormal_of(words, INDEX) * 2.0 ** (127 - height_of(INDEX))
    return tl.join(low, subnormal_of(words, INDEX + 4) * 2.0 ** (127 - height_of(INDEX + 4)))
