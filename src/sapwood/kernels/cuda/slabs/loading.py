"""One thread fills each ring, as fast as it is emptied."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from sapwood.kernels.cuda import ptx
from sapwood.kernels.cuda.slabs.geometry import BLOCK, ROW_BYTES, corner_of, own_tiles, stage_of

_COPY = "cp.async.bulk.tensor.%dd.shared::cluster.global.mbarrier::complete_tx::bytes"
_COPY_INPUTS = tl.constexpr(_COPY % 2 + " [$1], [$2, {$3, $4}], [$5];")
_COPY_WEIGHTS = tl.constexpr(_COPY % 5 + ".L2::cache_hint [$1], [$2, {$3, 0, $4, 0, 0}], [$5], $6;")


@gluon.jit
def load_weights(blocks: tl.tensor, sizes: tl.tuple, T: tl.constexpr) -> None:
    """Memory is faster for longer runs of a row."""
    _, _, num_tiles, num_blocks = sizes
    first_tile, stride, split = own_tiles(T)
    ring: tl.constexpr = T.weights
    leaves_first = ptx.evict_first()
    count = gl.to_tensor(0).to(gl.uint32)
    for tile in range(first_tile, num_tiles, stride):
        first_output = corner_of(tile, T)[1]
        for block in range(split * num_blocks, (split + 1) * num_blocks, ring.depth):
            if T.element == "e4m3" and T.inputs.num_rows >= 128:
                _pace(count, ring)
            stage, filled = _take_stage(count, ring)
            for row in gl.static_range(0, tl.constexpr(T.num_outputs), tl.constexpr(T.weight_box)):
                for i in gl.static_range(tl.constexpr(ring.depth)):
                    to = stage + (i * ring.block_bytes + row * T.halves * ROW_BYTES)
                    operands = (
                        to,
                        blocks,
                        (block + i) * BLOCK,
                        (first_output + row) // T.neighbours,
                        filled,
                        leaves_first,
                    )
                    ptx.run(_COPY_WEIGHTS, ",r,l,r,r,r,l", operands)
            count += ring.depth


@gluon.jit
def load_inputs(blocks: tl.tensor, sizes: tl.tuple, T: tl.constexpr) -> None:
    num_rows, _, num_tiles, num_blocks = sizes
    first_tile, stride, split = own_tiles(T)
    ring: tl.constexpr = T.inputs
    count = gl.to_tensor(0).to(gl.uint32)
    gdc_wait()
    for tile in range(first_tile, num_tiles, stride):
        first_row = corner_of(tile, T)[0]
        # Padding is slow, so a box moves back to fit, by whole periods of the swizzle.
        last = gl.maximum(0, (num_rows - first_row + 7) // 8 * 8 - T.input_box)
        for block in range(split * num_blocks, (split + 1) * num_blocks, ring.depth):
            stage, filled = _take_stage(count, ring)
            for box in gl.static_range(tl.constexpr(ring.num_rows // T.input_box)):
                row = gl.minimum(box * T.input_box, last)
                for i in gl.static_range(tl.constexpr(ring.depth)):
                    to = stage + i * ring.block_bytes + row * ROW_BYTES
                    operands = to, blocks, (block + i) * BLOCK, first_row + row, filled
                    ptx.run(_COPY_INPUTS, ",r,l,r,r,r", operands)
            count += ring.depth


@gluon.jit
def _pace(count: tl.tensor, R: tl.constexpr) -> None:
    """The ring first fills two stages at a time. More would hold up the rounding of many rows."""
    if count >= 2 * R.depth and count < R.num_stages * R.depth:
        ptx.wait(stage_of(count - 2 * R.depth, R)[1], 0)


@gluon.jit
def _take_stage(count: tl.tensor, R: tl.constexpr) -> tl.tuple:
    stage, filled, phase = stage_of(count, R)
    ptx.wait(filled + 8, phase ^ 1)
    ptx.expect(filled, R.depth * R.block_bytes)
    return stage, filled
