"""An encoder's attention and its norms, on each backend against the reference."""

import numpy as np
import pytest
import torch

from tests.kernels.harness import DEVICE, HALF, assert_rows_close, launcher, make_norm, random

from sapwood.kernels.cuda.ops import TritonOps  # isort: skip
from sapwood.kernels.cuda.packed import TritonPacked
from sapwood.kernels.interface import StepLimits
from sapwood.kernels.reference.ops import ReferenceOps
from tests.kernels.packed import CASES, attention_case


@pytest.mark.parametrize("dtype", [HALF, pytest.param(torch.float32, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[pytest.mark.long] * (x == "normed")) for x in CASES]
)
def test_attention(case, dtype):
    counts = np.array([3, 131, 1, 64, *[2] * 12 * (case == "window")], np.int32)
    qkv, arguments, expected = attention_case(case, counts, dtype, DEVICE)
    backend = TritonPacked(launcher(), DEVICE, StepLimits(256, 16, 0))
    padded = torch.cat([qkv, torch.full_like(qkv[:9], torch.nan)])
    layer, rotation, biases = arguments
    rotation = rotation if rotation is None else torch.cat([rotation, rotation[:9]])
    attend = backend.prepare(counts, len(padded), replayed=case == "window")
    assert_rows_close(attend(padded, layer, rotation, biases)[: len(qkv)], expected)


def test_a_large_product_has_a_gelu_of_its_own():
    """Each input passes through unchanged, and the tanh form would be 5e-4 off at 2.7."""
    inputs = torch.linspace(-12, 12, 2304 * 64, device=DEVICE).half().view(-1, 64)
    inputs[0, 0] = -6e4
    weight = torch.eye(64, device=DEVICE).half()
    found = TritonOps(launcher()).linear(inputs, weight, activation="gelu").float()
    expected = torch.nn.functional.gelu(inputs.float())
    assert ((found - expected).abs() <= 1e-4 + 2**-10 * expected.abs()).all()


@pytest.mark.parametrize(("width", "has_bias"), [(72, True), (1024, False)])
def test_post_norm(width, has_bias):
    x, residual = random(3, width, dtype=HALF), 1 + random(3, width, dtype=HALF)
    bias = random(width, dtype=HALF) if has_bias else None
    norm = make_norm(width, HALF)._replace(bias=bias, centered=True)
    expected = ReferenceOps().post_norm(x.float(), residual.float(), norm)
    assert_rows_close(TritonOps(launcher()).post_norm(x, residual, norm), expected)
