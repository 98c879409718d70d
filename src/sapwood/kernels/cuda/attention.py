"""Tree attention: lays a step out once, then launches the same three kernels in every layer."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from sapwood.kernels.cuda import paged, tiles
from sapwood.kernels.cuda.launch import Launcher
from sapwood.kernels.cuda.relay import kernel as relay
from sapwood.kernels.cuda.shapes import attention as shapes
from sapwood.kernels.interface import (
    Attend,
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
        narrow, wide = shapes.attention_shapes(launch.card, heads, dtype.itemsize, window)
        relayed = shapes.relayed_shapes(launch.card, heads, window)
        if not relayed or dtype.itemsize != 2 or fp8_cache:
            relayed = wide, wide
        self._narrow, self._wide, self._deep = map(self._kind, (narrow, *relayed))
        max_pages = limits.max_chunks * limits.max_table_pages
        capacity = tiles.max_packed_ints(limits.max_tokens, max_pages, [self._narrow, self._wide])
        self._layout = torch.zeros(capacity, dtype=torch.int32, device=device)
        self._last: tuple[object, tiles.TileLayout] | None = None

    def prepare(self, plan: Plan, num_tokens: int, *, replayed: bool = False) -> Attend:
        return self._prepare(plan, num_tokens, replayed)

    def _prepare(
        self, plan: Plan, num_tokens: int, replayed: bool, left_out: np.ndarray | None = None
    ) -> Attend:
        """Chunks that are `left_out`, which are in no group, get no results."""
        narrow = self._narrow
        seen = firsts, lasts = plan.keys_seen(self._window)
        is_deep = shapes.is_deep(num_tokens, None if replayed else (lasts - firsts).mean())
        wide = self._deep if is_deep else self._wide
        has_wide = num_tokens * self._group > _MAX_ROWS_WITHOUT_WIDE and not self._invariant
        if has_wide and self._heads.latent and wide.shape.is_relayed:  # it streams them faster too
            narrow = narrow._replace(max_tokens=0)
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
        upload(layout.packed, self._layout.device, out=self._layout)
        grids = _Grids([narrow, wide], layout.num_tiles, layout.num_parts)
        if replayed:  # room for any plan's parts, and a program for each tile of a usual one
            num_parts = 0 if self._is_whole else tiles.max_parts(num_tokens, grids.kinds)
            num_narrow = min(num_tokens, self._limits.max_chunks) + narrow.num_wanted
            num_wide = max(num_tokens // wide.max_tokens + 2, wide.num_wanted)
            num_tiles = [num_narrow * (narrow.max_tokens > 0), num_wide * has_wide]
            grids = _Grids(grids.kinds, num_tiles, num_parts)
        return partial(self._attend, grids, plan.table_width)

    def shift(self, shifts: Tensor) -> None:
        """Moves each token of the prepared step on by that many positions, on the device.

        `shifts` is int32 [padded tokens]. They add up, to at most the plan's `max_shifts`.
        """
        window = self._window and min(self._window, 1 << 30)
        self._launch.alone(
            paged.shift_kernel, (-(-len(shifts) // 128),), self._layout, shifts, len(shifts), window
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
        windowed = self._window is not None
        options = paged.AttendOptions(scale, soft_cap, column, sinks, gates, table_width, windowed)
        out = queries.new_empty(num_tokens, num_heads, size)
        parts = paged.Parts.new(queries, grids.num_parts, num_heads, size)
        job = queries, cache, options, out, parts
        for wide in (1, 0):
            kind, num_tiles = grids.kinds[wide], grids.num_tiles[wide]
            if num_tiles and kind.shape.is_relayed:
                relay.attend(self._launch, kind, self._layout, *job)
            elif num_tiles:
                self._attend_tiles(kind.shape, wide, num_tiles, *job)
        if grids.num_parts:
            self._merge(self._layout, options, out, parts)
        return projections.to_values(out.flatten(1)) if projections else out.flatten(1)

    def _attend_tiles(
        self,
        shape: shapes.TileShape,
        wide: int,
        num_tiles: int,
        queries: Tensor,
        cache: LayerCache,
        options: paged.AttendOptions,
        out: Tensor,
        parts: paged.Parts,
    ) -> None:
        size = self._heads.value_size
        rotary_size, block_size = self._heads.size - size, max(16, next_power_of_2(size))
        if cache.values.itemsize == 1:
            shape = shapes.for_fp8_cache(shape, self._heads, bool(wide), queries.itemsize)
        blocks = [
            TensorDescriptor.from_tensor(_as_rows(x), [shape.block_keys, block_size])
            if shape.bulk_copies
            else None
            for x in cache
        ]
        self._launch(
            paged.attention_kernel,
            (num_tiles * self._num_groups,),
            *(self._layout, queries, *cache, *blocks, out, *parts),
            *(*options.arguments, *options.gate_strides),
            *(wide, options.windowed, options.table_width, self._num_groups, self._group),
            *(size, rotary_size, cache.keys.shape[2], *cache.page_rows),
            *(shape.prefetch_keys, shape.block_rows, shape.block_keys),
            *(block_size, max(16, next_power_of_2(rotary_size))),
            num_warps=shape.num_warps,
            num_stages=shape.num_stages,
            maxnreg=shape.max_registers,
        )

    def _merge(
        self, layout: Tensor, options: paged.AttendOptions, out: Tensor, parts: paged.Parts
    ) -> None:
        num_tokens, num_heads, size = out.shape
        block_parts, block_heads, block_size, num_warps = shapes.merge_shape(num_tokens, size)
        self._launch(
            paged.merge_kernel,
            (num_tokens, -(-num_heads // block_heads), -(-size // block_size)),
            *(layout, *parts, out, options.sinks, options.gates, *options.gate_strides),
            *(out.stride(0), num_heads, size, block_parts, block_heads, block_size),
            num_warps=num_warps,
        )


def _as_rows(x: Tensor) -> Tensor:
    """Keys or values, and what other layers keep between their pages, as [rows, head size]."""
    num_pages, num_kv, page_size, size = x.shape
    num_rows = (num_pages - 1) * x.stride(0) // size + num_kv * page_size
    return x.as_strided((num_rows, size), (size, 1))
