"""How much memory a model's weights will take, before any is loaded."""

import torch

from sapwood.models.config import ModelConfig
from sapwood.models.loader import outline
from sapwood.models.quantized.encoded import cut_at
from sapwood.models.quantizer import choose_quantizer
from sapwood.models.shard import Shard
from sapwood.protocol.settings import ModelSettings


def weight_bytes(config: ModelConfig, settings: ModelSettings, dtype: torch.dtype) -> int:
    """A bound on those of any rank."""
    total = config.rank_parameters * dtype.itemsize
    quantizer = choose_quantizer(config, settings, torch.device("meta"), dtype)
    if quantizer is None:
        return total
    if config.family.is_foreign:  # it has no outline, and its embeddings stay plain
        scheme, inputs = quantizer.scheme_named("", "projection"), config.hidden_size
        rows = config.num_parameters // inputs - config.vocab_size
        return (
            total - rows * (inputs * dtype.itemsize - scheme.row_bytes(inputs)) if scheme else total
        )
    for linear in outline(config, Shard(0, config.num_ranks)).weights.linears:
        scheme, first = quantizer.scheme_of(linear), linear.parts[0]
        if scheme and quantizer.description.method and first.held_shape[1] < first.shape[1]:
            scheme = cut_at(scheme, first.held_shape[1])  # where the next rank's columns start
        if scheme:
            for part in linear.parts:
                rows, inputs = part.held_shape
                total += rows * (scheme.row_bytes(inputs) - inputs * dtype.itemsize)
    return total
