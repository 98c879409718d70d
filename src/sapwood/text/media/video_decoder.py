"""The program that `video` runs. It imports nothing of Sapwood.

It reads a file from its input. It writes a line of JSON, [width, height, frames, seconds between
them], and then each frame's RGB bytes. On any failure it just ends.
"""

import io
import json
import sys
from collections.abc import Iterator
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer

_CODECS = ("h264", "hevc", "vp8", "vp9", "av1", "libdav1d", "mpeg4", "mjpeg", "gif")


def _open(data: bytes, container: str, max_pixels: int) -> InputContainer:
    """Opening decodes a little of each stream, so the limits must be set already."""
    limits = {"codec_whitelist": ",".join(_CODECS), "max_pixels": str(max_pixels)}
    options = limits | {"protocol_whitelist": "none"}
    file: InputContainer = av.open(io.BytesIO(data), "r", format=container, options=options)
    decoder = file.streams.video[0].codec_context
    if decoder.name not in _CODECS or decoder.width * decoder.height > max_pixels:
        sys.exit(1)
    decoder.options, decoder.thread_type = limits, "AUTO"
    return file


def _chosen_frames(file: InputContainer, indices: list[int]) -> Iterator[av.VideoFrame]:
    """The last frame stands in for any that its packets promised, and did not give."""
    frames = file.decode(video=0)
    frame, position = next(frames), 0
    for index in indices:
        for _ in range(index - position):
            frame = next(frames, frame)
        position = index
        yield frame


def decode(data: bytes, container: str, max_frames: int, max_pixels: int, out: BinaryIO) -> None:
    # Headers often lack the count of frames, or are wrong about it.
    with _open(data, container, max_pixels) as file:
        packets = (each for each in file.demux(video=0) if each.size and not each.is_discard)
        times_s = [
            float(((each.dts or 0) if each.pts is None else each.pts) * each.time_base)
            for each in packets
        ]
    count = min(max_frames, len(times_s))
    indices = np.linspace(0, len(times_s) - 1, count).astype(int).tolist()
    interval_s = (max(times_s) - min(times_s)) / max(1, count - 1)

    with _open(data, container, max_pixels) as file:
        first = None
        for number, frame in enumerate(_chosen_frames(file, indices)):
            first = first or frame  # a stream may change its size on the way
            pixels = frame.to_ndarray(width=first.width, height=first.height, format="rgb24")
            pixels = np.rot90(pixels, round(first.rotation / 90))
            if number == 0:
                height, width, _ = pixels.shape
                out.write(json.dumps([width, height, count, interval_s or None]).encode() + b"\n")
            out.write(pixels.tobytes())
            out.flush()


if __name__ == "__main__":
    name, num_bytes, most_frames, most_pixels = sys.argv[1:]
    content = sys.stdin.buffer.read(int(num_bytes))
    decode(content, name, int(most_frames), int(most_pixels), sys.stdout.buffer)
