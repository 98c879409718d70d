"""Which of a head's plain matrices are held in 8 bits, and how."""

from dataclasses import replace

import torch
from torch import Tensor

from sapwood.models.draft_head_spec import DraftHeadSpec
from sapwood.models.linear import Linear
from sapwood.models.quantized.scheme import FP8, INT8, Scheme, round_matrix
from sapwood.models.weights import Weights

WEIGHT_ONLY = Scheme(INT8)
_LEAST_FP8_CAPABILITY = (8, 9)


def fastest_scheme(device: torch.device) -> Scheme:
    """Inputs are never rounded to integers, since a few numbers of a residual dwarf the rest."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= _LEAST_FP8_CAPABILITY:
        return Scheme(FP8, rounds_inputs=True)
    return WEIGHT_ONLY


def is_rounded(spec: DraftHeadSpec, linear: Linear, scheme: Scheme) -> bool:
    """Not experts, of which a draft reads little, and in fewer launches if they are plain. Nor what
    `store` reads, if the scheme is weight-only, which is slower on a prompt's many rows."""
    name = linear.parts[0].name
    if not spec.is_rounded or linear.kind not in ("projection", "head"):
        return False
    if ".mlp." in name:
        return spec.config.mixture is None
    return scheme.rounds_inputs or linear.kind == "head" or ".o_proj." in name


def rounded_copy(projection: Linear, scheme: Scheme, weights: Weights) -> Linear:
    """Of the model's head. It keeps that one's name, and so an update writes it too."""
    plain = weights.ops.unpack(projection.matrix)
    if not isinstance(plain, Tensor):
        return projection
    weights.add(copy := replace(projection, matrix=weights.ops.pack(round_matrix(plain, scheme))))
    return copy
