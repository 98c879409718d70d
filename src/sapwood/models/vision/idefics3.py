"""Idefics3 and SmolVLM: tiles that are named in the text, and then the whole image as one more."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from msgspec import Struct
from PIL.Image import Image, Resampling

from sapwood.models.config_files import Count, convert
from sapwood.models.vision.family import (
    TokenId,
    TowerInput,
    Vision,
    language_model,
    nested_text_config,
)
from sapwood.models.vision.pixels import Size, read_preprocessor
from sapwood.models.vision.vit import Vit
from sapwood.protocol.clip import Clip, Modality
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

if TYPE_CHECKING:
    from sapwood.models.vision.towers.layers import Tensors, Tower

_AROUND = "<fake_token_around_image>"
_MAX_EDGE = 4096


class _Idefics3Vit(Vit, kw_only=True):
    hidden_size: Count = 1152
    num_attention_heads: Count = 16
    patch_size: Count = 32


class _Idefics3Config(Struct, kw_only=True):
    vision_config: _Idefics3Vit
    image_token_id: TokenId = 128257
    scale_factor: Count = 2  # a feature joins a square of patches with this side


class Idefics3(Vision):
    renames: ClassVar = {
        "model.text_model.": "model.",
        "model.vision_model.": "tower.vit.",
        "model.connector.modality_projection.proj.": "tower.projector.",
    }

    def __init__(self, raw: dict[str, Any], settings: ModelSettings) -> None:
        config, text = convert(raw, _Idefics3Config), nested_text_config(raw, settings)
        self.text_config = language_model(text, str(text.get("model_type", "llama")))
        self.placeholders = {"image": config.image_token_id}
        self.vit, self.scale = config.vision_config, config.scale_factor
        self.preprocessor = read_preprocessor(raw, settings, resample=Resampling.LANCZOS)
        tile = self.preprocessor.max_image_size
        edge = self.preprocessor.edges.longest_edge
        if edge is None or tile is None or tile.longest_edge != self.vit.image_size:
            raise StartupError(
                "the model's image processor needs a size.longest_edge, and a "
                f"max_image_size.longest_edge of {self.vit.image_size}, as its tower takes"
            )
        if self.vit.side % self.scale:
            raise StartupError("the model's scale_factor must divide its tower's rows of patches")
        self._edge = edge

    @property
    def sight(self) -> object:
        return self.vit, self.scale, self._edge, self.preprocessor.effects

    def lay_out(self, clip: Clip, modality: Modality) -> Iterator[TowerInput | str]:
        tile, resize = self.vit.image_size, self.preprocessor.resize
        for frame in clip.frames:
            image, text = resize(frame, self._scaled(frame.size)), ""
            if modality == "image" and self.preprocessor.do_image_splitting:
                image = resize(image, _in_whole_tiles(image.size, tile))
                if max(image.size) > tile:
                    yield from self._tiles(image)
                    text = "\n\n"
            yield f"{text}{_AROUND}<global-img>"
            yield self._features(resize(image, (tile, tile)))
            yield _AROUND

    def _tiles(self, image: Image) -> Iterator[TowerInput | str]:
        tile = self.vit.image_size
        for row, top in enumerate(range(0, image.height, tile), 1):
            for column, left in enumerate(range(0, image.width, tile), 1):
                line_end = "\n" if row > 1 and column == 1 else ""
                yield f"{line_end}{_AROUND}<row_{row}_col_{column}>"
                yield self._features(image.crop((left, top, left + tile, top + tile)))

    def _features(self, tile: Image) -> TowerInput:
        return TowerInput((self.vit.side // self.scale) ** 2, {"pixels": np.asarray(tile)})

    def _scaled(self, size: Size) -> Size:
        """The longer edge becomes the processor's, and the other is rounded up to be even."""
        size = _with_longer_edge(size, self._edge, multiple=2)
        return _with_longer_edge(size, _MAX_EDGE) if max(size) > _MAX_EDGE else size

    def _tower(self, tensors: "Tensors") -> "Tower":
        from sapwood.models.vision.towers.idefics3 import Idefics3Tower

        return Idefics3Tower(self.vit, self.preprocessor, self.scale, self.text_width, tensors)


def _with_longer_edge(size: Size, edge: int, multiple: int = 1) -> Size:
    """The other edge is cut to a whole number, and then raised to a `multiple`."""
    aspect = size[0] / size[1]
    other = int(edge / aspect if aspect >= 1 else edge * aspect)
    other = max(1, other + -other % multiple)
    return (edge, other) if aspect >= 1 else (other, edge)


def _in_whole_tiles(size: Size, tile: int) -> Size:
    return _with_longer_edge(size, math.ceil(max(size) / tile) * tile, multiple=tile)
