"""Gemma 3's tower: SigLIP's encoder, and a projection of the mean of each square of its patches."""

import torch.nn.functional as F
from torch import Tensor

from sapwood.models.vision.pixels import Preprocessor
from sapwood.models.vision.towers.layers import Pixels, Tensors, squares
from sapwood.models.vision.towers.vit import VitEncoder
from sapwood.models.vision.vit import Vit
from sapwood.protocol.request import Span


class Gemma3Tower:
    def __init__(
        self, vit: Vit, preprocessor: Preprocessor, pooled_side: int, width: int, tensors: Tensors
    ) -> None:
        hidden = vit.hidden_size
        self.vit, self.pooled_side = vit, pooled_side
        self.encoder = VitEncoder(vit, [vit.num_hidden_layers], tensors)
        self.pixels = Pixels(preprocessor, self.encoder.places.weight)
        self.norm = tensors.layer_norm("vit.post_layernorm", hidden, vit.layer_norm_eps)
        self.gain_less_one = tensors.stack(["projector.mm_soft_emb_norm.weight"], hidden)
        self.projection = tensors.stack(["projector.mm_input_projection_weight"], hidden, width)
        self.working_values = self.encoder.values_per_tile

    def encode(self, span: Span) -> Tensor:
        side, eps = self.vit.side, self.vit.layer_norm_eps
        grid = self.norm(self.encoder(self.pixels(span)[None])).view(side, side, -1)
        pooled = squares(grid.float(), self.pooled_side).mean((2, 3)).flatten(0, 1)
        normed = F.rms_norm(pooled, pooled.shape[1:], 1 + self.gain_less_one.float(), eps)
        return normed.to(grid.dtype) @ self.projection
