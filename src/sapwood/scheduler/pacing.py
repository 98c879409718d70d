"""Keeps a step short while someone watches a stream, by limiting its chunks of prompts."""

import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from sapwood.protocol.plan import Plan
from sapwood.scheduler.step import Step
from sapwood.scheduler.step_time import NominalTimes, StepTimes, StepWork

SMOOTH_S = 0.030  # a gap between tokens that nobody notices
HELD_SHARE = 0.25  # of a step's tokens and time, for the oldest prompt that is being read
# Of steps without a prompt, one in so many is timed: a small model's step waits for the host.
_STEPS_PER_TIMING = 16
_ENOUGH_FOR_ALL_EXPERTS = 1 << 16  # tokens
_NOMINAL = NominalTimes()


class Pacer:
    def __init__(
        self,
        nominal: NominalTimes = _NOMINAL,
        sizes: Sequence[int] = (),
        clock: Callable[[], float] = time.perf_counter,
        min_reads: float = 2,
    ) -> None:
        """`sizes` are the token counts, ascending, at which a step wastes nothing on padding.

        A step's prompts get at least `min_reads` times as long as reading the weights takes.
        """
        self.times = StepTimes(nominal)
        self.sizes = sizes
        self.clock = clock
        self.min_reads = min_reads
        self.unshared = 1.0  # of the latest step that was timed: see `StepTimes.of_chunks`
        self._num_steps = 0

    def work_to_time(self, plan: Plan) -> StepWork | None:
        """Call it for each step. If it gives the step's work, `times` should learn its time."""
        self._num_steps += 1
        num_drafted = sum(plan.drafts.lengths.tolist()) if plan.drafts else 0
        has_prompt = len(plan.token_ids) - num_drafted > 2 * len(plan.rows)
        if not (has_prompt or self._num_steps % _STEPS_PER_TIMING == 0):
            return None
        ends = plan.starts + plan.counts
        num_saved = sum(
            (len(x.members) - 1) * (x.end_page - x.first_page) for x in plan.prefix_groups
        )
        self.unshared = 1 - num_saved * plan.page_size / int(ends.sum())
        return self.times.of_chunks(plan.starts, ends, self.unshared)


class Pace:
    """What is left of one step's time. Make it once the step has its decoding sequences."""

    def __init__(self, pacer: Pacer, step: Step) -> None:
        self._pacer = pacer
        self._step = step
        self._num_decoding = len(step.sequences)
        self._num_looked_at = 0  # of the step's chunks
        self._is_watched = False
        self._prompts = StepWork()
        self._share = 1.0
        self._is_spent = False

    @property
    def has_room(self) -> bool:
        return self._step.room > 0 and not self._is_spent

    def hold(self) -> None:
        """Keeps `HELD_SHARE` of the prompts' time back, until `release`."""
        self._share = 1 - HELD_SHARE

    def release(self) -> None:
        self._share, self._is_spent = 1.0, False

    def reach(self, start: int, limit: int) -> int:
        """How far towards `limit` the next chunk may go: always past `start`."""
        self._catch_up()
        if not self._is_watched:
            return limit
        times, work = self._pacer.times, self._decoding.plus(self._prompts)

        def time_s(end: int) -> float:
            return times.predict_s(work.plus(times.of_chunk(start, end)))

        most_s = times.predict_s(self._decoding) + self._share * self._prompts_s
        if time_s(limit) <= most_s:
            return limit
        self._is_spent = True
        # A chunk reads its whole context, however few its tokens: they should be worth as much.
        most_s = max(most_s, 2 * time_s(start + 1) - times.predict_s(work))
        count = max(1, bisect_right(range(start + 1, limit + 1), most_s, key=time_s))
        return start + self._rounded(count, work.num_tokens) if start + count < limit else limit

    @cached_property
    def _decoding(self) -> StepWork:
        step, count = self._step, self._num_decoding
        starts, ends = np.array([step.starts[:count], step.ends[:count]], np.int32)
        return self._pacer.times.of_chunks(starts, ends, self._pacer.unshared)

    @cached_property
    def _prompts_s(self) -> float:
        """On a slow device a step is longer than `SMOOTH_S`, or prompts would hardly advance. They
        get at least half of it, and enough to be worth reading all the weights for."""
        times = self._pacer.times
        decoding_s = times.predict_s(self._decoding)
        worthwhile_s = self._pacer.min_reads * times.weights_s(_ENOUGH_FOR_ALL_EXPERTS)
        return max(SMOOTH_S - decoding_s, decoding_s, worthwhile_s)

    def _catch_up(self) -> None:
        """A stream is watched from the step that gives its first token, if others will follow."""
        step = self._step
        for chunk in range(self._num_looked_at, len(step.sequences)):
            sequence, start, end = step.sequences[chunk], step.starts[chunk], step.ends[chunk]
            if sequence.request.is_streamed and sequence.request.max_new_tokens > 1:
                self._is_watched |= end >= len(sequence.tokens)
            if chunk >= self._num_decoding:
                self._prompts = self._prompts.plus(self._pacer.times.of_chunk(start, end))
        self._num_looked_at = len(step.sequences)

    def _rounded(self, count: int, num_before: int) -> int:
        """Down, so that the step has one of the pacer's sizes, unless that loses over half."""
        sizes = self._pacer.sizes
        place = bisect_right(sizes, num_before + count)
        rounded = sizes[place - 1] - num_before if place else 0
        return rounded if 2 * rounded >= count else count
