"""Qwen2.5-VL's tower, most of whose layers attend within windows of the grid."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.models.vision.pixels import Preprocessor
from sapwood.models.vision.towers.grid import GridRope, patches
from sapwood.models.vision.towers.layers import (
    ACTIVATIONS,
    Pixels,
    Tensors,
    attend,
    squares,
    stitched,
)
from sapwood.models.vision.vit import WindowedVit
from sapwood.protocol.request import Span

_EPS = 1e-6


class _Geometry(NamedTuple):
    """What every layer needs to know of one grid."""

    rope: GridRope
    is_real: Tensor  # bool [windows, patches in a window]: those at the edges are padded


class _WindowedLayer:
    def __init__(self, vit: WindowedVit, index: int, window: int, tensors: Tensors) -> None:
        name, width, inner = f"blocks.{index}", vit.hidden_size, vit.intermediate_size
        self.num_heads = vit.num_heads
        self.window = None if index in vit.fullatt_block_indexes else window
        self.attention_norm = tensors.rms_norm(f"{name}.norm1", width, _EPS)
        self.qkv = tensors.dense(width, 3 * width, f"{name}.attn.qkv")
        self.output = tensors.dense(width, width, f"{name}.attn.proj")
        self.mlp_norm = tensors.rms_norm(f"{name}.norm2", width, _EPS)
        self.gate = tensors.dense(width, inner, f"{name}.mlp.gate_proj")
        self.up = tensors.dense(width, inner, f"{name}.mlp.up_proj")
        self.activation = ACTIVATIONS[vit.hidden_act]
        self.down = tensors.dense(inner, width, f"{name}.mlp.down_proj")

    def __call__(self, x: Tensor, geometry: _Geometry) -> Tensor:
        x = x + self.output(self._attend(self.qkv(self.attention_norm(x)), geometry))
        normed = self.mlp_norm(x)
        return x + self.down(self.activation(self.gate(normed)).mul_(self.up(normed)))

    def _attend(self, qkv: Tensor, geometry: _Geometry) -> Tensor:
        rows, columns, _ = qkv.shape
        geometry.rope.rotate(qkv)
        if self.window is None:
            return attend(qkv.flatten(0, 1)[None], self.num_heads).view(rows, columns, -1)
        windows = _windows(qkv, self.window)
        attended = attend(windows.flatten(2, 3).flatten(0, 1), self.num_heads, geometry.is_real)
        return stitched(attended.view(*windows.shape[:4], -1))[:rows, :columns]


class QwenTower:
    def __init__(
        self,
        vit: WindowedVit,
        preprocessor: Preprocessor,
        max_pixels: int,
        width: int,
        tensors: Tensors,
    ) -> None:
        hidden, merged = vit.hidden_size, vit.hidden_size * vit.spatial_merge_size**2
        patch_values = 3 * vit.temporal_patch_size * vit.patch_size**2
        self.vit = vit
        self.window = vit.window_size // vit.token_pixels * vit.spatial_merge_size  # in patches
        self.embed = tensors.dense(patch_values, hidden, "patch_embed.proj", has_bias=False)
        self.pixels = Pixels(preprocessor, self.embed.weight)
        self.layers = [
            _WindowedLayer(vit, index, self.window, tensors) for index in range(vit.depth)
        ]
        self.norm = tensors.rms_norm("merger.ln_q", hidden, _EPS)
        self.up = tensors.dense(merged, merged, "merger.mlp.0")
        self.down = tensors.dense(merged, width, "merger.mlp.2")

        widest = max(12 * hidden, 3 * (hidden + vit.intermediate_size), 4 * patch_values)
        self.working_values = max_pixels // vit.patch_size**2 * (widest + 2 * hidden)

    def encode(self, span: Span) -> Tensor:
        x = self.embed(patches(self.pixels(span), self.vit))
        geometry = self._geometry(x)
        for layer in self.layers:
            x = layer(x, geometry)
        x = squares(self.norm(x), self.vit.spatial_merge_size).reshape(span.length, -1)
        return self.down(F.gelu(self.up(x)))

    def _geometry(self, x: Tensor) -> _Geometry:
        is_real = _windows(torch.ones_like(x[:, :, :1], dtype=torch.bool), self.window)
        return _Geometry(GridRope(x, self.vit), is_real.reshape(-1, self.window**2))


def _windows(grid: Tensor, side: int) -> Tensor:
    rows, columns, _ = grid.shape
    return squares(F.pad(grid, (0, 0, 0, -columns % side, 0, -rows % side)), side)
