"""How kernels read the layout of `tiles`, and the one that changes it.

A *tile* here is the layout, the tile's record in it, and a KV head. `G` is a `JobGeometry`.
"""

import triton
import triton.language as tl

from sapwood.kernels.cuda import tiles

NUM_TILES, TILES_AT = tl.constexpr(tiles.NUM_TILES), tl.constexpr(tiles.TILES_AT)
KIND_INTS, NUM_PROGRAMS = tl.constexpr(tiles.KIND_INTS), tl.constexpr(tiles.NUM_PROGRAMS)
HEADER_INTS = tl.constexpr(tiles.HEADER_INTS)
TOKEN_INTS = tl.constexpr(tiles.TOKEN_INTS)
LAST_KEY, FIRST_KEY, FIRST_PART, NUM_PARTS, PART_ZERO = map(tl.constexpr, range(tiles.FRESH))
FRESH = tl.constexpr(tiles.FRESH)
TILE_INTS = tl.constexpr(tiles.TILE_INTS)
LIST_AT, NUM_LISTED, TABLE_AT, START, END, PART = map(tl.constexpr, range(tiles.TILE_INTS))
WHOLE = tl.constexpr(tiles.WHOLE)


@triton.jit
def keep_layout(layout_ptr: tl.tensor, DEPENDENT: tl.constexpr) -> None:
    """Each program has L2 evict one line last, or keys would push out what later tiles look up."""
    if DEPENDENT:
        at = tl.minimum(tl.program_id(0) * 32, tl.load(layout_ptr + KIND_INTS + TILES_AT))
        text: tl.constexpr = "prefetch.global.L2::evict_last [$1]; // $0"
        tl.inline_asm_elementwise(text, "=r,l", [layout_ptr + at], tl.int32, is_pure=False, pack=1)


@triton.jit
def tile_at(
    layout_ptr: tl.tensor, tiles_ptr: tl.tensor, index: tl.tensor, G: tl.constexpr
) -> tl.tuple:
    """Each of the records at `tiles_ptr` counts once for each KV head."""
    record = index // G.num_kv
    return layout_ptr, tiles_ptr + record * TILE_INTS, index - record * G.num_kv


@triton.jit
def rows_of(tile: tl.tuple, rows: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """Each row's token and query head, and whether it is real: the rest repeat the last token."""
    layout_ptr, tile_ptr, kv_head = tile
    members, num_members = rows // G.group, tl.load(tile_ptr + NUM_LISTED)
    list_ptr = layout_ptr + tl.load(tile_ptr + LIST_AT)
    tokens = tl.load(list_ptr + tl.minimum(members, num_members - 1))
    return tokens, kv_head * G.group + rows % G.group, members < num_members


@triton.jit
def records_of(tile: tl.tuple, tokens: tl.tensor) -> tl.tensor:
    return tile[0] + HEADER_INTS + TOKEN_INTS * tokens


@triton.jit
def table_of(tile: tl.tuple, column: tl.tensor | None) -> tl.tensor:
    table_ptr = tile[0] + tl.load(tile[1] + TABLE_AT)
    if column is not None:
        table_ptr += column
    return table_ptr


@triton.jit
def parts_of(tile: tl.tuple, tokens: tl.tensor, heads: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """The rows of `Parts` that a tile writes, unless it is WHOLE."""
    parts = tl.load(records_of(tile, tokens) + PART_ZERO) + tl.load(tile[1] + PART)
    return parts * (G.num_kv * G.group) + heads


@triton.jit
def head_offsets(tokens: tl.tensor, heads: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """Among queries or results, counted in heads."""
    return (tokens * G.row_heads + heads).to(tl.int64)


@triton.jit
def gate_offsets(tokens: tl.tensor, heads: tl.tensor, G: tl.constexpr) -> tl.tensor:
    return tokens.to(tl.int64) * G.gates_token_stride + heads * G.gates_head_stride


@triton.jit(do_not_specialize=["shifts_ptr", "num_tokens"])
def shift_kernel(
    layout_ptr: tl.tensor, shifts_ptr: tl.tensor, num_tokens: tl.tensor, WINDOW: tl.constexpr
) -> None:
    """A window moves only once it is full. A token that sees ahead of itself is never shifted."""
    tokens = tl.program_id(0) * 128 + tl.arange(0, 128)
    token_ptrs, inside = layout_ptr + HEADER_INTS + tokens * TOKEN_INTS, tokens < num_tokens
    shifts = tl.load(shifts_ptr + tokens, inside, 0)
    inside &= shifts > 0
    lasts = tl.load(token_ptrs + LAST_KEY, inside) + shifts
    tl.store(token_ptrs + LAST_KEY, lasts, inside)
    if WINDOW is not None:
        firsts = tl.maximum(tl.load(token_ptrs + FIRST_KEY, inside), lasts - (WINDOW - 1))
        tl.store(token_ptrs + FIRST_KEY, firsts, inside)
