"""Reads GBNF as llama.cpp does. Raises ValueError.

It also takes what xgrammar adds: more characters in names, more escapes, and rules that run over
several lines. None of that changes the meaning of a grammar that llama.cpp takes.
"""

import re
from collections.abc import Callable

from sapwood.grammar.rules import (
    ROOT,
    Alternatives,
    Character,
    Node,
    Repeat,
    RuleReference,
    Rules,
    Series,
    Token,
    outside,
)

MAX_REPEATS = 1_000_000

_GAP = r"(?:[ \t\r\n]|#[^\r\n]*+)*+"
_WORD = re.compile(
    rf"""(?:(?P<rule>[\w-]+){_GAP}::=
    |(?P<name>[\w-]+)
    |"(?P<literal>(?:\\.|[^"\\])*+)"
    |\[(?P<set>(?:\\.|[^\]\\])*+)\]
    |(?P<token>!?<[^>]*+>)
    |(?P<count>\{{[\s0-9,]*+\}})
    |(?P<sign>[()|.*+?]|\Z)
    ){_GAP}""".replace("\n    ", ""),
    re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_IN_LITERAL = re.compile(_CHARACTER, re.DOTALL)
_IN_SET = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_CONTROLS = dict(zip("nrtabfve0", "\n\r\t\a\b\f\v\x1b\0", strict=True))
_COUNT = re.compile(r"\{\s*(?=[0-9,])([0-9]{0,18})\s*(?:(,)\s*([0-9]{0,18})\s*)?\}")
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def read_gbnf(text: str, token_id_of: Callable[[str], int]) -> Rules:
    """`token_id_of` takes `<name>` or `<[id]>`. A rule that is defined twice keeps its last."""
    return _GbnfParser(text, token_id_of).rules()


class _GbnfParser:
    def __init__(self, text: str, token_id_of: Callable[[str], int]) -> None:
        self._text = text
        self._token_id_of = token_id_of
        self._referred: set[str] = set()
        self._start = self._end = next(re.finditer(_GAP, text)).end()
        self._kind = self._word = ""

    def rules(self) -> Rules:
        rules = {}
        try:
            self._take()
            while self._kind == "rule":
                name = self._take()
                rules[name] = self._choice()
            if self._start < len(self._text):
                raise ValueError("expected a rule, as in: name ::= ...")
        except ValueError as error:
            line = self._text.count("\n", 0, self._start) + 1
            near = self._text[self._start : self._start + 20]
            raise ValueError(f"is not valid GBNF: line {line}, at {near!r}: {error}") from None
        if missing := {ROOT, *self._referred} - rules.keys():
            raise ValueError(f"has no rule named {min(missing):.80}: define it")
        return rules

    def _take(self) -> str:
        """Gives the current word, and moves to the next."""
        taken, self._start = self._word, self._end
        if not (found := _WORD.match(self._text, self._start)):
            raise ValueError("expected a name, a literal, a class or an operator")
        self._kind = found.lastgroup or ""
        self._word, self._end = found[self._kind], found.end()
        return taken

    def _is_at(self, *signs: str) -> bool:
        return self._kind == "sign" and self._word in signs

    def _choice(self) -> Node:
        options = [self._series()]
        while self._is_at("|"):
            self._take()
            options.append(self._series())
        return options[0] if len(options) == 1 else Alternatives(options)

    def _series(self) -> Node:
        parts: list[Node] = []
        while self._kind != "rule" and not self._is_at("|", ")", ""):
            if self._kind != "count" and not self._is_at(*_REPEATS):
                parts.append(self._item())
            elif parts:
                parts[-1] = Repeat(parts[-1], *(_REPEATS.get(self._word) or _count(self._word)))
            else:
                raise ValueError("there is nothing to repeat")
            self._take()
        return parts[0] if len(parts) == 1 else Series(parts)

    def _item(self) -> Node:
        """Stops on the item's last word."""
        match self._kind, self._word:
            case "name", name:
                self._referred.add(name)
                return RuleReference(name)
            case "literal", text:
                points = map(_code_point, _IN_LITERAL.findall(text))
                return Series([Character([(point, point)]) for point in points])
            case "set", text:
                return _set(text)
            case "token", text:
                return Token(self._token_id_of(text.removeprefix("!")), text.startswith("!"))
            case "sign", ".":
                return Character(outside([]))
        self._take()
        group = self._choice()
        if not self._is_at(")"):
            raise ValueError("expected )")
        return group


def _set(text: str) -> Node:
    pairs = _IN_SET.findall(text.removeprefix("^"))
    if not pairs:  # llama.cpp reads [] and [^] as the empty text
        return Series([])
    ranges = [(_code_point(low), _code_point(high or low)) for low, high in pairs]
    return Character(outside(ranges) if text.startswith("^") else ranges)


def _code_point(spelling: str) -> int:
    if len(spelling) > 2:
        return int(spelling[2:], 16)
    if len(spelling) == 2 and spelling[1].isalnum():
        if spelling[1] not in _CONTROLS:
            raise ValueError(f"{spelling} is not an escape")
        return ord(_CONTROLS[spelling[1]])
    return ord(spelling[-1])


def _count(word: str) -> tuple[int, int | None]:
    if found := _COUNT.fullmatch(word):
        least = int(found[1] or 0)
        most = (int(found[3]) if found[3] else None) if found[2] else least
        if least <= (least if most is None else most) <= MAX_REPEATS:
            return least, most
    raise ValueError(f"a count must be {{m}}, {{m,}} or {{m,n}}, with m <= n <= {MAX_REPEATS}")
