"""Each test runs once for each level that the machine has, or that another build emulates."""

import os
import sys
from importlib.util import module_from_spec, spec_from_file_location

import pytest
import torch

from sapwood.kernels.cpu.extension import is_built

NATIVE = "sapwood.kernels.cpu._native"

if other_build := os.environ.get("SAPWOOD_TEST_EXTENSION"):
    spec = spec_from_file_location(NATIVE, other_build)
    sys.modules[NATIVE] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[NATIVE])


def levels():
    if not is_built():
        return []
    from sapwood.kernels.cpu._native import levels

    return levels()


@pytest.fixture(scope="module", params=levels())
def kernels(request):
    from sapwood.kernels.cpu._native import Kernels

    return Kernels(request.param, 3)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def guarded_weights(monkeypatch):
    """A sanitizer sees the ends of an allocation, but not those of a share of one."""
    if other_build:
        monkeypatch.setattr(
            "sapwood.kernels.cpu.arena.Arena.take",
            lambda _, num_bytes: torch.empty(num_bytes, dtype=torch.uint8),
        )
