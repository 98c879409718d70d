"""An encoder's attention, straight from the step's `qkv`.

A program takes one head and some of one prompt's queries. Its piece is data in a buffer, so a graph
replays any prompts.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from sapwood.kernels.cuda.launch import Launcher, await_inputs
from sapwood.kernels.interface import StepLimits, upload
from sapwood.kernels.packed import AttendPacked, PackedLayer, cut_prompts
from sapwood.protocol.plan import Ints

LOG2_E = tl.constexpr(1.4426950408889634)
PIECE_QUERIES = 64
_SPARE_PIECES = 8


class PackedShape(NamedTuple):
    block_keys: int
    num_warps: int
    num_stages: int


def packed_shape(row_bytes: int) -> PackedShape:
    """By the bytes of one head, so that any card's shared memory holds the stages."""
    if row_bytes <= 128:
        return PackedShape(32, 4, 3)
    return PackedShape(32, 4, 2) if row_bytes <= 512 else PackedShape(16, 8, 1)


class TritonPacked:
    replayable = True

    def __init__(self, launch: Launcher, device: torch.device, limits: StepLimits) -> None:
        self._launch = launch
        size = 1 + 3 * (limits.max_tokens // PIECE_QUERIES + limits.max_chunks)
        self._pieces = torch.zeros(size, dtype=torch.int32, device=device)

    def prepare(self, counts: Ints, num_tokens: int, *, replayed: bool = False) -> AttendPacked:
        pieces = cut_prompts(counts, PIECE_QUERIES)
        upload(np.insert(pieces, 0, len(pieces)), self._pieces.device, out=self._pieces)
        usual_pieces = 3 * num_tokens // (2 * PIECE_QUERIES) + _SPARE_PIECES
        return partial(self._attend, usual_pieces if replayed else len(pieces))

    def _attend(
        self,
        pieces_at_once: int,
        qkv: Tensor,
        layer: PackedLayer,
        rotation: Tensor | None = None,
        biases: Tensor | None = None,
    ) -> Tensor:
        num_query, num_kv, size, _ = layer.heads
        block_size = max(16, next_power_of_2(size))
        if rotation is not None or layer.query_norm:
            self._turn(qkv, layer, rotation)
        out = qkv.new_empty(len(qkv), num_query * size)
        shape = packed_shape(block_size * qkv.itemsize)
        self._launch(
            packed_attention_kernel,
            (pieces_at_once * num_query,),
            *(qkv, self._pieces, biases, out, layer.scale, num_query, num_kv, size),
            *(layer.reach if layer.window else None, 0 if biases is None else biases.shape[1]),
            *(PIECE_QUERIES, shape.block_keys, block_size),
            num_warps=shape.num_warps,
            num_stages=shape.num_stages,
        )
        return out

    def _turn(self, qkv: Tensor, layer: PackedLayer, rotation: Tensor | None) -> None:
        (num_query, num_kv, size, _), _, _, query_norm, key_norm = layer
        block_half = next_power_of_2(size // 2)
        block_heads = min(next_power_of_2(num_query + num_kv), max(1, 1024 // block_half))
        self._launch(
            turn_heads_kernel,
            (len(qkv), -(-(num_query + num_kv) // block_heads)),
            *(qkv, rotation, query_norm and query_norm.weight, key_norm and key_norm.weight),
            *(query_norm.eps if query_norm else 0.0, key_norm.eps if key_norm else 0.0),
            *(num_query, num_kv, size, 0 if rotation is None else rotation.shape[1]),
            *(block_heads, block_half),
        )


@triton.jit
def packed_attention_kernel(
    qkv_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    biases_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    NUM_QUERY: tl.constexpr,
    NUM_KV: tl.constexpr,
    SIZE: tl.constexpr,
    REACH: tl.constexpr,
    NUM_DISTANCES: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`pieces_ptr` has their number, and then the pieces. A program takes every so many."""
    num_pieces, stride = tl.load(pieces_ptr), tl.num_programs(0) // NUM_QUERY
    await_inputs(DEPENDENT)
    for piece in range(tl.program_id(0) // NUM_QUERY, num_pieces, stride):
        _attend_piece(
            qkv_ptr,
            pieces_ptr + 1 + 3 * piece,
            biases_ptr,
            out_ptr,
            scale,
            NUM_QUERY,
            NUM_KV,
            SIZE,
            REACH,
            NUM_DISTANCES,
            BLOCK_QUERIES,
            BLOCK_KEYS,
            BLOCK_SIZE,
        )


@triton.jit
def _attend_piece(
    qkv_ptr: tl.tensor,
    piece_ptr: tl.tensor,
    biases_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    NUM_QUERY: tl.constexpr,
    NUM_KV: tl.constexpr,
    SIZE: tl.constexpr,
    REACH: tl.constexpr,
    NUM_DISTANCES: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    row_width: tl.constexpr = (NUM_QUERY + 2 * NUM_KV) * SIZE
    head, first_token = tl.program_id(0) % NUM_QUERY, tl.load(piece_ptr).to(tl.int64)
    length, first_query = tl.load(piece_ptr + 1), tl.load(piece_ptr + 2)
    asking = first_query + tl.arange(0, BLOCK_QUERIES)[:, None]
    dims = tl.arange(0, BLOCK_SIZE)[None, :]
    is_query = (asking < length) & (dims < SIZE)
    qkv_ptr += first_token * row_width
    queries = tl.load(qkv_ptr + asking.to(tl.int64) * row_width + head * SIZE + dims, is_query, 0.0)
    keys_ptr = qkv_ptr + (NUM_QUERY + head // (NUM_QUERY // NUM_KV)) * SIZE
    offsets = tl.arange(0, BLOCK_KEYS)
    places = offsets[:, None] * row_width + dims
    begin, end = 0, length
    if REACH is not None:
        begin = tl.maximum(0, first_query - REACH)
        end = tl.minimum(length, first_query + BLOCK_QUERIES + REACH)

    # Finite, so that a row which has seen no key yet computes 0 rather than NaN.
    peaks = tl.full((BLOCK_QUERIES,), -1e30, tl.float32)
    totals = tl.zeros((BLOCK_QUERIES,), tl.float32)
    mixes = tl.zeros((BLOCK_QUERIES, BLOCK_SIZE), tl.float32)
    for start in range(begin, end, BLOCK_KEYS):
        is_key = (offsets[:, None] < end - start) & (dims < SIZE)
        block_ptr = keys_ptr + tl.cast(start, tl.int64) * row_width
        keys = tl.load(block_ptr + places, is_key, 0.0)
        scores = tl.dot(queries, keys.T, input_precision="ieee") * (scale * LOG2_E)
        is_seen, distances = offsets[None, :] < end - start, start + offsets[None, :] - asking
        if biases_ptr is not None:
            bias_ptrs = biases_ptr + head * NUM_DISTANCES + NUM_DISTANCES // 2 + distances
            scores += tl.load(bias_ptrs, is_seen & (asking < length), 0.0) * LOG2_E
        if REACH is not None:
            is_seen = is_seen & (tl.abs(distances) <= REACH)
        scores = tl.where(is_seen, scores, -float("inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_peaks[:, None]), tl.exp2(peaks - new_peaks)
        peaks, totals = new_peaks, totals * shrink + tl.sum(weights, 1)
        values = tl.load(block_ptr + NUM_KV * SIZE + places, is_key, 0.0)
        mixes *= shrink[:, None]
        mixes = tl.dot(weights.to(values.dtype), values, mixes, input_precision="ieee")
    out_ptrs = out_ptr + ((first_token + asking) * NUM_QUERY + head) * SIZE + dims
    tl.store(out_ptrs, mixes * (1 / tl.maximum(totals, 1.0))[:, None], is_query)


@triton.jit
def turn_heads_kernel(
    qkv_ptr: tl.tensor,
    rotation_ptr: tl.tensor | None,
    query_norm_ptr: tl.tensor | None,
    key_norm_ptr: tl.tensor | None,
    query_eps: tl.tensor,
    key_eps: tl.tensor,
    NUM_QUERY: tl.constexpr,
    NUM_KV: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Norms and rotates some of a token's queries and keys, in place.

    A head is held as pairs (`lows`, `highs`): first those that turn, then the rest.
    """
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    lows = tl.arange(0, BLOCK_HALF)[None, :]
    is_dim, turns, is_query = lows < SIZE // 2, lows < ROTARY // 2, heads < NUM_QUERY
    if ROTARY == SIZE or ROTARY == 0:
        highs = lows + SIZE // 2
    else:
        highs = lows + tl.where(turns, ROTARY // 2, SIZE // 2)
        lows = tl.where(turns, lows, lows + ROTARY // 2)
    inside = (heads < NUM_QUERY + NUM_KV) & is_dim
    head_ptrs = qkv_ptr + (token * (NUM_QUERY + 2 * NUM_KV) + heads) * SIZE
    await_inputs(DEPENDENT)
    low = tl.load(head_ptrs + lows, inside, 0.0).to(tl.float32)
    high = tl.load(head_ptrs + highs, inside, 0.0).to(tl.float32)
    if query_norm_ptr is not None and key_norm_ptr is not None:
        mean_square = tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE
        scale = tl.rsqrt(mean_square + tl.where(is_query, query_eps, key_eps))
        low *= scale * _either(is_query, query_norm_ptr + lows, key_norm_ptr + lows, is_dim)
        high *= scale * _either(is_query, query_norm_ptr + highs, key_norm_ptr + highs, is_dim)
    if rotation_ptr is not None:
        cos = tl.load(rotation_ptr + token * ROTARY + lows, turns, 1.0)
        sin = tl.load(rotation_ptr + token * ROTARY + ROTARY // 2 + lows, turns, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(head_ptrs + lows, low, inside)
    tl.store(head_ptrs + highs, high, inside)


@triton.jit
def _either(is_first: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(is_first, tl.load(first, mask, 0.0), tl.load(second, mask, 0.0)).to(tl.float32)
