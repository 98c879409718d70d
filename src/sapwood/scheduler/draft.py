"""Guesses at what follows a sequence's latest token, with which its chunk ends."""

from dataclasses import dataclass

from sapwood.scheduler.sequence import Sequence


@dataclass(eq=False)
class Draft:
    """Its tokens count as computed only once they are accepted.

    The latest token may still be on the device, behind an earlier draft. The host's guesses then
    allow for all of that being accepted, and the device skips as many as were.
    """

    sequence: Sequence
    length: int
    guesses: list[int] | None = None  # None if the model's draft head makes them, on the device
    token_offset: int = 0  # among its step's tokens
    num_accepted: int = 0

    def await_device(self) -> None:
        """The device is verifying it, and the next step may be planned before it has said."""
        self.sequence.num_unverified = self.length

    def accept(self, count: int) -> None:
        """What the device said. Call it before committing the samples."""
        sequence, self.num_accepted = self.sequence, count
        if sequence.num_unverified:  # else it has given up its pages since
            sequence.num_computed += count
            sequence.num_unverified = 0

    def follow(self, token_ids: list[int]) -> bool:
        """Verifies it on the host, after each commit. If all that the sequence has gained is in
        the draft, those tokens are computed, and the logits of the last give the next sample."""
        sequence, rest = self.sequence, token_ids[self.num_accepted : self.length]
        gained = sequence.tokens[sequence.num_computed :].tolist()
        if sequence.row < 0 or gained != rest[: len(gained)]:
            return False
        self.num_accepted += len(gained)
        sequence.num_computed += len(gained)
        return True
