"""Moves a matcher past the start of its match, which the prompt holds already."""

import json
import re
from itertools import accumulate

from llguidance import LLMatcher, LLTokenizer

from sapwood.grammar.spelling import cut_at_special_tokens

_JSON_PART = re.compile(r'"(?:\\.|[^"\\])*+(?:"|\\?\Z)|[ \t\r\n]+|[\w.+-]+|.', re.DOTALL)
_ESCAPE = re.compile(r"\\ud[89ab]..\\ud[c-f]..|\\u(?!d[89a-f])[0-9a-f]{4}|\\.", re.IGNORECASE)
_WHOLE_WORDS = ("true", "false", "null")
# Prose has brackets too, as in "[Answer]" or "{name}".
_OPENING = re.compile(
    r'(?:\[\s*)*+(?:\{\s*(?:["}]|\Z)|(?<=[\[\s])(?:["\]]|-?\d|true|false|null|\Z))'
)
_BRACKET = re.compile(r"[\[{]+")


class DepartureError(ValueError):
    """No match starts with the text."""


def opened_json(text: str) -> str:
    """The object, array or string that the text starts with, or else one that it leaves open."""
    if re.fullmatch(r'\s*"(?:\\.|[^"\\])++\\?', text, re.DOTALL):
        return text
    place = 0
    while bracket := _BRACKET.search(text, place):
        start, place = bracket.span()
        if _OPENING.match(text, start):
            if not text[:start].strip():
                return text
            try:
                _, place = json.JSONDecoder().raw_decode(text, start)  # a part of the lead-in
            except json.JSONDecodeError:
                if _stays_open(text[start:]):
                    return text[start:]
    return ""


def _stays_open(text: str) -> bool:
    steps = ((part[0] in "[{") - (part[0] in "]}") for part in _JSON_PART.finditer(text))
    return all(accumulate(steps))


def begun_tokens(
    matcher: LLMatcher, tokenizer: LLTokenizer, special_ids: dict[str, int], text: str
) -> list[int]:
    """Consumes them. Raises DepartureError."""
    token_ids: list[int] = []
    for index, piece in enumerate(cut_at_special_tokens(text, special_ids)):
        is_token = index % 2 and matcher.validate_tokens([special_ids[piece]])
        spelled = [special_ids[piece]] if is_token else tokenizer.tokenize_str(piece)
        if (num_taken := matcher.try_consume_tokens(spelled)) < len(spelled):
            wrong = tokenizer.decode_str(spelled[num_taken:])
            raise DepartureError(
                f"no match starts with the final message, which departs from it at {wrong[:30]!r}: "
                "begin that message as the constraint would, or leave it out"
            )
        token_ids += spelled
    return token_ids


def laid_out(begun_json: str, gap: str) -> str:
    """The start of a JSON value, respelled as the grammar would have written it.

    `gap` follows each comma and colon. Whatever continues the result continues the original.
    """
    parts, text = _JSON_PART.findall(begun_json), []
    for before, part, after in zip(["", *parts], parts, [*parts[1:], ""], strict=False):
        if part.startswith('"'):
            text.append(_ESCAPE.sub(_plainly, part))
        elif part in ",:":
            text.append(part + gap if after else part)
        elif part.strip(" \t\r\n") or (_may_grow(before) and (not after or _may_grow(after))):
            text.append(part)  # without such a space, two numbers would become one
    return "".join(text)


def _may_grow(part: str) -> bool:
    return bool(re.match(r"[\w.+-]", part)) and part not in _WHOLE_WORDS


def _plainly(escape: re.Match[str]) -> str:
    try:
        return json.dumps(json.loads(f'"{escape[0]}"'), ensure_ascii=False)[1:-1]
    except ValueError:  # unfinished, or for the matcher to refuse
        return escape[0]
