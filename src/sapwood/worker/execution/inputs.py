"""A step's integers on the device, in one buffer, so that one gather finds any of them.

    | by row: latest sample | accepted | each of the head's drafts | constants | table | the rest |

The table has a column for each token. If the step before had drafts, the host cannot know where
this one's chunks begin. It then stages the earliest case, and the device moves the table on.
"""

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.interface import StepLimits, upload
from sapwood.protocol.plan import BY_HEAD, PENDING, CacheShape, DraftTables, Ints, Plan, ranges

# The table's lines. A source is where in the buffer the token's id lies, and `STARTS` is by chunk.
TOKEN_IDS, SOURCES, POSITIONS, PROMPT_LENS, TYPES, STARTS, KV_SLOTS = range(7)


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

    def table(self, size: int) -> Tensor:
        """[lines, size], of a step that is padded to that size."""
        return self._padded(size)[:, :size]

    def kv_slots(self, size: int) -> Tensor:
        """[the every-token layers' and then each column of the window layers', size]"""
        return self.table(size)[KV_SLOTS : self._slots_end]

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

    def stage(self, plan: Plan, rope_positions: Ints, size: int, head_lines: Ints | None) -> Ints:
        """Uploads a step, padded to `size` tokens. Returns each token's source."""
        num_tokens, is_moving = len(plan.token_ids), plan.max_shifts is not None
        staged = np.zeros((1 + is_moving, self.num_lines, aligned(size)), np.int32)
        table, rest = staged[0], list[Ints]()
        token_ids, sources, positions, prompt_lens, types, starts = table[:KV_SLOTS, :num_tokens]
        token_ids[:] = np.maximum(plan.token_ids, 0)  # a span's aliases index no table
        own_places = np.arange(self._table_at, self._table_at + num_tokens)
        sources[:] = np.where(plan.token_ids == PENDING, plan.rows.repeat(plan.counts), own_places)
        positions[:] = rope_positions
        prompt_lens[:] = plan.prompt_lens.repeat(plan.counts)
        if plan.second_starts is not None:
            types[:] = plan.token_types
        starts[: len(plan.starts)] = plan.starts
        if head_lines is not None:
            table[self._slots_end :, :size] = head_lines
        rest_at = self._table_at + staged.size
        if plan.drafts:
            self._point_at_drafts(plan, plan.drafts, sources, rest_at)
            rest.append(plan.drafts.guesses)
        if is_moving:
            rest.append(self._stage_moves(plan, staged, rest_at, sum(map(len, rest))))
        else:
            kv_slots = table[KV_SLOTS : self._slots_end]
            kv_slots[:, :num_tokens], kv_slots[:, num_tokens:] = _kv_slots(plan), -1
        whole = np.concatenate([staged, *rest], axis=None) if rest else staged.ravel()
        upload(whole, self.buffer.device, out=self._staged)
        return np.asarray(sources)

    def move(self, size: int) -> Tensor:
        """Makes a step with `Plan.max_shifts` exact. Returns how far each token has moved."""
        table = self._padded(size)
        moves_at = self._staged[table.numel() : 2 * table.numel()]
        moves = self.buffer.index_select(0, moves_at).view_as(table)
        slots = table.add_(moves)[KV_SLOTS : self._slots_end].view(-1)
        slots.copy_(self.buffer.index_select(0, slots))
        return moves[POSITIONS, :size]

    def _padded(self, size: int) -> Tensor:
        return self._staged[: self.num_lines * aligned(size)].view(self.num_lines, -1)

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

    def _stage_moves(self, plan: Plan, staged: Ints, guesses_at: int, num_guesses: int) -> Ints:
        """Each entry of the table gains the number that its move points at. Slots then point into
        the list that this returns, of all that the tokens might have."""
        (table, moves), num_tokens = staged, len(plan.token_ids)
        by_chunk, every_slot = self.shifts_at(plan), _kv_slots(plan.widened)
        by_token = by_chunk.repeat(plan.counts)
        is_guessed = table[SOURCES, :num_tokens] >= guesses_at
        moves[:] = self.zero_at
        moves[SOURCES, :num_tokens] = np.where(is_guessed, by_token, self.zero_at)
        moves[STARTS, : len(by_chunk)] = by_chunk
        moves[POSITIONS, :num_tokens] = moves[KV_SLOTS : self._slots_end, :num_tokens] = by_token
        lines_at = guesses_at + num_guesses + np.arange(0, every_slot.size, every_slot.shape[1])
        slots = table[KV_SLOTS : self._slots_end]
        slots[:, :num_tokens] = lines_at[:, None] + ranges(plan.widened.token_offsets, plan.counts)
        slots[:, num_tokens:] = self.minus_one_at
        return every_slot


def _kv_slots(plan: Plan) -> Ints:
    return (
        np.concatenate([plan.kv_slots, plan.windowed.kv_slots]) if plan.windows else plan.kv_slots
    )


def aligned(num_ints: int) -> int:
    """To 16 bytes: Triton would compile another variant for an unaligned pointer."""
    return -(-num_ints // 4) * 4
