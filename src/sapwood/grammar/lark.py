"""Writes a grammar's rules in llguidance's Lark, so that they admit exactly the same texts."""

from itertools import groupby

from llguidance import LLTokenizer

from sapwood.grammar.counts import with_plain_counts
from sapwood.grammar.lexing import lexeme_parts
from sapwood.grammar.rules import (
    ROOT,
    Alternatives,
    Character,
    Node,
    Ranges,
    Repeat,
    RuleReference,
    Rules,
    Series,
    Token,
    outside,
    parts_of,
)

_SURROGATES = (0xD800, 0xDFFF)


def rules_to_lark(rules: Rules, tokenizer: LLTokenizer) -> str:
    shaper = _Shaper(with_plain_counts(rules))
    whole = lexeme_parts(
        shaper.rules, shaper.regular, lambda token_id: not tokenizer.is_special_token(token_id)
    )
    return _Writer(shaper.rules, whole, shaper.token_ids, tokenizer).lark()


class _Shaper:
    """Keeps the rules that the root uses, and gathers their regular parts into nodes."""

    def __init__(self, given: Rules) -> None:
        self.rules: Rules = {}
        self.regular: set[Node] = set()  # with no recursion and no token in them
        self.token_ids: set[int] = set()
        self._given = dict(given)
        self._shaped(RuleReference(ROOT))

    def _shaped(self, node: Node) -> Node:
        match node:
            case Character():
                return self._marked(node, True)
            case Token(token_id):
                self.token_ids.add(token_id)
                return node
            case RuleReference(name):
                if name in self._given:
                    self.rules[name] = self._shaped(_as_loop(name, self._given.pop(name)))
                # A rule that is still being shaped is recursive.
                return self._marked(node, self.rules.get(name) in self.regular)
            case Repeat(_, _, 0):
                return self._shaped(Series([]))
            case Repeat(part, least, most):
                part = self._shaped(part)
                return self._marked(Repeat(part, least, most), part in self.regular)
        parts = [*map(self._shaped, node.parts)]
        if isinstance(node, Alternatives):
            parts.sort(key=self.regular.__contains__)
        runs: list[Node] = []
        for is_regular, group in groupby(parts, self.regular.__contains__):
            run = [*group]
            runs += [self._halved(type(node), run)] if is_regular else run
        return runs[0] if len(runs) == 1 else self._marked(type(node)(runs), not runs)

    def _halved(self, kind: type[Series | Alternatives], parts: list[Node]) -> Node:
        """A balanced tree, so that most of a lexeme stays whole when it is opened at one place."""
        if not (middle := len(parts) // 2):
            return parts[0]
        if all(isinstance(part, Character) for part in parts):
            return self._marked(kind(parts), True)
        halves = [self._halved(kind, parts[:middle]), self._halved(kind, parts[middle:])]
        return self._marked(kind(halves), True)

    def _marked(self, node: Node, is_regular: bool) -> Node:
        if is_regular:
            self.regular.add(node)
        return node


def _as_loop(name: str, body: Node) -> Node:
    """`x ::= a x | b` as `a* b`. Recursion at a rule's end costs more with every character."""
    loops, exits = _by_ending(name, body)
    return (
        Series([Repeat(Alternatives(loops), 0, None), Alternatives(exits)])
        if loops and exits
        else body
    )


def _by_ending(name: str, node: Node) -> tuple[list[Node], list[Node]]:
    """The options that end in the rule `name`, less that ending, and the others."""
    match node:
        case RuleReference() if node.name == name:
            return [Series([])], []
        case Repeat(part, 0, 1):
            loops, exits = _by_ending(name, part)
            return loops, [*exits, Series([])]
        case Alternatives(parts):
            pairs = [_by_ending(name, part) for part in parts]
            return [x for loops, _ in pairs for x in loops], [x for _, ends in pairs for x in ends]
        case Series([*front, last]):
            loops, exits = _by_ending(name, last)
            if loops:
                return [Series([*front, Alternatives(loops)])], [Series([*front, x]) for x in exits]
    return [], [node]


class _Writer:
    def __init__(
        self, rules: Rules, whole: set[Node], token_ids: set[int], tokenizer: LLTokenizer
    ) -> None:
        self._rules, self._whole = rules, whole
        self._token_ids, self._tokenizer = token_ids, tokenizer
        self._names: dict[tuple[Node, bool], str] = {}
        self._pending: list[tuple[Node, bool]] = []

    def lark(self) -> str:
        lines = [f"start: {self._name(self._rules[ROOT], False)}"]
        for node, in_lexeme in self._pending:  # it grows meanwhile
            lines.append(f"{self._names[node, in_lexeme]}: {self._body(node, in_lexeme)}")
        return "\n".join(lines)

    def _name(self, node: Node, in_lexeme: bool) -> str:
        """Lark's lexemes are the names in capitals."""
        key = node, in_lexeme or node in self._whole
        if key not in self._names:
            self._names[key] = f"{'T' if key[1] else 'r'}{len(self._names)}"
            self._pending.append(key)
        return self._names[key]

    def _body(self, node: Node, in_lexeme: bool) -> str:
        match node:
            case Character(ranges):
                return f"/{_class(ranges)}/"
            case Token():
                return self._tokens(node)
            case RuleReference(name):
                return self._name(self._rules[name], in_lexeme)
            case Repeat(part, least, most):
                return f"{self._name(part, in_lexeme)}{{{least},{'' if most is None else most}}}"
        parts = _flattened(node) if in_lexeme else node.parts
        if isinstance(node, Alternatives):
            return " | ".join(self._name(part, in_lexeme) for part in parts)
        if in_lexeme:
            return " ".join(map(self._run, (list(run) for _, run in groupby(parts, type)))) or '""'
        return " ".join(self._name(part, False) for part in parts) or '""'

    def _run(self, parts: list[Node]) -> str:
        if classes := [_class(part.ranges) for part in parts if isinstance(part, Character)]:
            return f"/{''.join(classes)}/"
        return " ".join(self._name(part, True) for part in parts)

    def _tokens(self, token: Token) -> str:
        """llguidance follows only one of two sets that share a token, so no two sets here do."""
        if not token.is_negated:
            return f"<[{token.id}]>"
        named = self._token_ids - {token.id, *self._tokenizer.eos_tokens}
        apart = [(each, each) for each in (*self._token_ids, *self._tokenizer.eos_tokens)]
        rest = outside(apart, self._tokenizer.vocab_size - 1)
        sets = [",".join(f"{low}-{high}" for low, high in rest), *map(str, sorted(named))]
        return " | ".join(f"<[{each}]>" for each in sets)


def _flattened(node: Node) -> list[Node]:
    return [
        inner
        for part in parts_of(node)
        for inner in (_flattened(part) if type(part) is type(node) else [part])
    ]


def _class(ranges: Ranges) -> str:
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1] < _SURROGATES[0]:
        return rf"\x{{{ranges[0][0]:x}}}"
    ranges = outside([*outside(ranges), _SURROGATES])
    spans = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges)
    return f"[{spans}]" if spans else r"[^\s\S]"
