"""Finds which parts of a grammar can be lexemes without changing its language.

llguidance matches a lexeme far faster than a rule, but greedily: it ends one only at a byte that
continues none of those under way, and never goes back. That loses a sentence only at a *clash*,
where one lexeme could end and the same byte could either follow it or continue a lexeme.

So every regular part starts as one lexeme, and those that clash are opened into smaller ones until
none does. Single characters never clash. The search runs on an automaton that admits more than the
grammar does, so it may open too much, but never too little.

One clash loses nothing: that of a word with itself, in the next round of a loop that needs only one
round. The longer word leaves a shorter one, or none. So a count of such words is opened at the
start, where it can be, and the lexer is spared every other way to count them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, reduce
from itertools import starmap, takewhile
from operator import or_
from typing import NamedTuple

from sapwood.grammar import counts
from sapwood.grammar.rules import (
    LAST_CODE_POINT,
    ROOT,
    Alternatives,
    Character,
    Node,
    Repeat,
    RuleReference,
    Rules,
    Series,
    Token,
    parts_of,
)

_MAX_STEPS = 1_000_000  # about a second of work. Past it, every lexeme is one character.
_MAX_EXACT = 256  # characters in a choice
_ANY_BYTE = (1 << 256) - 1

Path = tuple[Node, ...]


class _OutOfStepsError(Exception):
    pass


class _Edge(NamedTuple):
    """Reads one character or token."""

    first_bytes: int  # a bit for each byte that it may start with
    target: int
    lexeme_end: int
    path: Path  # from its lexeme down to it


class _LexemeOutline(NamedTuple):
    size: int  # in characters
    first_bytes: int
    all_bytes: int
    may_be_empty: bool


def lexeme_parts(rules: Rules, regular: set[Node], is_text: Callable[[int], bool]) -> set[Node]:
    """The nodes that are matched whole. `is_text` tells an ordinary token from a special one."""

    @cache
    def outline(node: Node) -> _LexemeOutline:
        parts = [rules[node.name]] if isinstance(node, RuleReference) else parts_of(node)
        return _outline(node, [*map(outline, parts)])

    def settled(whole: set[Node]) -> set[Node]:
        num_steps = 0
        try:
            while rules[ROOT] not in whole:
                automaton = _Automaton(rules, regular, whole, outline, is_text, num_steps)
                if not (clashing := automaton.clashing()):
                    break
                whole -= {node for node in clashing if not isinstance(node, Character)}
                num_steps = automaton.num_steps
        except _OutOfStepsError:
            return {node for node in regular if isinstance(node, Character)}
        return whole

    words, around = _counted_words(rules, regular, outline)
    if words and words <= (whole := settled(regular - around)):
        return whole
    return settled(set(regular))


def _counted_words(
    rules: Rules, regular: set[Node], outline: Callable[[Node], _LexemeOutline]
) -> tuple[set[Node], set[Node]]:
    """The words that may touch themselves in a large count, and the nodes that hold them."""
    words: set[Node] = set()
    around: set[Node] = set()

    @cache
    def holds_word(node: Node, num_rounds: int) -> bool:
        """`num_rounds` is of a loop whose round may be `node` alone."""
        if node not in regular:
            num_rounds = 0
        elif num_rounds and num_rounds * counts.most_letters(node, rules) > counts.MAX_WAYS:
            words.add(node)
            return True
        rounds = dict.fromkeys(parts_of(node), num_rounds)
        match node:
            case RuleReference(name) if node in regular:
                rounds = {rules[name]: num_rounds}
            case Repeat(part, least, most) if most != 1:
                rounds = {part: (most or 0) if least <= 1 else 0}
            case Series(parts) if num_rounds:
                needed = [part for part in parts if not outline(part).may_be_empty]
                rounds = {part: num_rounds * (needed in ([], [part])) for part in parts}
        if is_found := sum(starmap(holds_word, rounds.items())) > 0:
            around.add(node)
        return is_found

    for body in rules.values():
        holds_word(body, 0)
    return words, around


class _Automaton:
    """It forgets counts, where a rule was called from, and all but a character's first byte."""

    def __init__(
        self,
        rules: Rules,
        regular: set[Node],
        whole: set[Node],
        outline: Callable[[Node], _LexemeOutline],
        is_text: Callable[[int], bool],
        num_steps: int,
    ) -> None:
        self.num_steps = num_steps
        self._rules, self._regular, self._whole = rules, regular, whole
        self._outline, self._is_text = outline, is_text
        self._skips: list[list[int]] = []  # of each state: where it leads without reading
        self._edges: dict[int, _Edge] = {}  # by the state that it leaves
        self._lexeme_ends: set[int] = set()
        self._loop_ends: dict[int, int] = {}  # by the end of a word that may take all it can
        self._bounds = {name: (self._state(), self._state()) for name in rules}
        for name, body in rules.items():
            if body not in regular or name == ROOT:
                self._join(body, *self._bounds[name])

    def clashing(self) -> set[Node]:
        """Walks every state of the lexer. Each is the set of edges that the last character took."""
        clashing: set[Node] = set()
        pending = [*self._branches(self._reach([self._bounds[ROOT][0]])[0])]
        seen = set(pending)
        seen_ends: dict[frozenset[int], int] = {}  # -> the bytes that may follow
        after_word = cache(self._after_word)
        while pending:
            taken = [self._edges[source] for source in pending.pop()]
            onward, ends = self._reach((edge.target for edge in taken), self._lexeme_ends)
            branches = [*self._branches(onward)]
            if ends not in seen_ends:
                following, _ = self._reach(ends)
                seen_ends[ends] = self._first_bytes(following)
                branches += self._branches(following)
            paths = {edge.lexeme_end: edge.path for edge in taken}
            for edge in map(self._edges.__getitem__, onward):
                is_word = ends == {edge.lexeme_end} and edge.lexeme_end in self._loop_ends
                if edge.first_bytes & (after_word(edge.lexeme_end) if is_word else seen_ends[ends]):
                    clashing.update(_shared(edge.path, paths[edge.lexeme_end]))
            pending += set(branches) - seen
            seen.update(branches)
        return clashing

    def _after_word(self, word_end: int) -> int:
        """The bytes that may follow it, other than as itself in its loop's next round."""
        others = [s for s in self._reach([word_end])[0] if self._edges[s].lexeme_end != word_end]
        return self._first_bytes(others + self._reach([self._loop_ends[word_end]])[0])

    def _state(self) -> int:
        self._spend(2)
        self._skips.append([])
        return len(self._skips) - 1

    def _edge(self, start: int, edge: _Edge) -> None:
        self._edges[source := self._state()] = edge
        self._skips[start].append(source)

    def _spend(self, num_steps: int) -> None:
        self.num_steps += num_steps
        if self.num_steps > _MAX_STEPS:
            raise _OutOfStepsError

    def _join(
        self,
        node: Node,
        start: int,
        end: int,
        path: Path = (),
        lexeme_end: int = 0,
        loop_end: int = 0,
    ) -> None:
        """Adds the ways through `node`. There is a `path` only inside a lexeme.

        `loop_end` follows the innermost loop, if one round of that is enough.
        """
        self._spend(1)
        if not path and (node in self._whole or isinstance(node, Token)):
            lexeme_end = self._state()
            self._lexeme_ends.add(lexeme_end)
            self._skips[lexeme_end].append(end)
            end = lexeme_end
            if loop_end and counts.most_letters(node, self._rules):
                self._loop_ends[lexeme_end] = loop_end
        inside = ((*path, node), lexeme_end) if lexeme_end else ((), 0)
        match node:
            case Character() | Token():
                first_bytes = self._outline(node).first_bytes
                self._edge(start, _Edge(first_bytes, end, lexeme_end, inside[0]))
            case Alternatives() if (
                lexeme_end and (outline := self._outline(node)).size > _MAX_EXACT
            ):
                # A long list of words is taken for any text of their characters.
                later = self._state()
                self._edge(start, _Edge(outline.first_bytes, later, lexeme_end, inside[0]))
                self._edge(later, _Edge(outline.all_bytes, later, lexeme_end, inside[0]))
                self._skips[later].append(end)
                self._skips[start] += [end] * outline.may_be_empty
            case RuleReference(name) if node in self._regular:
                self._join(self._rules[name], start, end, *inside, loop_end)
            case RuleReference(name):
                self._skips[start].append(self._bounds[name][0])
                self._skips[self._bounds[name][1]].append(end)
            case Alternatives():
                for part in parts_of(node):
                    self._join(part, start, end, *inside, loop_end)
            case Series(parts):
                for part in parts[:-1]:
                    self._join(part, start, start := self._state(), *inside, loop_end)
                if parts:
                    self._join(parts[-1], start, end, *inside, loop_end)
                else:
                    self._skips[start].append(end)
            case Repeat(part, least, most):
                before, after = self._state(), self._state()
                self._skips[start] += [before] if least else [before, end]
                self._skips[after] += [end] if most == 1 else [end, before]
                if most != 1:
                    loop_end = end if least <= 1 else 0
                self._join(part, before, after, *inside, loop_end)

    def _reach(
        self, states: Iterable[int], stops: Iterable[int] = ()
    ) -> tuple[list[int], frozenset[int]]:
        """Without reading: the states that have an edge, and the `stops`, which are not passed."""
        reached = [*(seen := set(states))]
        for state in reached:
            if state not in stops:
                reached += (new := set(self._skips[state]) - seen)
                seen |= new
        self._spend(len(reached) + 5)
        sources = [state for state in reached if state in self._edges]
        return sources, frozenset(state for state in reached if state in stops)

    def _first_bytes(self, sources: list[int]) -> int:
        first_bytes = 0
        for source in sources:
            first_bytes |= self._edges[source].first_bytes
        return first_bytes

    def _branches(self, sources: list[int]) -> Iterator[frozenset[int]]:
        """The sets of these edges that one character or token can take together."""
        by_bytes, by_token = defaultdict(list), defaultdict(list)
        for source in sources:
            edge = self._edges[source]
            if isinstance(leaf := edge.path[-1], Token):
                by_token[leaf].append(source)
            else:
                by_bytes[edge.first_bytes].append(source)
        if by_token:
            # llguidance would read such a token as the token alone, and forget the text.
            if by_bytes and any(each.is_negated or self._is_text(each.id) for each in by_token):
                raise ValueError(
                    "lets text stand where !<token> or an ordinary token may too: "
                    "use a class of characters, or put a special token between them"
                )
            for token_id in {-1, *(each.id for each in by_token)}:  # -1 stands for all the others
                suited = (each for each in by_token if (each.id == token_id) != each.is_negated)
                yield frozenset(source for each in suited for source in by_token[each])
        classes = [_ANY_BYTE]
        for mask in by_bytes:
            classes = [part for each in classes for part in (each & mask, each & ~mask) if part]
        self._spend(len(classes) * len(by_bytes) // 8)
        for each in classes:
            if taking := [s for mask, alike in by_bytes.items() if mask & each for s in alike]:
                yield frozenset(taking)


def _outline(node: Node, parts: list[_LexemeOutline]) -> _LexemeOutline:
    if isinstance(node, Character):
        mask = reduce(or_, starmap(_lead_bytes, node.ranges), 0)
        return _LexemeOutline(1, mask, mask, False)
    first_bytes = all_bytes = 0
    may_be_empty = not isinstance(node, Alternatives)
    for part in parts:
        all_bytes |= part.all_bytes
        if isinstance(node, Alternatives):
            first_bytes |= part.first_bytes
            may_be_empty |= part.may_be_empty
        elif may_be_empty:
            first_bytes |= part.first_bytes
            may_be_empty = part.may_be_empty
    may_be_empty |= isinstance(node, Repeat) and not node.least
    return _LexemeOutline(sum(part.size for part in parts), first_bytes, all_bytes, may_be_empty)


@cache
def _lead_bytes(low: int, high: int) -> int:
    """Those that start the UTF-8 of these code points."""
    if low > min(high, LAST_CODE_POINT):
        return 0
    first, last = (chr(min(n, LAST_CODE_POINT)).encode(errors="surrogatepass") for n in (low, high))
    return (2 << last[0]) - (1 << first[0])


def _shared(path: Path, other: Path) -> Path:
    """Opening these nodes puts the end of a lexeme between the two characters."""
    return path[
        : len([*takewhile(lambda pair: pair[0] is pair[1], zip(path, other, strict=False))])
    ]
