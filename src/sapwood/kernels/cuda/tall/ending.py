"""Turns a strip's sums into results, run by run."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda.pointwise import activate_gate
from sapwood.kernels.cuda.tall.geometry import RUN, STRIP, first_weight_row

_HELD = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [8, 0]],
        lane_bases=[[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[STRIP.value, RUN.value],
    )
)


@gluon.jit
def _indices() -> tl.tuple:
    return (
        gl.arange(0, STRIP, gl.SliceLayout(1, _HELD))[:, None],
        gl.arange(0, RUN, gl.SliceLayout(0, _HELD))[None, :],
    )


@gluon.jit
def _runs_of(y: tl.tensor) -> tl.tuple:
    """With the weights' shuffle undone."""
    if y.shape[1] == RUN:
        y = y.reshape(STRIP, 4, 4, 2).permute(0, 2, 1, 3).reshape(STRIP, RUN)
        runs = (gl.convert_layout(y, _HELD, True),)
    else:
        low, high = y.reshape(STRIP, 2, y.shape[1] // 2).permute(0, 2, 1).split()
        runs = _runs_of(low) + _runs_of(high)
    return runs


@gluon.jit
def in_order(
    sums: tl.tuple, bias_ptr: tl.tensor | None, first_output: tl.tensor, T: tl.constexpr
) -> tl.tuple:
    """Each part's runs, with their bias."""
    parts: tl.tuple = ()
    for part in gl.static_range(len(sums)):
        runs: tl.tuple = ()
        shuffled = _runs_of(sums[part])
        for i in gl.static_range(len(shuffled)):
            y = shuffled[i]
            if bias_ptr is not None:
                rows = first_weight_row(first_output, part, T) + i * RUN + _indices()[1]
                y += gl.load(bias_ptr + rows, rows < T.halves * T.out_width).to(gl.float32)
            runs += (y,)
        parts += (runs,)
    return parts


@gluon.jit
def store_gated(
    parts: tl.tuple, out_ptr: tl.tensor, corner: tl.tuple, num_rows: tl.tensor, T: tl.constexpr
) -> None:
    gates, ups = parts
    rows, columns = _indices()
    rows += corner[0]
    pointers = out_ptr + rows.to(gl.int64) * T.out_width + corner[1] + columns
    for i in gl.static_range(len(gates)):
        y = activate_gate(gates[i], ups[i], tl.constexpr(T.activation))
        gl.store(pointers + i * RUN, y, (rows < num_rows) & (corner[1] + i * RUN < T.out_width))


@gluon.jit
def heads_inputs(
    storing: tl.tuple, corner: tl.tuple, num_rows: tl.tensor, T: tl.constexpr
) -> tl.tuple:
    """The rows' slots, the runs of their cosines and sines, and those of the heads' norm."""
    rotation_ptr, slots_ptr, norm_ptrs = storing[:3]
    rows, dims = _indices()
    rows = gl.minimum(corner[0] + rows, num_rows - 1)
    head = corner[1] // T.part_rows
    turns = head < T.heads.num_query + T.heads.num_kv
    rotation: tl.tuple = ()
    weights: tl.tuple = ()
    for first in gl.static_range(0, tl.constexpr(T.part_rows), RUN):
        rotation += (gl.load(rotation_ptr + rows * T.part_rows + dims + first, turns),)
        if len(norm_ptrs) > 0:
            norm_ptr = gl.where(head < T.heads.num_query, norm_ptrs[0], norm_ptrs[1])
            weights += (gl.load(norm_ptr + dims + first),)
    return gl.load(slots_ptr + rows), rotation, weights


@gluon.jit
def store_heads(
    heads: tl.tuple,
    inputs: tl.tuple,
    storing: tl.tuple,
    queries_ptr: tl.tensor,
    corner: tl.tuple,
    num_rows: tl.tensor,
    T: tl.constexpr,
) -> None:
    """As `Ops.rope_and_store`. A tile's heads are all queries, all keys or all values."""
    slots, rotation, weights = inputs
    eps, keys_ptr, values_ptr = storing[3:]
    size: tl.constexpr = T.part_rows
    page_size: tl.constexpr = T.heads.page_size
    rows, dims = _indices()
    rows += corner[0]
    kv_head = corner[1] // size - T.heads.num_query
    is_query, is_value = kv_head < 0, kv_head >= T.heads.num_kv
    queried = (rows + 1).to(gl.int64) * T.heads.num_query + kv_head
    cached = (slots // page_size).to(gl.int64) * T.heads.page_rows + slots % page_size
    cached += kv_head % T.heads.num_kv * page_size
    pointer = gl.where(is_query, queries_ptr, gl.where(is_value, values_ptr, keys_ptr))
    pointers = pointer + gl.where(is_query, queried, cached) * size + dims
    stride = gl.where(is_query, size, page_size * size)
    inside = (rows < num_rows) & (is_query | (slots >= 0))
    if is_value:
        for head in gl.static_range(len(heads)):
            for i in gl.static_range(size // RUN):
                gl.store(pointers + head * stride + i * RUN, heads[head][i], inside)
    else:
        scales = [_scale_of(head, eps) for head in heads]
        for i in gl.static_range(size // RUN // 2):
            cos, sin = rotation[i], rotation[i + size // RUN // 2]
            for head in gl.static_range(len(heads)):
                low, high = heads[head][i], heads[head][i + size // RUN // 2]
                if len(weights) > 0:
                    low = low * scales[head] * weights[i]
                    high = high * scales[head] * weights[i + size // RUN // 2]
                own = pointers + head * stride + i * RUN
                gl.store(own, low * cos - high * sin, inside)
                gl.store(own + size // 2, high * cos + low * sin, inside)


@gluon.jit
def _scale_of(runs: tl.tuple, eps: tl.tensor) -> tl.tensor:
    """Of a head's norm."""
    squares = runs[0] * runs[0]
    for i in gl.static_range(1, len(runs)):
        squares += runs[i] * runs[i]
    return gl.rsqrt(gl.sum(squares, 1) / (len(runs) * RUN) + eps)[:, None]
