"""A step's integers on the device, in one buffer, so that one gather finds any of them.

    | by row: latest sample | accepted | each of the head's drafts | constants | table | the rest |

The table has a column for each token. If the step before had drafts, the host cannot know where
this one's chunks begin. It then stages the earliest case, and the device moves the table on.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.interface import DRAW, StepLimits, upload
from sapwood.protocol.plan import BY_HEAD, PENDING, CacheShape, DraftTables, Ints, Plan, ranges

# The table's lines. A source is where in the buffer the token's id lies, and `STARTS` is by chunk.
TOKEN_IDS, SOURCES, POSITIONS, PROMPT_LENS, TYPES, STARTS, KV_SLOTS = range(7)

HeadLines = Callable[[Plan, int], Ints]  # see `HeadRunner.lines`


class StepInputs:
    def __init__(
        self, limits: StepLimits, shape: CacheShape, num_passes: int, device: torch.device
    ) -> None:
        """`num_passes` is the longest draft of a head, or 0."""
        self.spare_row = limits.max_chunks  # of no sequence: padding writes there
        self.num_rows = aligned(limits.max_chunks + 1)
        self._slots_end = KV_SLOTS + 1 + shape.window_pages
        self.num_lines = self._slots_end + (3 if num_passes else 0)  # see `HeadRunner.lines`
        constants_at = (2 + num_passes) * self.num_rows
        self.zero_at, self.one_at, self.minus_one_at = range(constants_at, constants_at + 3)
        self._table_at = constants_at + 4
        # After the table: its moves, and slots and guesses for twice as many tokens at most.
        capacity = self._table_at + 4 * self.num_lines * aligned(limits.max_tokens)
        self.buffer = torch.zeros(capacity, dtype=torch.int32, device=device)
        self.buffer[self.one_at], self.buffer[self.minus_one_at] = 1, -1
        by_row = self.buffer[:constants_at].view(-1, self.num_rows)
        self.last_token_ids, self.num_accepted, *self.drafted = by_row
        self._staged = self.buffer[self._table_at :]
        # While the same sequences decode, with drafts of the same lengths, only their positions
        # change. Whatever else is made for a step may be kept for as long as its `outline` is.
        self.outline: object = None
        self._whole = np.zeros(0, np.int32)

    def table(self, size: int) -> Tensor:
        """[lines, size], of a step that is padded to that size."""
        return self._staged.as_strided((self.num_lines, size), (aligned(size), 1))

    def starts(self, size: int) -> Tensor:
        return self._staged.narrow(0, STARTS * aligned(size), size)

    def kv_slots(self, size: int) -> Tensor:
        """[the every-token layers' and then each column of the window layers', size]"""
        return self.table(size)[KV_SLOTS : self._slots_end]

    def padding_draws(self, count: int) -> np.ndarray:
        """Greedy, unfiltered, and of no sequence."""
        draws = np.zeros(count, DRAW)
        draws[["row", "top_p"]] = self.spare_row, 1
        return draws

    def place_of(self, line: int, tokens: Ints, size: int) -> Ints:
        """In the buffer."""
        return tokens + (self._table_at + line * aligned(size))

    def drafted_at(self, index: int | Ints, rows: Ints) -> Ints:
        """Where the head leaves that token of those rows' drafts."""
        return (2 + index) * self.num_rows + rows

    def shifts_at(self, plan: Plan) -> Ints:
        """[chunks] where each finds how much later it begins."""
        if plan.max_shifts is None:
            return np.full_like(plan.rows, self.zero_at)
        return np.where(plan.max_shifts, self.num_rows + plan.rows, self.zero_at)

    def stage(
        self, plan: Plan, rope_positions: Ints, size: int, head_lines: HeadLines | None
    ) -> Ints:
        """Uploads a step, padded to `size` tokens. Returns each token's source."""
        drafts, num_tokens = plan.drafts, len(plan.token_ids)
        arrays = plan.token_ids, plan.rows, plan.counts, plan.prompt_lens, *(drafts or ())[:3]
        shifts = plan.max_shifts is not None and plan.max_shifts.tobytes()
        outline = size, plan.admitted, shifts, [each.tobytes() for each in arrays]
        if outline != self.outline:
            self.outline, self._whole = outline, self._lay_out(plan, size, head_lines)
        whole, table_ints = self._whole, self.num_lines * aligned(size)
        table = whole[:table_ints].reshape(self.num_lines, -1)
        table[POSITIONS, :num_tokens] = rope_positions
        table[STARTS, : len(plan.starts)] = plan.starts
        table[TYPES, :num_tokens] = 0 if plan.second_starts is None else plan.token_types
        if drafts:
            whole[table_ints * (1 + bool(shifts)) :][: len(drafts.guesses)] = drafts.guesses
        if shifts:
            every_slot = _kv_slots(plan.widened).ravel()
            whole[-len(every_slot) :] = every_slot
        else:
            table[KV_SLOTS : self._slots_end, :num_tokens] = _kv_slots(plan)
        upload(whole, self.buffer.device, out=self._staged)
        sources: Ints = table[SOURCES]
        return sources

    def move(self, size: int) -> Tensor:
        """Makes a step with `Plan.max_shifts` exact. Returns how far each token has moved."""
        table = self.table(aligned(size))
        moves_at = self._staged[table.numel() : 2 * table.numel()]
        moves = self.buffer.index_select(0, moves_at).view_as(table)
        slots = table.add_(moves)[KV_SLOTS : self._slots_end].view(-1)
        slots.copy_(self.buffer.index_select(0, slots))
        return moves[POSITIONS, :size]

    def _lay_out(self, plan: Plan, size: int, head_lines: HeadLines | None) -> Ints:
        """| table | moves | guesses | slots |, but for what depends on positions."""
        num_tokens, is_moving = len(plan.token_ids), plan.max_shifts is not None
        staged = np.zeros((1 + is_moving, self.num_lines, aligned(size)), np.int32)
        table, guesses_at = staged[0], self._table_at + staged.size
        token_ids, sources, _, prompt_lens = table[:TYPES, :num_tokens]
        token_ids[:] = np.maximum(plan.token_ids, 0)  # a span's aliases index no table
        own_places = np.arange(self._table_at, self._table_at + num_tokens)
        sources[:] = np.where(plan.token_ids == PENDING, plan.rows.repeat(plan.counts), own_places)
        prompt_lens[:] = plan.prompt_lens.repeat(plan.counts)
        table[KV_SLOTS : self._slots_end, num_tokens:] = -1
        if head_lines:
            table[self._slots_end :, :size] = head_lines(plan, size)
        num_more = 0
        if plan.drafts:
            self._point_at_drafts(plan, plan.drafts, sources, guesses_at)
            num_more = len(plan.drafts.guesses)
        if is_moving:
            num_more += self._point_at_moves(plan, staged, guesses_at, guesses_at + num_more)
        return np.concatenate([staged, np.zeros(num_more, np.int32)], axis=None)

    def _point_at_drafts(
        self, plan: Plan, drafts: DraftTables, sources: Ints, guesses_at: int
    ) -> None:
        chunks, lengths, offsets, _ = drafts
        indices, offsets = ranges(np.zeros_like(lengths), lengths), offsets.repeat(lengths)
        firsts = (plan.token_offsets + plan.counts)[chunks] - lengths
        sources[firsts.repeat(lengths) + indices] = np.where(
            offsets == BY_HEAD,
            self.drafted_at(indices, plan.rows[chunks].repeat(lengths)),
            guesses_at + offsets + indices,
        )

    def _point_at_moves(self, plan: Plan, staged: Ints, guesses_at: int, slots_at: int) -> int:
        """Each entry of the table gains the number that its move points at. Slots then point into
        a list of all that the tokens might have, whose length this returns."""
        (table, moves), num_tokens, by_chunk = staged, len(plan.token_ids), self.shifts_at(plan)
        by_token, is_guessed = by_chunk.repeat(plan.counts), table[SOURCES] >= guesses_at
        moves[:] = self.zero_at
        moves[STARTS, : len(by_chunk)] = by_chunk
        moves[POSITIONS, :num_tokens] = moves[KV_SLOTS : self._slots_end, :num_tokens] = by_token
        moves[SOURCES, is_guessed] = moves[POSITIONS, is_guessed]
        slots, width = table[KV_SLOTS : self._slots_end], int(plan.widened.counts.sum())
        lines_at = slots_at + width * np.arange(len(slots))[:, None]
        slots[:, :num_tokens] = lines_at + ranges(plan.widened.token_offsets, plan.counts)
        slots[:, num_tokens:] = self.minus_one_at
        return width * len(slots)


def _kv_slots(plan: Plan) -> Ints:
    return (
        np.concatenate([plan.kv_slots, plan.windowed.kv_slots]) if plan.windows else plan.kv_slots
    )


def aligned(num_ints: int) -> int:
    """To 16 bytes: Triton would compile another variant for an unaligned pointer."""
    return -(-num_ints // 4) * 4
