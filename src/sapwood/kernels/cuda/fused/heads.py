"""Norms and turns heads, which are [rows, size], straight from their product.

Each number is loaded together with its partner in the rotation, so no thread needs another's.
Loading is apart from computing, so that all of a program's loads can be in flight at once.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def query_offsets(tokens: tl.tensor, heads: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """In `qkv`, where the keys begin as one more query would."""
    spacing: tl.constexpr = 2 if G.has_gates else 1
    return (tokens * (spacing * G.group + G.num_kv_parts) * G.num_kv + spacing * heads) * G.size


@gluon.jit
def load_pairs(pointers: tl.tensor, dims: tl.tensor, G: tl.constexpr) -> tl.tuple:
    half: tl.constexpr = G.rotary // 2
    partners = dims + gl.where(dims < half, half, gl.where(dims < G.rotary, -half, 0))
    return gl.load(pointers + dims), gl.load(pointers + partners)


@gluon.jit
def load_norm(
    norm_ptr: tl.tensor | None, heads: tl.tensor, dims: tl.tensor, G: tl.constexpr
) -> tl.tuple:
    """Empty if there is none."""
    weights: tl.tuple = ()
    if norm_ptr is not None:
        weights = load_pairs(norm_ptr + heads * (G.size if G.norms_by_head else 0), dims, G)
    return weights


@gluon.jit
def load_rotation(
    rotation_ptr: tl.tensor | None, tokens: tl.tensor, dims: tl.tensor, G: tl.constexpr
) -> tl.tuple:
    """The factors of each number and of its partner. Empty if there is none."""
    factors: tl.tuple = ()
    if rotation_ptr is not None:
        half: tl.constexpr = G.rotary // 2
        pointers = rotation_ptr + tokens * G.rotary + (dims - gl.where(dims < half, 0, half))
        cos = gl.load(pointers, dims < G.rotary, 1.0)
        sin = gl.load(pointers + half, dims < G.rotary, 0.0)
        factors = cos, gl.where(dims < half, -sin, sin)
    return factors


@gluon.jit
def norm_and_turn(
    pairs: tl.tuple, weights: tl.tuple, eps: tl.tensor, rotation: tl.tuple, G: tl.constexpr
) -> tl.tensor:
    """Rounded, as the cache would hold it."""
    x, partners = pairs[0].to(gl.float32), pairs[1].to(gl.float32)
    if len(weights) > 0:
        if G.norms_centered:
            mean = gl.sum(x, 1, True) / G.size
            x, partners = x - mean, partners - mean
        scale = gl.rsqrt(gl.sum(x * x, 1, True) / G.size + eps)
        x, partners = x * weights[0] * scale, partners * weights[1] * scale
    if len(rotation) > 0:
        x = x * rotation[0] + partners * rotation[1]
    return x.to(pairs[0].dtype)
