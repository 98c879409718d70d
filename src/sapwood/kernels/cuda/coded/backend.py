"""Launches the product of a row or two with GGUF's blocks."""

import math
from dataclasses import replace

from torch import Tensor
from triton import cdiv

from sapwood.kernels.cuda.coded.packing import ROW_MULTIPLE, PackedBlocks
from sapwood.kernels.cuda.coded.tiling import MAX_STEPS, VectorTiling
from sapwood.kernels.cuda.coded.vector import coded_vector_kernel
from sapwood.kernels.cuda.launch import Launcher
from sapwood.kernels.cuda.operands import Ending
from sapwood.kernels.cuda.shapes.coded import coded_shape
from sapwood.kernels.interface import Norm


def multiply_vector(
    launch: Launcher,
    x: Tensor,
    weight: PackedBlocks,
    norm: Norm | None,
    ending: Ending,
    chosen: Tensor | None,
) -> Tensor:
    """With `chosen`, a row for each pair. `x` then has one for each pair too, or for each token."""
    num_weight_rows, in_width, halves = weight.shape[-2], x.shape[1], 1 + ending.gated
    out = ending.result(x, len(x if chosen is None else chosen), num_weight_rows)
    shape = coded_shape(launch.card, len(out) * num_weight_rows * in_width, in_width)
    # No run may straddle the halves.
    run_rows = math.gcd(ROW_MULTIPLE, out.shape[1]) if ending.gated else ROW_MULTIPLE
    sections = tuple(each.layout for each in weight.sections)
    tiling = VectorTiling(
        sections, halves, ending.activation, run_rows, shape.num_warps, shape.room_bytes
    )
    while tiling.run_rows > 1 and 2 * max(map(tiling.stage_bytes, sections)) > shape.room_bytes:
        tiling = replace(tiling, run_rows=tiling.run_rows // 2)
    num_programs = shape.programs_per_processor * launch.card.num_processors
    num_turns = cdiv(len(out) * tiling.num_programs, num_programs)
    tiling = replace(tiling, num_turns=min(num_turns, MAX_STEPS // halves))
    launch(
        coded_vector_kernel,
        (len(out), tiling.num_programs),
        *(x, tuple(each.planes for each in weight.sections), ending.bias, norm and norm.weight),
        *(ending.residual, chosen, out, norm.eps if norm else 0.0, len(out) // len(x), tiling),
        num_warps=shape.num_warps,
    )
    return out
