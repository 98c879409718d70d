"""Keeps each running sequence's sampling state in its row, and draws tokens."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood.kernels.backend import Backend
from sapwood.kernels.interface import DRAW, SamplerState, upload
from sapwood.protocol.plan import Ints
from sapwood.scheduler.draft import Draft
from sapwood.scheduler.sequence import Sequence
from sapwood.worker.sampling.grammars import GrammarManager
from sapwood.worker.sampling.processors.base import CustomLogitProcessor
from sapwood.worker.sampling.processors.running import run_processors
from sapwood.worker.sampling.thinking import with_closing_forced


@dataclass(slots=True)
class _Row:
    """What a row's state was made from. It only ever reflects committed tokens."""

    request_id: int = -1
    num_counted: int | None = None  # tokens in `seen`, if the request has penalties
    masks_stops: bool = False


class Drawn(NamedTuple):
    token_ids: Tensor
    scores: Tensor | None  # what they were drawn from, if that was asked for
    problems: dict[Sequence, str]  # of those whose processor failed


class Sampler:
    def __init__(
        self,
        backend: Backend,
        vocab_size: int,
        last_token_ids: Tensor,
        grammars: GrammarManager,
        processors: dict[str, CustomLogitProcessor],
    ) -> None:
        num_rows = len(last_token_ids)
        self.grammars = grammars
        self.processors = processors
        self._bit_values = upload(1 << np.arange(8, dtype=np.uint8), last_token_ids.device)
        self._sample = backend.sample
        self._sample_uploaded = backend.sample_uploaded
        self._device = last_token_ids.device
        self._vocab_size = vocab_size
        # A row is cleared when a request first needs it, so host memory is committed only then.
        seen = last_token_ids.new_empty(num_rows, vocab_size)
        self._state = SamplerState(
            seen, torch.empty_like(seen, dtype=torch.float32), last_token_ids
        )
        self._draws = np.zeros(num_rows, DRAW)
        self._rows = [_Row() for _ in range(num_rows)]

    def draw(
        self,
        logits: Tensor,
        sequences: list[Sequence],
        keep_scores: bool,
        drafts: Mapping[Draft, int] | None = None,
    ) -> Drawn:
        """The next token of each sequence. `logits` is left as it is.

        With `drafts`, each of the sequence at that index, its further rows give the token after
        each drafted one, as if nothing were steered. That spoils those `last_token_ids`.
        """
        draws = self.update_rows(sequences)
        if drafts:
            owners = [index for each, index in drafts.items() for _ in range(each.length)]
            ahead = [1 + place for each in drafts for place in range(each.length)]
            draws = draws.take([*range(len(sequences)), *owners])
            draws["position"][len(sequences) :] += ahead
        if constrained := [index for index, each in enumerate(sequences) if each.request.grammar]:
            logits = self._mask(logits, constrained, [sequences[index] for index in constrained])
        logits = with_closing_forced(logits, sequences)
        problems = {}
        if self.processors and any(each.request.processor for each in sequences):
            # A greedy draw gives the scores after penalties and bias, but before temperature.
            greedy = draws.copy()
            greedy[["temperature", "top_k", "top_p", "min_p"]] = 0, 0, 1, 0
            _, scores = self._sample(logits, greedy, self._state, True)
            assert scores is not None
            logits = scores.clone() if scores is logits else scores
            problems = run_processors(self.processors, logits, sequences)
            draws[["penalized", "biased"]] = 0, 0
        return Drawn(*self._sample(logits, draws, self._state, keep_scores), problems)

    def update_rows(self, sequences: list[Sequence]) -> np.ndarray:
        """Brings their state up to date with the tokens committed, and returns their draws."""
        new_uses: list[int] = []  # flat indices of `seen`
        for sequence in sequences:
            row, request = self._rows[sequence.row], sequence.request
            if row.request_id != request.id:
                row = self._rows[sequence.row] = self._assign(sequence)
            if row.masks_stops and not sequence.must_continue:
                row.masks_stops = self._set_bias(sequence)
            if row.num_counted is not None:
                offset = sequence.row * self._vocab_size
                new_uses += [offset + token for token in sequence.tokens[row.num_counted :]]
                row.num_counted = len(sequence.tokens)
        if new_uses:
            indices = upload(np.array(new_uses), self._device)
            twos = self._state.seen.new_full((len(new_uses),), 2)
            self._state.seen.view(-1).index_add_(0, indices, twos)
        draws = self._draws.take([sequence.row for sequence in sequences])
        draws["position"] = [len(sequence.tokens) for sequence in sequences]
        return draws

    def draw_into(self, logits: Tensor, draws: Tensor, token_ids: Tensor) -> None:
        """`draw`, for sequences that need no more than `update_rows`, whose result is uploaded."""
        assert self._sample_uploaded is not None
        self._sample_uploaded(logits, draws, self._state, False, token_ids)

    def enrol(self, sequences: list[Sequence]) -> None:
        """Gives them their rows, if they have yet to draw there."""
        for sequence in sequences:
            if self._rows[sequence.row].request_id != sequence.request.id:
                self._rows[sequence.row] = self._assign(sequence)

    def draws_of(self, rows: Ints) -> np.ndarray:
        """But for their positions."""
        return self._draws.take(rows)

    def draw_drafts(self, logits: Tensor, draws: Tensor, token_ids: Tensor) -> None:
        """From a draft head's logits, into `token_ids` by row. Sharing the model's noise, the
        two agree wherever their distributions nearly do."""
        state = self._state._replace(last_token_ids=token_ids)
        if self._sample_uploaded:
            self._sample_uploaded(logits, draws, state, False)
        else:
            self._sample(logits, draws.cpu().numpy().ravel().view(DRAW), state, False)

    def _mask(self, logits: Tensor, indices: list[int], constrained: list[Sequence]) -> Tensor:
        # Megabytes for a full batch, so they are written straight into memory that a GPU can read.
        shape = len(constrained), self.grammars.num_mask_words
        words = torch.empty(shape, dtype=torch.int32, pin_memory=logits.is_cuda)
        self.grammars.fill_masks(words.numpy(), constrained)
        masks = words.to(self._device, non_blocking=True).view(torch.uint8)
        if len(indices) < len(logits):
            all_masks = masks.new_full((len(logits), masks.shape[1]), 0xFF)
            masks = all_masks.index_copy_(0, upload(np.array(indices), self._device), masks)
        is_allowed = (masks[:, :, None] & self._bit_values).flatten(1).bool()
        return torch.where(is_allowed[:, : self._vocab_size], logits, -torch.inf)

    def _assign(self, sequence: Sequence) -> _Row:
        sampling = sequence.request.sampling
        row = _Row(sequence.request.id)
        penalties = (
            sampling.frequency_penalty,
            sampling.presence_penalty,
            sampling.repetition_penalty,
        )
        if penalties != (0, 0, 1):
            row.num_counted = sequence.prompt_len
            prompt = np.array(sequence.tokens[: sequence.prompt_len], np.int64)
            prompt = prompt[prompt >= 0]  # a span holds no tokens
            self._state.seen[sequence.row].zero_().index_fill_(0, upload(prompt, self._device), 1)
        key = blake2b(struct.pack("<qq", sampling.seed, sampling.sample_index), digest_size=8)
        is_random = sampling.temperature > 0
        self._draws[sequence.row] = (
            sequence.row,
            0,
            *struct.unpack("<ii", key.digest()),
            sampling.top_k if is_random else 0,
            row.num_counted is not None,
            False,
            sampling.temperature,
            sampling.top_p if is_random else 1,
            sampling.min_p if is_random else 0,
            *penalties,
        )
        row.masks_stops = self._set_bias(sequence)
        return row

    def _set_bias(self, sequence: Sequence) -> bool:
        """Writes the row's bias, if it needs one. Returns whether that masks the stop tokens."""
        stops = sequence.stop_token_ids if sequence.must_continue else ()
        if bias := sequence.request.sampling.logit_bias | dict.fromkeys(stops, -np.inf):
            token_ids = upload(np.array(list(bias)), self._device)
            values = upload(np.array(list(bias.values()), np.float32), self._device)
            self._state.bias[sequence.row].zero_().index_copy_(0, token_ids, values)
        self._draws["biased"][sequence.row] = bool(bias)
        return bool(stops)
