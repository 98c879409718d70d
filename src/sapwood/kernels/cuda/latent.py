"""Latent attention, whose long chunks expand their latents into each head's keys and values.

With DeepSeek's sizes, a query and a key then cost a head 320 multiplications rather than 1,088.
Expanding a key costs as much as 240 queries save, so short chunks attend to the latents themselves.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.cuda import tiles
from sapwood.kernels.cuda.attention import TritonAttention
from sapwood.kernels.cuda.paged.job import AttendJob, Parts
from sapwood.kernels.cuda.paged.merge import merge
from sapwood.kernels.cuda.relay import kernel as relay
from sapwood.kernels.cuda.shapes import attention as shapes
from sapwood.kernels.interface import Attend, LatentProjections, LayerCache, upload
from sapwood.protocol.plan import Plan, offsets_of, ranges

MIN_TOKENS = 256  # of a chunk that is expanded
_MAX_PASS_HEADS = 8  # that are expanded at a time


class _LongChunks(NamedTuple):
    pages: Tensor  # of the pool. The tiles' tables count in this list.
    layout: Tensor
    num_parts: int
    are_all: bool  # of the step's


class TritonLatentAttention(TritonAttention):
    # Of an expanded key and value, which the first call shows. That is the warm-up's.
    _sizes: tuple[int, int] | None = None
    _expanded: tiles.TileKind | None = None

    def prepare(self, plan: Plan, num_tokens: int, *, replayed: bool = False) -> Attend:
        long, is_long = None, None
        if self._expanded and not (replayed or plan.adapters):
            is_long = self._choose(plan)
            long = self._lay_out_long(plan, num_tokens, is_long) if is_long.any() else None
        return partial(self._attend_both, self._prepare(plan, num_tokens, replayed, is_long), long)

    @property
    def _pass_heads(self) -> int:
        return math.gcd(self._heads.num_query, _MAX_PASS_HEADS)

    def _choose(self, plan: Plan) -> np.ndarray:
        """Expansions may take twice the memory of a full step's queries."""
        assert self._sizes
        max_values = 2 * self._limits.max_tokens * self._heads.num_query * self._heads.size
        max_keys = max_values // (self._pass_heads * sum(self._sizes) + self._heads.size)
        lengths = plan.starts + plan.counts
        is_long: np.ndarray = (plan.counts >= MIN_TOKENS) & (lengths <= max_keys)
        if plan.max_shifts is not None:  # `shift` moves the usual layout alone
            is_long &= plan.max_shifts == 0
        is_long &= (lengths * is_long).cumsum() <= max_keys
        return is_long

    def _lay_out_long(self, plan: Plan, num_tokens: int, is_long: np.ndarray) -> _LongChunks:
        assert self._expanded
        num_pages = -(-(plan.starts + plan.counts) // plan.page_size) * is_long
        held = plan.pages[ranges(plan.table_offsets, num_pages)]
        pages, places = np.unique(held, return_inverse=True)
        tables = places.astype(np.int32)
        plan = replace(plan, pages=tables, table_offsets=offsets_of(num_pages), prefix_groups=[])
        firsts, lasts = plan.keys_seen(None)
        seen = firsts, np.where(is_long.repeat(plan.counts), lasts, -1)
        no_narrow = self._narrow._replace(max_tokens=0)
        layout = tiles.lay_out(plan, seen, num_tokens, no_narrow, self._expanded)
        uploaded = (upload(each, self._layout.device) for each in (pages, layout.packed))
        return _LongChunks(next(uploaded), next(uploaded), layout.num_parts, bool(is_long.all()))

    def _attend_both(
        self,
        attend: Attend,
        long: _LongChunks | None,
        queries: Tensor,
        cache: LayerCache,
        *scores: Any,
        projections: LatentProjections | None = None,
        **options: Any,
    ) -> Tensor:
        if projections is None:
            assert long is None
            return attend(queries, cache, *scores, **options)
        if long and long.are_all:
            assert self._sizes
            out = queries.new_empty(len(queries), self._heads.num_query * self._sizes[1])
        else:
            out = projections.to_values(attend(queries, cache, *scores, **options))
        if self._sizes is None:
            self._learn_sizes(queries, projections, out)
        if self._expanded and projections.to_latents and self._launch.is_compiling:
            page = torch.zeros(1, dtype=torch.int32, device=out.device)
            long = _LongChunks(page, self._layout, num_parts=1, are_all=True)
        if long:
            self._attend_long(long, queries, cache, scores[0], projections, out)
        return out

    def _learn_sizes(self, queries: Tensor, projections: LatentProjections, out: Tensor) -> None:
        rotary_size = self._heads.stored_sizes[0]
        sizes = projections.queries.shape[2] + rotary_size, out.shape[1] // self._heads.num_query
        card, self._sizes = self._launch.card, sizes
        shape = shapes.expanded_shape(card, *sizes)
        if shape and queries.itemsize == 2 and not (self._invariant or self._window):
            num_programs = card.num_processors
            self._expanded = tiles.TileKind(shape, shape.block_rows, num_programs, self._pass_heads)

    def _attend_long(
        self,
        long: _LongChunks,
        absorbed: Tensor,
        cache: LayerCache,
        scale: float,
        projections: LatentProjections,
        out: Tensor,
    ) -> None:
        """Writes those chunks' rows of `out`."""
        assert self._sizes and self._expanded
        rank, sizes, num_heads = self._heads.latent, self._sizes, self._pass_heads
        queries = torch.cat([projections.queries, absorbed[..., rank:]], dim=2)
        halves = [half[:, 0].index_select(0, long.pages).to(out.dtype) for half in reversed(cache)]
        latents, matrix = torch.cat(halves, dim=2), self._matrix(projections)
        expanded = out.new_empty(*latents.shape[:2], num_heads, sum(sizes))
        pages = LayerCache(*expanded.transpose(1, 2).split(list(sizes), dim=3))
        parts = Parts.new(out, long.num_parts, num_heads, sizes[1])
        for first in range(0, self._heads.num_query, num_heads):
            own = slice(first, first + num_heads)
            torch.mm(
                latents.flatten(0, 1),
                matrix[own].flatten(0, 1).T,
                out=expanded.view(-1, num_heads * sum(sizes)),
            )
            results = out.unflatten(1, (-1, sizes[1]))[:, own]
            job = AttendJob(long.layout, queries[:, own], pages, results, parts, scale)
            relay.attend(self._launch, self._expanded, job)
            if long.num_parts:
                merge(self._launch, job)

    def _matrix(self, projections: LatentProjections) -> Tensor:
        """[heads, key size + value size, latent + rotary size], however the weights are stored."""
        assert self._sizes
        like, (key_size, value_size) = projections.queries, self._sizes
        _, num_heads, plain_size = like.shape
        rank = self._heads.latent

        def columns_of(project: Any, size: int) -> Tensor:
            identity = torch.eye(size, dtype=like.dtype, device=like.device).repeat(1, num_heads)
            columns: Tensor = project(identity).view(size, num_heads, -1)
            return columns

        matrix = like.new_zeros(num_heads, key_size + value_size, self._heads.size)
        matrix[:, :plain_size, :rank] = columns_of(projections.to_latents, plain_size).swapdims(
            0, 1
        )
        matrix[:, plain_size:key_size, rank:].diagonal(dim1=1, dim2=2).fill_(1)
        matrix[:, key_size:, :rank] = columns_of(projections.to_values, rank).permute(1, 2, 0)
        return matrix
