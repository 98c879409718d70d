"""Lays a step out once, then launches the same few kernels in every recurrent layer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from sapwood.kernels.cuda.launch import Launcher
from sapwood.kernels.cuda.recurrent import runs, shapes
from sapwood.kernels.cuda.recurrent.by_block import block_scan_kernel
from sapwood.kernels.cuda.recurrent.by_token import token_scan_kernel
from sapwood.kernels.cuda.recurrent.convolution import convolution_kernel
from sapwood.kernels.cuda.recurrent.delta_mixing import delta_mixing_kernel
from sapwood.kernels.cuda.recurrent.gates import gated_norm_kernel
from sapwood.kernels.cuda.recurrent.ssd_mixing import ssd_mixing_kernel
from sapwood.kernels.interface import Norm, StepLimits, upload
from sapwood.kernels.recurrence import Convolution, DeltaRule, LayerState, Recur, Ssd, StatePieces
from sapwood.protocol.plan import Plan

_STRIP = 128  # channels, where no norm decides it


class _RuleSizes(NamedTuple):
    """As the kernels take them."""

    is_delta: bool
    num_heads: int
    num_key_heads: int
    key_size: int
    value_size: int


class TritonRecurrence:
    replayable = True

    def __init__(
        self,
        launch: Launcher,
        dtype: torch.dtype,
        device: torch.device,
        limits: StepLimits,
        state_pages: int,
        invariant: bool = False,
    ) -> None:
        """If `invariant`, every chunk counts as short, since sums by block follow the cuts."""
        self._launch = launch
        self._max_chunks = limits.max_chunks
        self._invariant = invariant
        self._sizes = shapes.run_sizes(launch.card, dtype.itemsize)
        capacity = runs.max_layout_ints(limits, state_pages, self._sizes)
        self._layout = torch.zeros(capacity, dtype=torch.int32, device=device)
        self._last: tuple[object, runs.RunLayout] | None = None

    def prepare(
        self, plan: Plan, num_tokens: int, starts: Tensor, *, replayed: bool = False
    ) -> Recur:
        assert plan.states is not None
        sizes = self._sizes
        if self._invariant or num_tokens <= shapes.MAX_TOKENS_WITHOUT_BLOCKS:
            sizes = sizes._replace(max_short=num_tokens)
        # While the same sequences decode, nothing changes.
        outline = sizes, *(table.tobytes() for table in (plan.counts, *plan.states))
        if self._last is None or self._last[0] != outline:
            self._last = outline, runs.lay_out_runs(plan, sizes)
        packed, num_runs = self._last[1]
        upload(packed, self._layout.device, out=self._layout)
        if replayed:
            # A program for each tile of any plan, and for each chunk and block of a usual one.
            num_long = min(num_tokens // (sizes.max_short + 1), self._max_chunks)
            num_blocks = num_long and num_tokens // sizes.block + min(num_long, 8)
            num_tiles = runs.max_tiles(num_tokens, self._max_chunks, sizes)
            num_short = min(num_tokens, self._max_chunks)
            num_runs = [num_short, num_long, num_blocks, num_tiles]
        return _TritonRecur(self._launch, self._layout, starts, sizes, num_runs, replayed)


class _TritonRecur:
    def __init__(
        self,
        launch: Launcher,
        layout: Tensor,
        starts: Tensor,
        sizes: runs.RunSizes,
        num_runs: list[int],
        replayed: bool,
    ) -> None:
        self._launch = launch
        self._layout = layout
        self._starts = starts
        self._sizes = sizes
        self._num_runs = num_runs
        self._replayed = replayed

    def short_conv(self, inputs: Tensor, convolution: Convolution, state: LayerState) -> Tensor:
        return self._convolve(inputs, convolution, state.history, gated=True)

    def gated_delta(
        self, inputs: Tensor, gates: Tensor, rule: DeltaRule, state: LayerState
    ) -> Tensor:
        assert state.matrices is not None
        key_size, value_size = state.matrices.pool.shape[2:]
        sizes = _RuleSizes(True, len(rule.log_rates), rule.num_key_heads, key_size, value_size)
        units = key_size, 2 * rule.num_key_heads
        mixed = self._convolve(inputs, rule.convolution, state.history, units=units)
        steering = gates, rule.log_rates, rule.step_bias, None, 0.0, 0.0, gates.stride(0)
        z = inputs[:, mixed.shape[1] :]
        return self._apply(mixed, steering, z, rule.norm, state, sizes)

    def ssd(self, inputs: Tensor, rule: Ssd, state: LayerState) -> Tensor:
        assert state.matrices is not None
        key_size, value_size = state.matrices.pool.shape[2:]
        sizes = _RuleSizes(False, len(rule.log_rates), rule.num_groups, key_size, value_size)
        unmixed, steps = inputs[:, sizes.num_heads * value_size :], inputs[:, -sizes.num_heads :]
        mixed = self._convolve(unmixed, rule.convolution, state.history)
        limits = map(float, rule.step_limits)
        steering = steps, rule.log_rates, rule.step_bias, rule.skip, *limits, steps.stride(0)
        return self._apply(mixed, steering, inputs, rule.norm, state, sizes)

    def _convolve(
        self,
        inputs: Tensor,
        convolution: Convolution,
        history: StatePieces,
        *,
        gated: bool = False,
        units: tuple[int, int] = (_STRIP, 0),
    ) -> Tensor:
        """`units` is the size and the number of the leading vectors that get a length of 1."""
        (channels, _, taps), strip = convolution.weight.shape, units[0]
        assert taps - 1 <= self._sizes.tile, "a tile's history must lie within its chunk"
        out, shape = inputs.new_empty(len(inputs), channels), shapes.strip_shape(strip)
        self._launch(
            convolution_kernel,
            (self._num_runs[runs.TILES] * cdiv(channels, shape.block_strips * strip),),
            *(self._layout, self._starts, inputs, *convolution, out, *_pool_arguments(history)),
            *(inputs.stride(0), channels, taps, gated, *units),
            *(shape.block_strips, shape.block_strip, shape.num_stages),
            num_warps=shape.num_warps,
        )
        return out

    def _apply(
        self,
        mixed: Tensor,
        steering: tuple[Any, ...],
        z: Tensor,
        norm: Norm | None,
        state: LayerState,
        sizes: _RuleSizes,
    ) -> Tensor:
        """The rule and its gated norm. `steering` is the kernels' arguments for the gates."""
        out = mixed.new_empty(len(mixed), sizes.num_heads * sizes.value_size)
        assert state.matrices is not None and state.terms is not None
        pools = *_pool_arguments(state.matrices), *_pool_arguments(state.terms)
        held = *pools, self._starts, *sizes, shapes.block_key(sizes.key_size)
        if self._num_runs[runs.LONG_CHUNKS]:
            # These must outlive the launch of the other scan, which does not wait for their reader.
            mixing = self._mix(mixed, steering, sizes)
            shape = shapes.block_scan_shape(
                self._launch.card, sizes.key_size, sizes.value_size, mixed.itemsize
            )
            arguments = mixed, *mixing, out, *held, self._sizes.block
            self._scan(block_scan_kernel, runs.LONG_CHUNKS, shape, sizes, *arguments)
        if self._num_runs[runs.SHORT_CHUNKS]:
            shape = shapes.token_scan_shape(sizes.key_size, sizes.value_size, mixed.itemsize)
            tensors = mixed, *steering, out
            self._scan(token_scan_kernel, runs.SHORT_CHUNKS, shape, sizes, *tensors, *held)
        self._norm(out, z, norm, sizes)
        return out

    def _mix(
        self, mixed: Tensor, steering: tuple[Any, ...], sizes: _RuleSizes
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each block's decays, reads and writes."""
        decays = mixed.new_empty(len(mixed), sizes.num_heads, 2, dtype=torch.float32)
        reads = mixed.new_empty(len(mixed), sizes.num_heads, self._sizes.block)
        writes = torch.empty_like(reads)
        shape = shapes.mixing_shape(sizes.num_heads // sizes.num_key_heads, sizes.is_delta)
        self._launch(
            delta_mixing_kernel if sizes.is_delta else ssd_mixing_kernel,
            (self._num_runs[runs.BLOCKS] * sizes.num_heads // shape.block_heads,),
            *(self._layout, mixed, *steering, decays, reads, writes, *sizes),
            *(shapes.block_key(sizes.key_size), self._sizes.block, shape.block_heads),
            num_warps=shape.num_warps,
            num_stages=1,
            maxnreg=shape.max_registers,
        )
        return decays, reads, writes

    def _scan(
        self, kernel: Any, chunks: int, shape: shapes.ScanShape, sizes: _RuleSizes, *arguments: Any
    ) -> None:
        num_slices = sizes.num_heads * cdiv(sizes.value_size, shape.block_value)
        num_programs = self._num_runs[chunks] * num_slices
        if self._replayed:  # when most may find nothing to do
            num_wanted = shape.programs_per_processor * self._launch.card.num_processors
            num_programs = min(num_programs, num_wanted)
        self._launch(
            kernel,
            (num_programs,),
            *(self._layout, *arguments, shape.block_value, shape.num_stages),
            num_warps=shape.num_warps,
            maxnreg=shape.max_registers,
        )

    def _norm(self, out: Tensor, z: Tensor, norm: Norm | None, sizes: _RuleSizes) -> None:
        width, num_strips = out.shape[1], sizes.num_heads if sizes.is_delta else sizes.num_key_heads
        strip = width // num_strips if norm else _STRIP
        shape = shapes.strip_shape(strip)
        weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        self._launch(
            gated_norm_kernel,
            (self._num_runs[runs.TILES] * cdiv(width, shape.block_strips * strip),),
            *(self._layout, out, z, weight, eps, z.stride(0), sizes.is_delta),
            *(width, strip, shape.block_strips, shape.block_strip, shape.num_stages),
            num_warps=shape.num_warps,
        )


def _pool_arguments(pieces: StatePieces) -> tuple[Tensor, int, int, int]:
    return pieces.pool, pieces.first, pieces.pool.stride(0), pieces.pool.shape[1]
