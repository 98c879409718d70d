"""Recurrent layers. A token always gets the same bits, however its steps are cut."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.cpu._native import MAX_TAPS, Kernels
from sapwood.kernels.cpu.arguments import address, norm_of, strided, values_of
from sapwood.kernels.recurrence import Convolution, DeltaRule, LayerState, Recur, Ssd, StatePieces
from sapwood.protocol.plan import MAX_PENDING_TOKENS, Plan

if TYPE_CHECKING:
    from sapwood.kernels.cpu._native import _Recurrence, _Scan

# A cache line between rows of scratch space, or a head's keys would compete for a few sets.
_ROW_PADDING = 16


class CpuRecurrence:
    replayable = False

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def prepare(
        self, plan: Plan, num_tokens: int, starts: Tensor, *, replayed: bool = False
    ) -> Recur:
        assert num_tokens == len(plan.token_ids), "only graphs pad a step"
        return _CpuRecur(self._kernels, plan, starts)


class _CpuRecur:
    def __init__(self, kernels: Kernels, plan: Plan, starts: Tensor) -> None:
        assert plan.states is not None
        pages, sources, stores = plan.states
        self._kernels, self._num_tokens = kernels, len(plan.token_ids)
        first_tokens = np.append(plan.token_offsets, self._num_tokens)
        first_stores = stores[:, 0].searchsorted(np.arange(len(sources) + 1))
        assert starts.dtype == torch.int32 and starts.is_contiguous(), "so that it is not copied"
        self._arrays = [
            np.ascontiguousarray(array, np.int32)
            for array in (first_tokens, first_stores, starts.numpy(), pages, sources, stores)
        ]
        self._tables = len(sources), pages.shape[1], *(each.ctypes.data for each in self._arrays)
        self._scratch = torch.empty(0, dtype=torch.float32)

    def short_conv(self, inputs: Tensor, convolution: Convolution, state: LayerState) -> Tensor:
        channels = convolution.weight.shape[0]
        out = inputs.new_empty((self._num_tokens, channels))
        self._kernels.short_conv(self._layer(inputs, 3 * channels, convolution, state, out))
        return out

    def gated_delta(
        self, inputs: Tensor, gates: Tensor, rule: DeltaRule, state: LayerState
    ) -> Tensor:
        scan, num_heads, inner, channels = self._scan(rule, rule.num_key_heads, state)
        out = inputs.new_empty((self._num_tokens, inner))
        self._kernels.gated_delta(
            self._layer(inputs, channels + inner, rule.convolution, state, out),
            scan,
            norm_of(rule.norm, inner // num_heads),
            strided(gates, self._num_tokens, 2 * num_heads),
        )
        return out

    def ssd(self, inputs: Tensor, rule: Ssd, state: LayerState) -> Tensor:
        scan, num_heads, inner, channels = self._scan(rule, rule.num_groups, state)
        out = inputs.new_empty((self._num_tokens, inner))
        self._kernels.ssd(
            self._layer(inputs, inner + channels + num_heads, rule.convolution, state, out),
            scan,
            norm_of(rule.norm, inner),
            address(rule.skip, (num_heads,)),
            *rule.step_limits,
        )
        return out

    def _layer(
        self, inputs: Tensor, width: int, convolution: Convolution, state: LayerState, out: Tensor
    ) -> "_Recurrence":
        channels, _, taps = convolution.weight.shape
        if taps > MAX_TAPS:
            raise ValueError(f"a convolution has {taps} taps, and the kernels take {MAX_TAPS}")
        return (
            self._tables,
            strided(inputs, self._num_tokens, width),
            values_of(convolution.weight, channels, 1, taps),
            values_of(convolution.bias, channels),
            channels,
            taps,
            _pieces_of(state.history, taps - 1 + MAX_PENDING_TOKENS, channels),
            out.data_ptr(),
        )

    def _scan(
        self, rule: DeltaRule | Ssd, num_groups: int, state: LayerState
    ) -> tuple["_Scan", int, int, int]:
        """Also the heads, the result's width and the convolution's channels."""
        assert state.matrices is not None and state.terms is not None
        (num_heads,), (_, _, key_size, value_size) = rule.log_rates.shape, state.matrices.pool.shape
        inner = num_heads * value_size
        channels = inner + 2 * num_groups * key_size
        if num_heads % num_groups or rule.convolution.weight.shape[0] != channels:
            raise ValueError(f"{num_groups} groups and {channels} channels do not fit this layer")
        stride = channels + _ROW_PADDING
        if self._scratch.numel() < self._num_tokens * stride:
            self._scratch = self._scratch.new_empty(self._num_tokens * stride)
        scan = (
            _pieces_of(state.matrices, key_size, value_size),
            _pieces_of(state.terms, MAX_PENDING_TOKENS, key_size + value_size + 8),
            num_groups,
            num_heads,
            key_size,
            value_size,
            address(rule.log_rates, (num_heads,)),
            address(rule.step_bias, (num_heads,)),
            (self._scratch.data_ptr(), stride),
        )
        return scan, num_heads, inner, channels


def _pieces_of(pieces: StatePieces, rows: int, columns: int) -> tuple[int, int, int, int, int]:
    pool, first = pieces
    num_pages, in_page, _, _ = pool.shape
    at, page_stride, piece_stride, _ = strided(pool, num_pages, in_page, rows, columns)
    return at, page_stride, piece_stride, in_page, first
