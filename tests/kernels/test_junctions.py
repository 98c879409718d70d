"""What Gemma does between its products, on each backend against the reference."""

import pytest
import torch

from tests.kernels.harness import HALF, assert_rows_close, launcher, random

from sapwood.kernels.cpu.extension import is_built  # isort: skip
from sapwood.kernels.cuda.ops import TritonOps
from sapwood.kernels.interface import Junction
from sapwood.kernels.reference.invariant import InvariantOps
from sapwood.kernels.reference.ops import ReferenceOps

REFERENCE = ReferenceOps()


@pytest.fixture(params=["triton", "cpu", "invariant"])
def backend(request):
    """Its operations, and a maker of its activations."""
    torch.manual_seed(0)
    if request.param == "triton":
        return TritonOps(launcher()), lambda *shape: random(*shape, dtype=HALF)
    if request.param == "invariant":
        return InvariantOps(), torch.randn
    if not is_built():
        pytest.skip("needs the CPU kernels")
    from sapwood.kernels.cpu._native import Kernels, levels
    from sapwood.kernels.cpu.ops import CpuOps

    return CpuOps(Kernels(levels()[0], 2)), torch.randn


@pytest.mark.parametrize(
    ("width", "num_branches", "is_scaled", "num_next"),
    [(72, 1, False, 1), (2816, 1, False, 3), (2816, 2, True, 0), (100, 2, True, 2)],
)
def test_add_branches(backend, width, num_branches, is_scaled, num_next):
    ops, make = backend
    residual, *branches = (size * make(3, width) for size in (1, 0.2, 5)[: 1 + num_branches])
    norm, *norms = ((1 + make(width) / 3).to(HALF) for _ in range(6))
    scale = torch.tensor([0.6], device=residual.device) if is_scaled else None
    branch_norms = tuple(norms[:2]) if num_branches == 2 else ()
    junction = Junction(norm, 0.01, branch_norms, scale, tuple(norms[2 : 2 + num_next]))
    expected = REFERENCE.add_branches(residual.float(), junction, *(x.float() for x in branches))
    for ours, theirs in zip(ops.add_branches(residual, junction, *branches), expected, strict=True):
        assert_rows_close(ours, theirs)


@pytest.mark.gpu
def test_add_branches_in_runs_of_tokens():
    residual, first, second = (random(1100, 2816, dtype=HALF) for _ in range(3))
    norm, *norms = (1 + random(2816, dtype=torch.float32, scale=0.3) for _ in range(5))
    junction = Junction(norm, 0.01, tuple(norms[:2]), None, tuple(norms[2:]))
    expected = REFERENCE.add_branches(residual.float(), junction, first.float(), second.float())
    got = TritonOps(launcher()).add_branches(residual, junction, first, second)
    for ours, theirs in zip(got, expected, strict=True):
        assert_rows_close(ours, theirs)


def test_multiply_by_some_columns(backend):
    ops, make = backend
    x, factors = make(3, 24), make(3, 72)[:, 24:48]
    expected = x.float() * factors.float()
    assert_rows_close(ops.multiply(x, factors), expected)


def test_soft_cap_bounds_all_but_nan(backend):
    ops, make = backend
    x = 40 * make(2, 9001)
    x[0, :2] = torch.tensor([6e4, -6e4])
    expected = 30 * torch.tanh(x.float() / 30)
    assert_rows_close(ops.soft_cap(x, 30.0), expected)
    assert ops.soft_cap(make(1, 5) * torch.nan, 30.0).isnan().all()
