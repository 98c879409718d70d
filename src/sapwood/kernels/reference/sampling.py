"""Sampling by its definition: adjust the logits, sort to filter, add noise, take the best."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.interface import DRAW, NO_TOKEN, SamplerState, upload

# The noise hashes (key, position, token id) with these 32-bit constants, written as int32.
POSITION_STRIDE = -0x61C88647
MIX_FIRST = -0x7A143595
MIX_SECOND = -0x3D4D51CB


def sample(
    logits: Tensor,
    draws: np.ndarray,
    state: SamplerState,
    keep_scores: bool,
    find_kept: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor | None]:
    table = upload(draws.view(np.int32).reshape(len(draws), -1), logits.device)

    def column(name: str) -> Tensor:
        values = table[:, (DRAW.names or ()).index(name), None]
        return values.view(torch.float32) if DRAW[name] == np.float32 else values

    rows = column("row")[:, 0].long()
    scores = logits.float()
    if draws["penalized"].any():
        seen = state.seen[rows] * column("penalized")
        uses = seen >> 1
        scores = scores - column("frequency_penalty") * uses
        scores = scores - column("presence_penalty") * (uses > 0)
        penalty = torch.where(seen > 0, column("repetition_penalty"), 1.0)
        scores = torch.where(scores > 0, scores / penalty, scores * penalty)
    if draws["biased"].any():
        scores = scores + torch.where(column("biased") > 0, state.bias[rows], 0.0)
    ranked = scores
    if draws["temperature"].any():
        is_random = column("temperature") > 0
        ranked = scores = scores / torch.where(is_random, column("temperature"), 1.0)
        if draws["top_k"].any() or draws["min_p"].any() or (draws["top_p"] < 1).any():
            kept = (find_kept or _kept)(scores, *map(column, ("top_k", "top_p", "min_p")))
            ranked = scores.masked_fill(~kept, -torch.inf)
        key_high = column("key_high") + column("position") * POSITION_STRIDE
        ranked = ranked + is_random * _gumbel(column("key_low"), key_high, logits.shape[1])
    token_ids = ranked.argmax(-1).int()
    state.last_token_ids[rows] = token_ids
    token_ids = torch.where(scores.amax(-1).isfinite(), token_ids, NO_TOKEN)
    return token_ids, scores if keep_scores else None


def _kept(scores: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Every filter looks at the same distribution. Equal scores rank by token id."""
    ordered, order = scores.sort(dim=-1, descending=True, stable=True)
    probs = ordered.softmax(-1)
    ranks = torch.arange(scores.shape[1], device=scores.device)
    kept = (top_k == 0) | (ranks < top_k)
    kept &= (top_p >= 1) | (probs.cumsum(-1) - probs <= top_p)
    kept &= ordered >= ordered[:, :1] + min_p.log()
    return torch.empty_like(kept).scatter_(1, order, kept)


def _gumbel(key_low: Tensor, key_high: Tensor, vocab_size: int) -> Tensor:
    token_ids = torch.arange(vocab_size, dtype=torch.int32, device=key_low.device)
    bits = _mix(_mix(token_ids ^ key_low) + key_high)
    # Winners come from the small end, where a float keeps all 31 bits.
    uniform = (((bits & 0x7FFFFFFF).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _mix(bits: Tensor) -> Tensor:
    """MurmurHash3's finaliser. The masks make int32's shifts logical."""
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * MIX_FIRST
    bits = (bits ^ ((bits >> 13) & 0x7FFFF)) * MIX_SECOND
    return bits ^ ((bits >> 16) & 0xFFFF)
