"""Regular expressions, from the way users write them to the way llguidance reads them."""

import re

from llguidance import LLTokenizer, regex_to_lark

from sapwood.grammar.matchers import new_matcher, problem_of

_JSON_SPACE = r"[ \t\n\r]"
# An escape, a class, a repetition, or a brace that is none of those.
_PART = re.compile(
    r"\\[pPxuU]\{\w[^{}]*\}|\\.|\[\^?\]?(?:\\.|[^\\\]])*\]|\{(?:\d+|\d*,\d*)\}|\{", re.DOTALL
)
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_IN_RUST = {"{": r"\{", r"\<": "<", r"\>": ">", r"\Z": r"\z"}


def lark_regex(pattern: str) -> str:
    """Also takes the spellings that Python has and Rust lacks.

    `\\d` becomes the ASCII digits: few programs can read those of other scripts.
    """
    if re.search(r"[*+?]\+", _PART.sub(_bare, pattern)):  # Rust would repeat the repetition
        raise ValueError("a possessive repetition, such as a++, is not supported: drop the last +")
    return f"/{regex_to_lark(_PART.sub(_in_rust, pattern), 'd')}/"


def gap_pattern(pattern: str) -> str:
    """For the gaps in JSON. Raises ValueError unless all that it matches is JSON's whitespace."""
    pattern = _PART.sub(_in_rust, pattern)
    pattern = _ESCAPE.sub(lambda escape: _JSON_SPACE if escape[0] == r"\s" else escape[0], pattern)
    if problem := _problem_with(lark_regex(pattern)):
        raise ValueError(problem)
    if not _problem_with(f"{lark_regex(pattern)} & ~/{_JSON_SPACE}*/"):
        raise ValueError("must match nothing but spaces, tabs and line ends")
    return pattern


def _bare(part: re.Match[str]) -> str:
    return "*" if part[0].startswith("{") and part[0].endswith("}") else "a"


def _in_rust(part: re.Match[str]) -> str:
    text = part[0]
    if text.startswith("["):
        return _ESCAPE.sub(_in_rust, text)
    return "{0" + text[1:] if text.startswith("{,") else _IN_RUST.get(text, text)


def _problem_with(terminal: str) -> str | None:
    """There is one if no text matches it."""
    matcher = new_matcher(LLTokenizer("byte"), f"start: TEXT\nTEXT: {terminal}")
    matcher.compute_bitmask()
    return problem_of(matcher)
