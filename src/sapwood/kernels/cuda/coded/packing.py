"""Moves a file's blocks into planes and back, on the card."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from sapwood.kernels.blocks import BlockRows, Blocks
from sapwood.kernels.cuda.coded.codings import CODINGS, plane_bits
from sapwood.kernels.cuda.coded.decoding import widen
from sapwood.kernels.cuda.launch import Launcher
from sapwood.kernels.cuda.planar.matrix import BLOCK, PlanarMatrix
from sapwood.protocol.blocks import BlockType

ROW_MULTIPLE = 4  # so that one load takes a scale of each of as many rows
_MOVED_AT_ONCE = 1 << 26  # bytes, which bounds the temporaries
_BLOCK_BYTES = 1024


class PackedBlocks(NamedTuple):
    storage: Tensor  # int32, of which every plane is a view
    order: Tensor | None  # int64
    sections: tuple[PlanarMatrix, ...]  # of a member's rows
    types: tuple[tuple[BlockType, int], ...]  # `Blocks.types`
    shape: tuple[int, ...]
    dtype: torch.dtype

    def in_order(self, x: Tensor) -> Tensor:
        """The input of each of its columns."""
        if self.order is None:
            return x
        return (x if len(self.order) == x.shape[1] else F.pad(x, (0, 1))).index_select(
            1, self.order
        )


def pack(launch: Launcher, weight: Blocks) -> PackedBlocks:
    (*members, num_rows, _), in_width = weight.shape, weight.sections[0].width
    runs = weight.types[: len(weight.types) // math.prod(members)]
    runs = runs or ((weight.types[0][0], num_rows),)
    shapes = [_plane_shapes(type, members, rows, in_width) for type, rows in runs]
    sizes = [math.prod(shape) for own in shapes for shape in own]
    storage = weight.sections[0].data.new_zeros(sum(sizes), dtype=torch.int32)
    pieces, sections = iter(storage.split(sizes)), []
    for (type, rows), own in zip(runs, shapes, strict=True):
        planes = tuple(next(pieces).view(shape) for shape in own)
        sections.append(PlanarMatrix(widen, CODINGS[type.name], planes, None, rows, in_width))
    order = None if weight.order is None else storage.new_empty(in_width, dtype=torch.int64)
    matrix = PackedBlocks(storage, order, tuple(sections), weight.types, weight.shape, weight.dtype)
    overwrite(launch, matrix, weight)
    return matrix


def overwrite(launch: Launcher, matrix: PackedBlocks, weight: Blocks) -> None:
    old, new = ((x.types, x.shape, x.order is None) for x in (matrix, weight))
    if old != new:
        raise ValueError(f"a matrix of {old} cannot be overwritten with one of {new}")
    if matrix.order is not None and weight.order is not None:
        matrix.order.copy_(weight.order)
    for (type, data), planes in _pieces(matrix, weight):
        unit_bytes = type.bytes_of(max(BLOCK, type.num_weights))
        units = F.pad(data, (0, -data.shape[2] % unit_bytes)).unflatten(2, (-1, unit_bytes))
        words = _move(launch, units, _sources(type, data.device)[0]).view(torch.int32)
        sizes = [each.size // 32 for each in plane_bits(type)]
        for plane, own in zip(planes, words.split(sizes, 3), strict=True):
            plane.copy_(own.view(plane.shape))


def unpack(launch: Launcher, matrix: PackedBlocks) -> Blocks:
    sections = tuple(
        BlockRows(
            type,
            matrix.storage.new_empty(
                rows, type.bytes_of(matrix.sections[0].in_width), dtype=torch.uint8
            ),
        )
        for type, rows in matrix.types
    )
    weight = Blocks(sections, matrix.shape, matrix.dtype, matrix.order)
    for (type, data), planes in _pieces(matrix, weight):
        units = torch.cat([each.flatten(3) for each in planes], 3).view(torch.uint8)
        moved = _move(launch, units, _sources(type, data.device)[1])
        data.copy_(moved.flatten(2)[..., : data.shape[2]])
    return weight


def _plane_shapes(
    type: BlockType, members: list[int], num_rows: int, in_width: int
) -> list[tuple[int, ...]]:
    num_units = cdiv(in_width, max(BLOCK, type.num_weights))
    rows = cdiv(num_rows, ROW_MULTIPLE) * ROW_MULTIPLE
    return [(*members, num_units * len(x), rows, x.shape[1]) for x in plane_bits(type)]


def _pieces(matrix: PackedBlocks, weight: Blocks) -> Iterator[tuple[BlockRows, list[Tensor]]]:
    """Some [members, rows, bytes], with their planes as [members, rows, units, entries, words]."""
    first = 0
    for index, (type, data) in enumerate(weight.sections):
        section = matrix.sections[index % len(matrix.sections)]
        data, planes = data.unflatten(0, (-1, section.num_rows)), []
        for plane, bits in zip(section.planes, plane_bits(type), strict=True):
            own = plane.view(-1, *plane.shape[-3:])[
                first : first + len(data), :, : section.num_rows
            ]
            planes.append(own.transpose(1, 2).unflatten(2, (-1, len(bits))))
        first += section is matrix.sections[-1]
        axis = 0 if len(data) > 1 else 1
        step = max(1, _MOVED_AT_ONCE * data.shape[axis] // data.numel())
        for rows, *own_planes in zip(*(x.split(step, axis) for x in (data, *planes)), strict=True):
            yield BlockRows(type, rows), own_planes


@cache
def _sources(type: BlockType, device: torch.device) -> tuple[Tensor, Tensor]:
    """[8, bytes]: which of a unit's bits in a file each one on a card is, and the reverse."""
    forwards = np.concatenate([each.ravel() for each in plane_bits(type)])
    backwards = forwards.argsort()[np.count_nonzero(forwards < 0) :]
    there, back = (
        torch.tensor(each.reshape(-1, 8).T.copy(), dtype=torch.int32, device=device)
        for each in (forwards, backwards)
    )
    return there, back


def _move(launch: Launcher, units: Tensor, sources: Tensor) -> Tensor:
    out = units.new_empty(*units.shape[:-1], sources.shape[1])
    launch.alone(
        move_bits_kernel,
        (cdiv(out.numel(), _BLOCK_BYTES),),
        *(units.contiguous(), sources, out, out.numel(), units.shape[-1], out.shape[-1]),
        _BLOCK_BYTES,
    )
    return out


@triton.jit(do_not_specialize=["num_bytes", "in_size", "out_size"])
def move_bits_kernel(
    in_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_bytes: tl.tensor,
    in_size: tl.tensor,
    out_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Each `in_size` bytes become `out_size`. One variant serves every type, in both directions."""
    places = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), num_bytes - 1)
    unit_ptrs, moved = in_ptr + places // out_size * in_size, tl.zeros((BLOCK,), tl.int32)
    for bit in tl.static_range(8):
        sources = tl.load(sources_ptr + bit * out_size + places % out_size)
        own = tl.load(unit_ptrs + (sources >> 3), sources >= 0, 0).to(tl.int32)
        moved |= (own >> (sources & 7) & 1) << bit
    tl.store(out_ptr + places, moved.to(tl.uint8))
