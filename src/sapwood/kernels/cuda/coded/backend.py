"""Launches the product of a row or two with GGUF's blocks."""

from torch import Tensor
from triton import cdiv

from sapwood.kernels.cuda.coded.packing import PackedBlocks
from sapwood.kernels.cuda.coded.tiling import STRIP, VectorTiling
from sapwood.kernels.cuda.coded.vector import coded_vector_kernel
from sapwood.kernels.cuda.launch import Launcher
from sapwood.kernels.cuda.operands import Ending
from sapwood.kernels.cuda.shapes.coded import MAX_REGISTERS, coded_shape, share_strips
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
    halves, sections = 1 + ending.gated, tuple(each.layout for each in weight.sections)
    out = ending.result(x, len(x if chosen is None else chosen), weight.shape[-2])
    # A second row has programs of its own, beside those that fetch the same weights.
    num_matrices = 1 if chosen is None else len(chosen)
    shape = coded_shape(launch.card, x.shape[1], weight.storage.nbytes, num_matrices, ending.gated)
    strips = [cdiv(each.num_rows, halves * STRIP.value) for each in sections]
    programs, num_turns = share_strips(strips, halves, shape.num_programs)
    tiling = VectorTiling(sections, halves, ending.activation, *shape[:2], programs, num_turns)
    launch(
        coded_vector_kernel,
        (len(out), sum(programs)),
        *(x, tuple(each.planes for each in weight.sections), ending.bias, norm and norm.weight),
        *(ending.residual, chosen, out, norm.eps if norm else 0.0, len(out) // len(x), tiling),
        num_warps=shape.num_warps,
        maxnreg=MAX_REGISTERS,
    )
    return out
