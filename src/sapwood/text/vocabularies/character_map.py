"""SentencePiece's table of replacements, applied as SentencePiece applies it.

The `tokenizers` library looks up a whole grapheme by its shortest key. So it drops the second of
two accents that follow a letter, as in decomposed Vietnamese, and never joins kana to their marks.
"""

import re
import unicodedata
from collections import defaultdict

from tokenizers import Regex, normalizers

_APART = "\ufff0"  # unassigned. Neither a grapheme nor a composition reaches across it.
_COMPOSED = range(0xC0, 0x3100)  # which holds every letter with a mark, up to kana


def character_map_steps(character_map: bytes) -> list[normalizers.Normalizer]:
    """Replaces each character alone, and then joins those that spell a composed one.

    A table that folds cases thus differs from SentencePiece, which joins first, on a decomposed İ
    or iota subscript.
    """
    table = normalizers.Precompiled(character_map)
    if table.normalize_str("e\u0301") != "\xe9":  # so it is none of those made from NFKC
        return [table]
    return [
        normalizers.Replace(Regex(r"(?<=[\s\S])(?=[\p{M}\u200c\u200d])"), _APART),
        table,
        normalizers.Replace(Regex(f"{_APART}(?={_joining_mark()})"), ""),
        normalizers.NFC(),
        normalizers.Replace(_APART, ""),
    ]


def _joining_mark() -> str:
    """A pattern for the end of a key, which is a bare letter and its marks in canonical order."""
    letters_by_marks = defaultdict[str, str](str)
    for code in _COMPOSED:
        if len(key := unicodedata.normalize("NFD", chr(code))) > 1:
            letters_by_marks[_APART.join(key[1:])] += re.escape(key[0])
    keys = "|".join(f"[{letters}]{_APART}{marks}" for marks, letters in letters_by_marks.items())
    return f"[{''.join(marks[-1] for marks in letters_by_marks)}](?<={keys})"
