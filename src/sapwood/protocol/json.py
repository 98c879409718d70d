"""JSON objects, and files that have one to a line."""

from typing import Any

Json = dict[str, Any]


def on_one_line(encoded: bytes) -> bytes:
    """JSON allows these characters raw, but `str.splitlines` would cut a record at them."""
    for separator in "\x85\u2028\u2029":
        encoded = encoded.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return encoded
