"""A checkpoint's image processor: its settings, and the resizing that several families share.

Pixels stay 8-bit until they reach the tower, which normalises them.
"""

from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct
from PIL import Image

from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config_files import Count, convert, read_optional_json
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

PREPROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
_VIDEO_FILES = ["video_preprocessor_config.json", "processor_config.json"]
# Padding a long strip would square its length, so a longer one is shrunk first.
_MAX_PADDED_SIDE = 8192

Size = tuple[int, int]  # width, height
Positive = Annotated[float, Meta(gt=0)]


class Edges(Struct):
    width: Count | None = None
    height: Count | None = None
    shortest_edge: Count | None = None
    longest_edge: Count | None = None


class Preprocessor(Struct, kw_only=True):
    """The keys of preprocessor_config.json. Each family reads those that its own processor has."""

    image_mean: tuple[float, float, float]
    image_std: tuple[Positive, Positive, Positive]
    resample: Image.Resampling = Image.Resampling.BICUBIC
    rescale_factor: Positive = 1 / 255
    do_rescale: bool = True
    do_normalize: bool = True
    do_resize: bool = True
    do_center_crop: bool | None = None
    do_pad: bool | None = None
    do_image_splitting: bool = True
    size: Edges | Count | None = None
    max_image_size: Edges | None = None
    min_pixels: Count | None = None
    max_pixels: Count | None = None

    def __post_init__(self) -> None:
        if not self.do_resize:
            raise ValueError("`do_resize` must be true")

    @property
    def edges(self) -> Edges:
        return (
            Edges(shortest_edge=self.size) if isinstance(self.size, int) else self.size or Edges()
        )

    @property
    def effects(self) -> tuple[object, ...]:
        """Sizes aside, which each family reads in its own way."""
        switches = self.do_rescale, self.do_normalize, self.do_image_splitting
        return self.image_mean, self.image_std, self.resample, self.rescale_factor, *switches

    @property
    def normalization(self) -> tuple[float, tuple[float, ...], tuple[float, ...]]:
        """A factor for the 8-bit values, and then each colour's mean and deviation."""
        factor = self.rescale_factor if self.do_rescale else 1.0
        if not self.do_normalize:
            return factor, (0, 0, 0), (1, 1, 1)
        return factor, self.image_mean, self.image_std

    def resize(self, image: Image.Image, size: Size) -> Image.Image:
        return image.resize(size, self.resample)

    def check_fits(self, side: int) -> None:
        """Refuses settings under which `fit` would not make what the tower takes."""
        edges = self.edges
        least = edges.shortest_edge or min(edges.width or 0, edges.height or 0)
        needs_crop = (edges.width, edges.height) != (side, side)
        if least < side or (needs_crop and self.do_center_crop is False):
            raise StartupError(
                f"the size in the model's {PREPROCESSOR_FILES[0]} does not give the "
                f"{side}x{side} images that its vision tower takes"
            )

    def fit(self, image: Image.Image, side: int) -> Image.Image:
        """Resizes as the settings say, and keeps the square at the centre."""
        edges = self.edges
        if edges.shortest_edge:
            short = min(image.size)
            width, height = (edges.shortest_edge * each // short for each in image.size)
        else:
            width, height = edges.width or side, edges.height or side
        left, top = (width - side) // 2, (height - side) // 2
        return self.resize(image, (width, height)).crop((left, top, left + side, top + side))

    def pad_to_square(self, image: Image.Image) -> Image.Image:
        if (side := max(image.size)) > _MAX_PADDED_SIDE:
            width, height = (max(1, each * _MAX_PADDED_SIDE // side) for each in image.size)
            image, side = self.resize(image, (width, height)), _MAX_PADDED_SIDE
        return centred(image, (side, side), tuple(int(255 * each) for each in self.image_mean))


def centred(image: Image.Image, size: Size, colour: tuple[int, ...] = (0, 0, 0)) -> Image.Image:
    canvas = Image.new("RGB", size, colour)
    canvas.paste(image, ((size[0] - image.width) // 2, (size[1] - image.height) // 2))
    return canvas


P = TypeVar("P", bound=Preprocessor)


def read_preprocessor(
    raw: dict[str, Any], settings: ModelSettings, folder: Path | None = None, **defaults: object
) -> Preprocessor:
    """That in `folder`, or the model's own. The config's `image_processor` overrides its keys."""
    folder = folder or Checkpoint.of(settings).fetch(PREPROCESSOR_FILES)
    stated = _image_keys(raw, folder, Preprocessor)
    if not stated and "image_mean" not in defaults:
        raise StartupError(f"{folder} has no {PREPROCESSOR_FILES[0]}, which images need")
    return convert(defaults | stated, Preprocessor, PREPROCESSOR_FILES[0])


def read_own_preprocessor(raw: dict[str, Any], settings: ModelSettings, schema: type[P]) -> P:
    """For a family whose checkpoints all agree with that schema's defaults, and so need no file."""
    stated = _image_keys(raw, Checkpoint.of(settings).fetch(PREPROCESSOR_FILES), schema)
    return convert(_without_nulls(stated), schema, PREPROCESSOR_FILES[0])


def read_video_preprocessor(settings: ModelSettings, schema: type[P]) -> P:
    return convert(_without_nulls(_video_keys(settings)), schema, _VIDEO_FILES[0])


def read_video_edges(settings: ModelSettings) -> Edges:
    """The `size` of the model's video processor, if it has one."""
    return convert(_video_keys(settings).get("size") or {}, Edges, _VIDEO_FILES[0])


def _image_keys(raw: dict[str, Any], folder: Path, schema: type[Preprocessor]) -> dict[str, Any]:
    alone, combined = (read_optional_json(folder / name) for name in PREPROCESSOR_FILES)
    overrides = convert(raw.get("image_processor", {}), dict[str, Any], "image_processor")
    known = [field.name for field in msgspec.structs.fields(schema)]
    if unknown := overrides.keys() - known:
        raise StartupError(f"image_processor has no {min(unknown)}: it takes {', '.join(known)}")
    return convert(combined.get("image_processor") or alone, dict[str, Any]) | overrides


def _video_keys(settings: ModelSettings) -> dict[str, Any]:
    folder = Checkpoint.of(settings).fetch(_VIDEO_FILES)
    alone, combined = (read_optional_json(folder / name) for name in _VIDEO_FILES)
    return convert(combined.get("video_processor") or alone, dict[str, Any], _VIDEO_FILES[0])


def _without_nulls(stated: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in stated.items() if value is not None}
