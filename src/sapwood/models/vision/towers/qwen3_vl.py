"""Qwen3-VL's tower. Some inner states become features too, for the decoder's first layers."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.models.vision.pixels import Preprocessor
from sapwood.models.vision.towers.grid import GridRope, patches
from sapwood.models.vision.towers.layers import ACTIVATIONS, Pixels, Tensors, attend, squares
from sapwood.models.vision.vit import DeepstackVit
from sapwood.protocol.request import Span

_EPS = 1e-6


class _GridLayer:
    def __init__(self, vit: DeepstackVit, name: str, tensors: Tensors) -> None:
        width, inner = vit.hidden_size, vit.intermediate_size
        self.num_heads = vit.num_heads
        self.attention_norm = tensors.layer_norm(f"{name}.norm1", width, _EPS)
        self.qkv = tensors.dense(width, 3 * width, f"{name}.attn.qkv")
        self.output = tensors.dense(width, width, f"{name}.attn.proj")
        self.mlp_norm = tensors.layer_norm(f"{name}.norm2", width, _EPS)
        self.up = tensors.dense(width, inner, f"{name}.mlp.linear_fc1")
        self.activation = ACTIVATIONS[vit.hidden_act]
        self.down = tensors.dense(inner, width, f"{name}.mlp.linear_fc2")

    def __call__(self, x: Tensor, rope: GridRope) -> Tensor:
        qkv = rope.rotate(self.qkv(self.attention_norm(x)))
        x = x + self.output(attend(qkv.flatten(0, 1)[None], self.num_heads).view(x.shape))
        return x + self.down(self.activation(self.up(self.mlp_norm(x))))


class _Merger:
    """Makes a token of each square of patches. A deep one norms the square, not each patch."""

    def __init__(
        self, vit: DeepstackVit, name: str, outputs: int, tensors: Tensors, *, is_deep: bool
    ) -> None:
        self.side = vit.spatial_merge_size
        self.width = vit.hidden_size * self.side**2
        self.normed_width = self.width if is_deep else vit.hidden_size
        self.norm = tensors.layer_norm(f"{name}.norm", self.normed_width, _EPS)
        self.up = tensors.dense(self.width, self.width, f"{name}.linear_fc1")
        self.down = tensors.dense(self.width, outputs, f"{name}.linear_fc2")

    def __call__(self, x: Tensor) -> Tensor:
        normed = self.norm(squares(x, self.side).reshape(-1, self.normed_width))
        return self.down(F.gelu(self.up(normed.view(-1, self.width))))


class DeepstackTower:
    def __init__(
        self,
        vit: DeepstackVit,
        preprocessor: Preprocessor,
        max_pixels: int,
        width: int,
        tensors: Tensors,
    ) -> None:
        hidden, patch_values = vit.hidden_size, 3 * vit.temporal_patch_size * vit.patch_size**2
        self.vit = vit
        self.embed = tensors.dense(patch_values, hidden, "patch_embed.proj")
        self.pixels = Pixels(preprocessor, self.embed.weight)
        self.positions = tensors.table("pos_embed", vit.num_position_embeddings, hidden)
        self.layers = [_GridLayer(vit, f"blocks.{index}", tensors) for index in range(vit.depth)]
        self.merger = _Merger(vit, "merger", width, tensors, is_deep=False)
        self.deep_mergers = {
            layer: _Merger(vit, f"deepstack_merger_list.{index}", width, tensors, is_deep=True)
            for index, layer in enumerate(vit.deepstack_visual_indexes)
        }

        widest = max(12 * hidden, 4 * hidden + 2 * vit.intermediate_size, 4 * patch_values)
        # The features are held in pieces and joined, while the last image's may still be cached.
        features = 3 * (1 + len(self.deep_mergers)) * width
        self.working_values = max_pixels // vit.patch_size**2 * (widest + 2 * hidden)
        self.working_values += max_pixels // vit.token_pixels**2 * features

    def encode(self, span: Span) -> Tensor:
        x = self.embed(patches(self.pixels(span), self.vit))
        x, rope, deep = x + self._positions(x), GridRope(x, self.vit), []
        for index, layer in enumerate(self.layers):
            x = layer(x, rope)
            if merger := self.deep_mergers.get(index):
                deep.append(merger(x))
        return torch.cat([self.merger(x), *deep], dim=1)

    def _positions(self, x: Tensor) -> Tensor:
        """The learned square, stretched over that grid."""
        side = math.isqrt(self.vit.num_position_embeddings)
        square = self.positions()[: side**2].float().T.reshape(1, -1, side, side)
        stretched = F.interpolate(square, x.shape[:2], mode="bilinear", align_corners=True)
        return stretched[0].permute(1, 2, 0).to(x.dtype)
