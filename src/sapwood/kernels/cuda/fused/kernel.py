"""The launch: programs for tiles, and then one for each head of each token."""

import triton.language as tl
from torch import Tensor
from triton import next_power_of_2
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda.fused.geometry import (
    EMPTY,
    MAX_TOKENS,
    PAGE_SIZE,
    PART_PADDING,
    FusedGeometry,
)
from sapwood.kernels.cuda.fused.joining import join_head
from sapwood.kernels.cuda.fused.tile import attend_tile
from sapwood.kernels.cuda.launch import Launcher, release_next
from sapwood.kernels.cuda.paged.job import LOG2_E
from sapwood.kernels.cuda.paged.records import NUM_TILES, TILES_AT, tile_at
from sapwood.kernels.cuda.shapes.attention import TileShape
from sapwood.kernels.cuda.tiles import TileKind
from sapwood.kernels.interface import Heads, LayerCache, Projected
from sapwood.protocol.plan import MAX_GROUPS_PER_CHUNK, Plan

_MAX_CUTS = 32  # of the keys, since a head's parts are joined by one program
_MIN_PROGRAMS = 128  # but fewer than these would not keep memory busy


def fresh_tokens(plan: Plan) -> list[int]:
    """For each token, a bit for each token of the step whose key is among its sequence's last.

    A chunk may go on from a page that an earlier one fills in this very step.
    """
    masks: list[int] = []
    for chunk, start in enumerate(plan.starts.tolist()):
        mask = 0
        if chunk and start and start % plan.page_size == 0:
            entry = plan.table_offsets[chunk] + (start // plan.page_size - 1) * plan.table_width
            before = (plan.pages[entry : entry + plan.table_width] + 1) * plan.page_size - 1
            slots = plan.kv_slots[:, : len(masks)].T.tolist()
            mask = masks[slots.index(before.tolist())] if before.tolist() in slots else 0
        for _ in range(plan.counts[chunk]):
            mask |= 1 << len(masks)
            masks.append(mask)
    return masks


class FusedAttention:
    """For 16 bits. It reads the narrow tiles in `layout`, which are of its own `kind`."""

    def __init__(self, launch: Launcher, heads: Heads, narrow: TileShape, layout: Tensor) -> None:
        self._launch = launch
        self._heads = heads
        self._group = heads.num_query // heads.num_kv
        self._layout = layout
        num_programs = max(_MIN_PROGRAMS, _MAX_CUTS * heads.num_kv)
        num_programs = min(2 * launch.card.num_processors, num_programs)
        self.kind = TileKind(narrow, narrow.block_rows // self._group, num_programs, heads.num_kv)
        shape = MAX_TOKENS.value, heads.num_query, self.max_tiles(1)
        self._mailbox = layout.new_full((*shape, heads.size + PART_PADDING.value), EMPTY.value)

    @staticmethod
    def suits(heads: Heads) -> bool:
        has_few_rows = heads.num_query <= 16 * heads.num_kv
        return heads.size in (64, 128, 256) and not heads.latent and has_few_rows

    def takes(self, plan: Plan, num_tokens: int) -> bool:
        is_causal = plan.causal and plan.last_seen is None
        return num_tokens <= MAX_TOKENS.value and is_causal and plan.page_size == PAGE_SIZE.value

    def max_tiles(self, num_tokens: int) -> int:
        """Each needs a program of its own."""
        return (MAX_GROUPS_PER_CHUNK + 1) * num_tokens + self.kind.max_cuts

    def attend(
        self,
        num_tiles: int,
        table_width: int,
        projected: Projected,
        cache: LayerCache,
        scale: float,
        soft_cap: float | None = None,
        *,
        column: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        (qkv, rotation, slots, norms, layout), (num_query, num_kv, size, _) = projected, self._heads
        out = qkv.new_empty(len(qkv), num_query * size)
        geometry = FusedGeometry(
            num_kv=num_kv,
            group=self._group,
            size=size,
            rotary=0 if rotation is None else rotation.shape[1],
            has_gates=layout.has_gates,
            num_kv_parts=layout.num_kv_parts,
            norms_centered=any(norm.centered for norm in norms if norm),
            norms_by_head=any(norm.weight.ndim == 2 for norm in norms if norm),
            page_rows=cache.page_rows[0],
            table_width=table_width,
            layout_ints=len(self._layout),
            max_parts=self._mailbox.shape[2],
            block_rows=max(8, next_power_of_2(min(len(qkv), self.kind.max_tokens) * self._group)),
        )
        self._launch(
            fused_attention_kernel,
            (num_tiles * num_kv + len(qkv) * num_query,),
            *(self._layout, qkv, rotation, slots, *(norm and norm.weight for norm in norms)),
            *(*(norm.eps if norm else 0.0 for norm in norms), *cache, self._mailbox, out),
            *(scale * LOG2_E.value, None if soft_cap is None else soft_cap / scale),
            *(column if table_width > 1 else None, sinks, num_tiles * num_kv, geometry),
            num_warps=4,
            maxnreg=168 if size <= 128 else None,  # so that three programs fit a processor
        )
        return out


@gluon.jit(do_not_specialize=["slots_ptr", "column", "num_tile_programs"])
def fused_attention_kernel(
    layout_ptr: tl.tensor,
    qkv_ptr: tl.tensor,
    rotation_ptr: tl.tensor | None,
    slots_ptr: tl.tensor,
    query_norm_ptr: tl.tensor | None,
    key_norm_ptr: tl.tensor | None,
    value_norm_ptr: tl.tensor | None,
    query_eps: tl.tensor,
    key_eps: tl.tensor,
    value_eps: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    mailbox_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor | None,
    column: tl.tensor | None,
    sinks_ptr: tl.tensor | None,
    num_tile_programs: tl.tensor,
    G: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Programs start in order, and wait only for earlier ones, so none can wait for ever."""
    release_next(DEPENDENT)
    program = gl.program_id(0)
    operands = qkv_ptr, (keys_ptr, values_ptr), mailbox_ptr, scale
    if program >= num_tile_programs:
        join_head(
            program - num_tile_programs,
            operands,
            (layout_ptr, slots_ptr, out_ptr),
            rotation_ptr,
            query_norm_ptr,
            key_norm_ptr,
            value_norm_ptr,
            (query_eps, key_eps, value_eps),
            cap,
            sinks_ptr,
            G,
            DEPENDENT,
        )
    else:
        tiles_ptr = layout_ptr + gl.load(layout_ptr + TILES_AT)
        # With the count comes the layout's first KiB, so that L1 has what is looked up next.
        places = 8 * gl.arange(0, 32, gl.BlockedLayout([1], [32], [4], [0]))
        words = gl.load(layout_ptr + places, places < G.layout_ints, 0)
        if program < gl.sum(words * (places == NUM_TILES)) * G.num_kv:
            tile = tile_at(layout_ptr, tiles_ptr, program, G)
            attend_tile(
                tile, operands, column, rotation_ptr, query_norm_ptr, query_eps, cap, G, DEPENDENT
            )
