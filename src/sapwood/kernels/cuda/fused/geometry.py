"""What the kernel is compiled for, and the mailbox through which its programs pass parts.

The mailbox is int32 [tokens, query heads, parts, size + 8]: the bits of a part's float32 results,
and then of its log weight. Between launches every word is EMPTY, a NaN that no arithmetic gives.
So each word tells by itself that it has arrived, and no fence or counter is needed.
"""

from dataclasses import dataclass

import triton.language as tl
from triton.experimental import gluon

MAX_TOKENS = tl.constexpr(4)
PAGE_SIZE = tl.constexpr(64)
EMPTY = tl.constexpr(-1)
PART_PADDING = tl.constexpr(8)


@dataclass(frozen=True)
class FusedGeometry:
    """Its fields become `constexpr`, since Triton takes no plain number inside a tuple."""

    num_kv: int
    group: int
    size: int
    rotary: int
    has_gates: bool
    num_kv_parts: int  # as in `QkvLayout`
    norms_centered: bool
    norms_by_head: bool
    page_rows: int
    table_width: int
    layout_ints: int
    max_parts: int  # of a token
    block_rows: int

    def __post_init__(self) -> None:
        vars(self).update({name: tl.constexpr(value) for name, value in vars(self).items()})


@gluon.jit
def part_offsets(
    tokens: tl.tensor, heads: tl.tensor, parts: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    return ((tokens * G.num_kv * G.group + heads) * G.max_parts + parts) * (G.size + PART_PADDING)
