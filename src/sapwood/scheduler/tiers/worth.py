"""Decides which prefixes the host should get once they are evicted.

A small model fills pages about as fast as they can be copied. Sending them all down would cost it a
third of its speed, so those go only once there is a sign that they will be asked for again.
"""

from collections import OrderedDict

from sapwood.scheduler.sequence import Sequence
from sapwood.scheduler.tiers.interface import Tiers

# Copies cost steps about a twentieth of their own time, so this keeps their price within 1%.
MIN_COPIES_PER_COMPUTATION = 5
_USUAL_TOKENS = 1024
_MAX_TRACES = 1 << 16
_OPENING_SHARE = 8  # one part in this many of a prompt is too little of it to have come back


class Worth:
    def __init__(self, tiers: Tiers, page_size: int) -> None:
        self._tiers = tiers
        self._page_size = page_size
        # Of each prompt that has left, oldest first: the digest of the page in its middle.
        self._traces = OrderedDict[bytes, None]()
        self.expects_any = self._is_dear(_USUAL_TOKENS // page_size)

    def judge(self, sequence: Sequence) -> None:
        """Whenever it has been saved, which gives its pages their digests."""
        path, is_kept = sequence.path, sequence.request.retention.duration_s
        if path and (is_kept or self._is_dear(len(path)) or self._is_back(sequence)):
            self.expects_any = True
            for node in path:
                node.is_wanted = True

    def remember(self, sequence: Sequence) -> None:
        """As it leaves."""
        if prompt := sequence.path[: sequence.prompt_len // self._page_size]:
            digest = prompt[len(prompt) // 2].digest
            self._traces[digest] = None
            self._traces.move_to_end(digest)
            if len(self._traces) > _MAX_TRACES:
                self._traces.popitem(last=False)

    def forget_all(self) -> None:
        self._traces.clear()

    def _is_dear(self, num_pages: int) -> bool:
        compute_s = self._tiers.compute_s(0, num_pages * self._page_size)
        return compute_s >= MIN_COPIES_PER_COMPUTATION * self._tiers.copy_s(num_pages)

    def _is_back(self, sequence: Sequence) -> bool:
        """Whether it goes on from an earlier prompt, even one that the cache has lost."""
        later = sequence.path[sequence.prompt_len // self._page_size // _OPENING_SHARE :]
        return any(node.digest in self._traces for node in later)
