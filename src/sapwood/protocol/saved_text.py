"""Reads text files as people's editors and shells save them.

That is UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and any kind of line end.
"""

import codecs
import io
import json
from typing import BinaryIO

# No decoder gives a lone surrogate, so one can stand for bytes that spell nothing.
UNDECODABLE = "\udfff"
_MARK_ERRORS = "sapwood.mark"

codecs.register_error(_MARK_ERRORS, lambda error: (UNDECODABLE, error.end))


def open_text(file: BinaryIO) -> io.TextIOWrapper:
    """Reads a seekable file from its start: any line end as "\\n", bad bytes as `UNDECODABLE`.

    Without a byte order mark, UTF-16 is told by the zero byte in its first character.
    """
    file.seek(0)
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, _MARK_ERRORS)


def decode_text(raw: bytes) -> str:
    """Raises ValueError, naming the line, if some bytes spell nothing."""
    text = open_text(io.BytesIO(raw)).read()
    if (place := text.find(UNDECODABLE)) >= 0:
        number = text.count("\n", 0, place) + 1
        raise ValueError(f"line {number} is not valid text: save the file as UTF-8")
    return text
