"""What speculation costs on a device, and so which drafts are worth making."""

from functools import cache
from typing import NamedTuple

from sapwood.models.decoder import Decoder
from sapwood.models.draft_head import DraftHead
from sapwood.models.weights import tensors_of
from sapwood.worker.drafts.speculator import Costs


class _DeviceTimes(NamedTuple):
    tokens_per_read: int  # whose arithmetic takes as long as reading 16-bit weights once
    bytes_per_s: float
    # Beside reading weights: a step's small kernels, those of verifying, and a head's pass's.
    step_s: float
    verifying_s: float
    pass_s: float
    least_step_s: float  # of the smallest models in use


_TIMES = {
    "cpu": _DeviceTimes(8, 3e10, 0.002, 0.0012, 0.0006, 0.008),
    "cuda": _DeviceTimes(256, 3e12, 0.0005, 0.0001, 0.00005, 0.001),
}
# Of a GPU's host: a plain step, what drafts add to it, each of them, and a search for one.
_HOST_STEP_S, _HOST_DRAFTING_S, _HOST_DRAFT_S, _LOOK_S = 0.001, 0.0009, 0.000035, 0.00007
_STEERING_S = 0.0001  # drawing one token by itself
_MAX_LOOKING = 0.01  # the share of a step's time for which looks may delay it


def costs_of(model: Decoder) -> Costs:
    config, device, value_bytes = model.config, model.weights.device, _value_bytes(model)
    times, step_s = _TIMES[device.type], _step_s(model)

    @cache
    def reads(num_tokens: int) -> float:
        """Each token of a mixture brings more experts to read, until all are."""
        more: float = config.layer_parameters(num_tokens) - config.layer_parameters(1)
        return 1 + more * value_bytes / config.num_ranks / times.bytes_per_s / step_s

    token, drafting = 1 / times.tokens_per_read, times.verifying_s / step_s
    if device.type != "cuda":
        return Costs(token, drafting, reads=reads, overlaps=True)
    idle_s = max(0.0, step_s - 2 * _HOST_STEP_S)  # of the host, with a margin
    return Costs(
        token * max(1.0, 2 / value_bytes),
        drafting,
        host=(_HOST_STEP_S + _HOST_DRAFTING_S) / step_s,
        host_draft=_HOST_DRAFT_S / step_s,
        host_token=_STEERING_S / step_s,
        looks=(_MAX_LOOKING * step_s + idle_s / 4) / _LOOK_S,
        reads=reads,
    )


def relative_cost(draft: Decoder, target: Decoder) -> float:
    """Of the draft model's step."""
    return _step_s(draft) / _step_s(target)


def pass_cost(head: DraftHead, target: Decoder) -> float:
    """Of one drafted token."""
    times = _TIMES[target.weights.device.type]
    return (times.pass_s + head.num_bytes / times.bytes_per_s) / _step_s(target)


def _step_s(model: Decoder) -> float:
    config, times = model.config, _TIMES[model.weights.device.type]
    num_values = config.layer_parameters(1) + config.vocab_size * config.hidden_size
    num_bytes = num_values * _value_bytes(model) / config.num_ranks
    return max(times.least_step_s, times.step_s + num_bytes / times.bytes_per_s)


def _value_bytes(model: Decoder) -> float:
    """Of a weight, on average. transformers' own code may hold some in other places."""
    held = sum(x.nbytes for linear in model.weights.linears for x in tensors_of(linear))
    return max(0.5, held / model.config.rank_parameters)
