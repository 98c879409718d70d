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
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_SCHEMA_PART = re.compile(
    rf"\\k<\w+>|\[\^?\](?![^\[]*\])|{_PART.pattern}|{_LOOKAROUND.pattern}|.", re.DOTALL
)
_IN_CLASS = re.compile(r"(?P<set>\\[dswDSW]-)|\\.|\[", re.DOTALL)
_ANY = r"[\s\S]"
_ASCII_CLASSES = {r"\d": "0-9", r"\w": "_A-Za-z0-9"}
_IN_PYTHON = {"$": r"\Z", "[^]": _ANY, **{f"\\{x}": f"(?a:\\{x})" for x in "bBdDwW"}}


def widened(pattern: str) -> str:
    """A schema's pattern without lookaround, `\\b` and backreferences. It matches no less."""
    kept, depth = [], 0  # inside a lookaround
    for part in _SCHEMA_PART.findall(pattern):
        if depth or _LOOKAROUND.fullmatch(part):
            depth += part.startswith("(") - (part == ")")
        elif re.fullmatch(r"\\[1-9]|\\k<\w+>", part):
            kept.append(f"(?:{_ANY}*)")
        elif part.startswith("["):
            kept.append(_ANY if part == "[^]" else "[" + _IN_CLASS.sub(_escaped, part[1:]))
        elif part not in (r"\b", r"\B"):
            kept.append(part)
    return "".join(kept)


def _escaped(part: re.Match[str]) -> str:
    """Inside a class, JavaScript takes these for themselves, and Rust does not."""
    return {"[": r"\["}.get(part[0], part[0].replace("-", r"\-") if part["set"] else part[0])


def python_pattern(pattern: str) -> str:
    """A schema's pattern, which is JavaScript's, as the `regex` package has to be told it."""

    def respelled(part: str) -> str:
        if part.startswith("[") and part != "[^]":
            return _ESCAPE.sub(lambda escape: _ASCII_CLASSES.get(escape[0], escape[0]), part)
        return f"(?P={part[3:-1]})" if part.startswith(r"\k<") else _IN_PYTHON.get(part, part)

    pattern = "".join(map(respelled, _SCHEMA_PART.findall(pattern)))
    return re.sub(r"\\u\{(\w+)\}|\\.", lambda x: f"\\U{x[1]:0>8}" if x[1] else x[0], pattern)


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
