"""How much memory a model's weights will take, before any is loaded."""

import math
from dataclasses import replace

import torch

from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config import ModelConfig
from sapwood.models.loader import outline
from sapwood.models.quantized.encoded import cut_at
from sapwood.models.quantizer import choose_quantizer
from sapwood.models.shard import Shard
from sapwood.protocol.blocks import GGUF, KEPT_TYPES, Q8_0
from sapwood.protocol.settings import ModelSettings

_PACKED_GROWTH = 1.04  # a group's scale takes a whole byte, where a file has 6 bits


def weight_bytes(
    config: ModelConfig, settings: ModelSettings, dtype: torch.dtype, *, keeps_blocks: bool = False
) -> int:
    """A bound on those of any rank. Without `keeps_blocks`, a GGUF file's are widened."""
    total = config.rank_parameters * dtype.itemsize
    if keeps_blocks and config.checkpoint_dtype == GGUF and settings.load_format != "dummy":
        share = config.rank_parameters / config.num_parameters
        return int(share * _block_bytes(Checkpoint.of(settings), dtype))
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


def _block_bytes(checkpoint: Checkpoint, dtype: torch.dtype) -> float:
    total = 0
    for _, type, shape, _ in replace(checkpoint, mmproj="none").gguf_header().tensors.values():
        held, count = type if type.name in KEPT_TYPES else Q8_0, math.prod(shape)
        total += (
            max(count * dtype.itemsize, type.bytes_of(count))
            if type.is_plain
            else held.bytes_of(count)
        )
    return total * _PACKED_GROWTH
