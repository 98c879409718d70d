"""Every form of image and video, and every limit on them."""

import base64
import io
import os
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from sapwood.protocol.settings import ModelSettings
from sapwood.srt.utils import load_image
from sapwood.text.media import MediaError, reader, video
from sapwood.text.media.reader import MediaReader
from tests.vision.pictures import as_pngs, data_url, file_of, frames, noise, video_file

IMAGE = noise(12, 8)
PNG = file_of(IMAGE)


def read(item, max_frames=4, as_video=False, **settings):
    opened = MediaReader(ModelSettings("model", **settings)).open(
        item, max_frames, as_video=as_video
    )
    with opened as (clip, _):
        found = list(clip.frames)
    assert len(found) == clip.num_frames and {frame.mode for frame in found} == {"RGB"}
    return [np.asarray(frame).tolist() for frame in found]


def pixels(*images):
    return [np.asarray(image).tolist() for image in images]


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.fixture
def no_decoding(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("pixels were decoded"))


@pytest.mark.parametrize(
    "item",
    [
        IMAGE,
        PNG,
        data_url(PNG),
        base64.b64encode(PNG).decode().rstrip("="),
        base64.encodebytes(PNG).decode(),
        file_of(IMAGE, "BMP"),
        file_of(IMAGE, "WEBP", lossless=True),
        file_of(IMAGE, "TIFF", compression="tiff_lzw"),
    ],
    ids=["PIL", "bytes", "data URL", "unpadded", "in lines", "BMP", "WebP", "TIFF"],
)
def test_forms_of_an_image(item):
    assert read(item) == pixels(IMAGE)


def test_a_tiff_may_not_claim_huge_tiles():
    file = file_of(IMAGE, "TIFF", tiffinfo={65000: 1 << 14, 65001: 1 << 14})
    for private, tile in (65000, 322), (65001, 323):  # which Pillow does not write
        file = file.replace(struct.pack("<H", private), struct.pack("<H", tile), 1)
    with pytest.raises(MediaError, match="tiles"):
        read(file)


def test_sglangs_load_image(tmp_path):
    (path := tmp_path / "oak.png").write_bytes(PNG)
    for source in path, str(path), path.as_uri(), PNG, base64.b64encode(PNG).decode():
        image, size = load_image(source)
        assert (pixels(image), size) == (pixels(IMAGE), IMAGE.size)


def test_a_bare_jpeg_is_not_taken_for_a_path():
    jpeg = file_of(IMAGE, "JPEG")
    text = base64.b64encode(jpeg).decode()
    assert text.startswith("/") and read(text) == pixels(Image.open(io.BytesIO(jpeg)))


def test_odd_modes_are_converted():
    palette = Image.new("P", (2, 1))
    palette.putpalette([10, 20, 30, 1, 1, 1])
    palette.putpixel((1, 0), 1)
    assert read(file_of(palette, transparency=1)) == [[[[10, 20, 30], [255, 255, 255]]]]
    assert read(file_of(palette, "GIF")) == [[[[10, 20, 30], [1, 1, 1]]]]
    for mode, colour, expected in [
        ("L", 77, [77] * 3),
        ("1", 1, [255] * 3),
        ("LA", (0, 0), [255] * 3),
        ("RGBA", (255, 0, 0, 51), [255, 204, 204]),
        ("I;16", 257 * 100, [100] * 3),
    ]:
        assert read(file_of(Image.new(mode, (1, 1), colour))) == [[[expected]]]
    for mode, values in ("F", [0.2, 1]), ("I", [200, 1000]), ("I", [51, 255]):
        (wide := Image.new(mode, (2, 1))).putdata(values)
        assert read(file_of(wide, "TIFF")) == [[[[51] * 3, [255] * 3]]]
    assert read(file_of(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "JPEG")) == [[[[255, 0, 0]]]]


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_rotation(format, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    (stored,) = read(file_of(IMAGE, format))
    assert read(file_of(IMAGE, format, exif=exif)) == [np.rot90(stored, turns).tolist()]


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("", "is not an image"),
        (b"oak", "is not an image"),
        (file_of(IMAGE, "PCX"), "is not an image in one of the formats PNG"),
        (b"\0\0\0\x18ftypheic", "is not an image in one of the formats PNG"),
        (PNG[:80], "damaged"),
        ("not base64!", "not valid base64"),
        ("森", "not valid base64"),
        ("data:image/png,abc", "without base64"),
        (7, "not int"),
        ("video:", "whole PNG files"),
        ("video:" + base64.b64encode(PNG + b"x").decode(), "whole PNG files"),
        (as_pngs([IMAGE, noise(8, 12)]), "different sizes"),
        ("/a/picture.png", "start with --allowed-local-media-path"),
        ("file:///picture", "start with --allowed-local-media-path"),
        ("http://127.0.0.1/picture.png", "start with --allowed-media-domains"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_refusals(item, message):
    with pytest.raises(MediaError, match=message):
        read(item)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (png_that_claims(8000, 8000), "8000x8000, but --max-image-pixels"),
        (png_that_claims(60_000, 60_000), "too many pixels"),
        (png_that_claims(1, 201), "200 times"),
        (file_of(IMAGE, "JPEG", progressive=True) + b"\xff\xda" * 1000, "over 1000 scans"),
        ("video:" + base64.b64encode(PNG * 769).decode(), "over 768 frames"),
        ("video:" + base64.b64encode(png_that_claims(7000, 7000) * 50).decode(), "over .* pixels"),
    ],
    ids=["pixels", "bomb", "strip", "scans", "frames", "total"],
)
def test_sizes_are_refused_before_decoding(item, message, no_decoding):
    with pytest.raises(MediaError, match=message):
        read(item)


def test_totals_span_a_request_unless_it_is_trusted(monkeypatch):
    def read_thrice(one):
        for _ in range(3):
            with one.open(PNG, 1, as_video=False):
                pass

    monkeypatch.setattr(reader, "MAX_TOTAL_PIXELS", 200)
    read_thrice(MediaReader(ModelSettings("model"), is_trusted=True))
    with pytest.raises(MediaError, match="over 200 pixels"):
        read_thrice(MediaReader(ModelSettings("model")))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_a_damaged_file_is_read_or_refused(format):
    rng, whole, num_refused = random.Random(0), file_of(IMAGE, format), 0
    for _ in range(150):
        damaged = bytearray(whole[: rng.choice([None, rng.randrange(1, len(whole))])])
        for _ in range(3):
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            read(bytes(damaged), max_image_pixels=10_000)
        except MediaError:
            num_refused += 1
    assert num_refused


def test_files_are_read_only_inside_the_allowed_folder(tmp_path):
    (allowed := tmp_path / "media").mkdir()
    (beside := tmp_path / "media-private").mkdir()
    (inside := allowed / "an oak.png").write_bytes(PNG)
    (outside := beside / "oak.png").write_bytes(PNG)
    (allowed / "link.png").symlink_to(outside)
    (allowed / "loop.png").symlink_to(allowed / "loop.png")
    os.mkfifo(allowed / "pipe.png")
    for name in [inside, str(inside), inside.as_uri(), "an oak.png"]:
        assert read(name, allowed_local_media_path=allowed) == pixels(IMAGE)
    names = [
        "link.png",
        "loop.png",
        "pipe.png",
        "none.png",
        ".",
        "a\0.png",
        "../media-private/oak.png",
    ]
    for name in [outside, outside.as_uri(), *names]:
        with pytest.raises(MediaError, match="not a file that can be read inside"):
            read(name, allowed_local_media_path=allowed)


def test_pngs_are_split_by_their_chunks():
    spelt = Image.frombytes("RGB", (12, 8), (b"IEND" + PNG[:8]) * 24)
    data = file_of(spelt, compress_level=0) + PNG
    assert read("video:" + base64.b64encode(data).decode()) == pixels(spelt, IMAGE)


class TestVideoFiles:
    GREYS = [Image.new("RGB", (32, 16), (10 * number,) * 3) for number in range(22)]  # noqa: RUF012

    @pytest.fixture(autouse=True)
    def _needs_pyav(self):
        pytest.importorskip("av")

    @staticmethod
    def numbers(found):
        return [round(np.mean(frame) / 10) for frame in found]

    @pytest.mark.parametrize(
        "kind", [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("avi", "mpeg4")], ids=str
    )
    def test_frames_are_evenly_spaced(self, kind):
        assert self.numbers(read(data_url(video_file(self.GREYS, *kind)))) == [0, 7, 14, 21]

    def test_sound_is_passed_over(self):
        assert self.numbers(read(video_file(self.GREYS, has_sound=True))) == [0, 7, 14, 21]

    def test_a_gif_is_a_video_only_if_sent_as_one(self):
        gif = file_of(self.GREYS[0], "GIF", save_all=True, append_images=self.GREYS[1:3])
        assert self.numbers(read(gif)) == [0]
        assert self.numbers(read(gif, as_video=True)) == [0, 1, 2]

    def test_a_phones_rotation_is_honoured(self):
        top_is_white = Image.new("RGB", (32, 16))
        top_is_white.paste("white", (0, 0, 32, 8))
        data = bytearray(video_file([top_is_white]))
        matrix = data.index(b"tkhd") + 44  # turn a quarter clockwise
        struct.pack_into(">5i", data, matrix, 0, 1 << 16, 0, -(1 << 16), 0)
        frame = np.array(read(bytes(data))[0])
        assert frame.shape == (32, 16, 3) and frame[:, 9:].min() > 200 > 50 > frame[:, :7].max()

    def test_a_client_repeats_the_last_frame(self):
        text = video.video_text(video_file(self.GREYS[:3]), 5)
        assert self.numbers(read(text)) == [0, 1, 2, 2, 2]

    def test_refusals(self, monkeypatch):
        whole = video_file(frames(3))
        with pytest.raises(MediaError, match="cannot be decoded"):
            read(whole[:200])
        with pytest.raises(MediaError, match="1000 pixels"):
            read(whole, max_image_pixels=1000)
        with pytest.raises(MediaError, match="cannot be decoded"):
            read(video_file(frames(3), "matroska", "ffv1"))
        monkeypatch.setattr(video, "TIMEOUT_S", 0)
        with pytest.raises(MediaError, match="within 0 s"):
            read(whole)


def test_a_video_file_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setattr(video.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(MediaError, match=r"sapwood\[video\]"):
        read(b"\0\0\0\x18ftypmp42")
