"""Images and videos for tests, in the forms that requests carry."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import Image

# "Chelsea", photographed by Stefan van der Walt (CC0), from scikit-image's data, saved as a JPEG.
CAT = Path(__file__).with_name("cat.jpg")


def noise(width, height, seed=0):
    """Blotches, which unlike single pixels survive being shrunk."""
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 11, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def frames(count, width=50, height=30):
    return [noise(width, height, seed) for seed in range(100, 100 + count)]


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(content):
    data = content if isinstance(content, bytes) else file_of(content)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def as_pngs(frames):
    return "video:" + base64.b64encode(b"".join(map(file_of, frames))).decode()


def as_entry(media):
    """An image, or a list of frames, as `image_data` takes it."""
    return as_pngs(media) if isinstance(media, list) else data_url(media)


def video_file(frames, format="mp4", codec="libx264", rate=10, has_sound=False):
    import av

    with av.open(file := io.BytesIO(), "w", format) as container:
        stream = container.add_stream(codec, rate)
        (stream.width, stream.height), stream.pix_fmt = frames[0].size, "yuv420p"
        if has_sound:
            sound = container.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
            silence.sample_rate = 8000
            container.mux(sound.encode(silence) + sound.encode())
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return file.getvalue()
