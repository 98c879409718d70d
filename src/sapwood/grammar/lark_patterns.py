"""A Lark grammar as one regular expression, which can hold a text that lies inside a JSON string.

Rules are written out in rounds, each from those of the round before. Without recursion that soon
changes nothing, and the result is exact. With it, the result admits texts as deep as fit.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

MAX_ROUNDS = 32
MAX_PATTERN_CHARACTERS = 1 << 15
_MAX_WRITTEN_CHARACTERS = 1 << 22  # over all rounds
_MAX_BRACKETS = 32  # within each other

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_REGEX = r"/(?:[^/\\\n]|\\.)+/"
_LITERAL = re.compile(rf"({_STRING})(?:\s*\.\.\s*({_STRING})|(i))?")
# A text that is never closed is one token too, or it would be read again from each quote in it.
_TOKEN = re.compile(
    rf"{_STRING}?(?:\s*\.\.\s*{_STRING}?|i\b)?|(?://|#).*|{_REGEX}?[imsux]*|->\s*\w+|%?\w[\w.-]*"
    r"|~\s*\d+(?:\s*\.\.\s*\d+)?|\{\d*(?:,\d*)?\}|\n(?![ \t\r]*[|\n])|\S"
)
_FLOAT = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]+"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": r"[0-9]+\.[0-9]*|\.[0-9]+",
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?(?:{_FLOAT})",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[_A-Za-z][_A-Za-z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}
_IGNORED = "%IGNORED"

# The patterns of rules. One is absent while no text is known to match it.
_Known = dict[str, str]


def pattern_of(grammar: str) -> str:
    """Raises ValueError, whose text says what is wrong with the grammar."""
    rules, known = _rules(grammar)
    if "start" not in rules:
        raise ValueError("has no rule named start")
    names, room = {*rules, *known}, _MAX_WRITTEN_CHARACTERS
    with suppress(_TooLargeError):
        for _ in range(MAX_ROUNDS):
            before = known.copy()
            for name, tokens in rules.items():
                expander = _RuleExpander(
                    tokens, names, before, room, _IGNORED in rules and name.islower()
                )
                if (pattern := expander.whole()) is not None:
                    known[name] = pattern
                room = expander.room
            if known == before:
                break
    if "start" not in known:
        limits = f"{MAX_ROUNDS} rules deep and {MAX_PATTERN_CHARACTERS} characters, written out"
        raise ValueError(f"admits no text within the limits of {limits}")
    return known["start"]


def _rules(grammar: str) -> tuple[dict[str, list[str]], _Known]:
    """The tokens of each rule's body, and the terminals that are imported."""
    rules: dict[str, list[str]] = {}
    imported: _Known = {}
    for statement in _statements(grammar):
        match statement:
            case ["%ignore", *body]:
                rules[_IGNORED] = [*rules[_IGNORED], "|", *body] if _IGNORED in rules else body
            case ["%import", "common", "(", *listed, ")"] if {*listed} <= {*_COMMON, ","}:
                imported |= {name: _COMMON[name] for name in listed if name != ","}
            case ["%import", path, *alias] if (name := path.removeprefix("common.")) in _COMMON:
                imported["".join(alias)[2:].strip() or name] = _COMMON[name]
            case [name, ":", *body] | ["?" | "!", name, ":", *body]:
                rules[name.partition(".")[0]] = [x for x in body if not x.startswith("->")]
            case _:
                raise ValueError(f"has a line that is not supported: {' '.join(statement):.60}")
    return rules, imported


def _statements(grammar: str) -> Iterator[list[str]]:
    tokens = [x for x in _TOKEN.findall(grammar) if not x.startswith(("//", "#"))]
    statement: list[str] = []
    for token, following in zip([*tokens, "\n"], [*tokens[1:], "\n", ""], strict=False):
        if token != "\n":
            statement.append(token)
        elif statement and following not in ("|", "\n"):
            yield statement
            statement = []


class _TooLargeError(Exception):
    pass


class _RuleExpander:
    """Writes one rule. None stands for a part that no text is known to match."""

    def __init__(
        self, tokens: list[str], names: set[str], known: _Known, room: int, ignores: bool
    ) -> None:
        self.room = room  # characters that may still be written
        self._rest = ["", *reversed(tokens)]
        self._names, self._known, self._ignores = names, known, ignores

    def whole(self) -> str | None:
        return self._alternatives("", 0)

    def _alternatives(self, closing: str, depth: int) -> str | None:
        if depth > _MAX_BRACKETS:
            raise ValueError(f"has brackets more than {_MAX_BRACKETS} deep")
        branches: list[list[str | None]] = [[]]
        while (token := self._rest.pop()) != closing:
            if token == "|":
                branches.append([])
            elif branches[-1] and (counts := _counts(token)):
                part, is_optional = branches[-1].pop(), counts.startswith(("?", "*", "{0"))
                branches[-1].append(f"(?:{part}){counts}" if part else "" if is_optional else part)
            else:
                branches[-1].append(self._part(token, depth))
            self.room -= len(token) + len((branches[-1] or [""])[-1] or "")
            if self.room < 0:
                raise _TooLargeError
        pattern = "|".join("".join(filter(None, x)) for x in branches if None not in x)
        is_known = any(None not in each for each in branches)
        return pattern if is_known and len(pattern) <= MAX_PATTERN_CHARACTERS else None

    def _part(self, token: str, depth: int) -> str | None:
        if token == "[":
            inner = self._alternatives("]", depth + 1)
            return f"(?:{inner})?" if inner else ""
        if token == "(":
            inner = self._alternatives(")", depth + 1)
            return inner and f"(?:{inner})"
        pattern = self._known.get(token) if token in self._names else _terminal(token)
        is_rule = token in self._names and token.islower()
        if pattern and self._ignores and not is_rule:
            ignored = self._known.get(_IGNORED)
            return ignored and f"(?:{pattern})(?:{ignored})*"
        return pattern and f"(?:{pattern})"


def _counts(token: str) -> str | None:
    if token.startswith("~") and token != "~":
        return "{" + ",".join(re.findall(r"\d+", token)) + "}"
    if token.startswith("{") and token != "{":
        return token.replace("{,", "{0,")
    return token if token in ("?", "*", "+") else None


def _terminal(token: str) -> str:
    if re.match(_REGEX, token):
        pattern, _, flags = token[1:].rpartition("/")
        return f"(?{flags}:{pattern})"
    if literal := _LITERAL.fullmatch(token):
        text, last, flag = _escaped(literal[1]), literal[2], literal[3]
        return f"[{text}-{_escaped(last)}]" if last else f"(?i:{text})" if flag else text
    if not token:
        raise ValueError("lacks a closing bracket")
    raise ValueError(f"has {token!r:.40}, which is neither defined nor supported")


def _escaped(literal: str) -> str:
    text: str = json.loads(
        re.sub(r"\\(?:x|(.))", lambda x: x[0] if x[1] else r"\u00", literal), strict=False
    )
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
