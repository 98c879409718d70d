"""What a source of drafts provides."""

from collections.abc import Mapping
from typing import Protocol

from sapwood.scheduler.sequence import Sequence


class Drafter(Protocol):
    token_cost: float  # of drafting one token, in plain steps of the model

    def doubts(self, sequence: Sequence, max_tokens: int) -> list[float]:
        """For each token that it could draft, the odds that it is wrong, if those before it are
        right. It is asked at every step, so it must be quick."""

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """That many tokens for each, or fewer."""
