"""An image or a video, on its way from a decoder to a model's preprocessing."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from PIL.Image import Image

Modality = Literal["image", "multi-images", "video"]


class Clip(NamedTuple):
    """An image is a clip of one frame."""

    frames: Iterator["Image"]  # upright, RGB and of one size; each is decoded when it is asked for
    num_frames: int
    interval_s: float | None = None  # between frames, where the source tells
