"""The least time in which a device could do a workload, given only its two ceilings."""

import numpy as np

from sapwood.bench.ceilings import Ceilings
from sapwood.bench.workloads import Workload
from sapwood.models.config import ModelConfig

_VALUE_BYTES = 2  # weights, keys and values are taken to be 16-bit


def roofline_s(work: Workload, config: ModelConfig, ceilings: Ceilings) -> float:
    """All prompts at once, then one step for each later token.

    A step's matrix products and its attention each take as long as the tighter ceiling demands.
    Whatever sequences share is computed once, and read once in each step.
    """
    layer_weights = config.layer_parameters(1)  # those that one token uses
    head_weights = config.vocab_size * config.hidden_size
    weights = layer_weights + head_weights
    value_read_s = _VALUE_BYTES / ceilings.bytes_per_s
    token_read_s = config.kv_values_per_token * value_read_s
    pair_s = config.pair_flops / ceilings.flops  # one token sees another

    lengths = np.array([len(prompt) for prompt in work.prompts])
    steps = np.arange(1, max(work.new_tokens))[:, None]
    live = steps < np.array(work.new_tokens)  # [steps, prompts]

    # First as if only the samples of one prompt shared anything.
    tokens_computed, pairs = lengths.sum(), (lengths**2).sum() / 2
    tokens_read = (live * (lengths + work.num_samples * steps)).sum(1)
    for prompts, start, end in work.shared:
        tokens_computed -= (len(prompts) - 1) * (end - start)
        pairs -= (len(prompts) - 1) * (end**2 - start**2) / 2
        tokens_read -= (live[:, prompts].sum(1) - 1).clip(min=0) * (end - start)

    prefill_s = 2 * layer_weights * tokens_computed / ceilings.flops + pairs * pair_s
    prefill_read_s = (config.layer_parameters(tokens_computed) + head_weights) * value_read_s
    rows = work.num_samples * live.sum(1)
    tokens_seen = work.num_samples * (live * (lengths + steps)).sum(1)
    weights_s = (config.layer_parameters(rows) + head_weights) * value_read_s
    products_s = np.maximum(weights_s, 2 * weights * rows / ceilings.flops)
    attention_s = np.maximum(tokens_read * token_read_s, tokens_seen * pair_s)
    return float(max(prefill_s, prefill_read_s) + products_s.sum() + attention_s.sum())
