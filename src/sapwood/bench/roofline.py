"""The least time in which a device could do a workload, given only its two ceilings."""

import math
from collections import Counter
from typing import Any

import numpy as np
import torch

from sapwood.bench.ceilings import Ceilings
from sapwood.bench.workloads import Workload
from sapwood.kernels.interface import Heads
from sapwood.models.config import ModelConfig
from sapwood.models.quantizer import Quantizer
from sapwood.protocol.blocks import GGUF

_VALUE_BYTES = 2  # of keys, values and weights, but for a GGUF file's, and quantised experts
_STATE_FLOPS = 4  # for each number of a state's matrices: a token adds to it, and reads it


def roofline_s(work: Workload, config: ModelConfig, ceilings: Ceilings) -> float:
    """All prompts at once, then one step for each later token.

    A step's matrix products and each kind of mixer take as long as the tighter ceiling demands.
    Whatever sequences share is computed once, and read once in each step.
    """
    layer_weights = config.layer_parameters(1)  # those that one token uses
    head_weights = config.vocab_size * config.hidden_size
    steps = np.arange(1, max(work.new_tokens))[:, None]
    live = steps < np.array(work.new_tokens)  # [steps, prompts]
    rows = work.num_samples * live.sum(1)
    tokens_computed = sum(map(len, work.prompts)) - sum(
        (len(prompts) - 1) * (end - start) for prompts, start, end in work.shared
    )

    weights_s = _weight_bytes(config, rows) / ceilings.bytes_per_s
    decode_s = np.maximum(
        weights_s, 2 * (layer_weights + head_weights) * rows / ceilings.flops
    ).sum()
    prefill_flops = 2 * layer_weights * tokens_computed
    kinds = Counter((each.heads, each.window) for each in config.attention_layers.values())
    for (heads, window), num_layers in kinds.items():
        flops, seconds = _attention(work, live, heads, window or config.context_length, ceilings)
        prefill_flops += num_layers * flops
        decode_s += num_layers * seconds
    for state in config.state_shapes.values():  # each step reads a state, but writing can wait
        prefill_flops += (
            _STATE_FLOPS * state.num_matrices * math.prod(state.matrix) * tokens_computed
        )
        decode_s += state.num_bytes(_VALUE_BYTES) * rows.sum() / ceilings.bytes_per_s
    prefill_read_s = _weight_bytes(config, tokens_computed) / ceilings.bytes_per_s
    return float(max(prefill_flops / ceilings.flops, prefill_read_s) + decode_s)


def _weight_bytes(config: ModelConfig, num_tokens: Any) -> Any:
    """Those that a step of so many tokens, a number or an array, is expected to read."""
    always, sizes = config.layer_parameters(0), _bytes_per_weight(config)
    counts = {
        "layers": always,
        "head": config.vocab_size * config.hidden_size,
        "experts": config.layer_parameters(num_tokens) - always,
    }
    return sum(count * sizes.get(kind, _VALUE_BYTES) for kind, count in counts.items())


def _bytes_per_weight(config: ModelConfig) -> dict[str, float]:
    if config.checkpoint_dtype == GGUF:
        return dict(config.quantization_config["bytes_per_weight"])
    if config.mixture:
        quantizer = Quantizer(config, None, torch.device("meta"), torch.bfloat16)
        module = f"model.layers.{max(config.mixture.layers)}.mlp.experts.0.up_proj"
        if scheme := quantizer.scheme_named(module, "experts"):
            scales = scheme.num_groups(config.hidden_size) / config.hidden_size  # a byte at least
            return {"experts": scheme.bits / 8 + scales}
    return {}


def _attention(
    work: Workload, live: np.ndarray, heads: Heads, window: int, ceilings: Ceilings
) -> tuple[float, float]:
    """One layer's arithmetic for the prompts, and its seconds for all later steps."""

    def num_pairs(length: int) -> float:
        return (length**2 - max(0, length - window) ** 2) / 2

    steps = np.arange(1, len(live) + 1)[:, None]
    lengths = np.array([len(prompt) for prompt in work.prompts])
    firsts = (lengths + steps - window).clip(min=0)  # [steps, prompts] the first key that is seen
    # First as if only the samples of one prompt shared anything.
    pairs = sum(map(num_pairs, lengths.tolist()))
    own_tokens = work.num_samples * steps.clip(max=window)
    tokens_read = (live * ((lengths - firsts).clip(min=0) + own_tokens)).sum(1)
    for prompts, start, end in work.shared:
        pairs -= (len(prompts) - 1) * (num_pairs(end) - num_pairs(start))
        seen = live[:, prompts] * (end - firsts[:, prompts].clip(start, end))
        tokens_read -= seen.sum(1) - seen.max(1)

    tokens_seen = work.num_samples * (live * (lengths + steps - firsts)).sum(1)
    pair_flops = 2 * heads.num_query * (heads.size + heads.value_size)
    token_bytes = heads.num_kv * sum(heads.stored_sizes) * _VALUE_BYTES
    steps_s = np.maximum(
        tokens_read * token_bytes / ceilings.bytes_per_s, tokens_seen * pair_flops / ceilings.flops
    )
    return pairs * pair_flops, steps_s.sum()
