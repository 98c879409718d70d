"""The ways to keep a matrix in few bits, and rounding a plain one into them."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.kernels.cpu.threads import count_threads
from sapwood.kernels.interface import Quantized

INT4, INT8, FP8 = torch.uint8, torch.int8, torch.float8_e4m3fn  # as `Quantized.values` has them

_FP8_LIMIT = torch.finfo(FP8).max
_LEAST_SCALE = torch.finfo(torch.float32).eps
# How many weights are rounded at once. A CPU's stay in its cache, and a GPU's are few launches.
_CPU_SLICE, _GPU_SLICE = 1 << 18, 1 << 25


class Scheme(NamedTuple):
    values: torch.dtype
    group_size: int = 0  # 0 for whole rows
    has_zeros: bool = False  # 4-bit integers always have them
    rounds_inputs: bool = False
    block_rows: int = 1  # how many rows share their scales in a checkpoint
    is_fp4: bool = False  # whether 4 bits are a float's

    @classmethod
    def named(cls, name: str) -> "Scheme | None":
        """What a flag asks for. None if it names a checkpoint's format."""
        if name.startswith("int4wo-"):
            return cls(INT4, int(name.removeprefix("int4wo-")), has_zeros=True)
        return {
            "w8a8_int8": cls(INT8, rounds_inputs=True),
            "int8dq": cls(INT8, rounds_inputs=True),
            "int8wo": cls(INT8),
            "fp8": cls(FP8, rounds_inputs=True),
            "fp8wo": cls(FP8),
        }.get(name)

    @classmethod
    def of(cls, weight: Quantized) -> "Scheme":
        options = weight.group_size, weight.zeros is not None, weight.rounds_inputs
        return cls(weight.values.dtype, *options, is_fp4=weight.is_fp4)

    @property
    def bits(self) -> int:
        return 4 if self.values is INT4 else 8

    def num_groups(self, inputs: int) -> int:
        return -(-inputs // (self.group_size or inputs))

    def row_bytes(self, inputs: int) -> int:
        if self.is_fp4:  # a GPU pads them to whole blocks
            inputs += -inputs % 128
            return inputs // 2 + self.num_groups(inputs) + 4
        return inputs * self.bits // 8 + 4 * self.num_groups(inputs)

    def scale_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Beside 4 bits, scales are a share of the traffic that is worth halving."""
        if self.is_fp4:
            return torch.bfloat16
        return dtype if self.values is INT4 else torch.float32


MXFP4 = Scheme(INT4, 32, is_fp4=True)  # whose scales are powers of two
NVFP4 = Scheme(INT4, 16, is_fp4=True)  # whose scales are E4M3, times one for the tensor


def round_matrix(plain: Tensor, scheme: Scheme) -> Quantized:
    """Rounds each weight of a matrix or a stack to the nearest, in float32, as torchao does."""
    rows, inputs = plain.flatten(0, -2), plain.shape[-1]
    num_groups, width = scheme.num_groups(inputs), min(scheme.group_size or inputs, inputs)
    values = torch.empty_like(rows, dtype=scheme.values)
    scales = rows.new_empty((len(rows), num_groups), dtype=scheme.scale_dtype(plain.dtype))
    zeros = torch.empty_like(scales, dtype=scheme.values) if scheme.has_zeros else None
    row_scales = torch.empty_like(scales[:, :1], dtype=torch.float32) if scheme.is_fp4 else None
    step = max(1, (_GPU_SLICE if plain.is_cuda else _CPU_SLICE) // inputs)

    @torch.inference_mode()
    def round_slice(first: int) -> None:
        own = slice(first, first + step)
        wide = rows[own].to(torch.float32, copy=True)
        if inputs % width:  # every range includes 0, so padding with it changes none
            wide = F.pad(wide, (0, -inputs % width))
        groups = wide.view(-1, num_groups, width)
        if row_scales is not None:
            scales[own], row_scales[own] = _round_to_fp4(groups, scheme)
        elif zeros is None:
            scales[own] = _round_around_zero(groups, scheme)
        else:
            scales[own], zeros[own] = _round_over_range(groups, scheme, scales.dtype)
        values[own] = wide[:, :inputs]

    if plain.is_cuda:
        for first in range(0, len(rows), step):
            round_slice(first)
    else:  # the CPU backend leaves PyTorch one thread
        with ThreadPoolExecutor(max(1, count_threads() // torch.get_num_threads())) as threads:
            list(threads.map(round_slice, range(0, len(rows), step)))
    shape = *plain.shape[:-1], -1
    return Quantized(
        values.view(shape),
        scales.view(shape),
        plain.dtype,
        scheme.group_size,
        None if zeros is None else zeros.view(shape),
        scheme.rounds_inputs,
        row_scales=None if row_scales is None else row_scales.view(shape),
    )


def _round_to_fp4(groups: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Turns [rows, groups, width] into their bits, in place. Returns the scales and the rows'."""
    sizes = groups.abs()
    needed = (sizes.amax(-1, keepdim=True) / 6).clamp_(min=2.0**-100)
    if scheme == MXFP4:  # up to a power of two, so that none is clipped
        scales = (needed.view(torch.int32) + 0x7FFFFF & ~0x7FFFFF).view(torch.float32)
        row_scales = torch.ones_like(scales[:, :1])
    else:
        row_scales = needed.amax(1, keepdim=True) / _FP8_LIMIT
        scales = (needed / row_scales).clamp_(2.0**-9, _FP8_LIMIT).to(FP8).float()
    sizes /= scales * row_scales
    # They step by a half up to 2, by 1 up to 4, and then by 2.
    steps = torch.minimum(torch.minimum(2 * sizes, sizes + 2), sizes.div_(2).add_(4))
    groups.lt_(0).mul_(8).add_(steps.round_().clamp_(max=7))
    return scales[..., 0], row_scales[..., 0]


def _round_around_zero(groups: Tensor, scheme: Scheme) -> Tensor:
    """Turns [rows, groups, width] into steps, in place, and returns their scales."""
    sizes = groups.abs().amax(-1, keepdim=True)
    if scheme.values is FP8:
        scales = (sizes / _FP8_LIMIT).clamp_(min=torch.finfo(torch.float32).tiny)
        groups.div_(scales).clamp_(-_FP8_LIMIT, _FP8_LIMIT)
    else:
        scales = (sizes / 127.5).clamp_(min=_LEAST_SCALE)
        groups.mul_(1 / scales).round_().clamp_(-128, 127)
    return scales[..., 0]


def _round_over_range(groups: Tensor, scheme: Scheme, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The same for integers with zero points, which it returns too. Scales are kept in `dtype`."""
    least, most = (0, 15) if scheme.values is INT4 else (-128, 127)
    low = groups.amin(-1, keepdim=True).clamp_(max=0)
    high = groups.amax(-1, keepdim=True).clamp_(min=0)
    scales = ((high - low) / (most - least)).clamp_(min=_LEAST_SCALE).to(dtype).float()
    zeros = (least - (low / scales).round_()).clamp_(least, most)
    groups.mul_(1 / scales).round_().add_(zeros).clamp_(least, most)
    return scales[..., 0], zeros[..., 0]
