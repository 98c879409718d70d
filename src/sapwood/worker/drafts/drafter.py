"""What a source of drafts provides."""

from collections.abc import Mapping
from typing import Literal, Protocol

from sapwood.scheduler.sequence import Sequence

# How it copes with tokens that are still on the device. A "search" of the committed tokens guesses
# those too, a "model" has the loop wait for them, and a "head" is on the device with them.
DrafterKind = Literal["search", "model", "head"]


class Drafter(Protocol):
    kind: DrafterKind
    token_cost: float  # of drafting one token for every sequence, in plain steps of the model

    def doubts(self, sequence: Sequence, max_tokens: int) -> list[float]:
        """For each token that it could draft, the odds that it is wrong, if those before it are
        right. It is asked at every step, so it must be quick."""

    def draft(self, lengths: Mapping[Sequence, int]) -> Mapping[Sequence, list[int] | None]:
        """That many tokens for each, or fewer. A head's are None, and made with the step."""
