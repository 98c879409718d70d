"""How a card holds a quantised matrix.

Rows are padded to whole *runs* of 32 columns. With 4 bits a run is four int32 words, and its column
8 i + 2 j + h is nibble i + 4 h of word j: what one thread gives the matrix units lies in one word.
Bytes that `strips` widens are *dealt* likewise: column 8 i + 2 j + h of 16 is byte 4 j + 2 h + i.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.kernels.cuda.launch import Card
from sapwood.kernels.interface import Quantized

RUN = 32


class PackedQuantized(NamedTuple):
    values: Tensor  # int8, int32 words, or e4m3, which is uint8 on a card that lacks the type
    scales: Tensor  # float32 [rows, groups], or [rows, groups, 2] with each one's zero point
    order: Tensor | None  # int64
    dtype: torch.dtype
    scales_dtype: torch.dtype  # these two as they were given
    zeros_dtype: torch.dtype | None
    in_width: int
    group_size: int  # 0 for whole rows
    rounds_inputs: bool
    is_dealt: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.values.shape[:-1], self.in_width

    @property
    def bits(self) -> int:
        return 4 if self.values.dtype == torch.int32 else 8

    @property
    def has_zeros(self) -> bool:
        return self.zeros_dtype is not None

    @property
    def group(self) -> int:
        """As kernels take it: 0 wherever a row has one scale."""
        return self.group_size if self.group_size < self.in_width else 0

    @property
    def suits_strips(self) -> bool:
        """Whether its values lie as `strips` takes them, and any zero points are whole."""
        has_whole_zeros = self.zeros_dtype is not None and not self.zeros_dtype.is_floating_point
        if self.bits == 4:
            return has_whole_zeros
        return self.is_dealt and (has_whole_zeros or not self.has_zeros)

    @property
    def multiplies_bytes(self) -> bool:
        """Whether the matrix units take its values as they are, with rounded inputs."""
        return self.rounds_inputs and self.values.dtype != torch.uint8


def pack(weight: Quantized, card: Card) -> PackedQuantized:
    values, in_width = weight.values, weight.shape[-1]
    if weight.group_width < in_width and weight.group_size % RUN:
        raise ValueError(f"group_size: {weight.group_size} is not a multiple of {RUN}")
    padded = values.view(torch.uint8).contiguous()
    if in_width % RUN:
        padded = torch.nn.functional.pad(padded, (0, -in_width % RUN))
    is_dealt = card.capability == 90 and values.ndim == 2
    is_dealt &= values.dtype != torch.uint8 and not weight.rounds_inputs
    if is_dealt:
        padded = padded.unflatten(-1, (-1, 2, 8)).mT.flatten(-3)
    if values.dtype == torch.uint8:
        # Byte 2 h + i // 2 of a word holds an even i and the next: [i // 2, i % 2, j, h].
        low, high = padded.unflatten(-1, (-1, 2, 2, 4, 2)).unbind(-3)
        padded = (low | high << 4).movedim(-3, -1).flatten(-4).view(torch.int32)
    elif values.dtype == torch.int8 or card.has_e4m3:
        padded = padded.view(values.dtype)
    return PackedQuantized(
        padded,
        _pack_scales(weight.scales, weight.zeros),
        None if weight.order is None else weight.order.long().contiguous(),
        weight.dtype,
        weight.scales.dtype,
        None if weight.zeros is None else weight.zeros.dtype,
        in_width,
        weight.group_size,
        weight.rounds_inputs,
        is_dealt,
    )


def unpack(matrix: PackedQuantized) -> Quantized:
    values = matrix.values
    if matrix.bits == 4:
        pairs = values.view(torch.uint8).unflatten(-1, (-1, 4, 2, 2)).movedim(-1, -3)
        values = torch.stack([pairs & 15, pairs >> 4], -3).flatten(-5)
    elif matrix.is_dealt:
        values = (
            values.view(torch.uint8).unflatten(-1, (-1, 8, 2)).mT.flatten(-3).view(values.dtype)
        )
    elif values.dtype == torch.uint8:
        values = values.view(torch.float8_e4m3fn)
    scales, zeros = matrix.scales, None
    if matrix.has_zeros:
        scales, zeros = scales[..., 0], scales[..., 1].to(matrix.zeros_dtype)
    return Quantized(
        values[..., : matrix.in_width],
        scales.to(matrix.scales_dtype),
        matrix.dtype,
        matrix.group_size,
        zeros,
        matrix.rounds_inputs,
        matrix.order,
    )


def _pack_scales(scales: Tensor, zeros: Tensor | None) -> Tensor:
    """Kernels fetch nothing smaller than a word ahead of its use."""
    if zeros is None:
        return scales.float().contiguous()
    share_a_word = scales.itemsize == 2 and (zeros.itemsize == 1 or zeros.dtype == scales.dtype)
    dtype = scales.dtype if share_a_word else torch.float32
    return torch.stack([scales.to(dtype), zeros.to(dtype)], -1)
