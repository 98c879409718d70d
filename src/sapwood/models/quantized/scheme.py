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
    has_zeros: bool = False  # 4 bits always have them
    rounds_inputs: bool = False
    block_rows: int = 1  # how many rows share their scales in a checkpoint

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
        has_zeros = weight.zeros is not None
        return cls(weight.values.dtype, weight.group_size, has_zeros, weight.rounds_inputs)

    @property
    def bits(self) -> int:
        return 4 if self.values is INT4 else 8

    def num_groups(self, inputs: int) -> int:
        return -(-inputs // (self.group_size or inputs))

    def row_bytes(self, inputs: int) -> int:
        return inputs * self.bits // 8 + 4 * self.num_groups(inputs)

    def scale_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Beside 4 bits, scales are a share of the traffic that is worth halving."""
        return dtype if self.values is INT4 else torch.float32


def round_matrix(plain: Tensor, scheme: Scheme) -> Quantized:
    """Rounds each weight of a matrix or a stack to the nearest, in float32, as torchao does."""
    rows, inputs = plain.flatten(0, -2), plain.shape[-1]
    num_groups, width = scheme.num_groups(inputs), min(scheme.group_size or inputs, inputs)
    values = torch.empty_like(rows, dtype=scheme.values)
    scales = rows.new_empty((len(rows), num_groups), dtype=scheme.scale_dtype(plain.dtype))
    zeros = torch.empty_like(scales, dtype=scheme.values) if scheme.has_zeros else None
    step = max(1, (_GPU_SLICE if plain.is_cuda else _CPU_SLICE) // inputs)

    @torch.inference_mode()
    def round_slice(first: int) -> None:
        own = slice(first, first + step)
        wide = rows[own].to(torch.float32, copy=True)
        if inputs % width:  # every range includes 0, so padding with it changes none
            wide = F.pad(wide, (0, -inputs % width))
        groups = wide.view(-1, num_groups, width)
        if zeros is None:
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
    )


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
