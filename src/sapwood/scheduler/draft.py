"""A draft that a step has computed, as its sequence's samples confirm it."""

from sapwood.scheduler.sequence import Sequence


class Draft:
    def __init__(self, sequence: Sequence, token_ids: list[int]) -> None:
        self.sequence = sequence
        self.token_ids = token_ids
        self.num_accepted = 0
        self._start = len(sequence.tokens)

    def accept(self) -> bool:
        """Call it after each commit. If all that the sequence has gained is in the draft, those
        tokens are computed already, and the logits of the last give the next sample."""
        sequence = self.sequence
        gained = sequence.tokens[self._start :].tolist()
        if sequence.finished or gained != self.token_ids[: len(gained)]:
            return False
        self.num_accepted = len(gained)
        sequence.num_computed = len(sequence.tokens)
        return True
