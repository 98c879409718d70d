"""An encoder's attention, one prompt at a time."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from sapwood.kernels.packed import AttendPacked, PackedLayer
from sapwood.kernels.reference.ops import ReferenceOps, rotate
from sapwood.protocol.plan import Ints

_MAX_PAIRS = 1 << 22  # bounds the mask, whatever the context


class ReferencePacked:
    replayable = False

    def prepare(self, counts: Ints, num_tokens: int, *, replayed: bool = False) -> AttendPacked:
        return partial(_attend, counts.tolist())


def _attend(
    counts: list[int],
    qkv: Tensor,
    layer: PackedLayer,
    rotation: Tensor | None = None,
    biases: Tensor | None = None,
) -> Tensor:
    (num_query, num_kv, size, _), first = layer.heads, 0
    out = qkv.new_zeros(len(qkv), num_query, size)
    for count in counts:
        own, first = slice(first, first + count), first + count
        heads = qkv[own].clone().unflatten(1, (-1, size))  # aligned, wherever the prompt lies
        queries, keys, values = heads.split([num_query, num_kv, num_kv], dim=1)
        queries, keys = (
            rotate(
                x if norm is None else ReferenceOps().norm(x, norm),
                None if rotation is None else rotation[own],
            )
            for x, norm in [(queries, layer.query_norm), (keys, layer.key_norm)]
        )
        positions = torch.arange(count, device=qkv.device)
        for asking in positions.split(max(1, _MAX_PAIRS // count)):
            distances = positions - asking[:, None]
            mask = qkv.new_zeros(distances.shape)
            if biases is not None:
                mask = biases[None, :, biases.shape[1] // 2 + distances].to(qkv.dtype)
            out[own][asking] = F.scaled_dot_product_attention(
                queries[None, asking].transpose(1, 2),
                keys[None].transpose(1, 2),
                values[None].transpose(1, 2),
                mask.masked_fill_(distances.abs() > layer.reach, -torch.inf),
                scale=layer.scale,
                enable_gqa=True,
            )[0].transpose(0, 1)
    return out.flatten(1)
