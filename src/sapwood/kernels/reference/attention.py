"""Attention one sequence at a time, over a gathered copy of its pages. It ignores groups."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.kernels.interface import Attend, LayerCache, upload
from sapwood.protocol.plan import Plan

# Bounds the mask, and the scores where PyTorch has no fused kernel, whatever the context.
_MAX_PAIRS = 1 << 22


class _Slice(NamedTuple):
    tokens: slice  # of the step
    start: int  # the positions of those tokens
    end: int
    num_keys: int  # that they may see
    pages: Tensor


class ReferenceAttention:
    replayable = False

    def __init__(self, device: torch.device, invariant: bool = False) -> None:
        """If `invariant`, it takes one token at a time."""
        self._device = device
        self._max_pairs = 0 if invariant else _MAX_PAIRS

    def prepare(self, plan: Plan, num_tokens: int, *, replayed: bool = False) -> Attend:
        pages = upload(plan.pages, self._device)
        slices = []
        columns = plan.token_offsets, plan.starts, plan.counts, plan.table_offsets
        for offset, first, count, table in np.stack(columns, axis=1).tolist():
            stride = max(1, self._max_pairs // (first + count))
            for done in range(0, count, stride):
                stop = min(count, done + stride)
                num_keys = first + (stop if plan.causal else count)
                own_pages = pages[table : table + -(-num_keys // plan.page_size)]
                tokens = slice(offset + done, offset + stop)
                slices.append(_Slice(tokens, first + done, first + stop, num_keys, own_pages))
        return partial(_attend, slices, plan.causal)


def _attend(
    slices: list[_Slice],
    causal: bool,
    queries: Tensor,
    cache: LayerCache,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    out = queries.new_zeros(*queries.shape[:2], cache.values.shape[-1])
    for tokens, start, end, num_keys, pages in slices:
        # [1, KV heads, positions, head size]
        keys, values = (
            x.transpose(0, 1)[None, :, pages].flatten(2, 3)[:, :, :num_keys].to(queries.dtype)
            for x in cache
        )
        if keys.shape[-1] < queries.shape[-1]:  # the rest of each key is its latent
            keys = torch.cat([values, keys], dim=-1)
        positions = torch.arange(num_keys, device=queries.device)
        distances = positions[start:end, None] - positions
        reach = window or num_keys
        visible = (distances > (-1 if causal else -reach)) & (distances < reach)
        own = queries[None, tokens].clone().transpose(1, 2)  # aligned, wherever the tokens lie
        if soft_cap is None and keys.shape == values.shape:
            mixed = F.scaled_dot_product_attention(
                own, keys, values, visible, scale=scale, enable_gqa=True
            )[0]
        else:
            own = own[0].unflatten(0, (keys.shape[1], -1))  # by KV head
            scores = torch.einsum("kgtd,kpd->kgtp", own.float(), keys[0].float()) * scale
            if soft_cap is not None:
                scores = soft_cap * (scores / soft_cap).tanh()
            weights = scores.masked_fill(~visible, -torch.inf).softmax(-1).to(values.dtype)
            mixed = torch.einsum("kgtp,kpd->kgtd", weights, values[0]).flatten(0, 1)
        out[tokens] = mixed.transpose(0, 1)
    return out.flatten(1)
