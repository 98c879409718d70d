"""The mixer of a model that attends both ways, and so has no use for a cache."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sapwood.kernels.interface import Norm
from sapwood.kernels.packed import PackedLayer
from sapwood.models.attention import Attention
from sapwood.models.batch import Batch
from sapwood.models.config import ModelConfig
from sapwood.models.layer_spec import AttentionSpec
from sapwood.models.linear import Part
from sapwood.models.weights import Weights

_LAST_BUCKET_DISTANCE = 128


class EncoderAttention(Attention):
    def __init__(
        self,
        config: ModelConfig,
        own: AttentionSpec,
        index: int,
        norm: Norm | None,
        weights: Weights,
    ) -> None:
        super().__init__(config, own, index, norm, weights)
        heads = own.rank_heads(config.num_ranks)
        self.layer = PackedLayer(heads, own.scale, own.window, *self.head_norms[:2])
        self.bucket_biases = None
        if count := config.spec.distance_buckets:  # each layer has a copy of the one small table
            shape = count, own.heads.num_query
            columns = weights.shard.cut(shape[1])
            table = Part("model.distance_bias.weight", shape, range(count), columns)
            self.bucket_biases = weights.stack_parts([table], torch.float32)
            self.buckets = _buckets(count, config.context_length).to(weights.device)

    def mix(self, x: Tensor, rotations: Sequence[Tensor | None], batch: Batch) -> Tensor:
        assert batch.attend_packed is not None
        biases = None
        if self.bucket_biases is not None:  # anew in each step, since they may have been updated
            biases = self.bucket_biases.T.index_select(1, self.buckets)
        qkv = self.qkv.apply(x, batch.adapter_slots, self.norm)
        rotation = None if self.rope is None else rotations[self.rope]
        return batch.attend_packed(qkv, self.layer, rotation, biases)


def _buckets(count: int, length: int) -> Tensor:
    """Of each distance from 1 - length to length - 1. Each side has half of them.

    Half of those are one for each near distance, and the rest grow geometrically.
    """
    distances, side, near = torch.arange(1 - length, length), count // 2, count // 4
    sizes = distances.abs()
    growth = torch.log(sizes.clamp(min=near) / near) / math.log(_LAST_BUCKET_DISTANCE / near)
    far = (near + (growth * (side - near)).long()).clamp(max=side - 1)
    return torch.where(sizes < near, sizes, far) + side * (distances > 0)
