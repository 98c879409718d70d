"""Checks tensors and turns them into addresses, which the extension takes on trust."""

from itertools import accumulate

import torch
from torch import Tensor

from sapwood.kernels.cpu._native import PAGE_SIZE, Type
from sapwood.kernels.interface import LayerCache, LoraSlots, Norm, Routing

_Values = tuple[int, Type]

_TYPES = {torch.float32: Type.float32, torch.float16: Type.float16, torch.bfloat16: Type.bfloat16}
_CACHE_TYPES = _TYPES | {torch.float8_e4m3fn: Type.fp8_e4m3, torch.float8_e5m2: Type.fp8_e5m2}
_NO_VALUES = 0, Type.float32
_NO_NORM = _NO_VALUES, 0.0, _NO_VALUES, False


def address(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> int:
    if x.dtype is not dtype or x.shape != shape or not x.is_contiguous():
        raise ValueError(
            f"the CPU kernels need a contiguous {dtype} tensor of shape {list(shape)}, not "
            f"{x.dtype} of shape {list(x.shape)} and strides {list(x.stride())}"
        )
    return x.data_ptr()


def values_of(x: Tensor | None, *shape: int) -> _Values:
    """Weights, which may be of any float type."""
    return _NO_VALUES if x is None else (address(x, shape, x.dtype), _TYPES[x.dtype])


def strided(x: Tensor, *shape: int) -> tuple[int, ...]:
    """The address and outer strides of activations whose rows need not follow one another."""
    if x.dtype is not torch.float32 or x.shape != shape or x.stride(-1) != 1:
        raise ValueError(
            f"the CPU kernels need contiguous float32 rows in the shape {list(shape)}, not "
            f"{x.dtype} of shape {list(x.shape)} and strides {list(x.stride())}"
        )
    return x.data_ptr(), *x.stride()[:-1]


def norm_of(norm: Norm | None, *shape: int) -> tuple[_Values, float, _Values, bool]:
    if norm is None:
        return _NO_NORM
    return values_of(norm.weight, *shape), norm.eps, values_of(norm.bias, *shape), norm.centered


def adapters_of(
    adapters: LoraSlots, slots: Tensor, num_tokens: int, num_members: int, outputs: int, inputs: int
) -> tuple[_Values, int, int, int, int, list[int], int, int, int]:
    down, up, ranks, part_rows = adapters
    num_slots, rank = len(ranks), up.shape[2]
    if sum(part_rows) != outputs:
        raise ValueError(f"adapters: parts of {part_rows} rows do not make up {outputs}")
    return (
        values_of(down, num_slots * num_members, len(part_rows), rank, inputs),
        address(up, (num_slots * num_members, outputs, rank), down.dtype),
        address(ranks, (num_slots,), torch.int32),
        *(num_slots, num_members, [0, *accumulate(part_rows)], rank, inputs),
        address(slots, (num_tokens,), torch.int32),
    )


def routing_of(
    rule: Routing, num_experts: int
) -> tuple[int, bool, bool, float, int, int, int, int, float, int, int]:
    bias, logit_bias, expert_scales = (
        0 if x is None else address(x, (num_experts,))
        for x in (rule.bias, rule.logit_bias, rule.expert_scales)
    )
    return (
        *(rule.num_chosen, rule.sigmoid, rule.renormalize, rule.scale, bias),
        *(rule.num_groups, rule.num_chosen_groups, rule.num_group_scores),
        *(rule.logit_scale, logit_bias, expert_scales),
    )


def cache_of(
    cache: LayerCache, num_query: int, latent: int = 0
) -> tuple[int, int, Type, int, int, int, int, int, int]:
    keys, values = cache
    (_, num_kv, _, size), dtype = keys.shape, keys.dtype
    keys_at = _paged(keys, (num_kv, PAGE_SIZE, size), dtype)
    values_at = _paged(values, (num_kv, PAGE_SIZE, latent or size), dtype)
    heads = num_query, num_kv, latent + size, latent
    return keys_at, values_at, _CACHE_TYPES[dtype], *heads, keys.stride(0), values.stride(0)


def _paged(x: Tensor, shape: tuple[int, int, int], dtype: torch.dtype) -> int:
    """The address of [pages, *shape], of which each page is contiguous."""
    if x.dtype is not dtype or x.shape[1:] != shape or x.stride()[2:] != (shape[2], 1):
        raise ValueError(
            f"the CPU kernels need contiguous {dtype} pages of shape {list(shape)}, not "
            f"{x.dtype} of shape {list(x.shape)} and strides {list(x.stride())}"
        )
    return x.data_ptr()
