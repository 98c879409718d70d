"""Draws a step's tokens in one call."""

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.cpu._native import Kernels
from sapwood.kernels.cpu.arguments import address
from sapwood.kernels.interface import DRAW, SamplerState


class CpuSample:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def __call__(
        self, logits: Tensor, draws: np.ndarray, state: SamplerState, keep_scores: bool
    ) -> tuple[Tensor, Tensor | None]:
        draws, logits = np.ascontiguousarray(draws, DRAW), logits.float()
        num_draws, (num_rows, vocab_size) = len(draws), state.seen.shape
        adjusts = any(draws[name].any() for name in ("temperature", "penalized", "biased"))
        scores = torch.empty_like(logits) if adjusts else logits
        token_ids = torch.empty(num_draws, dtype=torch.int32)
        self._kernels.sample(
            address(logits, (num_draws, vocab_size)),
            draws.ctypes.data,
            num_draws,
            vocab_size,
            address(state.seen, (num_rows, vocab_size), torch.int32),
            address(state.bias, (num_rows, vocab_size)),
            address(state.last_token_ids, (num_rows,), torch.int32),
            scores.data_ptr(),
            token_ids.data_ptr(),
        )
        return token_ids, scores if keep_scores else None
