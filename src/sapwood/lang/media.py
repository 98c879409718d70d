"""Reads pictures on the client, so that a server is sent data and never a path."""

import base64
import io
import os
from pathlib import Path
from typing import Any

from sapwood.lang.expressions import MediaExpr, Picture


def read_picture(picture: Picture) -> MediaExpr:
    source = picture.source
    if isinstance(source, str) and source.startswith("data:") and picture.num_frames is None:
        return MediaExpr(source)
    if isinstance(source, str | os.PathLike):
        source = Path(source).read_bytes()
    if picture.num_frames is None:
        return MediaExpr(_data_url(source))

    from sapwood.text.media.video import video_text

    return MediaExpr(video_text(source, picture.num_frames))


def split_data_url(url: str) -> tuple[str, str]:
    """Its media type and its base64."""
    header, _, encoded = url.partition(",")
    return header.removeprefix("data:").partition(";")[0], encoded


def _data_url(source: Any) -> str:
    from PIL import Image, UnidentifiedImageError

    if isinstance(source, Image.Image):
        buffer = io.BytesIO()
        (source if source.mode in ("RGB", "RGBA", "L", "P") else source.convert("RGB")).save(
            buffer, "PNG"
        )
        source = buffer.getvalue()
    if not isinstance(source, bytes | bytearray):
        raise TypeError(f"image: give a path, bytes or a PIL image, not a {type(source).__name__}")
    try:
        with Image.open(io.BytesIO(source)) as opened:  # reads the header alone
            kind = "JPEG" if opened.format == "MPO" else opened.format  # cameras' JPEGs are MPO
    except UnidentifiedImageError:
        raise ValueError("image: the data is not an image in any known format") from None
    return f"data:image/{str(kind).lower()};base64,{base64.b64encode(source).decode()}"
