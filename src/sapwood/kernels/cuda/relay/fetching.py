"""The warps that fill the rings. Nothing is stored before they have awaited the inputs."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
)

from sapwood.kernels.cuda.hopper import async_load, barrier, bulk_load
from sapwood.kernels.cuda.launch import await_inputs_for_both, prefetch
from sapwood.kernels.cuda.paged.records import (
    gate_offsets,
    head_offsets,
    records_of,
    rows_of,
    table_of,
)
from sapwood.kernels.cuda.relay.geometry import PAGE, ROWS, SLAB, bounds_of, num_missing, tile_of
from sapwood.kernels.cuda.relay.rings import await_free, view


@gluon.jit
def fetch_pages(
    work: tl.tuple, rings: tl.tuple, inputs: tl.tuple, G: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    """In the order in which the consumers free their buffers. An empty tile has one block too."""
    _, keys, values = rings
    key_pages, value_pages, column = inputs[2:]
    num_done = 0  # blocks that have passed through the rings
    for index in range(work[0]):
        tile = tile_of(work, index, G)
        start, end = bounds_of(tile, G)[:2]
        table = table_of(tile, column), 0 if G.latent else tile[2], end
        if index == 0:
            await_inputs_for_both(DEPENDENT)
        _request(keys, num_done, key_pages, table, start, G)
        last = start
        for first in range(start + G.block_keys, end, G.block_keys):
            if G.lags:
                _request(keys, num_done + 1, key_pages, table, first, G)
            _request(values, num_done, value_pages, table, last, G)
            if not G.lags:
                _request(keys, num_done + 1, key_pages, table, first, G)
            last, num_done = first, num_done + 1
        _request(values, num_done, value_pages, table, last, G)
        num_done += 1


@gluon.jit
def _request(
    ring: tl.tuple,
    number: tl.tensor,
    pages: tma.tensor_descriptor,
    table: tl.tuple,
    first: tl.tensor,
    G: tl.constexpr,
) -> None:
    table_ptr, kv_head, end = table
    num_pages: tl.constexpr = G.block_keys // PAGE
    num_slabs: tl.constexpr = ring[0].shape[0] // G.num_buffers
    num_boxes: tl.constexpr = ring[0].shape[0] * num_pages
    boxes = view(ring[0], pages.dtype, [num_boxes, 1, 1, PAGE, SLAB], pages.layout)
    ids: tl.tuple = ()
    for i in gl.static_range(num_pages):
        position = first + i * PAGE
        ids += (gl.load(table_ptr + position // PAGE * G.table_width, end > position, 0),)
    slot = await_free(ring, number)
    full = ring[1].index(slot)
    mbarrier.expect(full, 2 * G.block_keys * num_slabs * SLAB)
    for i in gl.static_range(num_pages):
        row = -num_missing(first + i * PAGE, end)
        for slab in gl.static_range(num_slabs):
            box = boxes.index((slot * num_slabs + slab) * num_pages + i)
            bulk_load(pages, [ids[i], kv_head, row, slab * SLAB], full, box)


@gluon.jit
def fetch_queries(
    work: tl.tuple, rings: tl.tuple, inputs: tl.tuple, G: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    ring, queries_ptr = rings[0], inputs[0]
    num_slabs: tl.constexpr = G.key_size // SLAB
    of_copy: tl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [2, 1], [1, 0])
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, of_copy))[:, None]
    dims = gl.arange(0, SLAB, gl.SliceLayout(0, of_copy))[None, :]
    await_inputs_for_both(DEPENDENT)  # before any look-up, since narrow tiles start only then
    for index in range(work[0]):
        tile = tile_of(work, index, G)
        _warm(tile, inputs, G, DEPENDENT)
        slot = await_free(ring, index)
        for consumer in range(G.num_consumers):
            tokens, heads, is_real = rows_of(tile, rows + consumer * ROWS, G)
            pointers = queries_ptr + head_offsets(tokens, heads, G) * G.key_size + dims
            for slab in gl.static_range(num_slabs):
                target = ring[0].index((slot * G.num_consumers + consumer) * num_slabs + slab)
                async_load(target, pointers + slab * SLAB, is_real, cache_modifier=".cg")
        async_copy.commit_group()
        async_copy.wait_group(0)
        fence_async_shared()
        barrier()
        mbarrier.arrive(ring[1].index(slot))


@gluon.jit
def _warm(tile: tl.tuple, inputs: tl.tuple, G: tl.constexpr, DEPENDENT: tl.constexpr) -> None:
    """A tile ahead, this brings its records into L1, and what is read in a hurry into L2."""
    queries_ptr, gates_ptr = inputs[:2]
    rows = gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [2], [0]))
    for consumer in gl.static_range(G.num_consumers):
        tokens, heads, _ = rows_of(tile, rows + consumer * ROWS, G)
        _touch(records_of(tile, tokens))
        places = head_offsets(tokens, heads, G) * G.key_size
        for slab in gl.static_range(G.key_size // SLAB):
            if G.query_buffers == 1:
                prefetch(queries_ptr + places + slab * SLAB, DEPENDENT)
            if gates_ptr is not None:
                prefetch(gates_ptr + gate_offsets(tokens, heads, G) + slab * SLAB, DEPENDENT)


@gluon.jit
def _touch(pointers: tl.tensor) -> None:
    gl.inline_asm_elementwise(
        "prefetch.global.L1 [$1]; // $0", "=r,l", [pointers], gl.int32, False, 1
    )
