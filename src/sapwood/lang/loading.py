"""What SGLang's scripts load on the client, under its names."""

import os
from pathlib import Path
from typing import Any

from PIL.Image import Image

from sapwood.protocol.settings import ModelSettings
from sapwood.text.media.reader import MediaReader

_SCHEMES = ("http://", "https://", "file://", "data:")


def load_image(image_file: str | os.PathLike[str] | bytes | Image) -> tuple[Image, tuple[int, int]]:
    """An upright RGB image and its size, from a path, a public URL, a data URL, base64 or bytes."""
    source: object = image_file
    if isinstance(source, str) and "." in source and not source.startswith(_SCHEMES):
        source = Path(source)  # base64 has no dot
    if isinstance(source, os.PathLike):
        source = Path(source).read_bytes()
    settings = ModelSettings("none", allowed_media_domains="*", allowed_local_media_path="/")
    with MediaReader(settings, is_trusted=True).open(source, 1, as_video=False) as (clip, _):
        image = next(iter(clip.frames))
    return image, image.size


def get_tokenizer(
    tokenizer_name: str,
    *,
    tokenizer_mode: str = "auto",
    tokenizer_revision: str | None = None,
    **options: Any,
) -> Any:
    """transformers' own. Code in a model's folder never runs, whatever `options` say."""
    from transformers import AutoTokenizer

    defaults = {"revision": tokenizer_revision, "use_fast": tokenizer_mode != "slow"}
    options = defaults | options | {"trust_remote_code": False}
    return AutoTokenizer.from_pretrained(tokenizer_name, **options)
