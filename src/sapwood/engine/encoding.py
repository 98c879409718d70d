"""Tokenizes in bounded memory. The library takes some 300 bytes a character while it works."""

from collections.abc import Iterable, Iterator

from sapwood.text.tokenizer import Tokenizer

CHARACTERS_AT_ONCE = 1 << 18


def encode_lazily(
    tokenizer: Tokenizer, texts: Iterable[str], *, add_special_tokens: bool
) -> Iterator[list[int]]:
    """A group at a time: the caller can refuse an early text before later ones cost anything."""
    group: list[str] = []
    num_characters = 0
    for text in texts:
        group.append(text)
        num_characters += len(text)
        if num_characters >= CHARACTERS_AT_ONCE:
            yield from tokenizer.encode(group, add_special_tokens=add_special_tokens)
            group, num_characters = [], 0
    yield from tokenizer.encode(group, add_special_tokens=add_special_tokens)


def overlong_start(tokenizer: Tokenizer, text: str, max_tokens: int) -> str | None:
    """A start of a huge text that alone has far over `max_tokens`, so the rest need not be read.

    The margin leaves the cut too distant to change any of the tokens that fit.
    """
    size = CHARACTERS_AT_ONCE
    while size < len(text):
        (ids,) = tokenizer.encode([text[:size]])
        if len(ids) > 2 * max_tokens:
            return text[:size]
        size *= 4
    return None
