"""Triton kernels run on the GPU if there is one, and in Triton's interpreter otherwise."""

import pytest
import torch

pytest.importorskip("triton")

from sapwood.kernels.cuda import diagonal, staged
from sapwood.kernels.cuda.coded import integers, staging, tiling, vector
from sapwood.kernels.cuda.fused import geometry as fused_geometry
from sapwood.kernels.cuda.fused import heads, joining, tile
from sapwood.kernels.cuda.fused import kernel as fused_kernel
from sapwood.kernels.cuda.launch import Card, Launcher
from sapwood.kernels.cuda.relay import consuming, fetching, geometry, kernel, rings
from sapwood.kernels.interface import Norm
from tests.kernels import gluon, interpreter

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
# The interpreter computes bfloat16 wrongly.
HALF = torch.bfloat16 if ON_GPU else torch.float16
# Of the error's norm to the result's, against the reference on float32 copies of the inputs.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}

if not ON_GPU:
    interpreter.mend_fp8()
    interpreter.mend_scalar_masks()
    interpreter.skip_unread_checks()
    gluon.interpret(consuming, fetching, geometry, kernel, rings, integers, staging, tiling, vector)
    gluon.interpret(diagonal, staged, fused_geometry, heads, joining, fused_kernel, tile)


def launcher(capability=90):
    """With capability 80, the path of cards that lack dependent launch and the copy engine."""
    card = Card.of(DEVICE) if ON_GPU else Card(90, 6, 227 * 1024)
    return Launcher(Card(min(capability, card.capability), card.num_processors, card.shared_bytes))


def random(*shape, dtype, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def make_norm(width, dtype):
    return Norm(1 + random(width, dtype=dtype, scale=0.3), 1e-2)


def widen(value):
    """A float32 copy of a tensor, or of a named tuple's."""
    if isinstance(value, tuple):
        return value._make(map(widen, value))
    return value.to(torch.float32, copy=True) if isinstance(value, torch.Tensor) else value


def assert_rows_close(got, expected):
    """Row by row, so that one wrong row cannot hide among many."""
    assert got.shape == expected.shape
    errors = (got.float() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    assert errors.max() < TOLERANCES[got.dtype]
