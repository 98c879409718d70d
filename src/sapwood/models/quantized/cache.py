"""A checkpoint's calibrated scales for an fp8 KV cache, which then holds numbers / scale."""

import math
import re
from typing import NamedTuple

from torch import Tensor

from sapwood.models.layer_spec import AttentionSpec
from sapwood.protocol.errors import StartupError

# Each quantiser has put them somewhere else: on attention, on a projection, or on its output.
_NAME = re.compile(
    r"(?!.*(?:vision|visual|audio|mtp))(?:.*\.)?(?:layers|h)\.(?P<layer>\d+)\.(?:self_attn|attn|mixer)\."
    r"(?:(?:\w+\.)?(?P<of>k|v|kv)_|(?P<output_of>k|v|qkv)_proj\.output_)(?P<kind>scale|zero_point)"
)


class CacheScales(NamedTuple):
    """One layer's, for each KV head of the whole model."""

    keys: tuple[float, ...]
    values: tuple[float, ...]


def take_cache_scales(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensors.pop(name) for name in list(tensors) if _NAME.fullmatch(name)}


def by_layer(tensors: dict[str, Tensor], specs: dict[int, AttentionSpec]) -> dict[int, CacheScales]:
    """Of what `take_cache_scales` took."""
    layers: dict[int, CacheScales] = {}
    for name, x in tensors.items():
        match = _NAME.fullmatch(name)
        assert match is not None
        index, of = int(match["layer"]), match["of"] or match["output_of"]
        if index not in specs:  # a layer that drafts tokens, and is no part of the model
            continue
        heads, numbers = specs[index].heads, tuple(x.flatten().float().tolist())
        if match["kind"] == "zero_point":
            if any(numbers):
                raise _unusable(name, "is not 0")
            continue
        if len(numbers) not in (1, heads.num_kv):
            raise _unusable(name, "is neither one number, nor one for each KV head")
        if not all(0 < each < math.inf for each in numbers):
            raise _unusable(name, "is not a positive number")
        numbers *= heads.num_kv // len(numbers)
        ones = (1.0,) * heads.num_kv
        keys, values = layers.get(index, (ones, ones))
        layers[index] = CacheScales(
            keys if of == "v" else numbers, values if of == "k" else numbers
        )
    return {
        index: scales for index, scales in layers.items() if {*scales.keys, *scales.values} != {1}
    }


def _unusable(name: str, problem: str) -> StartupError:
    return StartupError(f"the checkpoint's {name} {problem}: leave out --kv-cache-dtype")
