"""Rewrites a count of counts, such as `([a-z]{1,20} " "?){1,200}`, without changing its language.

Where the gap may be empty, a run of letters can be cut into words anywhere, and the matcher follows
every way to count them: thousands at once. But cutting as late as possible makes the fewest words.
So a word that no gap follows need only be one that is full, or nearly.
"""

from sapwood.grammar.rules import (
    Alternatives,
    Character,
    Node,
    Repeat,
    RuleReference,
    Rules,
    Series,
    outside,
)

MAX_WAYS = 64  # of counting, that are left to the matcher


def with_plain_counts(rules: Rules) -> Rules:
    counts = _Counts(rules)
    return {name: counts.rewritten(body) for name, body in rules.items()}


def most_letters(node: Node, rules: Rules) -> int:
    """Of a *word*: characters of one class, so that every ending of it is such a word too. Else 0.

    Its first may be of a wider class. `node` is not recursive.
    """

    def plain(node: Node) -> Node:
        return plain(rules[node.name]) if isinstance(node, RuleReference) else node

    match plain(node):
        case Repeat(letter, 0 | 1, int(most)) if isinstance(plain(letter), Character):
            return most
        case Series([front, back]) if isinstance(rest := plain(back), Repeat) and not rest.least:
            match plain(front), plain(rest.part), rest.most:
                case Character(first), Character(later), int(most):
                    return most + 1 if outside(first + later) == outside(first) else 0
    return 0


class _Counts:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._filled_rules: dict[str, list[Node] | None] = {}

    def rewritten(self, node: Node) -> Node:
        match node:
            case Series(parts) | Alternatives(parts):
                return type(node)([*map(self.rewritten, parts)])
            case Repeat(part, least, most):
                plain = Repeat(self.rewritten(part), least, most)
                return (most and most > 1 and self._cut_late(plain, most)) or plain
        return node

    def _cut_late(self, words: Repeat, most: int) -> Node | None:
        """None unless it repeats one counted word, beside which everything may be empty."""
        parts = self._in_series(words.part, frozenset())
        needed = [each for each in parts if self._filled(each) is None]
        counted = [each for each in needed or parts if isinstance(each, Repeat) and each.most]
        if len(needed) > 1 or not counted:
            return None
        word = max(counted, key=lambda each: each.most or 0)
        assert word.most
        shortest_full = word.most - max(word.least - 1, 0)  # the next word may need some letters
        if shortest_full <= word.least or word.most * most <= MAX_WAYS:
            return None

        place = parts.index(word)
        before, after = parts[:place], parts[place + 1 :]
        ways: list[Node] = [Repeat(word.part, shortest_full, word.most)]
        if gaps := self._filled(Series([*after, *before])):
            ways.append(Series([word, Alternatives(gaps)]))
        least = words.least if needed else 0
        earlier = Repeat(Alternatives(ways), max(least - 1, 0), most - 1)
        late = Series([*before, earlier, word, *after])
        # A text that makes too few words when it is cut late may make just enough otherwise.
        return late if least == 1 else Alternatives([late, Repeat(words.part, least, least)])

    def _in_series(self, node: Node, within: frozenset[str]) -> list[Node]:
        match node:
            case Series(parts):
                return [each for part in parts for each in self._in_series(part, within)]
            case RuleReference(name) if name not in within:
                inner = self._in_series(self._rules[name], within | {name})
                is_counted = any(
                    isinstance(each, Repeat) and (each.most or 0) > 1 for each in inner
                )
                return inner if is_counted else [node]
        return [node]

    def _filled(self, node: Node) -> list[Node] | None:
        """The options for all its other texts, if it is known to admit the empty one."""
        match node:
            case RuleReference(name):
                if name not in self._filled_rules:
                    self._filled_rules[name] = None  # to itself, if it is recursive
                    self._filled_rules[name] = self._filled(self._rules[name])
                return self._filled_rules[name]
            case Repeat(_, _, 0):
                return []
            case Repeat(part, least, most):
                if (inner := self._filled(part)) is None:
                    return None if least else [Repeat(part, 1, most)]
                return [Repeat(Alternatives(inner), 1, most)] if inner else []
            case Alternatives(parts):
                pairs = [(part, self._filled(part)) for part in parts]
                if any(inner is not None for _, inner in pairs):
                    return [
                        x for part, inner in pairs for x in ([part] if inner is None else inner)
                    ]
            case Series(parts):
                options: list[Node] = []
                for place, part in enumerate(parts, 1):
                    if (inner := self._filled(part)) is None:
                        return None
                    options += [Series([Alternatives(inner), *parts[place:]])] if inner else []
                return options
        return None
