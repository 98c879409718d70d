"""Decodes video files, in a process of their own: a crash or a stall in FFmpeg ends only that."""

import base64
import importlib.util
import io
import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from PIL import Image

from sapwood.protocol.clip import Clip
from sapwood.text.media import MediaError
from sapwood.text.media.images import Admit

VIDEO_PREFIX = "video:"
TIMEOUT_S = 120.0
_DECODER = Path(__file__).with_name("video_decoder.py")
_CLIENT_MAX_PIXELS = 1 << 26
# HEIC and AVIF pictures look like MP4, and would be read as a video of their first tile.
_STILL_BRANDS = (b"heic", b"heix", b"mif1", b"avif")


def container_of(data: bytes) -> str | None:
    """FFmpeg's name for the format. It is never left to guess: some formats name other files."""
    if data[4:8] in (b"ftyp", b"moov", b"mdat", b"wide"):
        return None if data[8:12] in _STILL_BRANDS else "mov"
    if data.startswith(b"\x1a\x45\xdf\xa3"):
        return "matroska"
    if data.startswith(b"RIFF") and data[8:12] == b"AVI ":
        return "avi"
    return "gif" if data.startswith(b"GIF8") else None


@contextmanager
def open_video(data: bytes, max_frames: int, max_pixels: int, admit: Admit) -> Iterator[Clip]:
    """Evenly spaced frames, from the first to the last."""
    if (container := container_of(data)) is None:
        raise MediaError("is not a video in one of the formats MP4, MOV, WebM, MKV, AVI and GIF")
    if importlib.util.find_spec("av") is None:
        raise MediaError("is a video file, which needs PyAV: pip install 'sapwood[video]'")
    arguments = [container, len(data), max_frames, max_pixels]
    with subprocess.Popen(
        [sys.executable, "-P", _DECODER, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as decoder:
        timer = threading.Timer(TIMEOUT_S, decoder.kill)
        timer.daemon = True
        timer.start()
        try:
            yield _clip(decoder, data, max_pixels, admit)
        finally:
            timer.cancel()
            decoder.kill()


def video_text(data: bytes, num_frames: int) -> str:
    """A video file as `image_data` takes its frames. The last is repeated if there are too few."""
    files = []
    try:
        with open_video(data, num_frames, _CLIENT_MAX_PIXELS, lambda *_: None) as clip:
            for frame in clip.frames:
                frame.save(file := io.BytesIO(), "PNG", compress_level=1)
                files.append(file.getvalue())
    except MediaError as error:
        raise MediaError(f"the file {error}") from None
    files += files[-1:] * (num_frames - len(files))
    return VIDEO_PREFIX + base64.b64encode(b"".join(files)).decode()


def _clip(decoder: "subprocess.Popen[bytes]", data: bytes, max_pixels: int, admit: Admit) -> Clip:
    assert decoder.stdin and decoder.stdout
    output = decoder.stdout
    failure = MediaError(
        f"is a video that cannot be decoded within {TIMEOUT_S:.0f} s and {max_pixels} pixels a "
        "frame: send a whole, shorter or smaller one, in H.264, H.265, VP8, VP9, AV1 or MPEG-4"
    )
    with suppress(BrokenPipeError), decoder.stdin:
        decoder.stdin.write(data)
    try:
        width, height, num_frames, interval_s = json.loads(output.readline(256))
    except ValueError:
        raise failure from None
    admit(width, height, num_frames)

    def frames() -> Iterator[Image.Image]:
        for _ in range(num_frames):
            if len(pixels := output.read(3 * width * height)) < 3 * width * height:
                raise failure
            yield Image.frombytes("RGB", (width, height), pixels)

    return Clip(frames(), num_frames, interval_s)
