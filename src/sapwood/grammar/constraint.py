"""What a request asks its output to match, and what becomes of that."""

from typing import Literal, get_args

from msgspec import Struct

Kind = Literal["regex", "json_schema", "ebnf", "structural_tag"]
KINDS: tuple[Kind, ...] = get_args(Kind)

COMPILE_BUDGET_S = 3.0  # of processor time, so that a busy machine refuses no more than an idle one
COMPILE_MEMORY_BYTES = 1 << 30


class Constraint(Struct, frozen=True):
    kind: Kind
    text: str
    preamble: str = ""  # a Lark grammar that the output matches first, such as a model's reasoning
    begun: str = ""  # the start of the match, which the prompt ends with already

    @property
    def num_characters(self) -> int:
        return len(self.text) + len(self.begun)


class Verdict(Struct):
    grammar: str = ""  # as `new_matcher` takes it
    problem: str | None = None
