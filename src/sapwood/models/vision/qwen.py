"""What Qwen's vision families share: grids of any shape, whose tokens have three positions."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from sapwood.models.config_files import convert
from sapwood.models.vision.family import TokenId, TowerInput, Vision
from sapwood.models.vision.pixels import Size, read_preprocessor
from sapwood.models.vision.vit import GridVit
from sapwood.protocol.clip import Clip
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

V = TypeVar("V", bound=GridVit)

# As Qwen samples video: two frames a second, of at most this many tokens for each pair.
DEFAULT_INTERVAL_S = 0.5
_MAX_FRAME_TOKENS = 768


class _Placeholders(Struct):
    image_token_id: TokenId = 151655
    video_token_id: TokenId = 151656


class QwenVision(Vision, Generic[V]):
    num_video_frames = 32
    pixel_defaults: ClassVar[dict[str, object]] = {}  # for what the image processor leaves out
    renames: ClassVar = {
        "visual.": "tower.",
        "model.visual.": "tower.",
        "model.language_model.": "model.",
    }

    def __init__(self, raw: dict[str, Any], settings: ModelSettings, vit: V) -> None:
        ids = convert(raw, _Placeholders)
        self.placeholders = {"image": ids.image_token_id, "video": ids.video_token_id}
        self.vit = vit
        self.preprocessor = preprocessor = read_preprocessor(
            raw, settings, None, **self.pixel_defaults
        )
        self._min_pixels = preprocessor.min_pixels or preprocessor.edges.shortest_edge or 56 * 56
        self._max_pixels = preprocessor.max_pixels or preprocessor.edges.longest_edge or 1003520
        self._max_frame_pixels = min(self._max_pixels, _MAX_FRAME_TOKENS * vit.token_pixels**2)
        if self._min_pixels > self._max_pixels:
            raise StartupError("the model's image processor has min_pixels above max_pixels")

    @property
    def sight(self) -> object:
        vit = asdict(self.vit) | {"rope_parameters": self.vit.rope_theta}
        return vit, self._min_pixels, self._max_pixels, self.preprocessor.effects

    def _grids(self, clip: Clip, new_size: Callable[[Size], Size]) -> Iterator[TowerInput]:
        """One for each patch's worth of frames, at time 0."""
        frames = (np.asarray(self.preprocessor.resize(x, new_size(x.size))) for x in clip.frames)
        while group := list(islice(frames, self.vit.temporal_patch_size)):
            rows, columns = (each // self.vit.token_pixels for each in group[0].shape[:2])
            positions = np.indices((1, rows, columns), np.int32).reshape(3, -1)
            yield TowerInput(rows * columns, {"pixels": np.stack(group)}, positions)

    def _scaled(self, size: Size, min_pixels: float, max_pixels: float) -> Size:
        """The nearest size in whole tokens whose area is within bounds."""
        unit, area = self.vit.token_pixels, size[0] * size[1]
        columns, rows = (round(each / unit) for each in size)
        if columns * rows * unit**2 > max_pixels:
            excess = math.sqrt(area / max_pixels)
            columns, rows = (max(1, math.floor(each / excess / unit)) for each in size)
        elif columns * rows * unit**2 < min_pixels:
            lack = math.sqrt(min_pixels / area)
            columns, rows = (math.ceil(each * lack / unit) for each in size)
        return columns * unit, rows * unit
