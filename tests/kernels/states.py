"""Ragged steps over a pool of recurrent states, for comparing any backend with the reference."""

import math
from dataclasses import replace
from itertools import count

import numpy as np
import torch

from sapwood.kernels.interface import Norm
from sapwood.kernels.recurrence import Convolution, DeltaRule, LayerState, Ssd, StatePieces
from sapwood.models.layer_spec import StateShape
from sapwood.protocol.plan import (
    MAX_PENDING_TOKENS,
    MAX_STORES_PER_CHUNK,
    NO_STATE,
    Plan,
    StateTables,
)


def plan_of(counts, sources, stores, pages, starts=None):
    """A plan with only what recurrent layers read."""
    zeros = np.zeros(len(counts), np.int32)
    plan = Plan(
        page_size=64,
        token_ids=np.zeros(sum(counts), np.int32),
        rows=np.arange(len(counts), dtype=np.int32),
        starts=zeros if starts is None else np.array(starts, np.int32),
        counts=np.array(counts, np.int32),
        prompt_lens=zeros,
        pages=zeros,
        table_offsets=zeros,
        prefix_groups=[],
        copies=[],
    )
    stores = np.array(stores, np.int32).reshape(-1, 3)
    plan.states = StateTables(np.array(pages, np.int32), np.array(sources, np.int32), stores)
    return plan


def random_plan(rng, counts, state_pages):
    """Chunks begin afresh, from a shared state or from their own, and store anywhere or nowhere."""
    states, sources, stores = count(2), [], []  # states 0 and 1 are shared
    for chunk, size in enumerate(counts):
        own = next(states)
        sources.append(rng.choice([NO_STATE, 0, 1, own, own, own]))
        ends = {
            rng.randint(1, size) for _ in range(rng.choice([0, 0, 1, MAX_STORES_PER_CHUNK - 1]))
        }
        last = max(1, size - rng.choice([0, 0, 0, 1, 3, MAX_PENDING_TOKENS]))
        ends = sorted({*ends, last}) if ends or rng.random() < 0.8 else []
        targets = rng.sample([own, *(next(states) for _ in ends[1:])], len(ends))
        stores += [(chunk, *store) for store in zip(ends, targets, strict=True)]
    num_pages = next(states) * state_pages
    pages = np.reshape(rng.sample(range(num_pages), num_pages), (-1, state_pages))
    return plan_of(counts, sources, stores, pages, [3 * (1 + source) for source in sources])


def prepare(backend, plan, num_tokens, device="cpu", **options):
    """The backend can learn the starts only from the device, and only once it has prepared."""
    starts = torch.zeros(len(plan.starts), dtype=torch.int32, device=device)
    recur = backend.prepare(replace(plan, starts=None), num_tokens, starts, **options)
    starts.copy_(torch.from_numpy(plan.starts))
    return recur


def drafted_steps(rng, lengths, pages):
    """Takes one sequence through chunks of which so many tokens turn out to hold.

    Yields each plan, and the tokens that hold. Any after them are rejected guesses. Another
    sequence comes first, with one token, and now and then the state moves to other pages.
    """
    start, source = 0, NO_STATE
    for length in lengths:
        num_final = rng.randint(max(1, length - MAX_PENDING_TOKENS), length)
        num_rejected = rng.choice([0, 0, MAX_PENDING_TOKENS - length + num_final])
        target = source if source != NO_STATE and rng.random() < 0.8 else int(source == 0)
        counts, stores = [1, length + num_rejected], [(1, num_final, target)]
        plan = plan_of(counts, [NO_STATE, source], stores, pages, [0, start])
        yield plan, slice(start, start + length)
        start, source = start + length, target


class StatePool:
    """Pages in which a layer's pieces lie among others', and straddle pages where they can."""

    def __init__(self, history_shape, dtype, num_heads=0, matrix_shape=(), in_page=3, first=2):
        shape = StateShape(history_shape, num_heads, matrix_shape)
        # shape, dtype, in a page, first, count
        self._kinds = [(shape.history_ring, dtype, 2, 1, 1)]
        if num_heads:
            self._kinds.append((matrix_shape, torch.float32, in_page, in_page + first, num_heads))
            column = -(-(in_page + first + num_heads) // in_page)
            self._kinds.append((shape.terms, torch.float32, 2, 2 * column + 1, num_heads))
        self.state_pages = max(-(-(at + n) // each) for _, _, each, at, n in self._kinds)
        sizes = (math.prod(shape) * kind.itemsize * each for shape, kind, each, *_ in self._kinds)
        self._page_bytes = (max(sizes) // 256 + 1) * 256

    def fill(self, plan, device="cpu"):
        """[pages, bytes]: the plan's sources are random, with nothing pending. The rest is NaN."""
        pages, sources, _ = plan.states
        memory = torch.full((pages.size, self._page_bytes), 255, dtype=torch.uint8, device=device)
        for source, start in zip(sources.tolist(), plan.starts.tolist(), strict=True):
            pieces = [] if source == NO_STATE else self.pieces(memory, pages[source])
            for piece in pieces[: 1 + len(pieces) // 2]:
                piece.normal_()
            for terms in pieces[1 + len(pieces) // 2 :]:
                terms.view(torch.int32).fill_(start)  # wherever a backend keeps the position
        return memory

    def layer(self, memory):
        def view(shape, dtype, in_page, first, _):
            pool = memory.view(dtype)[:, : in_page * math.prod(shape)]
            return StatePieces(pool.unflatten(1, (in_page, *shape)), first)

        return LayerState(*(view(*kind) for kind in self._kinds))

    def pieces(self, memory, pages):
        """Views of the layer's share of that state: its history, its matrices and its terms."""
        return [
            kind.pool[pages[i // kind.pool.shape[1]], i % kind.pool.shape[1]]
            for kind, (*_, num_pieces) in zip(self.layer(memory), self._kinds, strict=False)
            for i in range(kind.first, kind.first + num_pieces)
        ]


def random_convolution(channels, taps, dtype, device="cpu", bias=False):
    weight = torch.randn(channels, 1, taps, device=device) / taps**0.5
    return Convolution(weight.to(dtype), weight[:, 0, 0].roll(1).to(dtype) if bias else None)


def random_delta_rule(key_heads, heads, key_size, value_size, dtype, device="cpu", taps=4):
    channels = 2 * key_heads * key_size + heads * value_size
    convolution = random_convolution(channels, taps, dtype, device)
    norm = _random_norm(value_size, dtype, device)
    return DeltaRule(convolution, key_heads, *_random_rates(heads, device), norm)


def random_ssd(groups, heads, state_size, head_size, dtype, device="cpu", taps=4):
    channels = heads * head_size + 2 * groups * state_size
    convolution = random_convolution(channels, taps, dtype, device, bias=True)
    skip, norm = torch.randn(heads, device=device), _random_norm(heads * head_size, dtype, device)
    return Ssd(convolution, groups, *_random_rates(heads, device), skip, (0.05, 2.0), norm)


def _random_rates(num_heads, device):
    """Heads forget from 1e-4 to 20 a token, as real ones do."""
    log_rates = torch.linspace(math.log(1e-4), math.log(20), num_heads, device=device)
    return log_rates, torch.randn(num_heads, device=device)


def _random_norm(width, dtype, device):
    return Norm((1 + 0.3 * torch.randn(width, device=device)).to(dtype), 1e-6)
