"""What an encoder runs: its attention, its norms, and products of 16-bit integers."""

import numpy as np
import pytest
import torch

from sapwood.kernels.cpu.extension import is_built
from sapwood.kernels.interface import Norm
from sapwood.kernels.reference.ops import ReferenceOps
from tests.kernels.packed import CASES, attention_case

if is_built():
    from sapwood.kernels.cpu.ops import CpuOps
    from sapwood.kernels.cpu.packed import CpuPacked


def errors(got, expected):
    return (got - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("case", CASES)
def test_attention(kernels, case):
    counts = np.array([3, 600, 1, 256, 31], np.int32)
    qkv, arguments, expected = attention_case(case, counts, torch.float32, "cpu")
    attend = CpuPacked(kernels).prepare(counts, len(qkv))
    found = attend(qkv.clone(), *arguments)
    assert errors(found, expected).max() < 1e-5
    qkv[3:603] = torch.nan  # which reaches no other prompt
    others = [0, 1, 2, *range(603, len(qkv))]
    assert torch.equal(attend(qkv, *arguments)[others], found[others])


def test_post_norm(kernels):
    x, residual = torch.randn(2, 5, 77)
    norm = Norm(torch.randn(77), 0.01, torch.randn(77), centered=True)
    expected = ReferenceOps().post_norm(x, residual, norm)
    assert errors(CpuOps(kernels).post_norm(x, residual, norm), expected).max() < 1e-6


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("inputs", [70, 384, 1300])
def test_int16_is_as_close_as_float16(kernels, inputs, gated):
    ops, x, weight = CpuOps(kernels, int16=True), torch.randn(29, inputs), torch.randn(202, inputs)
    x[3, 5], weight[7, 9] = 100, 100
    options = {"bias": torch.randn(202), "gated": gated, "activation": "gelu"}
    expected = ReferenceOps().linear(x, weight, **options)
    halves = ReferenceOps().linear(x.half().float(), weight.half().float(), **options)
    matrix = ops.pack(weight, gated=gated)
    assert (
        errors(ops.linear(x, matrix, **options), expected).mean() < errors(halves, expected).mean()
    )
    longest_steps = weight.norm(dim=1, keepdim=True) / 32767
    assert ((ops.unpack(matrix) - weight).abs() <= longest_steps / 2).all()
    if not gated:
        ids = torch.tensor([201, 7], dtype=torch.int32)
        assert torch.equal(ops.embed(matrix, ids), ops.unpack(matrix)[ids])


def test_int16_sums_never_overflow(kernels):
    """A sum is largest where the two vectors point the same way."""
    ops = CpuOps(kernels, int16=True)
    rows = torch.stack([torch.ones(1024), torch.randn(1024), torch.eye(1024)[5], torch.zeros(1024)])
    rows = torch.cat([rows, -1e12 * rows, 1e-12 * rows])
    found, expected = ops.linear(rows, ops.pack(rows)), rows @ rows.T
    lengths = rows.norm(dim=1)
    assert ((found - expected).abs() <= 1e-3 * lengths[:, None] * lengths).all()
    rows[0, 600] = torch.inf
    assert ops.linear(rows, ops.pack(rows[1:]))[0].isnan().all()
