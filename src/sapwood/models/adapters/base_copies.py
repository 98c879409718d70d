"""PEFT saves an embedding or a head beside its update. No adapter may replace the model's own."""

import torch
from torch import Tensor

from sapwood.kernels.blocks import Blocks
from sapwood.kernels.interface import Quantized, by_rows
from sapwood.kernels.reference.rounding import dequantize
from sapwood.models.adapters.reading import check_shape
from sapwood.models.linear import Stack
from sapwood.models.quantized.scheme import FP8
from sapwood.models.weights import Weights
from sapwood.protocol.errors import StartupError

_ROUNDING, _FP8_ROUNDING = 2**-8, 2**-4  # relative: bfloat16's, and E4M3's
_LEAST_STEP = 1e-7  # more than lies between float16's smallest numbers
_ROWS_AT_ONCE = 1024


def check_base_copies(copies: dict[str, tuple[str, Tensor]], weights: Weights) -> None:
    """PEFT would load them over the model's own, so they must equal the rows that are held."""
    for name, (key, copy) in copies.items():
        if weights.are_released:
            raise StartupError(f"{key} must be compared with the model's own: resume its weights")
        holders = weights.holders.get(weights.aliases.get(name, name), ())
        if copy.ndim == 1 and not holders:
            raise StartupError(f"{key} is a bias that the model lacks, which no adapter can add")
        for holder, part in holders:
            check_shape(key, copy, *part.shape)
            held = holder.tensor if isinstance(holder, Stack) else holder.ops.unpack(holder.matrix)
            rows = part.take(copy)
            if copy.ndim == 1 and isinstance(held, Tensor):
                rows, held = rows[None], held[None]
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                if not _agree(rows, held, slice(start, start + _ROWS_AT_ONCE)):
                    raise StartupError(
                        f"{key} differs from the model's own, which no adapter can replace"
                    )


def _agree(copy: Tensor, held: Tensor | Quantized | Blocks, rows: slice) -> bool:
    """Whether only rounding parts them. It goes by whole rows, since GPTQ moves errors in one."""
    step: Tensor | float = _LEAST_STEP
    rounding = _ROUNDING
    if isinstance(held, Tensor):
        own = held[rows].float()
    elif isinstance(held, Blocks):
        own = held.rows(list(range(held.shape[0])[rows]))
        bits = min(8 * type.num_bytes / type.num_weights for type, _ in held.types)
        rounding += 4 * 2**-bits  # about twice what rounding to so many bits leaves
    else:
        own = dequantize(by_rows(lambda x: x[rows], held), torch.float32)
        step += held.scales[rows].float().abs().amax(1)
        rounding += _FP8_ROUNDING if held.values.dtype is FP8 else 0
    distances = (copy[rows].to(own) - own).norm(dim=1)
    return bool((distances <= rounding * own.norm(dim=1) + step * own.shape[1] ** 0.5).all())
