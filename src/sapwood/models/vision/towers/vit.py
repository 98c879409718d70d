"""The vision transformer of CLIP and SigLIP."""

import torch
from torch import Tensor

from sapwood.models.vision.towers.layers import ACTIVATIONS, Tensors, attend, squares
from sapwood.models.vision.vit import Vit


class _VitLayer:
    def __init__(self, vit: Vit, name: str, tensors: Tensors) -> None:
        width, inner, eps = vit.hidden_size, vit.intermediate_size, vit.layer_norm_eps
        self.num_heads = vit.num_attention_heads
        self.attention_norm = tensors.layer_norm(f"{name}.layer_norm1", width, eps)
        self.qkv = tensors.dense(width, width, *(f"{name}.self_attn.{x}_proj" for x in "qkv"))
        self.output = tensors.dense(width, width, f"{name}.self_attn.out_proj")
        self.mlp_norm = tensors.layer_norm(f"{name}.layer_norm2", width, eps)
        self.up = tensors.dense(width, inner, f"{name}.mlp.fc1")
        self.activation = ACTIVATIONS[vit.hidden_act]
        self.down = tensors.dense(inner, width, f"{name}.mlp.fc2")

    def __call__(self, x: Tensor) -> Tensor:
        x = x + self.output(attend(self.qkv(self.attention_norm(x)), self.num_heads))
        return x + self.down(self.activation(self.up(self.mlp_norm(x))))


class VitEncoder:
    """Gives its states after each of `depths` layers, side by side. Later layers are not loaded."""

    def __init__(self, vit: Vit, depths: list[int], tensors: Tensors) -> None:
        width, num_tokens = vit.hidden_size, vit.side**2 + vit.has_class_token
        self.patch_size, self.depths = vit.patch_size, depths
        self.embed = tensors.dense(
            3 * vit.patch_size**2,
            width,
            "vit.embeddings.patch_embedding",
            has_bias=not vit.has_class_token,
        )
        self.places = tensors.table("vit.embeddings.position_embedding", num_tokens, width)
        self.class_token = None
        if vit.has_class_token:
            self.class_token = tensors.stack(["vit.embeddings.class_embedding"], width)
            # The misspelling is the checkpoints'.
            self.first_norm = tensors.layer_norm("vit.pre_layrnorm", width, vit.layer_norm_eps)
        self.layers = [
            _VitLayer(vit, f"vit.encoder.layers.{index}", tensors) for index in range(max(depths))
        ]
        for index in range(max(depths), vit.num_hidden_layers):
            _VitLayer(vit, f"vit.encoder.layers.{index}", tensors.unloaded())
        token_values = 3 * vit.intermediate_size + (8 + 2 * len(depths)) * width
        self.values_per_tile = num_tokens * token_values + 16 * vit.image_size**2

    def __call__(self, tiles: Tensor) -> Tensor:
        """[tiles, height, width, 3] -> [tiles, tokens, depths x hidden]"""
        patches = squares(tiles, self.patch_size).movedim(-1, -3)
        x = self.embed(patches.flatten(-3).flatten(1, 2))
        if self.class_token is None:
            x = x + self.places()
        else:
            x = torch.cat([self.class_token.expand(len(x), 1, -1), x], dim=1)
            x = self.first_norm(x + self.places())
        states = {0: x}
        for depth, layer in enumerate(self.layers, 1):
            x = layer(x)
            if depth in self.depths:
                states[depth] = x
        return torch.cat([states[depth] for depth in self.depths], dim=2)
