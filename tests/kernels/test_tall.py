"""The kernel needs sm_90's matrix units. `test_cards.py` compiles it without a card."""

import pytest
import torch

from tests.kernels.harness import DEVICE, assert_rows_close, launcher, make_norm, random, widen
from tests.kernels.test_ops import random_rotation
from tests.kernels.test_slabs import on_sm_90

from sapwood.kernels.cuda.launch import Card, Launcher  # isort: skip
from sapwood.kernels.cuda.ops import TritonOps
from sapwood.kernels.interface import LayerCache, Norm
from sapwood.kernels.reference.ops import ReferenceOps

REFERENCE = ReferenceOps()
KERNEL = "tall_product_kernel"


class Recorder(Launcher):
    """Of an H100, whatever there is. It runs kernels only if there is a card."""

    def __init__(self, runs=True):
        super().__init__(launcher().card if runs else Card(90, 132, 227 * 1024))
        self.has_wgmma, self.runs, self.names = True, runs, []

    def alone(self, kernel, *args, **options):
        self.names.append(kernel.fn.__name__)
        if self.runs:
            super().alone(kernel, *args, **options)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"rotation": torch.empty(3000, 64)},
        {"cache": LayerCache(*torch.empty(2, 1, 2, 64, 128, dtype=torch.float8_e4m3fn))},
        {
            "cache": LayerCache(*torch.empty(2, 1, 1, 64, 64).bfloat16()),
            "rotation": torch.empty(3000, 64),
        },
        {"head_norms": (Norm(torch.ones(128), 1e-6), None, None)},
        {"head_norms": (Norm(torch.ones(128), 1e-6), Norm(torch.ones(128), 1e-5), None)},
        {"head_norms": (Norm(torch.ones(128), 1e-6),) * 3},
        {"head_norms": (Norm(torch.ones(128), 1e-6, centered=True),) * 2 + (None,)},
        {"head_norms": (Norm(torch.ones(2, 128), 1e-6),) * 2 + (None,)},
    ],
)
def test_it_declines_to_store_what_it_would_store_wrongly(change):
    arguments = {
        "x": torch.empty(3000, 1024, dtype=torch.bfloat16),
        "weight": torch.empty(6 * 128, 1024, dtype=torch.bfloat16),
        "bias": None,
        "norm": None,
        "rotation": torch.empty(3000, 128),
        "cache": LayerCache(*torch.empty(2, 1, 2, 64, 128, dtype=torch.bfloat16)),
        "slots": torch.empty(3000, dtype=torch.int32),
        "head_norms": (None, None, None),
    }
    launch = Recorder(runs=False)
    queries = TritonOps(launch).project_and_store(**arguments | change)
    assert (queries is None, launch.names) == ((True, []) if change else (False, [KERNEL]))


@pytest.mark.gpu
@on_sm_90
@pytest.mark.parametrize(
    ("num_rows", "out_width", "in_width", "activation", "dtype"),
    [
        (2049, 3072, 1024, "silu", torch.bfloat16),
        (5001, 1120, 584, "gelu_tanh", torch.float16),
    ],
)
def test_a_gate_with_ragged_sizes(num_rows, out_width, in_width, activation, dtype):
    torch.manual_seed(0)
    x = random(num_rows, in_width, dtype=dtype)
    weight = random(2 * out_width, in_width, dtype=dtype, scale=in_width**-0.5)
    operands = x, weight, random(len(weight), dtype=dtype)
    expected = REFERENCE.linear(*map(widen, operands), gated=True, activation=activation)
    got = TritonOps(launch := Recorder()).linear(*operands, gated=True, activation=activation)
    assert_rows_close(got, expected)
    assert launch.names == [KERNEL]


@pytest.mark.gpu
@on_sm_90
@pytest.mark.parametrize(
    ("num_rows", "heads", "in_width", "fused", "dtype"),
    [
        (4001, (16, 8, 128), 1024, "heads", torch.bfloat16),
        (65, (16, 8, 128), 1024, "heads", torch.bfloat16),
        (2100, (14, 2, 64), 896, "bias", torch.bfloat16),
        (3000, (32, 8, 64), 1600, "", torch.bfloat16),
        (2500, (12, 1, 128), 520, "heads bias", torch.float16),
        (500, (14, 2, 64), 584, "heads bias", torch.float16),
        (384, (16, 8, 128), 1024, "heads", torch.bfloat16),
        (1000, (24, 4, 64), 1024, "heads bias", torch.bfloat16),
        (2200, (8, 4, 64), 640, "heads", torch.bfloat16),
    ],
)
def test_a_product_stores_only_in_its_slots(num_rows, heads, in_width, fused, dtype):
    torch.manual_seed(0)
    num_query, num_kv, size = heads
    x, rotation = random(num_rows, in_width, dtype=dtype), random_rotation(num_rows, size)
    weight = random((num_query + 2 * num_kv) * size, in_width, dtype=dtype, scale=in_width**-0.5)
    bias = random(len(weight), dtype=dtype) if "bias" in fused else None
    norm = make_norm(in_width, dtype)
    norms = [make_norm(size, dtype) if "heads" in fused else None for _ in "qk"]
    pool = random(70, 2, num_kv, 64, size, dtype=dtype)
    slots = torch.randperm(70 * 64, device=DEVICE)[:num_rows].int()
    slots[::7] = -1
    expected_pool = widen(pool)
    qkv = REFERENCE.linear(*map(widen, (x, weight, bias)), norm=widen(norm))
    expected = REFERENCE.rope_and_store(
        qkv, rotation, LayerCache(*expected_pool.unbind(1)), slots, *map(widen, norms)
    )
    got = TritonOps(launcher()).project_and_store(
        x, weight, bias, norm, rotation, LayerCache(*pool.unbind(1)), slots, (*norms, None)
    )
    assert_rows_close(got, expected)
    assert_rows_close(pool.view(-1, size), expected_pool.view(-1, size))
