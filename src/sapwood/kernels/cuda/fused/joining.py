"""One head of one token: it attends to the fresh keys, and then joins the tiles' parts."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sapwood.kernels.cuda.fused.geometry import EMPTY, MAX_TOKENS, PAGE_SIZE, part_offsets
from sapwood.kernels.cuda.fused.heads import (
    load_norm,
    load_pairs,
    load_rotation,
    norm_and_turn,
    query_offsets,
)
from sapwood.kernels.cuda.launch import await_inputs
from sapwood.kernels.cuda.paged.blocks import capped
from sapwood.kernels.cuda.paged.job import LOG2_E, NO_SCORE
from sapwood.kernels.cuda.paged.records import (
    FIRST_KEY,
    FRESH,
    HEADER_INTS,
    LAST_KEY,
    NUM_PARTS,
    TOKEN_INTS,
)

_BLOCK_PARTS = tl.constexpr(16)
_MAX_LOOKS = tl.constexpr(1 << 24)  # some seconds, after which an error is better than a hang


@gluon.jit
def join_head(
    index: tl.tensor,
    operands: tl.tuple,
    own: tl.tuple,
    rotation_ptr: tl.tensor | None,
    query_norm_ptr: tl.tensor | None,
    key_norm_ptr: tl.tensor | None,
    value_norm_ptr: tl.tensor | None,
    epsilons: tl.tuple,
    cap: tl.tensor | None,
    sinks_ptr: tl.tensor | None,
    G: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The first head of each group also stores its token's key and value."""
    qkv_ptr, cache, mailbox_ptr, scale = operands
    layout_ptr, slots_ptr, out_ptr = own
    layout: tl.constexpr = gl.BlockedLayout([1, G.size // 32], [4, 8], [1, 4], [1, 0])
    num_query: tl.constexpr = G.num_kv * G.group
    token, head, kv_head = index // num_query, index % num_query, index % num_query // G.group
    dims = gl.arange(0, G.size, gl.SliceLayout(0, layout))[None, :]
    others = gl.arange(0, MAX_TOKENS, gl.SliceLayout(1, layout))
    sources = gl.minimum(others, token)  # no token sees a later one
    record_ptr = layout_ptr + HEADER_INTS + token * TOKEN_INTS
    num_parts, slot = gl.load(record_ptr + NUM_PARTS), gl.load(slots_ptr + token).to(gl.int64)
    positions = gl.load(layout_ptr + HEADER_INTS + sources * TOKEN_INTS + LAST_KEY)
    is_seen = (gl.load(record_ptr + FRESH) >> others & 1) == 1
    is_seen &= positions >= gl.load(record_ptr + FIRST_KEY)
    query_norm = load_norm(query_norm_ptr, head, dims, G)
    key_norm = load_norm(key_norm_ptr, kv_head, dims, G)
    value_norm = load_norm(value_norm_ptr, kv_head, dims, G)
    zero = gl.to_tensor(0).to(gl.float32)
    state = gl.full([1, G.size], 0, gl.float32, layout), zero + NO_SCORE, zero
    if sinks_ptr is not None:
        state = state[0], gl.load(sinks_ptr + head) * LOG2_E, zero + 1
    await_inputs(DEPENDENT)

    query_ptr = qkv_ptr + query_offsets(token, head, G)
    if G.has_gates:
        gates = gl.load(query_ptr + G.size + dims)
    if G.num_kv_parts > 0:
        key_ptrs = qkv_ptr + query_offsets(sources, num_query, G)[:, None] + kv_head * G.size
        query, keys = load_pairs(query_ptr, dims, G), load_pairs(key_ptrs, dims, G)
        values = load_pairs(key_ptrs + (G.num_kv_parts - 1) * G.num_kv * G.size, dims, G)
        own_rotation = load_rotation(rotation_ptr, token, dims, G)
        rotation = load_rotation(rotation_ptr, sources[:, None], dims, G)
        query = norm_and_turn(query, query_norm, epsilons[0], own_rotation, G)
        keys = norm_and_turn(keys, key_norm, epsilons[1], rotation, G)
        values = norm_and_turn(values, value_norm, epsilons[2], (), G)
        row = slot // PAGE_SIZE * G.page_rows + kv_head * PAGE_SIZE + slot % PAGE_SIZE
        stores = (others == token)[:, None] & (slot >= 0) & (head % G.group == 0)
        places = (row * G.size + dims).broadcast_to(MAX_TOKENS, G.size)
        gl.store(cache[0] + places, keys, stores)
        gl.store(cache[1] + places, values, stores)
        scores = capped(gl.sum(keys.to(gl.float32) * query.to(gl.float32), 1), cap) * scale
        state = _add(state, scores, gl.where(is_seen[:, None], values.to(gl.float32), 0.0), is_seen)
    for first in range(0, num_parts, _BLOCK_PARTS):
        parts = first + gl.arange(0, _BLOCK_PARTS, gl.SliceLayout(1, layout))
        pointers = mailbox_ptr + part_offsets(token, head, parts, G)
        log_weights, mixed = _collect(pointers, dims, parts < num_parts, G)
        state = _add(state, log_weights, mixed, parts < num_parts)
    mixed = state[0] / gl.maximum(state[2], 1e-30)
    if G.has_gates:
        mixed /= 1 + gl.exp(-gates.to(gl.float32))
    gl.store(out_ptr + index * G.size + dims, mixed)


@gluon.jit
def _collect(pointers: tl.tensor, dims: tl.tensor, is_part: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """Waits for these parts, and leaves their places empty for the next launch."""
    log_weights, mixed, is_late = _look(pointers, dims, is_part, G)
    num_looks = 1
    while is_late:
        if num_looks == _MAX_LOOKS:
            gl.inline_asm_elementwise("trap; // $0", "=r", [], gl.int32, is_pure=False, pack=1)
        log_weights, mixed, is_late = _look(pointers, dims, is_part, G)
        num_looks += 1
    gl.store(pointers + G.size, EMPTY, is_part)
    gl.store(pointers[:, None] + dims, EMPTY, is_part[:, None])
    return log_weights.to(gl.float32, bitcast=True), mixed.to(gl.float32, bitcast=True)


@gluon.jit
def _look(pointers: tl.tensor, dims: tl.tensor, is_part: tl.tensor, G: tl.constexpr) -> tl.tuple:
    log_weights = gl.load(pointers + G.size, is_part, 0, volatile=True)
    mixed = gl.load(pointers[:, None] + dims, is_part[:, None], 0, volatile=True)
    # As unsigned numbers, EMPTY is the highest.
    highest = gl.maximum(mixed.to(gl.uint32), log_weights.to(gl.uint32)[:, None])
    return log_weights, mixed, gl.max(highest).to(gl.int32) == EMPTY


@gluon.jit
def _add(state: tl.tuple, scores: tl.tensor, values: tl.tensor, is_real: tl.tensor) -> tl.tuple:
    """One step of the online softmax. A part counts as a value, whose score is its log weight."""
    sums, peak, total = state
    scores = gl.where(is_real, scores, -float("inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 0))
    weights, decay = gl.exp2(scores - new_peak), gl.exp2(peak - new_peak)
    sums = sums * decay + gl.sum(weights[:, None] * values, 0, True)
    return sums, new_peak, total * decay + gl.sum(weights, 0)
