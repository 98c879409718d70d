"""A step's drafts, from the launch of its samples until the host has read what became of them.

Every position of a draft is drawn at once, with the noise that it would have had anyway, and the
device accepts the drafted tokens that equal those samples. That will not do for a sequence that
the host steers, as by a grammar or a penalty. The loop draws its positions again, one by one.
"""

from itertools import accumulate, chain, islice, repeat

import numpy as np
from torch import Tensor

from sapwood.protocol.plan import Ints
from sapwood.scheduler.draft import Draft
from sapwood.worker.execution.executor import Executor
from sapwood.worker.execution.verifier import LEAST, MAX_STOPS, MOST


class Verification:
    """The step's rows of logits are each sequence's first, and then each draft's."""

    logits: Tensor
    _verdicts: Tensor  # on their way to the host

    def __init__(self, drafts: dict[Draft, int], num_sequences: int, hidden: Tensor) -> None:
        """`drafts` gives each the first row of its sequence. `hidden` has all the rows."""
        self.drafts = drafts
        self.hidden = hidden
        ends = accumulate((each.length for each in drafts), initial=num_sequences)
        self.first_rows = dict(zip(drafts, ends, strict=False))
        self.steered = dict.fromkeys(x for x in drafts if x.sequence.is_steered(x.length))
        self.states: dict[Draft, Tensor] = {}  # on their way too, for those that want them

    def launch(self, executor: Executor, logits: Tensor, samples: Tensor) -> None:
        self.logits = logits
        verdicts = executor.verify(self._checks(list(self.drafts)), samples)
        self._verdicts = verdicts.to("cpu", non_blocking=True, copy=True)
        for draft in self.drafts:
            if draft not in self.steered:
                draft.await_device()

    def counts(self) -> dict[Draft, int]:
        """Once the device is done: what it accepted of those that are not steered."""
        counts = zip(self.drafts, self._verdicts[:, 0].tolist(), strict=True)
        return {draft: count for draft, count in counts if draft not in self.steered}

    def steered_tokens(self) -> dict[Draft, list[int]]:
        """Likewise: what the others were."""
        token_ids = zip(self.drafts, self._verdicts[:, 1:].tolist(), strict=True)
        return {draft: own for draft, own in token_ids if draft in self.steered}

    def overrule(self, executor: Executor) -> None:
        """Tells the device what the host has accepted, where a draft head must go on from that."""
        running = [each for each in self.steered if each.sequence.row >= 0]
        if running and executor.runner.head:
            checks = self._checks(running)
            checks[:, LEAST] = checks[:, MOST] = [each.num_accepted for each in running]
            executor.verify(checks, None)

    def _checks(self, drafts: list[Draft]) -> Ints:
        checks = [
            (
                *(each.sequence.row, each.token_offset - 1),
                *(self.drafts[each], self.first_rows[each], 0, each.length),
                *islice(chain(each.sequence.stop_token_ids, repeat(-1)), MAX_STOPS),
            )
            for each in drafts
        ]
        return np.array(checks, np.int32)
