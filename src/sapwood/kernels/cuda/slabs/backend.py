"""Lays out a program's shared memory and registers, and launches it."""

import functools
import math

import torch
from torch import Tensor
from triton import cdiv
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sapwood.kernels.cuda.launch import Launcher
from sapwood.kernels.cuda.operands import Ending
from sapwood.kernels.cuda.shapes.slabs import SlabShape
from sapwood.kernels.cuda.slabs.geometry import (
    BARRIER_BYTES,
    BLOCK,
    ROW_BYTES,
    STRIP,
    SlabRing,
    SlabTiling,
)
from sapwood.kernels.cuda.slabs.kernel import LOADER_REGISTERS, slab_product_kernel

_ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float8_e4m3fn: "e4m3"}
_SWIZZLED = {rank: gl.NVMMASharedLayout(ROW_BYTES.value, 16, rank=rank) for rank in (2, 5)}
_WEIGHT_DEPTH = 2  # blocks to a stage, and a multiple of the inputs'
_MAX_STAGES = 24
# Some is left, as some registers are, for a norm to wait beside it.
_ROOM_BYTES = 220 * 1024


def multiply_slabs(
    launch: Launcher,
    x: Tensor,
    weight: Tensor,
    ending: Ending,
    shape: SlabShape,
    scales: tuple[Tensor, ...] = (),
) -> Tensor:
    """Operands in fp8 come with the `scales` of both, and are copied as pairs of bytes."""
    dtype = x.dtype
    if scales:
        x, weight = x.view(torch.float16), weight.view(torch.float16)
    (num_rows, in_width), out = x.shape, ending.result(x, len(x), len(weight))
    halves, num_splits = 1 + ending.gated, shape.num_splits
    neighbours = math.gcd(shape.block_out // (4 * halves * num_splits), out.shape[1], 8)
    num_row_blocks = cdiv(num_rows, shape.block_rows)
    tiling, registers = _tiling(shape, dtype, halves, ending.activation, neighbours, num_row_blocks)
    num_tiles = num_row_blocks * cdiv(len(weight), shape.block_out)
    num_blocks = cdiv(in_width, num_splits * _WEIGHT_DEPTH * BLOCK.value) * _WEIGHT_DEPTH
    num_turns = 1 if num_splits == 2 else cdiv(num_tiles, launch.card.num_processors)
    # The matrix units deal outputs out in pairs. Shuffled so, a thread's pairs are neighbours.
    pair = min(2, neighbours)
    shuffled = weight.view(halves, -1, neighbours // pair, pair, in_width).transpose(1, 2)
    weight_box = [halves, neighbours // pair, tiling.weight_box // neighbours, pair, BLOCK.value]
    launch.in_clusters(
        slab_product_kernel,
        cdiv(num_tiles, num_turns * num_row_blocks) * num_row_blocks,
        num_splits,
        TensorDescriptor.from_tensor(x, [tiling.input_box, BLOCK.value], _SWIZZLED[2]),
        TensorDescriptor.from_tensor(shuffled, weight_box, _SWIZZLED[5]),
        scales,
        *(ending.bias, ending.residual, out, *out.shape, num_tiles, num_blocks, tiling),
        num_warps=tiling.num_warps,
        maxnreg=registers,
    )
    return out


@functools.cache
def _tiling(
    shape: SlabShape,
    dtype: torch.dtype,
    halves: int,
    activation: str | None,
    neighbours: int,
    num_row_blocks: int,
) -> tuple[SlabTiling, int]:
    """With the registers that each thread starts with. The weights get what inputs leave."""
    inputs = SlabRing(
        BARRIER_BYTES.value, 16, shape.block_rows, shape.input_depth, shape.input_stages
    )
    stage_bytes = _WEIGHT_DEPTH * shape.block_out * ROW_BYTES.value
    num_stages = min(_MAX_STAGES, (_ROOM_BYTES - inputs.end) // stage_bytes)
    assert num_stages >= 2, "a stage is released only once the next is in use"
    barriers = inputs.barriers + 16 * inputs.num_stages
    weights = SlabRing(inputs.end, barriers, shape.block_out, _WEIGHT_DEPTH, num_stages)
    num_groups = 2 if shape.block_rows == 256 else cdiv(shape.block_rows, STRIP.value)
    num_sums = cdiv(shape.block_rows, STRIP.value * num_groups) * shape.block_out // 2
    # Warps come in powers of two. Those that only load, or do nothing, can give up registers.
    num_warps, registers, raised = (8, 128, 0) if num_groups == 1 else (16, 96, 0)
    if num_groups > 1 and 2 * num_sums > registers:
        raised = (4 * registers - (4 - num_groups) * LOADER_REGISTERS.value) // num_groups // 8 * 8
    tiling = SlabTiling(
        *(inputs, weights, _ELEMENTS[dtype], halves, activation, neighbours, num_row_blocks),
        *(shape.num_splits, num_groups, num_warps, raised),
    )
    return tiling, registers
