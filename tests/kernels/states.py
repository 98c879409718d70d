"""Ragged steps over a pool of recurrent states, for comparing any backend with the reference."""

import math
from itertools import count

import numpy as np
import torch

from sapwood.kernels.interface import Norm
from sapwood.kernels.recurrence import Convolution, DeltaRule, LayerState, Ssd, StatePieces
from sapwood.protocol.plan import MAX_STORES_PER_CHUNK, NO_STATE, Plan, StateTables


def plan_of(counts, sources, stores, pages):
    """A plan with only what recurrent layers read."""
    zeros = np.zeros(len(counts), np.int32)
    plan = Plan(
        page_size=64,
        token_ids=np.zeros(sum(counts), np.int32),
        rows=np.arange(len(counts), dtype=np.int32),
        starts=zeros,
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
        ends = sorted(ends | ({size} if rng.random() < 0.8 else set()))
        targets = rng.sample([own, *(next(states) for _ in ends[1:])], len(ends))
        stores += [(chunk, *store) for store in zip(ends, targets, strict=True)]
    num_pages = next(states) * state_pages
    pages = np.reshape(rng.sample(range(num_pages), num_pages), (-1, state_pages))
    return plan_of(counts, sources, stores, pages)


class StatePool:
    """Pages in which a layer's pieces lie among others', and straddle pages where they can."""

    def __init__(self, history_shape, dtype, num_heads=0, matrix_shape=(), in_page=3, first=2):
        self._kinds = [(history_shape, dtype, 2, 1, 1)]  # shape, dtype, in a page, first, count
        if num_heads:
            self._kinds.append((matrix_shape, torch.float32, in_page, in_page + first, num_heads))
        self.state_pages = max(-(-(at + n) // each) for _, _, each, at, n in self._kinds)
        sizes = (math.prod(shape) * kind.itemsize * each for shape, kind, each, *_ in self._kinds)
        self._page_bytes = (max(sizes) // 256 + 1) * 256

    def fill(self, plan, device="cpu"):
        """[pages, bytes]: random in the layer's pieces of the plan's sources, and NaN elsewhere."""
        pages, sources, _ = plan.states
        memory = torch.full((pages.size, self._page_bytes), 255, dtype=torch.uint8, device=device)
        for source in sorted(set(sources.tolist()) - {NO_STATE}):
            for piece in self.pieces(memory, pages[source]):
                piece.normal_()
        return memory

    def layer(self, memory):
        def view(shape, dtype, in_page, first, _):
            pool = memory.view(dtype)[:, : in_page * math.prod(shape)]
            return StatePieces(pool.unflatten(1, (in_page, *shape)), first)

        return LayerState(*(view(*kind) for kind in self._kinds))

    def pieces(self, memory, pages):
        """Views of the layer's share of that state: its history, then its matrices."""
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
