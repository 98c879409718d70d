"""What speculation costs on a device, and so which drafts are worth making."""

import torch

from sapwood.models.config import ModelConfig
from sapwood.models.draft_head import DraftHead
from sapwood.worker.drafts.speculator import Costs

# How many tokens' arithmetic takes as long as reading the weights once.
_TOKENS_PER_READ = {"cpu": 10, "cuda": 128}
_GPU_BYTES_PER_S = 3e12
_HOST_STEP_S = 0.0005  # planning and launching, which a GPU's step cannot be shorter than
_HOST_DRAFTING_S = 0.0004  # more, in a step with drafts
_VERIFYING_S = 0.0001  # of the GPU, likewise
_PASS_S = 0.00008  # a draft head's small kernels
_LOOK_S = 0.00007
_MAX_LOOKING = 0.01  # the share of a step's time for which looks may delay it


def costs_of(config: ModelConfig, device: torch.device) -> Costs:
    # Each token of a mixture brings more experts to read.
    growth = config.layer_parameters(2) / config.layer_parameters(1) - 1
    token = min(0.5, 1 / _TOKENS_PER_READ[device.type] + growth / 2)
    if device.type != "cuda":
        return Costs(token, 0.05)
    step_s = _gpu_step_s(config)
    idle_s = max(0.0, step_s - 3 * _HOST_STEP_S)  # of the host, with a margin
    drafting_s = max(_VERIFYING_S, _HOST_DRAFTING_S - idle_s)
    looks = (_MAX_LOOKING * step_s + idle_s / 4) / _LOOK_S
    return Costs(token, drafting_s / step_s, _HOST_STEP_S / step_s, looks)


def relative_cost(draft: ModelConfig, target: ModelConfig, device: torch.device) -> float:
    """Of the draft model's step."""
    if device.type == "cuda":
        return _gpu_step_s(draft) / _gpu_step_s(target)
    return _step_bytes(draft) / _step_bytes(target)


def pass_cost(head: DraftHead, target: ModelConfig, device: torch.device) -> float:
    """Of one drafted token."""
    if device.type == "cuda":
        return (_PASS_S + head.num_bytes / _GPU_BYTES_PER_S) / _gpu_step_s(target)
    return head.num_bytes / _step_bytes(target)


def _step_bytes(config: ModelConfig) -> float:
    return 2.0 * float(config.layer_parameters(1) + config.vocab_size * config.hidden_size)


def _gpu_step_s(config: ModelConfig) -> float:
    return _HOST_STEP_S + _step_bytes(config) / _GPU_BYTES_PER_S
