"""Keeps users' text from becoming control tokens, which mark turns, calls and images.

A template returns one string, in which its own tokens look like those that a user spelled. So it
is run on *masked* values too, which have a stand-in for each character that could open or close a
token. The tokens in that string are the template's own, and only they get their ids.
"""

import re
import secrets
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import tokenizers

# An added token that is not marked special is a control token if it looks like markup...
_MARKUP = re.compile(r"\W*[<\[◁].*[^\W\d_]")
# ...and is no byte, nor one of the HTML tags that some vocabularies have as words.
_WORD = re.compile(
    r"<0x..>|</?(a|b|blockquote|body|br|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|ol"
    r"|p|pre|s|span|strong|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)
_BRACKETED = re.compile(r"[<\[◁][^<\[◁>\]▷]+[>\]▷]")  # the shape of nearly all
_BRACKET = r"([<\[◁])(?!\1)|([>\]▷])(?<!\2\2)"  # of a run, only the innermost can be a token's
# Templates look these up in a tool, so they are never masked as the inside of a token.
_SCHEMA_WORDS = frozenset(
    {"function", "name", "description", "parameters", "properties", "type", "required", "items"}
    | {"enum", "default", "title", "text", "content", "object", "array", "string"}
    | {"number", "integer", "boolean", "null"}
)
_VISIBLE = re.compile(r"\S")
_CODE_DIGITS = 7  # of a code point


def _secret() -> str:
    """Digits, which no filter of a template escapes or changes."""
    return f"{secrets.randbelow(10**15):015d}"


class Controls:
    """A tokenizer's control tokens. Any thread may use it."""

    def __init__(
        self, backend: tokenizers.Tokenizer, special_ids: Collection[int], frame: list[list[int]]
    ) -> None:
        """`frame` is what the tokenizer puts before and after a text."""
        self._backend, self._frame = backend, frame
        self._added = backend.get_added_tokens_decoder()
        self.ids: dict[str, int] = {
            token.content: token_id
            for token_id, token in self._added.items()
            if (token_id in special_ids and token.content.strip())
            or (_MARKUP.match(token.content) and not _WORD.fullmatch(token.content))
        }
        self.texts = {token_id: text for text, token_id in self.ids.items()}
        self._never_text = frozenset(self.ids.values()) - _unknown_ids(backend)
        odd = sorted((text for text in self.ids if not _BRACKETED.fullmatch(text)), key=len)
        odd_pattern = "|".join(map(re.escape, reversed(odd))) or "(?!)"
        self._token = re.compile(f"{odd_pattern}|{_BRACKETED.pattern}")
        self._risky = re.compile(f"{_BRACKET}|(?={odd_pattern})." if odd else _BRACKET, re.DOTALL)
        # A template may put a name or a schema's key between brackets of its own.
        self._insides = {_inside(text) for text in self.ids} - _SCHEMA_WORDS - {""}
        self._mark, self._alias = _secret(), _secret()
        self._stand_in = re.compile(rf"{self._mark}([0-9]{{{_CODE_DIGITS}}})")

    def masked(self, value: Any, *, only: Collection[str] | None = None) -> Any:
        """Plain data, whose strings can be part of no control token, or of none of `only`."""
        if isinstance(value, str):
            return self._masked_text(value, only)
        if isinstance(value, list | tuple):
            return [self.masked(each, only=only) for each in value]
        if isinstance(value, Mapping):
            return {self.masked(k, only=only): self.masked(v, only=only) for k, v in value.items()}
        return value

    def unmasked(self, text: str) -> str:
        return self._stand_in.sub(lambda match: chr(int(match[1]) % 0x110000), text)

    def are_own(self, text: str, token_ids: list[int], masked: str, *, is_framed: bool) -> bool:
        """Whether the masked text accounts for every control token of a text and of its ids.

        The ids count too, since a normaliser or a vocabulary can make one of other characters.
        """
        own = self._counted(masked)
        framed = own + Counter(each for part in self._frame for each in part if is_framed)
        found = Counter(filter(self._never_text.__contains__, token_ids))
        return found <= framed and (text == masked or self._counted(text) <= own)

    def aliased(self, masked: str) -> str:
        """The text for `encode`: unmasked, with secret names for the tokens that it had."""
        return self.unmasked(self._token.sub(lambda match: self._alias_of(match[0]), masked))

    def encode(self, texts: list[str], *, add_special_tokens: bool = True) -> list[list[int]]:
        """As the tokenizer would, if it knew its control tokens only by their aliases."""
        twin, own_ids = self._twin
        before, after = self._frame if add_special_tokens else ([], [])
        return [
            [*before, *(each for i in encoding.ids for each in own_ids.get(i, (i,))), *after]
            for encoding in twin.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def _counted(self, text: str) -> Counter[int]:
        return Counter(self.ids[each] for each in self._token.findall(text) if each in self.ids)

    def _masked_text(self, text: str, only: Collection[str] | None) -> str:
        if only is not None:
            for token in only:
                text = text.replace(token, self._stand_in_of(token[0]) + token[1:])
            return text
        risky = _VISIBLE if _inside(text) in self._insides else self._risky
        return risky.sub(lambda match: self._stand_in_of(match[0]), text)

    def _stand_in_of(self, character: str) -> str:
        return f"{self._mark}{ord(character):0{_CODE_DIGITS}d}"

    def _alias_of(self, text: str) -> str:
        return f"{self._alias}{self.ids[text]:07d}" if text in self.ids else text

    @cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int, list[int]]]:
        """A tokenizer that shares the vocabulary, and what those of its ids mean that differ."""
        model = self._backend.model
        twin = tokenizers.Tokenizer(model)
        twin.normalizer, twin.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        tokens = {
            token_id: tokenizers.AddedToken(
                self._alias_of(token.content),
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=False,
            )
            if token.content in self.ids
            else token
            for token_id, token in self._added.items()
        }
        twin.add_tokens([*tokens.values()])
        # A vocabulary may have a control token among its pieces, and so make it out of text.
        own_ids = {
            token_id: [piece.id for character in text for piece in model.tokenize(character)]
            for text, token_id in self.ids.items()
            if token_id in self._never_text and model.token_to_id(text) == token_id
        }
        twin_ids = {token.content: i for i, token in twin.get_added_tokens_decoder().items()}
        return twin, own_ids | {twin_ids[token.content]: [i] for i, token in tokens.items()}


def _inside(text: str) -> str:
    return text.strip().strip("<[◁>]▷|｜/").lower()


def _unknown_ids(backend: tokenizers.Tokenizer) -> set[int]:
    """What a character outside the vocabulary becomes. Text has a right to these."""
    with suppress(Exception):  # a vocabulary with no token for that raises nothing narrower
        return {piece.id for piece in backend.model.tokenize("\U0010fffd")}
    return set()
