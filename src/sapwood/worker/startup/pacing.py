"""What the pacer starts from, before it has timed a step."""

from collections import Counter

import torch

from sapwood.models.config import ModelConfig
from sapwood.scheduler.pacing import Pacer
from sapwood.scheduler.step_time import AttentionTimes, NominalTimes
from sapwood.worker.startup.sizing import step_sizes

# Of a middling device of each kind.
_BYTES_PER_S = {"cpu": 3e10, "cuda": 2e12}
_FLOPS = {"cpu": 2e11, "cuda": 3e14}
_VALUE_BYTES = 2


def pacer_for(config: ModelConfig, device: torch.device, token_budget: int) -> Pacer:
    nominal = _nominal_times(config, device)
    if device.type == "cuda":
        return Pacer(nominal, step_sizes(token_budget))
    # A CPU pads only to its tiles, of up to 16 rows. Its small steps waste more than a GPU's.
    return Pacer(nominal, range(16, token_budget, 16), min_reads=4)


def _nominal_times(config: ModelConfig, device: torch.device) -> NominalTimes:
    byte_s = 1 / (_BYTES_PER_S[device.type] * config.num_ranks)
    flop_s = 1 / (_FLOPS[device.type] * config.num_ranks)
    head = config.vocab_size * config.hidden_size
    state_bytes = sum(each.num_bytes(_VALUE_BYTES) for each in config.state_shapes.values())
    kinds = Counter((each.heads, each.window) for each in config.attention_layers.values())
    return NominalTimes(
        weights_s=lambda count: (config.layer_parameters(count) + head) * _VALUE_BYTES * byte_s,
        token_s=2 * config.layer_parameters(1) * flop_s,
        chunk_s=2 * head * flop_s + 2 * state_bytes * config.num_ranks * byte_s,
        attention=tuple(
            AttentionTimes(
                window or config.context_length,
                pair_s=num_layers * 2 * heads.num_query * (heads.size + heads.value_size) * flop_s,
                key_s=num_layers * heads.num_kv * sum(heads.stored_sizes) * _VALUE_BYTES * byte_s,
            )
            for (heads, window), num_layers in kinds.items()
        ),
    )
