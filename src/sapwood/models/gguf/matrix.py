"""A file's matrices, unread, and what a backend gets for those that are fused into one."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.kernels.blocks import BlockRows, Blocks
from sapwood.kernels.interface import Quantized
from sapwood.models.linear import Linear, Part
from sapwood.protocol.blocks import KEPT_TYPES, Q8_0, BlockType
from sapwood.protocol.errors import StartupError

_ANONYMOUS = mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)  # which only Linux has


@dataclass(frozen=True)
class FileMatrix:
    """It has the rows and columns of the original checkpoint, wherever the converter put them."""

    stored: BlockRows
    rows: Tensor | None = None  # which of the stored rows each is
    order: Tensor | None = None  # as `Quantized.order`
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.stored.width

    @property
    def T(self) -> "FileMatrix":
        """The converter has transposed GPT-2's already."""
        return self

    def __len__(self) -> int:
        return len(self.stored.data if self.rows is None else self.rows)

    def __getitem__(self, rows: slice | Tensor) -> "FileMatrix":
        if self.rows is not None:
            return replace(self, rows=self.rows[rows])
        if isinstance(rows, Tensor):
            return replace(self, rows=torch.arange(len(self))[rows])
        return replace(self, stored=self.stored._replace(data=self.stored.data[rows]))

    def tensors(self) -> list[Tensor]:
        return [self.stored.data]

    def decode(self, part: Part | None = None) -> Tensor:
        """`part.take` of the plain matrix, by default all of it."""
        part = part or Part.whole("", *self.shape)
        plain = self._take_rows(part).decode()
        return part.take_columns(plain if self.order is None else plain[:, self.order.argsort()])

    def take(self, part: Part, columns: range | Tensor) -> BlockRows:
        """The part's rows, in those of the stored columns, which are whole blocks."""
        type, data = self._take_rows(part)
        if isinstance(columns, range):
            return BlockRows(
                type, data[:, type.bytes_of(columns.start) : type.bytes_of(columns.stop)]
            )
        blocks = columns[:: type.num_weights] // type.num_weights
        return BlockRows(type, data.unflatten(1, (-1, type.num_bytes))[:, blocks].flatten(1))

    def _take_rows(self, part: Part) -> BlockRows:
        type, data = self.stored
        own = part.take_rows(data) if self.rows is None else data[part.take_rows(self.rows)]
        return BlockRows(type, own)


class Fusion(NamedTuple):
    """How a fused matrix is held in blocks. Planning it reads no weight."""

    types: list[BlockType]  # of each part
    columns: range | Tensor  # the stored ones that are held
    order: Tensor | None  # as `Blocks.order`


def plan_fusion(linear: Linear, sources: Sequence[object], device: torch.device) -> Fusion | None:
    """None if it has to be plain."""
    matrices = [each for each in sources if isinstance(each, FileMatrix)]
    types, count = [each.stored.type for each in matrices], linear.num_stacked
    if len(matrices) < len(linear.parts) or any(each.is_plain for each in types):
        return None
    unit = max(each.num_weights for each in types)
    columns, order = _whole_blocks(matrices[0], linear.parts[0].columns, unit)
    if device.type != "cpu":  # a stack's matrices are all alike
        is_mixed = bool(count and types != types[: len(types) // count] * count)
    elif len(columns) > linear.parts[0].held_shape[1]:
        return None
    else:  # and gates share panels with what they gate
        is_mixed = len(set(types)) > 1 and bool(linear.gated or count)
    kept = [x if x.name in KEPT_TYPES and not is_mixed else Q8_0 for x in types]
    return Fusion(kept, columns, order)


def _whole_blocks(
    matrix: FileMatrix, own: range | None, unit: int
) -> tuple[range | Tensor, Tensor | None]:
    """The stored columns of each block that has any of a rank's `own`, and their order."""
    width, order = matrix.stored.width, matrix.order
    if own is None or len(own) == width:
        return range(width), order
    if order is None and not own.start % unit and not own.stop % unit:
        return own, None
    inputs = (torch.arange(width) if order is None else order) - own.start
    is_own = (inputs >= 0) & (inputs < len(own))
    (columns,) = is_own.view(-1, unit).any(1).repeat_interleave(unit).nonzero().T
    return columns, inputs.where(is_own, len(own))[columns]


def fuse_blocks(
    linear: Linear,
    sources: Sequence[object],
    fusion: Fusion,
    device: torch.device,
    dtype: torch.dtype,
) -> Blocks:
    pieces = []
    for part, source, type in zip(linear.parts, sources, fusion.types, strict=True):
        assert isinstance(source, FileMatrix)
        own = source.take(part, fusion.columns)
        pieces.append(own if own.type == type else own.widened())
    sections = tuple(
        BlockRows(type, _joined([each.data for each in same], device))
        for type, same in groupby(pieces, lambda each: each.type)
    )
    if not all(each.is_finite() for each in sections):
        raise StartupError(
            f"the GGUF file is damaged in or beside {linear.parts[0].name}, where a block's scale "
            "is no number: download it again"
        )
    rows, width = sum(len(each.data) for each in sections), linear.parts[0].held_shape[1]
    shape = (count, rows // count, width) if (count := linear.num_stacked) else (rows, width)
    return Blocks(sections, shape, dtype, None if fusion.order is None else fusion.order.to(device))


def as_4_bit_floats(weight: Blocks) -> Quantized | None:
    """A stack in MXFP4, as a checkpoint gives it, for which a card has faster kernels."""
    (type, data), *others = weight.sections
    if others or type.name != "MXFP4" or len(weight.shape) < 3 or weight.order is not None:
        return None
    blocks = data.view(*weight.shape[:2], -1, type.num_bytes)
    values = torch.cat([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], -1).flatten(2)
    scales = (blocks[..., 0].short() << 7).view(torch.bfloat16)
    ones = scales.new_ones(*weight.shape[:2], 1, dtype=torch.float32)
    return Quantized(values, scales, weight.dtype, type.num_weights, row_scales=ones)


def _joined(pieces: list[Tensor], device: torch.device) -> Tensor:
    if len(pieces) == 1:
        return pieces[0].to(device)
    sizes, row_bytes = [len(each) for each in pieces], pieces[0].shape[1]
    if device.type == "cpu":  # freed on the heap, among a layer's norms, it would stay resident
        memory = mmap.mmap(-1, sum(sizes) * row_bytes, flags=_ANONYMOUS)
        out = torch.frombuffer(memory, dtype=torch.uint8).view(-1, row_bytes)
    else:
        out = torch.empty(sum(sizes), row_bytes, dtype=torch.uint8, device=device)
    for own, piece in zip(out.split(sizes), pieces, strict=True):
        own.copy_(piece)
    return out
