"""Launches the kernels of planar matrices. Several *sections*, by rows, may make up one."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from sapwood.kernels.cuda.launch import Card, Launcher
from sapwood.kernels.cuda.operands import Ending, Lists
from sapwood.kernels.cuda.planar.matrix import BLOCK, PlanarMatrix
from sapwood.kernels.cuda.planar.product import planar_product_kernel
from sapwood.kernels.cuda.planar.widening import widen_rows_kernel
from sapwood.kernels.cuda.shapes.quantized import Fp4Shape

_WIDENED_ROWS = 32  # to a program


def by_section(
    sections: Sequence[PlanarMatrix], ending: Ending, out: Tensor
) -> Iterator[tuple[PlanarMatrix, Ending, Tensor]]:
    """Each with its own columns of the rest. Only a single one may be gated."""
    first = 0
    for section in sections:
        own = slice(first, first := first + section.num_rows)
        bias, residual = (x if x is None else x[..., own] for x in (ending.bias, ending.residual))
        yield section, ending._replace(bias=bias, residual=residual), out[:, own]


def multiply(
    launch: Launcher,
    x: Tensor,
    matrix: PlanarMatrix,
    ending: Ending,
    out: Tensor,
    shape: Fp4Shape,
    lists: Lists | None,
    invariant: bool,
) -> None:
    """`out` has the rows of each split in turn."""
    num_rows = len(out) // shape.num_splits
    num_experts, room = lists.pairs.shape if lists else (0, num_rows)
    block_rows, bias = shape.block_rows, ending.bias
    num_row_blocks = lists.max_blocks(block_rows) if lists else cdiv(num_rows, block_rows)
    num_stages = min(shape.num_stages, _most_stages(launch.card, matrix, shape, x.itemsize))
    launch(
        planar_product_kernel,
        (num_row_blocks * cdiv(matrix.num_rows, shape.block_out), shape.num_splits),
        *(x, matrix.planes, matrix.factors, bias, ending.residual, *(lists or (None, None))[:2]),
        *(out, room, matrix.widen, matrix.layout, out.stride(0)),
        *(0 if bias is None else bias.stride(0), num_experts, next_power_of_2(num_experts)),
        *(num_rows // len(x), ending.gated, ending.activation),
        *(shape.num_splits, shape.block_rows, shape.block_out),
        *(shape.num_warps, num_stages, shape.prefetch, shape.halves),
        num_warps=shape.num_warps,
        enable_fp_fusion=not invariant,
    )


def _most_stages(card: Card, matrix: PlanarMatrix, shape: Fp4Shape, item_bytes: int) -> int:
    """That fit shared memory. Only on sm_90 do widened weights never pass through it."""
    row_bytes = 4 * sum(each.shape[-1] for each in matrix.planes)
    stage_bytes = shape.block_rows * BLOCK * item_bytes + shape.block_out * row_bytes
    widened_bytes = 0 if card.capability == 90 else shape.block_out * BLOCK * item_bytes
    # Older matrix units read registers, which then hold one of the stages.
    return (card.shared_bytes - widened_bytes) // stage_bytes + (not card.is_hopper_class)


def widen_rows(
    launch: Launcher, sections: Sequence[PlanarMatrix], row_ids: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """All of them, or those chosen of a single section."""
    sizes = [each.num_rows for each in sections] if row_ids is None else [len(row_ids)]
    out = sections[0].planes[0].new_empty(sum(sizes), sections[0].in_width, dtype=dtype)
    for matrix, own in zip(sections, out.split(sizes), strict=True):
        launch(
            widen_rows_kernel,
            (cdiv(len(own), _WIDENED_ROWS) * matrix.num_blocks,),
            *(matrix.planes, matrix.factors, row_ids, own, len(own)),
            *(matrix.widen, matrix.layout, _WIDENED_ROWS),
        )
    return out
