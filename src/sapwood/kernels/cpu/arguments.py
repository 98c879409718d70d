"""Checks tensors and turns them into addresses, which the extension takes on trust."""

import torch
from torch import Tensor

from sapwood.kernels.cpu._native import PAGE_SIZE, Type
from sapwood.kernels.interface import LayerCache, Norm

_TYPES = {torch.float32: Type.float32, torch.float16: Type.float16, torch.bfloat16: Type.bfloat16}
_NO_VALUES = 0, Type.float32
_NO_NORM = 0, Type.float32, 0.0


def address(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> int:
    if x.dtype is not dtype or x.shape != shape or not x.is_contiguous():
        raise ValueError(
            f"the CPU kernels need a contiguous {dtype} tensor of shape {list(shape)}, not "
            f"{x.dtype} of shape {list(x.shape)} and strides {list(x.stride())}"
        )
    return x.data_ptr()


def values_of(x: Tensor | None, *shape: int) -> tuple[int, Type]:
    """Weights, which may be of any float type."""
    return _NO_VALUES if x is None else (address(x, shape, x.dtype), _TYPES[x.dtype])


def norm_of(norm: Norm | None, width: int) -> tuple[int, Type, float]:
    return _NO_NORM if norm is None else (*values_of(norm.weight, width), norm.eps)


def cache_of(cache: LayerCache, num_query: int) -> tuple[int, int, Type, int, int, int]:
    keys, values = cache
    (num_pages, num_kv, _, size), dtype = keys.shape, keys.dtype
    shape = num_pages, num_kv, PAGE_SIZE, size
    addresses = address(keys, shape, dtype), address(values, shape, dtype)
    return *addresses, _TYPES[dtype], num_query, num_kv, size
