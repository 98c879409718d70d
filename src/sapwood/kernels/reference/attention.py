"""Attention one sequence at a time, over a gathered copy of its pages. It ignores groups."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.kernels.interface import Attend, LatentProjections, LayerCache, upload
from sapwood.protocol.plan import Plan

# Bounds the mask, and the scores where PyTorch has no fused kernel, whatever the context.
_MAX_PAIRS = 1 << 22


class _Slice(NamedTuple):
    tokens: slice  # of the step
    keys: range  # the positions that they may see, from the start of a page
    entries: Tensor  # [pages, table width] that hold those


class ReferenceAttention:
    replayable = False

    def __init__(
        self, device: torch.device, window: int | None = None, invariant: bool = False
    ) -> None:
        """If `invariant`, it takes one token at a time."""
        self._device = device
        self._window = window
        self._max_pairs = 0 if invariant else _MAX_PAIRS

    def prepare(self, plan: Plan, num_tokens: int, *, replayed: bool = False) -> Attend:
        pages, width = upload(plan.pages, self._device), plan.table_width
        seen, slices = np.stack(plan.keys_seen(self._window)), []
        columns = plan.token_offsets, plan.starts, plan.counts, plan.table_offsets
        for offset, start, count, table in np.stack(columns, axis=1).tolist():
            stride = max(1, self._max_pairs // (start + count))
            for done in range(0, count, stride):
                tokens = slice(offset + done, offset + min(count, done + stride))
                first, last = int(seen[0, tokens.start]), int(seen[1, tokens.stop - 1])
                begin, end = first // plan.page_size, last // plan.page_size + 1
                entries = pages[table + begin * width : table + end * width].view(-1, width)
                slices.append(_Slice(tokens, range(begin * plan.page_size, last + 1), entries))
        return partial(_attend, slices, upload(seen, self._device))


def _attend(
    slices: list[_Slice],
    seen: Tensor,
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
    out = queries.new_zeros(*queries.shape[:2], cache.values.shape[-1])
    for tokens, held, entries in slices:
        keys, values = (  # [1, KV heads, positions, head size]
            x.transpose(0, 1)[None, :, entries[:, column]].flatten(2, 3)[:, :, : len(held)]
            for x in cache
        )
        keys, values = keys.to(queries.dtype), values.to(queries.dtype)
        if keys.shape[-1] < queries.shape[-1]:  # the rest of each key is its latent
            keys = torch.cat([values, keys], dim=-1)
        positions = torch.arange(held.start, held.stop, device=queries.device)
        firsts, lasts = seen[:, tokens, None]
        visible = (firsts <= positions) & (positions <= lasts)
        own = queries[None, tokens].clone().transpose(1, 2)  # aligned, wherever the tokens lie
        if soft_cap is None and sinks is None and keys.shape == values.shape:
            mixed = F.scaled_dot_product_attention(
                own, keys, values, visible, scale=scale, enable_gqa=True
            )[0]
        else:
            own = own[0].unflatten(0, (keys.shape[1], -1))  # by KV head
            scores = torch.einsum("kgtd,kpd->kgtp", own.float(), keys[0].float()) * scale
            if soft_cap is not None:
                scores = soft_cap * (scores / soft_cap).tanh()
            scores = scores.masked_fill(~visible, -torch.inf)
            if sinks is not None:
                last = sinks.view(len(scores), -1, 1, 1).expand_as(scores[..., :1])
                scores = torch.cat([scores, last], dim=-1)
            weights = scores.softmax(-1)[..., : len(held)].to(values.dtype)
            mixed = torch.einsum("kgtp,kpd->kgtd", weights, values[0]).flatten(0, 1)
        out[tokens] = mixed.transpose(0, 1)
        if gates is not None:
            out[tokens] *= gates[tokens].clone().sigmoid()
    return projections.to_values(out.flatten(1)) if projections else out.flatten(1)
