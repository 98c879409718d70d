"""Tokenizes in bounded time and memory. The library takes hundreds of bytes for each token."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Protocol

CHARACTERS_AT_ONCE = 1 << 18
_PIECE_CHARACTERS = 1 << 14
_SEAM_CHARACTERS = 1 << 8  # on either side of a cut
_SPARE_TOKENS = 4  # for what a cut may cost further from it


class TextEncoder(Protocol):
    def encode(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]: ...


def encode_lazily(
    encoder: TextEncoder, texts: Iterable[str], *, add_special_tokens: bool
) -> Iterator[list[int]]:
    """A group at a time: the caller can refuse an early text before later ones cost anything."""
    group: list[str] = []
    num_characters = 0
    for text in texts:
        group.append(text)
        num_characters += len(text)
        if num_characters >= CHARACTERS_AT_ONCE:
            yield from encoder.encode(group, add_special_tokens=add_special_tokens)
            group, num_characters = [], 0
    yield from encoder.encode(group, add_special_tokens=add_special_tokens)


def overlong_start(encoder: TextEncoder, text: str, max_tokens: int) -> str | None:
    """A start of a long text that alone has over `max_tokens`, so the rest need not be read.

    Pieces are counted one by one, less the tokens that cutting them apart has added. The start
    runs a piece further, so that its end changes none of the tokens that fit.
    """
    if len(text) <= 2 * _PIECE_CHARACTERS or len(text.encode()) <= max_tokens:
        return None

    @cache  # the texts with the most characters to a token repeat themselves
    def count(piece: str) -> int:
        return len(encoder.encode([piece], add_special_tokens=False)[0])

    num_tokens = 0
    for cut in range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS):
        left, right = text[cut - _SEAM_CHARACTERS : cut], text[cut : cut + _SEAM_CHARACTERS]
        added = max(0, count(left) + count(right) - count(left + right)) + _SPARE_TOKENS
        num_tokens += count(text[cut - _PIECE_CHARACTERS : cut]) - added
        if num_tokens > max_tokens:
            return text[: cut + _PIECE_CHARACTERS]
    return None
