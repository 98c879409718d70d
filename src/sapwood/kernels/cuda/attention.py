"""Tree attention: lays a step out once, then launches the same three kernels in every layer."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from sapwood.kernels.cuda import tiles
from sapwood.kernels.cuda.fused.kernel import FusedAttention, fresh_tokens
from sapwood.kernels.cuda.launch import Launcher
from sapwood.kernels.cuda.paged import kernel as paged
from sapwood.kernels.cuda.paged.job import AttendJob, Parts
from sapwood.kernels.cuda.paged.merge import merge
from sapwood.kernels.cuda.paged.records import shift_kernel
from sapwood.kernels.cuda.queued import kernel as queued
from sapwood.kernels.cuda.relay import kernel as relay
from sapwood.kernels.cuda.shapes import attention as shapes
from sapwood.kernels.interface import (
    Attend,
    FusedAttend,
    Heads,
    LatentProjections,
    LayerCache,
    StepLimits,
    upload,
)
from sapwood.protocol.plan import Plan

# With this few rows in the whole step, launching the wide kernel costs more than it can save.
_MAX_ROWS_WITHOUT_WIDE = 32


class _Grids(NamedTuple):
    kinds: list[tiles.TileKind]  # narrow, wide
    num_tiles: list[int]
    num_parts: int


class TritonAttention:
    replayable = True

    def __init__(
        self,
        launch: Launcher,
        heads: Heads,
        dtype: torch.dtype,
        device: torch.device,
        limits: StepLimits,
        window: int | None = None,
        invariant: bool = False,
        fp8_cache: bool = False,
    ) -> None:
        """If `invariant`, one narrow tile takes all of a token's keys, and shares none.

        `fp8_cache` must be true if the cache holds 8 bits.
        """
        self._invariant = invariant
        self._window = window
        self._is_whole = invariant or shapes.stays_whole(window)  # no token ever has parts
        self._launch = launch
        self._heads = heads
        self._group = shapes.query_group(launch.card, heads, dtype.itemsize)
        self._num_groups = heads.num_query // self._group
        self._limits = limits
        general, wide = shapes.attention_shapes(launch.card, heads, dtype.itemsize, window)
        narrow, crowded, relayed = general, general, None
        if dtype.itemsize == 2 and not (fp8_cache or invariant):
            if launch.has_wgmma:
                narrow = shapes.queued_shape(heads, window) or general
            crowded = shapes.crowded_shape(launch.card, heads, window, narrow)
            relayed = shapes.relayed_shapes(launch.card, heads, window)
        self._narrow, self._crowded = map(self._kind, (narrow, crowded))
        self._wide, self._deep = map(self._kind, relayed or (wide, wide))
        max_pages = limits.max_chunks * limits.max_table_pages
        capacity = tiles.max_packed_ints(limits.max_tokens, max_pages, [self._crowded, self._wide])
        self._layout = torch.zeros(capacity, dtype=torch.int32, device=device)
        self._num_taken = self._layout.new_zeros(1)  # of queued tiles
        self._fused = None
        if dtype.itemsize == 2 and not (fp8_cache or invariant) and FusedAttention.suits(heads):
            self._fused = FusedAttention(launch, heads, general, self._layout)
        self._last: tuple[object, tiles.TileLayout] | None = None

    def prepare(self, plan: Plan, num_tokens: int, *, replayed: bool = False) -> Attend:
        return self._prepare(plan, num_tokens, replayed)

    def _prepare(
        self, plan: Plan, num_tokens: int, replayed: bool, left_out: np.ndarray | None = None
    ) -> Attend:
        """Chunks that are `left_out`, which are in no group, get no results."""
        is_crowded = next_power_of_2(num_tokens) > self._crowded.num_wanted
        narrow = self._crowded if is_crowded else self._narrow
        fused = self._fused if self._fused and self._fused.takes(plan, num_tokens) else None
        narrow = fused.kind if fused else narrow
        seen = firsts, lasts = plan.keys_seen(self._window)
        is_deep = shapes.is_deep(num_tokens, None if replayed else (lasts - firsts).mean())
        wide = self._deep if is_deep else self._wide
        has_wide = num_tokens * self._group > _MAX_ROWS_WITHOUT_WIDE
        has_wide &= not (self._invariant or fused)
        if has_wide and self._heads.latent and wide.shape.is_relayed:  # it streams them faster too
            narrow = narrow._replace(max_tokens=0)
        elif plan.is_flat:
            has_wide = False
        if self._is_whole and plan.prefix_groups:
            plan = replace(plan, prefix_groups=[])
        if plan.max_shifts is not None:
            lasts = lasts + plan.max_shifts.repeat(plan.counts)
        if left_out is not None:
            lasts = np.where(left_out.repeat(plan.counts), -1, lasts)
        # While the same few sequences decode, only their positions change for a page at a time.
        outline = (
            num_tokens,
            is_deep,
            has_wide,
            fused,
            plan.prefix_groups,
            plan.pages.tobytes(),
            plan.table_offsets.tobytes(),
            plan.counts.tobytes(),
            (lasts // plan.page_size).tobytes(),
            self._window and (firsts // plan.page_size).tobytes(),
        )
        if self._last is None or self._last[0] != outline:
            reach = firsts, lasts
            layout = tiles.lay_out(plan, reach, num_tokens, narrow, wide if has_wide else None)
            self._last = outline, layout
        layout = self._last[1]
        layout.tokens[:, tiles.FIRST_KEY], layout.tokens[:, tiles.LAST_KEY] = seen
        if fused:
            layout.tokens[:, tiles.FRESH] = fresh_tokens(plan)
        upload(layout.packed, self._layout.device, out=self._layout)
        grids = _Grids([narrow, wide], layout.num_tiles, layout.num_parts)
        if replayed:  # room for any plan's parts, and a program for each tile of a usual one
            num_parts = (
                0 if self._is_whole and not fused else tiles.max_parts(num_tokens, grids.kinds)
            )
            num_narrow = min(num_tokens, self._limits.max_chunks) + narrow.num_wanted
            num_narrow = fused.max_tiles(num_tokens) if fused else num_narrow
            num_wide = max(num_tokens // wide.max_tokens + 2, wide.num_wanted)
            num_tiles = [num_narrow * (narrow.max_tokens > 0), num_wide * has_wide]
            grids = _Grids(grids.kinds, num_tiles, num_parts)
        attend = partial(self._attend, grids, plan.table_width)
        if fused:
            return FusedAttend(attend, partial(fused.attend, grids.num_tiles[0], plan.table_width))
        return attend

    def shift(self, shifts: Tensor) -> None:
        """Moves each token of the prepared step on by that many positions, on the device.

        `shifts` is int32 [padded tokens]. They add up, to at most the plan's `max_shifts`.
        """
        window = self._window and min(self._window, 1 << 30)
        self._launch.alone(
            shift_kernel, (-(-len(shifts) // 128),), self._layout, shifts, len(shifts), window
        )

    def _kind(self, shape: shapes.TileShape) -> tiles.TileKind:
        if self._is_whole:
            shape = shape._replace(min_split_keys=1 << 30)
        num_programs = shape.programs_per_processor * self._launch.card.num_processors
        max_tokens = shape.block_rows // self._group
        return tiles.TileKind(shape, max_tokens, num_programs, self._num_groups)

    def _attend(
        self,
        grids: _Grids,
        table_width: int,
        queries: Tensor,
        cache: LayerCache,
        scale: float,
        soft_cap: float | None = None,
        *,
        column: int = 0,
        sinks: Tensor | None = None,
        gates: Tensor | None = None,
        projections: LatentProjections | None = None,
    ) -> Tensor:
        (num_tokens, num_heads, _), size = queries.shape, self._heads.value_size
        out = queries.new_empty(num_tokens, num_heads, size)
        parts = Parts.new(queries, grids.num_parts, num_heads, size)
        options = scale, soft_cap, column, sinks, gates, table_width, self._window is not None
        job = AttendJob(self._layout, queries, cache, out, parts, *options)
        for is_wide in True, False:
            kind, num_tiles = grids.kinds[is_wide], grids.num_tiles[is_wide]
            if num_tiles and kind.shape.is_relayed:
                relay.attend(self._launch, kind, job)
            elif num_tiles and kind.shape.is_queued:
                queued.attend(self._launch, kind, self._num_taken, job)
            elif num_tiles:
                if cache.values.itemsize == 1:
                    shape = shapes.for_fp8_cache(kind.shape, self._heads, is_wide, queries.itemsize)
                    kind = kind._replace(shape=shape)
                paged.attend(self._launch, kind, is_wide, num_tiles, job)
        if grids.num_parts:
            merge(self._launch, job)
        return projections.to_values(out.flatten(1)) if projections else out.flatten(1)
