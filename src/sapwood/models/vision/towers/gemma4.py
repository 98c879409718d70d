"""Gemma 4's towers. Their state is a grid, [rows, columns, hidden], of any shape."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from msgspec import structs
from torch import Tensor

from sapwood.models.vision.pixels import Preprocessor
from sapwood.models.vision.towers.layers import ACTIVATIONS, Pixels, Tensors, attend, squares
from sapwood.models.vision.vit import Gemma4Vit, PatchEmbedding
from sapwood.protocol.request import Span

_LAYER_NORM_EPS = 1e-5


class _AxialRope:
    """The first half of a head turns with the patch's column, and the second with its row."""

    def __init__(self, grid: Tensor, vit: Gemma4Vit) -> None:
        num_pairs = vit.head_dim // 4
        exponents = torch.arange(num_pairs, device=grid.device) / num_pairs
        rows, columns = (torch.arange(length, device=grid.device) for length in grid.shape[:2])
        places = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=2)
        angles = places[:, :, None, :, None] / vit.rope_theta**exponents
        self._cosines, self._sines = angles.cos(), angles.sin()  # [rows, columns, 1, 2, pairs]

    def __call__(self, heads: Tensor) -> Tensor:
        low, high = heads.unflatten(-1, (2, 2, -1)).unbind(-2)
        turned = (
            torch.addcmul(low * self._cosines, high, self._sines, value=-1),
            torch.addcmul(high * self._cosines, low, self._sines),
        )
        return torch.stack(turned, dim=-2).flatten(-3).to(heads.dtype)


class _SandwichVitLayer:
    def __init__(self, vit: Gemma4Vit, name: str, tensors: Tensors) -> None:
        width, inner, eps = vit.hidden_size, vit.intermediate_size, vit.rms_norm_eps
        heads_width = vit.num_attention_heads * vit.head_dim

        def dense(inputs: int, outputs: int, part: str) -> Callable[[Tensor], Tensor]:
            linear = tensors.dense(inputs, outputs, f"{name}.{part}.linear", has_bias=False)
            if not vit.use_clipped_linears:
                return linear.__call__
            bounds = [
                f"{name}.{part}.{x}put_{end}" for x in ("in", "out") for end in ("min", "max")
            ]
            in_min, in_max, out_min, out_max = tensors.stack(bounds, 1)
            return lambda x: linear(x.clamp(in_min, in_max)).clamp_(out_min, out_max)

        self.vit = vit
        self.attention_norm, self.after_attention, self.mlp_norm, self.after_mlp = (
            tensors.rms_norm(f"{name}.{part}_layernorm", width, eps)
            for part in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self.qkv = [dense(width, heads_width, f"self_attn.{x}_proj") for x in "qkv"]
        self.query_norm, self.key_norm = (
            tensors.rms_norm(f"{name}.self_attn.{x}_norm", vit.head_dim, eps) for x in "qk"
        )
        self.output = dense(heads_width, width, "self_attn.o_proj")
        self.gate, self.up = (dense(width, inner, f"mlp.{x}_proj") for x in ("gate", "up"))
        self.activation = ACTIVATIONS[vit.hidden_activation]
        self.down = dense(inner, width, "mlp.down_proj")

    def __call__(self, x: Tensor, rope: _AxialRope) -> Tensor:
        x = x + self.after_attention(self.output(self._attend(self.attention_norm(x), rope)))
        normed = self.mlp_norm(x)
        inner = self.activation(self.gate(normed)).mul_(self.up(normed))
        return x + self.after_mlp(self.down(inner))

    def _attend(self, x: Tensor, rope: _AxialRope) -> Tensor:
        num_heads = self.vit.num_attention_heads
        queries, keys, values = (each(x).unflatten(2, (num_heads, -1)) for each in self.qkv)
        values = _unit(values, self.vit.rms_norm_eps)
        qkv = torch.cat([rope(self.query_norm(queries)), rope(self.key_norm(keys)), values], dim=2)
        attended = attend(qkv.flatten(2).flatten(0, 1)[None], num_heads, scale=1.0)
        return attended.view(*x.shape[:2], -1)


class Gemma4Tower:
    def __init__(
        self, vit: Gemma4Vit, images: Preprocessor, max_tokens: int, width: int, tensors: Tensors
    ) -> None:
        hidden, patch_values = vit.hidden_size, 3 * vit.patch_size**2
        self.vit = vit
        self.embed = tensors.dense(
            patch_values, hidden, "patch_embedder.input_proj", has_bias=False
        )
        self.pixels = Pixels(_from_minus_one(images), self.embed.weight)
        table = ["patch_embedder.position_embedding_table"]
        self.places = tensors.stack(table, 2, vit.position_embedding_size * hidden).view(
            2, -1, hidden
        )
        self.layers = [
            _SandwichVitLayer(vit, f"encoder.layers.{index}", tensors)
            for index in range(vit.num_hidden_layers)
        ]
        self.moments = tensors.stack(["std_bias", "std_scale"], hidden) if vit.standardize else None
        self.project = tensors.dense(hidden, width, "embedding_projection", has_bias=False)
        widest = max(20 * vit.num_attention_heads * vit.head_dim, 3 * vit.intermediate_size)
        per_patch = widest + 4 * hidden + 4 * patch_values
        self.working_values = max_tokens * (vit.pooling_kernel_size**2 * per_patch + 2 * width)

    def encode(self, span: Span) -> Tensor:
        vit = self.vit
        x = self.embed(squares(self.pixels(span), vit.patch_size).flatten(2))
        x, rope = x + _places(self.places[0], self.places[1], x), _AxialRope(x, vit)
        for layer in self.layers:
            x = layer(x, rope)
        # In float32: these outgrow float16, and the bias takes most of them away.
        pooled = squares(x.float(), vit.pooling_kernel_size).mean((2, 3)) * vit.hidden_size**0.5
        if self.moments is not None:
            bias, scale = self.moments.float().chunk(2)
            pooled = (pooled - bias) * scale
        return self.project(_unit(pooled.flatten(0, 1), vit.rms_norm_eps).to(x.dtype))


class PatchTower:
    """Each token's pixels are projected alone. The language model does all the seeing."""

    def __init__(
        self,
        vit: PatchEmbedding,
        images: Preprocessor,
        max_tokens: int,
        width: int,
        tensors: Tensors,
    ) -> None:
        hidden, patch_values = vit.mm_embed_dim, 3 * vit.token_pixels**2
        self.vit = vit
        self.pixel_norm = tensors.layer_norm("patch_ln1", patch_values, _LAYER_NORM_EPS)
        self.embed = tensors.dense(patch_values, hidden, "patch_dense")
        self.pixels = Pixels(images, self.embed.weight)
        self.patch_norm = tensors.layer_norm("patch_ln2", hidden, _LAYER_NORM_EPS)
        self.places = tensors.stack(["pos_embedding"], vit.mm_posemb_size, 2 * hidden)
        self.place_norm = tensors.layer_norm("pos_norm", hidden, _LAYER_NORM_EPS)
        self.project = tensors.dense(hidden, width, "embedding_projection", has_bias=False)
        self.working_values = max_tokens * (6 * patch_values + 6 * hidden + 2 * width)

    def encode(self, span: Span) -> Tensor:
        patches = squares(self.pixels(span), self.vit.token_pixels).flatten(2)
        x = self.patch_norm(self.embed(self.pixel_norm(patches)))
        by_column, by_row = self.places.chunk(2, dim=1)
        x = self.place_norm(x + _places(by_column, by_row, x))
        return self.project(_unit(x.flatten(0, 1), self.vit.rms_norm_eps))


def _places(by_column: Tensor, by_row: Tensor, grid: Tensor) -> Tensor:
    return by_column[: grid.shape[1]] + by_row[: len(grid), None]


def _unit(x: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=eps)


def _from_minus_one(images: Preprocessor) -> Preprocessor:
    """The tower takes 2 x - 1 of what its processor gives."""
    _, means, deviations = images.normalization
    return structs.replace(
        images,
        do_normalize=True,
        image_mean=tuple(m + s / 2 for m, s in zip(means, deviations, strict=True)),
        image_std=tuple(s / 2 for s in deviations),
    )
