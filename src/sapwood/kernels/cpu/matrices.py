"""Moves matrices into the layout that the level's products read, and back out of it."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.kernels.blocks import BlockRows, Blocks
from sapwood.kernels.cpu._native import Format, Kernels, Matrix
from sapwood.kernels.cpu.arena import Arena
from sapwood.kernels.fp4 import pack_scales, unpack_scales
from sapwood.kernels.interface import Quantized
from sapwood.protocol.blocks import BlockType

_FLOAT_FORMATS = {
    torch.float32: Format.float32,
    torch.float16: Format.float16,
    torch.bfloat16: Format.bfloat16,
}
_GROUPED_FORMATS = {
    torch.int8: Format.int8_groups,
    torch.uint8: Format.int4_groups,
    torch.float8_e4m3fn: Format.fp8_groups,
}
_WITH_ZEROS = Format.int8_groups, Format.int4_groups  # in the low byte of each scale
_NIBBLES = Format.int4_groups, Format.fp4_groups
_GROUP_MULTIPLE = 32
# `WordDot` of csrc/dots.h: its groups, and the length that leaves their sums within 31 bits.
_WORD_GROUP, _WORD_LENGTH = 512, 65500
_ROUNDED_AT_ONCE = 1 << 17  # numbers, so that they stay in cache


class Kind(NamedTuple):
    """All that describes a weight but its numbers."""

    format: Format
    shape: tuple[int, ...]
    values_dtype: torch.dtype
    dtype: torch.dtype  # the model's
    group_size: int = 0
    has_zeros: bool = False
    rounds_inputs: bool = False
    is_ordered: bool = False
    block_types: tuple[tuple[BlockType, int], ...] = ()  # `Blocks.types`

    @property
    def is_quantized(self) -> bool:
        return self.values_dtype.itemsize == 1

    @property
    def group_width(self) -> int:
        return min(self.group_size or self.shape[-1], self.shape[-1])

    @property
    def num_groups(self) -> int:
        return -(-self.shape[-1] // self.group_width)

    @property
    def num_scale_words(self) -> int:
        """Of a row."""
        return 1 + -(-self.num_groups // 4) if self.format is Format.fp4_groups else self.num_groups


class PackedMatrix(NamedTuple):
    matrix: Matrix  # of the first section, which leads to any others
    storage: Tensor  # which `matrix` points into
    outputs: int  # after gating
    inputs: int
    gated: bool
    num_stacked: int
    order: Tensor | None  # as `Quantized.order`
    kind: Kind


class Matrices:
    def __init__(self, kernels: Kernels, *, int16: bool = False) -> None:
        """With `int16`, plain matrices and their inputs are rounded to 16-bit integers."""
        self._kernels = kernels
        self._int16 = int16
        self._arena = Arena()
        self._last_packed: Matrix | None = None

    def pack(
        self, weight: Tensor | Quantized | Blocks, *, gated: bool = False, exact: bool = False
    ) -> PackedMatrix:
        kind = _kind_of(weight, exact, self._int16)
        count, rows, inputs = (1, *kind.shape)[-3:]
        outputs = rows // 2 if gated else rows
        sections = _sections(kind, gated)
        storage = self._arena.take(sum(map(self._kernels.stack_bytes, sections)))
        self._place(sections, storage, self._last_packed)
        matrix, self._last_packed = sections[0], sections[-1]
        order = torch.empty(inputs, dtype=torch.int64) if kind.is_ordered else None
        packed = PackedMatrix(matrix, storage, outputs, inputs, gated, count, order, kind)
        self.overwrite(packed, weight)
        return packed

    def overwrite(self, matrix: PackedMatrix, weight: Tensor | Quantized | Blocks) -> None:
        kind = matrix.kind
        if (new := _kind_of(weight, kind.format is Format.float32, self._int16)) != kind:
            raise ValueError(f"a matrix of {kind} cannot be overwritten with one of {new}")
        if isinstance(weight, Blocks):
            if matrix.order is not None and weight.order is not None:
                matrix.order.copy_(weight.order)
            self._transfer(self._kernels.pack, matrix, weight)
            return
        if isinstance(weight, Tensor) and kind.format is Format.int16:
            values, scales = _round_to_words(weight)
        elif isinstance(weight, Tensor):
            values, scales = weight.to(kind.values_dtype), None
        else:
            values, scales = weight.values, _scale_words(weight, kind)
            if kind.format in _NIBBLES:
                values = _two_to_a_byte(values)
            if matrix.order is not None and weight.order is not None:
                matrix.order.copy_(weight.order)
        values = values.contiguous()
        for member in _members(matrix, values, scales):
            self._kernels.pack(matrix.matrix, *member)

    def unpack(self, matrix: PackedMatrix) -> Tensor | Quantized | Blocks:
        kind, inputs = matrix.kind, matrix.inputs
        if kind.block_types:
            sections = (
                BlockRows(type, torch.zeros(rows, type.bytes_of(inputs), dtype=torch.uint8))
                for type, rows in kind.block_types
            )
            blocks = Blocks(tuple(sections), kind.shape, kind.dtype, matrix.order)
            self._transfer(self._kernels.unpack, matrix, blocks)
            return blocks
        has_nibbles, rows = kind.format in _NIBBLES, kind.shape[:-1]
        values = torch.empty(
            *rows, (inputs + 1) // 2 if has_nibbles else inputs, dtype=kind.values_dtype
        )
        words = torch.empty(*rows, kind.num_scale_words, dtype=torch.int32)
        for member in _members(matrix, values, words):
            self._kernels.unpack(matrix.matrix, *member)
        if kind.format is Format.int16:
            return (values * words.view(torch.float32)).to(kind.dtype)
        if not kind.is_quantized:
            return values.to(kind.dtype)
        if has_nibbles:
            values = torch.stack([values & 15, values >> 4], dim=-1).flatten(-2)[..., :inputs]
        if kind.format is Format.fp4_groups:
            scales = unpack_scales(words[..., 1:], kind.num_groups)
            factors = words[..., :1].view(torch.float32)
            return Quantized(values, scales, kind.dtype, kind.group_size, row_scales=factors)
        zeros = words.to(torch.int8) if kind.has_zeros else None
        scales = (words & ~0xFF if kind.format in _WITH_ZEROS else words).view(torch.float32)
        return Quantized(
            values, scales, kind.dtype, kind.group_size, zeros, kind.rounds_inputs, matrix.order
        )

    def _place(self, sections: list[Matrix], storage: Tensor, previous: Matrix | None) -> None:
        address = storage.data_ptr()
        for section in sections:
            self._kernels.place(section, address, previous)
            address, previous = address + self._kernels.stack_bytes(section), section

    def _transfer(self, move: Callable[..., None], matrix: PackedMatrix, blocks: Blocks) -> None:
        sections = _sections(matrix.kind, matrix.gated)
        self._place(sections, matrix.storage, None)
        for section, (_, data) in zip(sections, blocks.sections, strict=True):
            rows = data.contiguous()
            for member in _members(matrix, rows, None):
                move(section, *member)


def _sections(kind: Kind, gated: bool) -> list[Matrix]:
    """One for each run of rows in one format."""
    count, num_rows, inputs = (1, *kind.shape)[-3:]
    runs = [(_format_of(type), rows // count) for type, rows in kind.block_types]
    if len(runs) > 1 and (gated or count > 1):
        raise ValueError("sections: a stack or a gated matrix has one type")
    sections = [
        Matrix(format, rows // (1 + gated), inputs, kind.group_width, gated, count)
        for format, rows in runs or [(kind.format, num_rows)]
    ]
    for section, rest in pairwise(sections):
        section.continue_with(rest)
    return sections


def _format_of(type: BlockType) -> Format:
    return Format[type.name.lower()]


def _kind_of(weight: Tensor | Quantized | Blocks, exact: bool, int16: bool) -> Kind:
    shape = tuple(weight.shape)
    if isinstance(weight, Blocks):
        kind = Kind(_format_of(weight.sections[0].type), shape, torch.uint8, weight.dtype)
        return kind._replace(is_ordered=weight.order is not None, block_types=weight.types)
    if isinstance(weight, Tensor):
        if int16 and not exact:
            return Kind(Format.int16, shape, torch.int16, weight.dtype)
        kept = torch.float32 if exact else weight.dtype  # so its inputs are not rounded either
        return Kind(_FLOAT_FORMATS[kept], shape, kept, weight.dtype)
    kept, has_zeros = weight.values.dtype, weight.zeros is not None
    format = _GROUPED_FORMATS[kept]
    if weight.is_fp4:
        format = Format.fp4_groups
    elif weight.group_width < shape[-1]:
        if weight.group_size % _GROUP_MULTIPLE:
            raise ValueError(f"group_size: {weight.group_size} is no multiple of {_GROUP_MULTIPLE}")
    elif kept is torch.int8 and not has_zeros:
        format = Format.int8_dynamic if weight.rounds_inputs else Format.int8_weights
    options = weight.group_size, has_zeros, weight.rounds_inputs, weight.order is not None
    return Kind(format, shape, kept, weight.dtype, *options)


def _round_to_words(weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """The integers, and a float32 scale for each row."""
    rows = weight.flatten(0, -2)
    values, scales = torch.empty(rows.shape, dtype=torch.int16), torch.empty(len(rows), 1)
    step = max(1, _ROUNDED_AT_ONCE // rows.shape[1])
    for own in (slice(first, first + step) for first in range(0, len(rows), step)):
        x = rows[own].float()
        needs = [part.norm(dim=1) / _WORD_LENGTH for part in x.split(_WORD_GROUP, dim=1)]
        needs.append(x.abs().amax(1) / torch.iinfo(torch.int16).max)
        scales[own, 0] = torch.stack(needs).amax(0).clamp_(min=2.0**-60)
        values[own] = (x / scales[own]).round_()
    return values, scales


def _scale_words(weight: Quantized, kind: Kind) -> Tensor:
    """`Unpacked.scales` of csrc/level.h. A 16-bit scale loses nothing to the zero point's byte."""
    if weight.is_fp4:
        words, factors = pack_scales(weight, kind.num_scale_words - 1)
        return torch.cat([factors.view(torch.int32), words], -1)
    shape = *kind.shape[:-1], kind.num_groups
    words = weight.scales.float().expand(shape).contiguous().view(torch.int32)
    if kind.format in _WITH_ZEROS:
        words = (words + 0x80) & ~0xFF
    if weight.zeros is not None:
        zeros = weight.zeros.to(torch.int8)
        if kind.format not in _WITH_ZEROS or not torch.equal(zeros.float(), weight.zeros.float()):
            raise ValueError("zeros: the CPU kernels take whole numbers from -128 to 127")
        words |= zeros.view(torch.uint8)
    return words


def _two_to_a_byte(values: Tensor) -> Tensor:
    even = F.pad(values, (0, 1)) if values.shape[-1] % 2 else values.contiguous()
    pairs = even.view(torch.int16)
    return (pairs >> 4).bitwise_or_(pairs).to(torch.uint8)


def _members(
    matrix: PackedMatrix, values: Tensor, scales: Tensor | None
) -> list[tuple[int, int, int]]:
    """Each member's index, and the addresses of its share of two contiguous tensors."""
    count = matrix.num_stacked

    def share(x: Tensor | None, index: int) -> int:
        return 0 if x is None else x.data_ptr() + x.nbytes // count * index

    return [(index, share(values, index), share(scales, index)) for index in range(count)]
