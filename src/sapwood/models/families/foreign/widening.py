"""Gives transformers plain matrices in place of those that it cannot read by itself."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers.utils import is_accelerate_available

from sapwood.models.linear import Part
from sapwood.models.quantized.config import describe, is_skip_list
from sapwood.models.quantized.encoded import gather

_SCALES = re.compile(r"(?:(?<=weight)|(?<=_proj))_scale(_inv)?$")
_FIRST_GATE = re.compile(r"(.*\.experts)\.0\.gate_proj\.weight")


def is_read_by_transformers(quantization_config: dict[str, Any]) -> bool:
    """For the other formats it has no reader, or one that needs more packages and their kernels."""
    method = quantization_config.get("quant_method")
    return method == "mxfp4" or (method == "fp8" and is_accelerate_available())


def widened(
    stored: dict[str, Tensor], quantization_config: dict[str, Any], dtype: torch.dtype
) -> dict[str, Tensor]:
    if is_skip_list(quantization_config):
        return stored
    stored = _with_plain_stacks(stored, quantization_config, dtype)
    if is_read_by_transformers(quantization_config):
        return stored
    matrices = gather(stored, describe(quantization_config), torch.device("cpu"))
    plain = {
        name: x if isinstance(x, Tensor) else x.decode(Part.whole(name, *x.shape)).to(dtype)
        for name, x in matrices.items()
    }
    _stack_experts(plain)
    return plain


def _with_plain_stacks(
    stored: dict[str, Tensor], quantization_config: dict[str, Any], dtype: torch.dtype
) -> dict[str, Tensor]:
    """Qwen3-VL's and Granite's fp8 experts are one tensor for a layer, with one of scales."""
    stored, stated = dict(stored), quantization_config.get("weight_block_size")
    for key in [key for key, x in stored.items() if x.ndim == 3 and _SCALES.search(key)]:
        values, scales = stored[name := _SCALES.sub("", key)], stored.pop(key)
        rows, columns = stated or (-(-values.shape[i] // scales.shape[i]) for i in (1, 2))
        each = scales.repeat_interleave(rows, 1).repeat_interleave(columns, 2)
        stored[name] = (values.float() * each[:, : values.shape[1], : values.shape[2]]).to(dtype)
    return stored


def _stack_experts(plain: dict[str, Tensor]) -> None:
    """In place. Quantisers cut them apart even where transformers reads only stacks: Gemma 4's."""
    for match in [match for name in plain if (match := _FIRST_GATE.fullmatch(name))]:
        ups: list[Tensor] = []
        downs: list[Tensor] = []
        while f"{(expert := f'{match[1]}.{len(ups)}')}.gate_proj.weight" in plain:
            gate, up, down = (
                plain.pop(f"{expert}.{x}_proj.weight") for x in ("gate", "up", "down")
            )
            ups.append(torch.cat([gate, up]))
            downs.append(down)
        name = match[1].replace(".moe.", ".")
        plain[f"{name}.gate_up_proj"], plain[f"{name}.down_proj"] = map(torch.stack, (ups, downs))
