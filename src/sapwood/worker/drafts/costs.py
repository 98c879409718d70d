"""What speculation costs on a device, and so which drafts are worth making."""

import torch

from sapwood.models.config import ModelConfig
from sapwood.worker.drafts.speculator import Costs

# How many tokens' arithmetic takes as long as reading the weights once.
_TOKENS_PER_READ = {"cpu": 10, "cuda": 128}
_GPU_BYTES_PER_S = 3e12
_HOST_STEP_S = 0.0005  # planning and launching, which a GPU's step cannot be shorter than
_LOOK_S = 0.00007


def costs_of(config: ModelConfig, device: torch.device) -> Costs:
    # Each token of a mixture brings more experts to read.
    growth = config.layer_parameters(2) / config.layer_parameters(1) - 1
    token = min(0.5, 1 / _TOKENS_PER_READ[device.type] + growth / 2)
    if device.type != "cuda":
        return Costs(token, 0.05)
    step_s = _gpu_step_s(config)
    return Costs(token, _HOST_STEP_S / step_s, _LOOK_S / step_s)


def relative_cost(draft: ModelConfig, target: ModelConfig, device: torch.device) -> float:
    """Of the draft model's step."""
    if device.type == "cuda":
        return _gpu_step_s(draft) / _gpu_step_s(target)
    return _step_bytes(draft) / _step_bytes(target)


def _step_bytes(config: ModelConfig) -> float:
    return 2.0 * float(config.layer_parameters(1) + config.vocab_size * config.hidden_size)


def _gpu_step_s(config: ModelConfig) -> float:
    return _HOST_STEP_S + _step_bytes(config) / _GPU_BYTES_PER_S
