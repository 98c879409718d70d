"""A context-free grammar as trees. Nodes compare by identity: each is one place in the grammar."""

from dataclasses import dataclass

Ranges = list[tuple[int, int]]  # inclusive


@dataclass(eq=False)
class Character:
    ranges: Ranges  # of code points


@dataclass(eq=False)
class Token:
    id: int
    is_negated: bool = False


@dataclass(eq=False)
class RuleReference:
    name: str


@dataclass(eq=False)
class Series:
    parts: list["Node"]


@dataclass(eq=False)
class Alternatives:
    parts: list["Node"]


@dataclass(eq=False)
class Repeat:
    part: "Node"
    least: int
    most: int | None


Node = Character | Token | RuleReference | Series | Alternatives | Repeat
Rules = dict[str, Node]

ROOT = "root"
LAST_CODE_POINT = 0x10FFFF


def parts_of(node: Node) -> list[Node]:
    match node:
        case Series(parts) | Alternatives(parts):
            return parts
        case Repeat(part):
            return [part]
    return []


def outside(ranges: Ranges, last: int = LAST_CODE_POINT) -> Ranges:
    """The numbers from 0 to `last` that no range holds, in order."""
    gaps, start = [], 0
    for low, high in sorted(each for each in ranges if each[0] <= each[1]):
        gaps.append((start, min(low - 1, last)))
        start = max(start, high + 1)
    return [(low, high) for low, high in [*gaps, (start, last)] if low <= high]
