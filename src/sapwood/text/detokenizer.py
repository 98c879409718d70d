"""Turns an output's tokens into text as they arrive."""

import codecs
from collections.abc import Iterable

from sapwood.text.tokenizer import Tokenizer


class Detokenizer:
    """The text is the tokens' bytes read as UTF-8, so it does not depend on how they are grouped.

    An output continues its prompt: a space that opens it is kept.
    """

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._unfinished = b""  # the first bytes of a character

    def add(self, token_ids: Iterable[int]) -> str:
        """The characters that these tokens complete. Bytes that can form none become U+FFFD."""
        data = self._unfinished + self._tokenizer.join_bytes(
            token_ids, skip_special_tokens=self._skip_special_tokens
        )
        text, num_used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[num_used:]
        return text

    def flush(self) -> str:
        """Ends the text: U+FFFD if it stops inside a character."""
        rest, self._unfinished = self._unfinished, b""
        return rest.decode(errors="replace")
