"""One step: its chunks as they are chosen, and then the `Plan` that the device runs."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sapwood.protocol.plan import BY_HEAD, PENDING, DraftTables, Ints, Plan, offsets_of, ranges
from sapwood.scheduler.draft import Draft
from sapwood.scheduler.prefix_groups import MAX_CHUNK_TOKENS, find_prefix_groups
from sapwood.scheduler.sequence import Sequence


class ScoredRange(NamedTuple):
    """Prompt positions in a step whose final states are wanted, mostly to score the next token."""

    sequence: Sequence
    start: int
    end: int
    token_offset: int  # of `start` among the step's tokens


class Step:
    def __init__(
        self, token_budget: int, is_whole: bool = False, whole_spans: bool = False
    ) -> None:
        self.room = token_budget
        self.is_whole = is_whole  # see `Policy.whole_prompts`
        self._whole_spans = whole_spans  # see `Policy.bidirectional_spans`
        self.is_closed = False  # to sequences that are not yet running
        self.sequences: list[Sequence] = []
        self.starts: list[int] = []
        self.ends: list[int] = []
        self.token_ids = array("i")
        self.copies: list[tuple[int, int]] = []
        self.scored: list[ScoredRange] = []
        self.drafts: dict[int, Draft] = {}  # by chunk
        self.admitted: list[int] = []  # see `Plan`
        self._max_shifts: dict[int, int] = {}  # by chunk, where there is any
        self.adapters: dict[int, int] = {}
        # Adds the tables of windows and states, for a model that has any.
        self.complete: Callable[[Plan, Step], None] | None = None

    def reach(self, sequence: Sequence, start: int, limit: int) -> int:
        """How far towards `limit` the room that is left takes a sequence from `start`.

        It passes the limit to finish what must be whole, and gets nowhere if that does not fit.
        """
        num_known = len(sequence.tokens)
        end = min(limit, start + max(1, self.room // sequence.token_cost))
        for whole in [range(num_known)] if self.is_whole else self._spans_of(sequence):
            if whole.start < end < whole.stop:
                if start < whole.start:
                    return whole.start
                fits = whole.stop - start <= self.room or not self.sequences
                return whole.stop if fits else start
        return end

    def add(self, sequence: Sequence, end: int) -> None:
        """Adds the chunk from `sequence.num_computed` up to `end`, and counts it as computed."""
        start = sequence.num_computed
        self.room -= (end - start) * sequence.token_cost
        if sequence.next_scored < (scored_end := min(end, sequence.prompt_len - 1)):
            offset = len(self.token_ids) + sequence.next_scored - start
            self.scored.append(ScoredRange(sequence, sequence.next_scored, scored_end, offset))
            sequence.next_scored = scored_end
        self.token_ids.extend(sequence.tokens[start:end])
        self._add_chunk(sequence, end)

    def add_pending(self, sequence: Sequence) -> None:
        """Adds the token that the step in flight is sampling."""
        self.room -= 1
        self.token_ids.append(PENDING)
        if sequence.num_unverified:
            self._max_shifts[len(self.sequences)] = sequence.num_unverified
        self._add_chunk(sequence, sequence.num_computed + 1)

    def add_draft(self, draft: Draft) -> None:
        """Lengthens the last chunk."""
        self.room -= draft.length
        draft.token_offset = len(self.token_ids)
        self.token_ids.extend([PENDING] * draft.length)
        self.ends[-1] += draft.length
        self.drafts[len(self.sequences) - 1] = draft

    def completed_chunks(self) -> list[int]:
        """The chunks that reach their sequence's end, once the previous step is committed.

        That commit may have finished a sequence, or given it more tokens than this step expected:
        then its logits here are not wanted.
        """
        return [
            index
            for index, sequence in enumerate(self.sequences)
            if sequence.num_computed == len(sequence.tokens)
        ]

    def output_indices(self, plan: Plan) -> Ints | None:
        """The tokens whose logits may be wanted: each chunk's last before any draft, then the
        scored ranges', then the drafts'. None if that is simply every token.
        """
        if self.is_whole or (len(self.token_ids) == len(self.sequences) and not self.scored):
            return None
        scored = [np.arange(each.end - each.start) + each.token_offset for each in self.scored]
        lasts, drafted = plan.token_offsets + plan.counts - 1, []
        if drafts := plan.drafts:
            lasts[drafts.chunks] -= drafts.lengths
            drafted.append(ranges(lasts[drafts.chunks] + 1, drafts.lengths))
        return np.concatenate([lasts, *scored, *drafted], dtype=np.int32)

    def plan(
        self, page_size: int, *, max_grouped_tokens: int = MAX_CHUNK_TOKENS, causal: bool = True
    ) -> Plan:
        """Only chunks of up to `max_grouped_tokens` join prefix groups."""
        sequences = self.sequences
        rows, starts, ends, prompt_lens, table_lens = np.array(
            [
                [sequence.row for sequence in sequences],
                self.starts,
                self.ends,
                [sequence.rope_len for sequence in sequences],
                [len(sequence.pages) for sequence in sequences],
            ],
            dtype=np.int32,
        )
        shared_tables = {
            index: sequence.pages[: self.starts[index] // page_size]
            for index, sequence in enumerate(sequences if max_grouped_tokens else ())
            if sequence.path
            and sequence.path[0].num_holders > 1
            and self.ends[index] - self.starts[index] <= max_grouped_tokens
        }
        groups = find_prefix_groups(shared_tables, page_size)
        plan = Plan(
            page_size=page_size,
            token_ids=np.frombuffer(self.token_ids, dtype=np.int32),
            rows=rows,
            starts=starts,
            counts=ends - starts,
            prompt_lens=prompt_lens,
            pages=np.frombuffer(bytearray().join([s.pages for s in sequences]), dtype=np.int32),
            table_offsets=offsets_of(table_lens),
            prefix_groups=groups,
            copies=self.copies,
            causal=causal,
            max_shifts=self._shifts() if self._max_shifts else None,
            drafts=self._draft_tables() if self.drafts else None,
            admitted=self.admitted,
            is_flat=len(self.token_ids) == len(sequences) and not groups,
            last_seen=self._last_seen(starts, ends) if self._whole_spans else None,
            adapters=self.adapters,
            adapter_slots=(
                np.array([s.adapter_slot for s in sequences], np.int32) if self.adapters else None
            ),
        )
        if self.is_whole:
            plan.second_starts = np.array([s.request.second_start for s in sequences], np.int32)
        if self.complete:
            self.complete(plan, self)
        return plan

    def _add_chunk(self, sequence: Sequence, end: int) -> None:
        self.sequences.append(sequence)
        self.starts.append(sequence.num_computed)
        self.ends.append(end)
        sequence.num_computed = end

    def _shifts(self) -> Ints:
        max_shifts = np.zeros(len(self.sequences), np.int32)
        max_shifts[list(self._max_shifts)] = list(self._max_shifts.values())
        return max_shifts

    def _draft_tables(self) -> DraftTables:
        columns, guesses = [], list[int]()
        for chunk, draft in self.drafts.items():
            columns.append((chunk, draft.length, len(guesses) if draft.guesses else BY_HEAD))
            guesses += (draft.guesses or [])[: draft.length + self._max_shifts.get(chunk, 0)]
        chunks, lengths, offsets = np.array(columns, np.int32).T.copy()
        return DraftTables(chunks, lengths, offsets, np.array(guesses, np.int32))

    def _spans_of(self, sequence: Sequence) -> list[range]:
        """Those that attend both ways. Embeddings that are given stand for text, and do not."""
        return [
            range(span.start, span.start + span.length)
            for span in (sequence.request.spans if self._whole_spans else ())
            if "embeddings" not in span.inputs
        ]

    def _last_seen(self, starts: Ints, ends: Ints) -> Ints | None:
        reached = [
            (chunk, span)
            for chunk, sequence in enumerate(self.sequences)
            if self.starts[chunk] < sequence.prompt_len
            for span in self._spans_of(sequence)
            if self.starts[chunk] < span.stop <= self.ends[chunk]
        ]
        if not reached:
            return None
        last_seen, shifts = ranges(starts, ends - starts), offsets_of(ends - starts) - starts
        for chunk, span in reached:
            first = max(span.start, self.starts[chunk])
            last_seen[first + shifts[chunk] : span.stop + shifts[chunk]] = span.stop - 1
        return last_seen
