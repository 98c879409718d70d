"""A table in memory, and how its columns are named."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import UNSET

from sapwood.protocol.errors import StartupError

PROMPT_COLUMN = "prompt"
MAX_COLUMNS = 16_384  # a spreadsheet's limit
_MAX_LISTED_NAMES = 20

# A cell is plain data, in which a number is `Raw` and so keeps its spelling. One that its row lacks
# is UNSET.
Cell = Any
Columns = dict[str, list[Cell]]  # by name, a cell for each row


@dataclass
class Table:
    names: list[str]  # as they were written, so some may be empty or alike
    rows: list[Sequence[Cell]] = field(default_factory=list)  # none is longer than `names`
    numbers: list[int] = field(default_factory=list)  # of each row, as `unit`
    unit: str = "line"
    title: str = ""  # what stood above the header
    # What is needed to write it back as it came.
    separator: str = ","
    has_byte_order_mark: bool = False
    arrow: Any = None

    def places_of(self, name: str) -> list[int]:
        """Letter case and spaces count only where they tell two columns apart."""
        exact = [place for place, each in enumerate(self.names) if each == name]
        key = folded(name)
        return exact or [place for place, each in enumerate(self.names) if folded(each) == key]

    def place_of(self, name: str) -> int:
        match self.places_of(name):
            case [place]:
                return place
            case []:
                raise no_such_column(name, self.names)
            case places:
                numbers = " and ".join(str(place + 1) for place in places[:_MAX_LISTED_NAMES])
                raise unreadable(f"columns {numbers} are each called {name!r}: rename all but one")

    def distinct_names(self) -> list[str]:
        """For formats that find a cell by its name."""
        names, seen = [], set()
        taken = set(map(folded, self.names))
        for number, name in enumerate(self.names, 1):
            names.append(free_name(f"{name or 'column'}_{number}", taken) if name in seen else name)
            seen.add(name)
        return names


def cell_at(row: Sequence[Cell], place: int) -> Cell:
    return row[place] if place < len(row) else UNSET


def text_of(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    text = "null" if cell is UNSET else as_json(cell).decode()
    if text.startswith('"'):  # such as a UUID
        return msgspec.json.decode(text, type=str)
    return "" if text in ("null", "NaN") else text  # pandas writes NaN for an empty cell


def as_json(value: object) -> bytes:
    return msgspec.json.encode(value, enc_hook=str)


def folded(name: str) -> str:
    plain = unicodedata.normalize("NFKC", name).casefold()
    return "".join(plain.replace("_", "").replace("\ufeff", "").split())


def free_name(name: str, taken: set[str]) -> str:
    """`name`, numbered if its folded form is in `taken`, to which it is then added."""
    free, number = name, 1
    while folded(free) in taken:
        number += 1
        free = f"{name}_{number}"
    taken.add(folded(free))
    return free


def check_width(num_columns: int) -> None:
    if num_columns > MAX_COLUMNS:
        raise unreadable(f"the table has more than the limit of {MAX_COLUMNS:,} columns")


def unreadable(problem: str) -> StartupError:
    return StartupError(f"--input: {problem}")


def no_such_column(name: str, names: Iterable[str]) -> StartupError:
    listed = ", ".join(f"{each[:40]!r}" for each in [*names][:_MAX_LISTED_NAMES])
    fix = "name one of those with --prompt-column, or in --template"
    return unreadable(f"no column is called {name!r}. The columns are {listed}: {fix}")
