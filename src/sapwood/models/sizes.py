"""How much memory a model's weights will take, before any is loaded."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config import ModelConfig
from sapwood.models.decoder import EMBEDDING, HEAD
from sapwood.models.gguf.matrix import plan_fusion
from sapwood.models.linear import Linear
from sapwood.models.loader import arrange, outline
from sapwood.models.quantized.encoded import cut_at
from sapwood.models.quantizer import ALWAYS_PLAIN, choose_quantizer
from sapwood.models.shard import Shard
from sapwood.protocol.blocks import GGUF
from sapwood.protocol.settings import ModelSettings

_PACKED_GROWTH = 1.06  # a group's scale takes a whole byte, where a file has 6 bits
_PACKED_COLUMNS = 128  # to which a card pads a row


def weight_bytes(
    config: ModelConfig,
    settings: ModelSettings,
    dtype: torch.dtype,
    blocks_on: torch.device | None = None,
) -> int:
    """A bound on those of any rank. A GGUF file's are widened, unless a device keeps its blocks."""
    total = config.rank_parameters * dtype.itemsize
    if blocks_on and config.checkpoint_dtype == GGUF and settings.load_format != "dummy":
        return total - _saved_by_blocks(config, Checkpoint.of(settings), dtype, blocks_on)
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


def _saved_by_blocks(
    config: ModelConfig, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device
) -> int:
    tensors = replace(checkpoint, mmproj="none").tensors(lambda name: "kv_b_proj" not in name)
    stored, saved = arrange(tensors, replace(config, vision=None)), 0.0
    if config.tied_embeddings:
        stored.setdefault(HEAD, stored.get(EMBEDDING))
    for linear in outline(config, Shard(0, config.num_ranks)).weights.linears:
        sources = [stored.get(part.name) for part in linear.parts]
        plans = [plan_fusion(each, sources, device) for each in _of_every_rank(linear)]
        fusions = [each for each in plans if each is not None]
        if linear.kind in ALWAYS_PLAIN or len(fusions) < len(plans):
            continue
        columns = max(len(each.columns) for each in fusions)
        columns += -columns % (1 if device.type == "cpu" else _PACKED_COLUMNS)
        for part, type in zip(linear.parts, fusions[0].types, strict=True):
            rows, inputs = part.held_shape
            saved += rows * (inputs * dtype.itemsize - type.bytes_of(columns) * _PACKED_GROWTH)
    return int(saved)


def _of_every_rank(linear: Linear) -> Iterator[Linear]:
    """With each one's columns. Where ranks share blocks, some hold more of them than others."""
    first, *others = linear.parts
    for start in range(0, first.shape[1], inputs := first.held_shape[1]):
        own = first._replace(columns=range(start, start + inputs))
        yield replace(linear, parts=[own, *others])
