"""The parts that towers are made of. Like the decoder's, they are plain objects."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sapwood.kernels.interface import upload
from sapwood.models.linear import Update
from sapwood.models.vision.pixels import Preprocessor
from sapwood.models.vision.vit import Activation
from sapwood.protocol.request import Span

TOWER = "tower."  # starts the name of each of a tower's tensors
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
}
# Not cuDNN's, which plans anew for each shape.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Tower(Protocol):
    working_values: int  # a bound on how many activations `encode` holds at once

    def encode(self, span: Span) -> Tensor:
        """[span.length, `ModelConfig.feature_width`]"""


class Stacker(Protocol):
    device: torch.device

    def stack(
        self, rows_by_name: dict[str, int], *columns: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Those tensors of a checkpoint, one after another."""


class OutlineStacker:
    """A `Stacker` that notes what is asked of it, and allocates nothing."""

    def __init__(self) -> None:
        self.device = torch.device("meta")
        self.sizes: dict[str, int] = {}

    def stack(
        self, rows_by_name: dict[str, int], *columns: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        self.sizes |= {name: rows * math.prod(columns) for name, rows in rows_by_name.items()}
        return torch.empty(sum(rows_by_name.values()), *columns, device=self.device)


class TowerLinear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    modules: list[str]  # of its equal parts
    updates: Mapping[str, Update]  # the whole tower's, as they are at each call

    def __call__(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.weight, self.bias)
        for index, module in enumerate(self.modules):
            if update := self.updates.get(module):
                down, up = (half.to(x.dtype) for half in update)
                y.narrow(-1, index * len(up), len(up)).add_(F.linear(F.linear(x, down), up))
        return y


class TowerEmbedding(NamedTuple):
    weight: Tensor
    module: str
    updates: Mapping[str, Update]

    def __call__(self) -> Tensor:
        """Every entry."""
        if (update := self.updates.get(self.module)) is None:
            return self.weight
        down, up = (half.to(self.weight.dtype) for half in update)
        return self.weight.addmm(down.T, up.T)


class Tensors:
    """Makes a tower's parts, by their names in a checkpoint."""

    def __init__(self, weights: Stacker) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}  # of the modules that an adapter can change
        self.updates: dict[str, Update] = {}
        self._weights = weights

    def stack(self, names: list[str], rows: int, *columns: int) -> Tensor:
        # On most CPUs, PyTorch's 16-bit products are many times slower.
        dtype = torch.float32 if self._weights.device.type == "cpu" else None
        return self._weights.stack({TOWER + name: rows for name in names}, *columns, dtype=dtype)

    def dense(self, inputs: int, outputs: int, *names: str, has_bias: bool = True) -> TowerLinear:
        """The projections of those names, fused in that order."""
        weight = self.stack([f"{name}.weight" for name in names], outputs, inputs)
        bias = self.stack([f"{name}.bias" for name in names], outputs) if has_bias else None
        modules = [TOWER + name for name in names]
        self.shapes |= dict.fromkeys(modules, (outputs, inputs))
        return TowerLinear(weight, bias, modules, self.updates)

    def unloaded(self) -> "Tensors":
        """For parts that never run. An adapter may still name them, and must fit them."""
        other = Tensors(OutlineStacker())
        other.shapes = self.shapes
        return other

    def table(self, name: str, entries: int, width: int) -> TowerEmbedding:
        self.shapes[TOWER + name] = entries, width
        return TowerEmbedding(
            self.stack([f"{name}.weight"], entries, width), TOWER + name, self.updates
        )

    def layer_norm(self, name: str, width: int, eps: float) -> Callable[[Tensor], Tensor]:
        weight, bias = (self.stack([f"{name}.{part}"], width) for part in ("weight", "bias"))
        return lambda x: F.layer_norm(x, (width,), weight, bias, eps)

    def rms_norm(self, name: str, width: int, eps: float) -> Callable[[Tensor], Tensor]:
        weight = self.stack([f"{name}.weight"], width)
        return lambda x: F.rms_norm(x, (width,), weight, eps)


class Adaptable:
    """A tower that encodes under an adapter, or none. One thread may use it."""

    def __init__(self, tower: Tower, tensors: Tensors) -> None:
        self.working_values = tower.working_values
        self.shapes = tensors.shapes
        self._tower = tower
        self._updates = tensors.updates

    def encode(self, span: Span, updates: Mapping[str, Update] | None = None) -> Tensor:
        """`updates` go by module, and are on the tower's device."""
        self._updates.update(updates or {})
        try:
            return self._tower.encode(span)
        finally:
            self._updates.clear()


class Pixels:
    """Brings a span's 8-bit pixels to the device and dtype of `like`, normalised."""

    def __init__(self, preprocessor: Preprocessor, like: Tensor) -> None:
        self._like = like
        self._scale, *moments = preprocessor.normalization
        self._mean, self._std = torch.tensor(moments, dtype=torch.float32, device=like.device)

    def __call__(self, span: Span) -> Tensor:
        """[..., height, width, 3]"""
        x = upload(span.inputs["pixels"].numpy(), self._like.device).float()
        return x.mul_(self._scale).sub_(self._mean).div_(self._std).to(self._like.dtype)


def squares(x: Tensor, side: int) -> Tensor:
    """[..., height, width, C] -> [..., rows, columns, side, side, C], less any remainder."""
    rows, columns = x.shape[-3] // side, x.shape[-2] // side
    x = x[..., : rows * side, : columns * side, :]
    return x.view(*x.shape[:-3], rows, side, columns, side, -1).transpose(-4, -3)


def stitched(x: Tensor) -> Tensor:
    """Undoes `squares`."""
    return x.transpose(-4, -3).flatten(-5, -4).flatten(-3, -2)


def attend(
    qkv: Tensor, num_heads: int, key_mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """[batch, tokens, 3 x width] -> [batch, tokens, width]. `key_mask` is [batch, tokens]."""
    queries, keys, values = qkv.unflatten(2, (3, num_heads, -1)).permute(2, 0, 3, 1, 4)
    mask = None if key_mask is None else key_mask[:, None, None]
    with sdpa_kernel(_ATTENTION_KERNELS):
        attended = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    return attended.transpose(1, 2).flatten(2)
