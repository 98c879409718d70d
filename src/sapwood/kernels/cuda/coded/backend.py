"""Launches the product of a row or two with GGUF's blocks."""

import math
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor
from triton import cdiv

from sapwood.kernels.cuda.coded.packing import ROW_MULTIPLE, PackedBlocks
from sapwood.kernels.cuda.coded.tiling import MAX_STEPS, VectorTiling
from sapwood.kernels.cuda.coded.vector import coded_vector_kernel
from sapwood.kernels.cuda.launch import Card, Launcher
from sapwood.kernels.cuda.operands import Ending
from sapwood.kernels.interface import Norm


class CodedShape(NamedTuple):
    num_warps: int
    run_rows: int
    per_processor: float  # programs; without a ring, a program's rows
    room_kib: int
    max_registers: int | None


def coded_shape(card: Card, num_weight_rows: int, in_width: int) -> CodedShape:
    if in_width > 8192:
        return CodedShape(16, 2, 32, 0, None)
    return CodedShape(4, 4, 32 if num_weight_rows > 8192 else 8, 0, None)


def multiply_vector(
    launch: Launcher,
    x: Tensor,
    weight: PackedBlocks,
    norm: Norm | None,
    ending: Ending,
    chosen: Tensor | None,
) -> Tensor:
    """With `chosen`, a row for each pair. `x` then has one for each pair too, or for each token."""
    card, num_weight_rows, halves = launch.card, weight.shape[-2], 1 + ending.gated
    out = ending.result(x, len(x if chosen is None else chosen), num_weight_rows)
    shape = coded_shape(card, num_weight_rows, x.shape[1])
    # No run may straddle the halves.
    run_rows = math.gcd(shape.run_rows, out.shape[1] if ending.gated else ROW_MULTIPLE)
    sections = tuple(each.layout for each in weight.sections)
    tiling = VectorTiling(sections, halves, ending.activation, run_rows, shape.num_warps)
    if shape.room_kib:
        turns = cdiv(len(out) * tiling.num_programs, int(shape.per_processor * card.num_processors))
    else:
        turns = cdiv(shape.per_processor, halves * tiling.step_rows)
    tiling = replace(
        tiling, num_turns=min(turns, MAX_STEPS // halves), room_bytes=shape.room_kib << 10
    )
    launch(
        coded_vector_kernel,
        (len(out), tiling.num_programs),
        *(x, tuple(each.planes for each in weight.sections), ending.bias, norm and norm.weight),
        *(ending.residual, chosen, out, norm.eps if norm else 0.0, len(out) // len(x), tiling),
        num_warps=shape.num_warps,
        maxnreg=shape.max_registers,
    )
    return out
