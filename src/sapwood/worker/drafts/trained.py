"""Drafts with the model's own draft head, which `HeadRunner` runs as part of the step."""

from collections.abc import Callable, Mapping

from sapwood.scheduler.sequence import Sequence
from sapwood.worker.drafts.drafter import DrafterKind

_DOUBT = 1 / 3  # until its drafts show otherwise


class HeadDrafter:
    kind: DrafterKind = "head"

    def __init__(
        self, max_tokens: int, token_cost: float, enrol: Callable[[list[Sequence]], None]
    ) -> None:
        """`enrol` gives the sampler those sequences' settings, which their drafts are drawn by."""
        self.token_cost = token_cost
        self._doubts = [_DOUBT] * max_tokens
        self._enrol = enrol

    def doubts(self, sequence: Sequence, max_tokens: int) -> list[float]:
        """It starts from the features of the token before the latest, so that must be computed."""
        is_ready = len(sequence.tokens) - sequence.num_computed <= 1
        return self._doubts[:max_tokens] if is_ready else []

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, None]:
        ready = [each for each in lengths if self.doubts(each, 1)]
        self._enrol(ready)
        return dict.fromkeys(ready)
