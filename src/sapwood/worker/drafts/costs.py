"""What speculation costs on a device, and so which drafts are worth making."""

from functools import cache

from sapwood.models.decoder import Decoder
from sapwood.models.draft_head import DraftHead
from sapwood.models.weights import tensors_of
from sapwood.worker.drafts.speculator import Costs

# How many tokens' arithmetic takes as long as reading 16-bit weights once.
_TOKENS_PER_READ = {"cpu": 10, "cuda": 256}
_GPU_BYTES_PER_S = 3e12
# Of a GPU: a step's small kernels, those of verifying, and those of a head's pass.
_STEP_S, _VERIFYING_S, _PASS_S = 0.0005, 0.0001, 0.00005
# Of its host: a plain step, what drafts add to it, each of them, and a search for one.
_HOST_STEP_S, _HOST_DRAFTING_S, _HOST_DRAFT_S, _LOOK_S = 0.001, 0.0009, 0.000035, 0.00007
_STEERING_S = 0.0001  # drawing one token by itself
_MAX_LOOKING = 0.01  # the share of a step's time for which looks may delay it


def costs_of(model: Decoder) -> Costs:
    config, device, value_bytes = model.config, model.weights.device, _value_bytes(model)
    step_s = _step_s(model)

    @cache
    def reads(num_tokens: int) -> float:
        """Each token of a mixture brings more experts to read, until all are."""
        more = config.layer_parameters(num_tokens) - config.layer_parameters(1)
        return 1 + _reading_s(more * value_bytes / config.num_ranks) / step_s

    token = 1 / _TOKENS_PER_READ[device.type]
    if device.type != "cuda":
        return Costs(token, 0.05, reads=reads)
    idle_s = max(0.0, step_s - 2 * _HOST_STEP_S)  # of the host, with a margin
    return Costs(
        token * max(1.0, 2 / value_bytes),
        _VERIFYING_S / step_s,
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
    device = target.weights.device
    return (_PASS_S * (device.type == "cuda") + _reading_s(head.num_bytes)) / _step_s(target)


def _step_s(model: Decoder) -> float:
    config, device = model.config, model.weights.device
    num_values = config.layer_parameters(1) + config.vocab_size * config.hidden_size
    num_bytes = num_values * _value_bytes(model) / config.num_ranks
    if device.type != "cuda":
        return _reading_s(num_bytes)
    return max(_HOST_STEP_S, _STEP_S + _reading_s(num_bytes))


def _reading_s(num_bytes: float) -> float:
    """On a CPU only the ratios of these times are used."""
    return num_bytes / _GPU_BYTES_PER_S


def _value_bytes(model: Decoder) -> float:
    """Of a weight, on average. transformers' own code may hold some in other places."""
    held = sum(x.nbytes for linear in model.weights.linears for x in tensors_of(linear))
    return max(0.5, held / model.config.rank_parameters)
