"""Idefics3's tower: SigLIP's encoder, and a projection of each square of its patches."""

from torch import Tensor

from sapwood.models.vision.pixels import Preprocessor
from sapwood.models.vision.towers.layers import Pixels, Tensors, squares
from sapwood.models.vision.towers.vit import VitEncoder
from sapwood.models.vision.vit import Vit
from sapwood.protocol.request import Span


class Idefics3Tower:
    def __init__(
        self, vit: Vit, preprocessor: Preprocessor, scale: int, width: int, tensors: Tensors
    ) -> None:
        self.side, self.scale = vit.side, scale
        self.encoder = VitEncoder(vit, [vit.num_hidden_layers], tensors)
        self.pixels = Pixels(preprocessor, self.encoder.places.weight)
        self.norm = tensors.layer_norm("vit.post_layernorm", vit.hidden_size, vit.layer_norm_eps)
        self.project = tensors.dense(vit.hidden_size * scale**2, width, "projector", has_bias=False)
        self.working_values = self.encoder.values_per_tile

    def encode(self, span: Span) -> Tensor:
        grid = self.norm(self.encoder(self.pixels(span)[None])).view(self.side, self.side, -1)
        return self.project(squares(grid, self.scale).reshape(span.length, -1))
