"""The warp that fetches pages."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from sapwood.kernels.cuda import ptx
from sapwood.kernels.cuda.paged.records import table_of, tile_at
from sapwood.kernels.cuda.queued.geometry import (
    BOX_ROWS,
    EMPTIED,
    HALF_BYTES,
    SIZE,
    await_notice,
    page_at,
    rows_read,
    stage_of,
    wants_tile,
)
from sapwood.kernels.cuda.relay.geometry import PAGE, SLAB

# Before a tile's last, when the next is taken. Any sooner, and programs would end further apart.
_LEAD_PAGES = tl.constexpr(3)
_BOX = "[$1, {$2, $3, $4, $5}]"
_WARM = tl.constexpr(f"cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint {_BOX}, $6;")
_COPY = tl.constexpr(
    "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
    f" [$7], {_BOX}, [$8], $6;"
)


@gluon.jit
def fetch_pages(
    work: tl.tuple, num_wide_programs: tl.tensor, column: tl.tensor | None, G: tl.constexpr
) -> None:
    """An empty tile has one page too, with no rows."""
    num_tiles, layout_ptr, tiles_ptr = work
    ptx.run("prefetch.tensormap [$1]; prefetch.tensormap [$2];", ",l,l", _descriptors())
    tiles_done, pages_done = gl.to_tensor(0), gl.to_tensor(0)
    number, start, end, page = await_notice(tiles_done, G)
    if num_wide_programs == 0:
        _request((number % G.num_kv, page), rows_read(start, end), ())
        gdc_wait()
    while number < num_tiles:
        tile = tile_at(layout_ptr, tiles_ptr, number, G)
        table_ptr = table_of(tile, column)
        wanted_at = gl.maximum(start, (end - 1) // PAGE * PAGE - _LEAD_PAGES * PAGE)
        for first in range(start, gl.maximum(end, start + 1), PAGE):
            ptx.arrive(wants_tile(G), ptx.is_elected() & (first == wanted_at))
            stage, sign, lap = stage_of(pages_done, True, G)
            ptx.wait(sign + EMPTIED, lap ^ 1)
            target = ptx.shared_base() + 2 * HALF_BYTES * stage, sign
            _request((tile[2], page), rows_read(first, end), target)
            page = page_at(table_ptr, first + PAGE, end, G)
            pages_done += 1
        tiles_done += 1
        number, start, end, page = await_notice(tiles_done, G)


@gluon.jit
def _request(place: tl.tuple, rows: tl.tuple, target: tl.tuple) -> None:
    """A head's page goes into a stage, which is given with its sign, or else only into L2."""
    head, page = place
    num_rows, num_zeros = rows
    halves = _descriptors()
    policy = ptx.evict_first()
    if ptx.is_elected():
        if len(target) > 0:
            ptx.expect(target[1], num_rows * (2 * HALF_BYTES // PAGE))
        for row in range(0, num_rows, BOX_ROWS):
            for slab in gl.static_range(2 * SIZE // SLAB):
                box = halves[slab // 2], slab % 2 * SLAB, row - num_zeros, head, page, policy
                if len(target) > 0:
                    to = target[0] + (slab * PAGE + row) * (2 * SLAB), target[1]
                    ptx.run(_COPY, ",l,r,r,r,r,l,r,r", box + to)
                else:
                    ptx.run(_WARM, ",l,r,r,r,r,l", box)
    ptx.do("bar.warp.sync -1;")


@gluon.jit
def _descriptors() -> tl.tuple:
    """Of keys and of values. Each is followed by its sizes and strides."""
    return (
        ptx.parameter_address("queued_kernel_param_0"),
        ptx.parameter_address("queued_kernel_param_9"),
    )
