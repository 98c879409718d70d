"""Turns each form that `image_data` and `video_data` take into a clip."""

import binascii
import os
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from PIL.Image import Image

from sapwood.protocol.clip import Clip
from sapwood.protocol.settings import ModelSettings
from sapwood.text.media import MediaError
from sapwood.text.media.fetch import Fetcher
from sapwood.text.media.images import read_image, read_pngs
from sapwood.text.media.video import VIDEO_PREFIX, container_of, open_video

MAX_FILE_BYTES = 128 << 20
MAX_ASPECT_RATIO = 200
FETCH_TIMEOUT_S = 30.0

# Sums over a request, so that a small body cannot claim much memory or time.
MAX_TOTAL_FILE_BYTES = 512 << 20
MAX_TOTAL_PIXELS = 1 << 31
MAX_TOTAL_RESIZED_BYTES = 1 << 30
MAX_TOTAL_S = 180.0

# An image may take 1 GB while it is decoded and resized. Videos are slow, so they queue apart.
_IMAGE_DECODERS = threading.BoundedSemaphore(4)
_VIDEO_DECODERS = threading.BoundedSemaphore(2)


class MediaReader:
    """Serves one request, and keeps its totals unless it is trusted."""

    def __init__(self, settings: ModelSettings, *, is_trusted: bool = False) -> None:
        self._settings = settings
        self._is_trusted = is_trusted
        self._totals: dict[str, float] = {}

    @contextmanager
    def open(self, item: object, max_frames: int, *, as_video: bool) -> Iterator[tuple[Clip, bool]]:
        """The clip, and whether the item was a video. `max_frames` are taken from a video file.

        `as_video` tells what a GIF is. Any other format tells that itself.
        """
        is_frames = isinstance(item, str) and item.startswith(VIDEO_PREFIX)
        with self._timed():
            source = item if isinstance(item, Image) else self._bytes(item)
        container = container_of(source) if isinstance(source, bytes) else None
        if isinstance(source, bytes) and is_frames:
            with _VIDEO_DECODERS, self._timed():
                yield read_pngs(source, self._admit), True
        elif isinstance(source, bytes) and container and (as_video or container != "gif"):
            limits = max_frames, self._settings.max_image_pixels, self._admit
            with _VIDEO_DECODERS, self._timed(), open_video(source, *limits) as clip:
                yield clip, True
        else:
            with _IMAGE_DECODERS, self._timed():
                yield Clip(iter([read_image(source, self._admit)]), 1), False

    def keep(self, num_bytes: int) -> None:
        """Counts resized pixels, which are held until the request ends."""
        self._spend(num_bytes, MAX_TOTAL_RESIZED_BYTES, "bytes of resized pixels")

    def _bytes(self, item: object) -> bytes:
        if isinstance(item, os.PathLike):
            data = self._file(os.fspath(item))
        elif isinstance(item, bytes | bytearray | memoryview):
            data = bytes(item)
        elif isinstance(item, str):
            data = self._named(item)
        else:
            raise MediaError(f"must be a string, such as a data URL, not {type(item).__name__}")
        if len(data) > MAX_FILE_BYTES:
            raise MediaError(f"is over {MAX_FILE_BYTES >> 20} MiB: send a smaller file")
        self._spend(len(data), MAX_TOTAL_FILE_BYTES, "bytes of media files")
        return data

    def _named(self, text: str) -> bytes:
        start = text[:8].lower()
        if text.startswith(VIDEO_PREFIX):
            return _from_base64(text.removeprefix(VIDEO_PREFIX))
        if start.startswith("data:"):
            header, _, content = text.partition(",")
            if not header.lower().endswith(";base64"):
                raise MediaError("is a data URL without base64: write data:image/png;base64,...")
            return _from_base64(content)
        if start.startswith("file://"):
            return self._file(unquote(text[len("file://") :]))
        if "://" in text[:16]:
            fetcher = Fetcher(self._settings.allowed_media_domains)
            return fetcher.fetch(text, MAX_FILE_BYTES, FETCH_TIMEOUT_S)
        # Base64 has no dot, though a JPEG's starts with a slash.
        return self._file(text) if "." in text else _from_base64(text)

    def _file(self, name: str) -> bytes:
        flag = "--allowed-local-media-path"
        if not self._settings.allowed_local_media_path:
            raise MediaError(f"is a path, and those are off: send a data URL, or start with {flag}")
        try:
            folder = Path(self._settings.allowed_local_media_path).expanduser().resolve()
            path = (folder / name).resolve()
            if path.is_relative_to(folder) and stat.S_ISREG(path.stat().st_mode):
                with path.open("rb") as file:
                    return file.read(MAX_FILE_BYTES + 1)
        except (OSError, ValueError, RuntimeError):  # the last is a loop of links
            pass
        # One answer for all, so that it tells nothing of what lies outside.
        raise MediaError(f"is not a file that can be read inside {flag}")

    def _admit(self, width: int, height: int, num_frames: int) -> None:
        limit = self._settings.max_image_pixels
        if not 0 < width * height <= limit:
            problem = f"is {width}x{height}, but --max-image-pixels allows 1 to {limit} pixels"
            raise MediaError(f"{problem}: resize it")
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            problem = f"is {width}x{height}, but no side may be {MAX_ASPECT_RATIO} times the other"
            raise MediaError(f"{problem}: crop it")
        self._spend(width * height * num_frames, MAX_TOTAL_PIXELS, "pixels")

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started_s = time.monotonic()
        yield
        self._spend(time.monotonic() - started_s, MAX_TOTAL_S, "seconds of fetching and decoding")

    def _spend(self, amount: float, limit: float, unit: str) -> None:
        self._totals[unit] = self._totals.get(unit, 0) + amount
        if self._totals[unit] > limit and not self._is_trusted:
            raise MediaError(f"takes the request over {limit:.0f} {unit}: split it, or send less")


def _from_base64(text: str) -> bytes:
    """Line breaks, and a lack of padding, do no harm."""
    try:
        digits = text.encode("ascii").translate(None, b" \t\r\n").rstrip(b"=")
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except ValueError:
        raise MediaError("is not valid base64, a data URL, a URL or a file's path") from None
