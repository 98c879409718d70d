"""Accepts drafts on the device, so that the next step can follow before the host has seen them."""

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.interface import StepLimits, upload
from sapwood.models.shard import Collectives
from sapwood.protocol.plan import MAX_DRAFTS_PER_STEP, Ints
from sapwood.protocol.settings.optional import MAX_DRAFT_TOKENS
from sapwood.worker.execution.graphs import SideGraphs, padded_count
from sapwood.worker.execution.head_runner import HeadRunner
from sapwood.worker.execution.inputs import StepInputs, aligned

# The columns of a draft's *check*: its sequence's row; the step's token before the draft; among
# the samples, the one after that token and the one after the draft's first; the fewest and the
# most to accept; and some tokens that end the request, or -1.
ROW, TOKEN, SAMPLE, NEXT_SAMPLE, LEAST, MOST, STOPS = range(7)
# No stop token is accepted, so that a recurrent state ends where the reply does.
MAX_STOPS = 4
CHECK_INTS = STOPS + MAX_STOPS
_WIDTH = MAX_DRAFT_TOKENS + 1
_STEPS = np.arange(_WIDTH, dtype=np.int32)


class Verifier:
    def __init__(
        self,
        inputs: StepInputs,
        limits: StepLimits,
        graphs: SideGraphs,
        head: HeadRunner | None,
        collectives: Collectives | None,
    ) -> None:
        self._inputs = inputs
        self._graphs = graphs
        self._head = head
        self._collectives = collectives
        # | the step's token ids | its samples |
        self._samples_at = aligned(limits.max_tokens)
        self._tokens = inputs.buffer.new_zeros(2 * self._samples_at)
        self.token_ids, self._samples = self._tokens.view(2, -1)
        self._checks = inputs.buffer.new_zeros(MAX_DRAFTS_PER_STEP, CHECK_INTS + 2 * _WIDTH)
        self._staged = b""
        self._verdicts = inputs.buffer.new_zeros(MAX_DRAFTS_PER_STEP, 1 + _WIDTH)

    def verify(self, checks: Ints, samples: Tensor | None) -> Tensor:
        """For each draft: how many of its tokens the samples confirm, and then those that it had.

        The result lasts until the next call. Only rank 0's counts, and only it needs `samples`.
        """
        if samples is not None:
            self._samples[: len(samples)].copy_(samples)
        count = padded_count(len(checks))
        if checks.tobytes() != self._staged:  # the same sequences mostly have the same checks
            self._stage(checks, count)
        self._graphs.run(self._accept, count)
        return self._verdicts[: len(checks)]

    def dummy_run(self, count: int, *, captures: bool = False) -> None:
        self._stage(np.zeros((0, CHECK_INTS), np.int32), count)
        (self._graphs.capture if captures else self._graphs.run)(self._accept, count)

    def _stage(self, checks: Ints, count: int) -> None:
        """After its check, each draft has the places of its samples, and then of its tokens."""
        table = np.zeros((count, self._checks.shape[1]), np.int32)
        table[:, ROW], own = self._inputs.spare_row, table[: len(checks)]
        steps = np.minimum(_STEPS, checks[:, MOST, None])
        own[:, :CHECK_INTS] = checks
        own[:, CHECK_INTS:-_WIDTH] = steps + (checks[:, NEXT_SAMPLE, None] + self._samples_at - 1)
        own[:, CHECK_INTS] = checks[:, SAMPLE] + self._samples_at
        own[:, -_WIDTH:] = steps + (checks[:, TOKEN, None] + 1)
        upload(table, self._checks.device, out=self._checks)
        self._staged = checks.tobytes()

    def _accept(self, count: int) -> None:
        checks, inputs = self._checks[:count], self._inputs
        drawn, drafted = self._tokens[checks[:, CHECK_INTS:]].split(_WIDTH, 1)
        goes_on = (drawn[:, :, None] != checks[:, None, STOPS:CHECK_INTS]).all(2)
        counts = ((drawn == drafted) & goes_on).cumprod(1).sum(1, dtype=torch.int32)
        counts.clamp_(checks[:, LEAST], checks[:, MOST])
        if self._collectives:
            self._collectives.broadcast(counts)
        rows = checks[:, ROW].long()
        inputs.num_accepted.index_copy_(0, rows, counts)
        latest = drawn.gather(1, counts[:, None].long()).clamp_(min=0)
        inputs.last_token_ids.index_copy_(0, rows, latest[:, 0])
        if self._head:
            self._head.keep(rows, checks[:, TOKEN] + counts)
        torch.cat([counts[:, None], drafted], 1, out=self._verdicts[:count])
