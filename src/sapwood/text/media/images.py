"""Decodes images. A size is read from the file's header, and judged before any pixel is."""

import io
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError, features

from sapwood.protocol.clip import Clip
from sapwood.text.media import MediaError

FORMATS: tuple[str, ...] = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
if "avif" in features.get_supported_modules():  # from Pillow 11.3 on
    FORMATS += ("AVIF",)
MAX_FRAMES = 768
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_CHUNK = struct.Struct(">I4s")  # length and type; the data and a 4-byte checksum follow
_MAX_PNG_CHUNKS = 1 << 18
_MAX_JPEG_SCANS = 1000  # each may be a few bytes, and yet is a pass over every pixel
_TILE_TAGS = 322, 323  # a TIFF's tiles' width and height
_MAX_TILE_PIXELS = 1 << 24  # unless the image has more: a tile is decoded whole

# Given a width, a height and a count of frames, raises MediaError unless they may be decoded.
Admit = Callable[[int, int, int], None]


def read_image(source: bytes | Image.Image, admit: Admit) -> Image.Image:
    """Upright and RGB. Of an animation, the first frame."""
    with _decoding():
        image = source if isinstance(source, Image.Image) else _open(source)
        admit(*image.size, 1)
        image.load()
        return _as_rgb(_upright(image))


def read_pngs(data: bytes, admit: Admit) -> Clip:
    """A video whose frames are PNG files, one after another."""
    files = _split_pngs(data)
    with _decoding():
        sizes = {_open(file).size for file in files}
    if len(sizes) > 1:
        raise MediaError("has frames of different sizes: resize them to one")
    admit(*sizes.pop(), len(files))

    def frames() -> Iterator[Image.Image]:
        for file in files:
            with _decoding():
                frame = _as_rgb(_open(file))
            yield frame

    return Clip(frames(), len(files))


def _open(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    if image.info.get("progressive") and data.count(b"\xff\xda") > _MAX_JPEG_SCANS:
        raise MediaError(f"is a progressive JPEG of over {_MAX_JPEG_SCANS} scans: save it again")
    if image.format == "TIFF":
        width, height = (image.getexif().get(tag, 1) for tag in _TILE_TAGS)
        if int(width) * int(height) > max(_MAX_TILE_PIXELS, image.width * image.height):
            raise MediaError("is a TIFF whose tiles are far larger than itself: save it again")
    return image


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except MediaError:
        raise
    except Image.DecompressionBombError:
        raise MediaError("has too many pixels: resize it") from None
    except UnidentifiedImageError:
        raise MediaError(f"is not an image in one of the formats {', '.join(FORMATS)}") from None
    except Exception:  # a damaged file can fail anywhere in a decoder
        raise MediaError("is a damaged image, or one cut short: send the whole file") from None


def _upright(image: Image.Image) -> Image.Image:
    try:
        is_turned = image.getexif().get(0x0112, 1) != 1
        return ImageOps.exif_transpose(image) if is_turned else image
    except Exception:  # as viewers do, show the pixels in spite of damaged metadata
        return image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # converting would clip every value over 255
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    elif image.mode in ("I", "F"):
        image = _stretched(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def _stretched(image: Image.Image) -> Image.Image:
    """32-bit values state no scale. White is 1 or 255, or their highest if that is more."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    low, high = min(float(values.min()), 0), float(values.max())
    white = 1 if high <= 1 and image.mode == "F" else max(high, 255)
    scale = 255 / (white - low)
    return Image.fromarray((values * scale + (0.5 - low * scale)).clip(0, 255).astype(np.uint8))


def _split_pngs(data: bytes) -> list[bytes]:
    """Follows the chunks' lengths, since pixels may spell a signature too."""
    files: list[bytes] = []
    start = end = 0
    for _ in range(_MAX_PNG_CHUNKS):
        if start == len(data) and files:
            return files
        if len(files) == MAX_FRAMES:
            raise MediaError(f"has over {MAX_FRAMES} frames: send fewer")
        end = max(end, start + len(_PNG_SIGNATURE))
        if not data.startswith(_PNG_SIGNATURE, start) or end + _PNG_CHUNK.size > len(data):
            break
        length, kind = _PNG_CHUNK.unpack_from(data, end)
        end += _PNG_CHUNK.size + length + 4
        if kind == b"IEND":
            files.append(data[start:end])
            start = end
    raise MediaError('starts with "video:", but the rest is not base64 of whole PNG files')
