"""Sampling in two launches for any mix of settings, without sorting.

The first pass scores every token, adds its noise, and keeps each segment's best. The second takes
the best of those. If a filter rejects it, the answer ranks ahead of it, so the search repeats among
those tokens with the same noise. That ends, usually within two rounds, at exactly the token that
sorting would have given.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from sapwood.kernels import interface
from sapwood.kernels.cuda.launch import INTERPRETED, Launcher, await_inputs
from sapwood.kernels.interface import DRAW, SamplerState, upload
from sapwood.kernels.reference import sampling as reference

SEGMENT = tl.constexpr(256)  # tokens: what one warp reduces
SEGMENTS_PER_PROGRAM = tl.constexpr(8)
FIELDS = tl.constexpr({name: index for index, name in enumerate(DRAW.names or ())})
DRAW_INTS = tl.constexpr(DRAW.itemsize // 4)
NO_TOKEN = tl.constexpr(interface.NO_TOKEN)
POSITION_STRIDE = tl.constexpr(reference.POSITION_STRIDE)
MIX_FIRST = tl.constexpr(reference.MIX_FIRST)
MIX_SECOND = tl.constexpr(reference.MIX_SECOND)
INF = tl.constexpr(float("inf"))


class TritonSample:
    def __init__(self, launch: Launcher) -> None:
        self._launch = launch

    def __call__(
        self, logits: Tensor, draws: np.ndarray, state: SamplerState, keep_scores: bool
    ) -> tuple[Tensor, Tensor | None]:
        table = upload(draws.view(np.int32), logits.device)
        return self.uploaded(logits, table, state, keep_scores)

    def uploaded(
        self,
        logits: Tensor,
        table: Tensor,
        state: SamplerState,
        keep_scores: bool,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        num_draws, vocab_size = logits.shape
        num_programs = -(-vocab_size // (SEGMENT.value * SEGMENTS_PER_PROGRAM.value))
        num_segments = num_programs * SEGMENTS_PER_PROGRAM.value
        scores = torch.empty_like(logits, dtype=torch.float32)
        # For each segment: its highest score, its mass below that, its best draw and that token.
        summaries = scores.new_empty(num_draws, 4, num_segments)
        token_ids = table.new_empty(num_draws) if out is None else out
        self._launch(
            _score_kernel,
            (num_programs, num_draws),
            *(table, logits, state.seen, state.bias, scores, summaries, int(keep_scores)),
            *(vocab_size, num_segments),
        )
        self._launch(
            _pick_kernel,
            (num_draws,),
            *(table, scores, summaries, token_ids, state.last_token_ids),
            *(vocab_size, num_segments, triton.next_power_of_2(num_segments), 4096),
            num_warps=16,
        )
        return token_ids, scores if keep_scores else None


@triton.jit(do_not_specialize=["keep_scores"])
def _score_kernel(
    draws_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    summaries_ptr: tl.tensor,
    keep_scores: tl.tensor,
    VOCAB: tl.constexpr,
    NUM_SEGMENTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    index = tl.program_id(1).to(tl.int64)
    draw = draws_ptr + index * DRAW_INTS
    segments = tl.program_id(0) * SEGMENTS_PER_PROGRAM + tl.arange(0, SEGMENTS_PER_PROGRAM)
    ids = segments[:, None] * SEGMENT + tl.arange(0, SEGMENT)[None, :]
    inside = ids < VOCAB
    state_offset = _int(draw, "row").to(tl.int64) * VOCAB
    temperature = _float(draw, "temperature")
    await_inputs(DEPENDENT)

    scores = tl.load(logits_ptr + index * VOCAB + ids, inside, -INF).to(tl.float32)
    if _int(draw, "penalized"):
        seen = tl.load(seen_ptr + state_offset + ids, inside, 0)
        scores -= _float(draw, "frequency_penalty") * (seen >> 1)
        scores -= tl.where(seen > 1, _float(draw, "presence_penalty"), 0.0)
        penalty = _float(draw, "repetition_penalty")
        scores *= tl.where(seen > 0, tl.where(scores > 0, 1 / penalty, penalty), 1.0)
    if _int(draw, "biased"):
        scores += tl.load(bias_ptr + state_offset + ids, inside, 0.0)
    scores = tl.where(scores == scores, scores, INF)  # NaN, which a maximum would pass over
    ranked = scores
    if temperature > 0:
        scores *= 1 / temperature
        ranked = scores + _gumbel(draw, ids)

    summary_ptrs = summaries_ptr + index * 4 * NUM_SEGMENTS + segments
    if _is_filtered(draw) | (keep_scores != 0):
        tl.store(scores_ptr + index * VOCAB + ids, scores, inside)
        peaks = tl.max(scores, 1)
        tl.store(summary_ptrs, peaks)
        masses = tl.sum(tl.exp(scores - tl.maximum(peaks, -1e38)[:, None]), 1)
        tl.store(summary_ptrs + NUM_SEGMENTS, masses)
    best = tl.max(ranked, 1)
    best_ids = tl.min(tl.where(ranked == best[:, None], ids, VOCAB), 1)
    tl.store(summary_ptrs + 2 * NUM_SEGMENTS, best)
    tl.store(summary_ptrs + 3 * NUM_SEGMENTS, best_ids.to(tl.float32))


@triton.jit
def _pick_kernel(
    draws_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    summaries_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    last_token_ids_ptr: tl.tensor,
    VOCAB: tl.constexpr,
    NUM_SEGMENTS: tl.constexpr,
    BLOCK_SEGMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    draw = draws_ptr + index * DRAW_INTS
    row, is_filtered = _int(draw, "row"), _is_filtered(draw)
    segments = tl.arange(0, BLOCK_SEGMENTS)
    inside = segments < NUM_SEGMENTS
    summary_ptrs = summaries_ptr + index * 4 * NUM_SEGMENTS + segments
    await_inputs(DEPENDENT)

    bests = tl.load(summary_ptrs + 2 * NUM_SEGMENTS, inside, -INF)
    best_ids = tl.load(summary_ptrs + 3 * NUM_SEGMENTS, inside, 0.0).to(tl.int32)
    best = tl.max(bests)
    token = tl.min(tl.where(bests == best, best_ids, VOCAB))
    is_finite = tl.abs(best) < INF
    if is_finite & is_filtered:
        peaks = tl.load(summary_ptrs, inside, -INF)
        masses = tl.load(summary_ptrs + NUM_SEGMENTS, inside, 0.0)
        token = _filter(draw, scores_ptr + index * VOCAB, token, peaks, masses, VOCAB, BLOCK)
    tl.store(token_ids_ptr + index, tl.where(is_finite, token, NO_TOKEN))
    tl.store(last_token_ids_ptr + row, tl.where(is_finite, token, 0))


@triton.jit
def _filter(
    draw: tl.tensor,
    scores_ptr: tl.tensor,
    token: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The best draw among the tokens that the filters keep, given the best among all."""
    top_k, top_p = _int(draw, "top_k"), _float(draw, "top_p")
    peak = tl.max(peaks)
    max_mass = tl.where(top_p < 1, top_p * tl.sum(masses * tl.exp(peaks - peak)), INF)
    max_rank = tl.where(top_k > 0, top_k - 1, VOCAB)
    # Nothing below `floor` is kept. Where k segments peak above a score, so do k tokens.
    floor = peak + tl.log(_float(draw, "min_p"))
    if top_k > 0:
        low, high = tl.min(tl.where(peaks > -INF, peaks, peak)), peak
        if tl.sum((peaks >= low).to(tl.int32)) >= top_k:
            for _ in range(12):
                middle = (low + high) / 2
                is_enough = tl.sum((peaks >= middle).to(tl.int32)) >= top_k
                low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle)
            floor = tl.maximum(floor, low)

    is_rejected = token >= 0
    while is_rejected:
        score = tl.load(scores_ptr + token)
        rank = tl.zeros((BLOCK,), tl.int32)
        mass = tl.zeros((BLOCK,), tl.float32)
        bests = tl.full((BLOCK,), -INF, tl.float32)
        best_ids = tl.zeros((BLOCK,), tl.int32)
        for first in tl.range(0, VOCAB, BLOCK, num_stages=3):
            ids = first + tl.arange(0, BLOCK)
            scores = tl.load(scores_ptr + ids, ids < VOCAB, -INF)
            is_ahead = (scores > score) | ((scores == score) & (ids < token))
            rank += is_ahead.to(tl.int32)
            mass += tl.where(is_ahead, tl.exp(scores - peak), 0.0)
            ranked = tl.where(is_ahead & (scores >= floor), scores + _gumbel(draw, ids), -INF)
            best_ids = tl.where(ranked > bests, ids, best_ids)
            bests = tl.maximum(ranked, bests)
        is_rejected = (score < floor) | (tl.sum(rank) > max_rank) | (tl.sum(mass) > max_mass)
        runner_up = tl.min(tl.where(bests == tl.max(bests), best_ids, VOCAB))
        token = tl.where(is_rejected, runner_up, token)
    return token


@triton.jit
def _gumbel(draw: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """`reference._gumbel`, bit for bit up to the logarithms."""
    key_high = _int(draw, "key_high") + _int(draw, "position") * POSITION_STRIDE
    bits = _mix(_mix(ids ^ _int(draw, "key_low")) + key_high)
    uniform = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3)))  # of -log(1 - u), for a small u
    return -_fast_log(tl.where(uniform < 1 / 64, series, -_fast_log(1 - uniform)))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * MIX_FIRST
    bits = (bits ^ ((bits >> 13) & 0x7FFFF)) * MIX_SECOND
    return bits ^ ((bits >> 16) & 0xFFFF)


@triton.jit
def _fast_log(x: tl.tensor) -> tl.tensor:
    """One instruction, where `tl.log` takes about twenty."""
    if INTERPRETED:
        log2 = tl.log2(x)
    else:
        log2 = tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1
        )
    return log2 * 0.6931471805599453


@triton.jit
def _is_filtered(draw: tl.tensor) -> tl.tensor:
    return (_int(draw, "top_k") > 0) | (_float(draw, "top_p") < 1) | (_float(draw, "min_p") > 0)


@triton.constexpr_function
def _field_index(name: str) -> tl.constexpr:
    return FIELDS.value[name]


@triton.jit
def _int(draw: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return tl.load(draw + _field_index(NAME))


@triton.jit
def _float(draw: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return _int(draw, NAME).to(tl.float32, bitcast=True)
