import pytest
import torch

from tests.kernels.harness import (
    DEVICE,
    HALF,
    assert_rows_close,
    launcher,
    make_norm,
    random,
    widen,
)

from sapwood.kernels.cuda.ops import TritonOps  # isort: skip
from sapwood.kernels.interface import LayerCache, Norm, QkvLayout
from sapwood.kernels.reference.ops import ReferenceOps

REFERENCE = ReferenceOps()
gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_rotation(num_tokens, size):
    angles = random(num_tokens, size // 2, dtype=torch.float32, scale=3)
    return torch.cat([angles.cos(), angles.sin()], 1)


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
@pytest.mark.parametrize("width", [72, 576, 4096])
def test_norm(width, dtype):
    x, norm = random(3, width, dtype=dtype, scale=0.2), make_norm(width, dtype)
    assert_rows_close(TritonOps(launcher()).norm(x, norm), REFERENCE.norm(x.float(), widen(norm)))


@pytest.mark.parametrize("weight_dtype", [HALF, torch.float32])
@pytest.mark.parametrize("centered", [False, True])
def test_norm_with_a_bias_and_a_residual(centered, weight_dtype):
    x, residual = 3 + random(3, 72, dtype=HALF), random(3, 72, dtype=HALF)
    norm = make_norm(72, weight_dtype)._replace(bias=random(72, dtype=HALF), centered=centered)
    expected = REFERENCE.norm(x.float(), widen(norm), residual.float())
    assert_rows_close(TritonOps(launcher()).norm(x, norm, residual), expected)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("num_rows", "dtype"), [(1, torch.float32), (5, torch.float32), (5, HALF), (64, HALF)]
)
def test_activations_after_a_layer_norm(num_rows, dtype, gated, activation):
    arguments = {
        "x": 1 + random(num_rows, 72, dtype=dtype),
        "weight": random(48, 72, dtype=dtype, scale=0.2),
        "bias": random(48, dtype=dtype),
        "norm": make_norm(72, dtype)._replace(bias=random(72, dtype=dtype), centered=True),
        "gated": gated,
        "activation": activation,
    }
    expected = REFERENCE.linear(**{name: widen(value) for name, value in arguments.items()})
    assert_rows_close(TritonOps(launcher()).linear(**arguments), expected)


@pytest.mark.parametrize(
    "fused", ["", "norm bias", "norm gated", "residual", "bias gated residual"]
)
@pytest.mark.parametrize(
    ("num_rows", "out_width", "in_width", "dtype", "capability"),
    [
        (1, 37, 72, torch.float32, 90),
        (1, 42, 2500, HALF, 90),
        (1, 64, 576, HALF, 80),
        (2, 42, 2500, HALF, 90),
        (2, 42, 2500, HALF, 80),
        (1, 21, 1000, HALF, 90),
        (1, 7, 1032, HALF, 90),
        (6, 70, 576, HALF, 90),
        (3, 19, 3080, HALF, 90),
        (13, 21, 520, HALF, 90),
        (16, 96, 1024, HALF, 80),
        (7, 40, 72, HALF, 90),
        (29, 80, 512, HALF, 90),
        (50, 144, 256, HALF, 90),
        (100, 40, 64, HALF, 90),
        (128, 144, 200, HALF, 90),
        (300, 1104, 128, HALF, 90),
        (2200, 130, 64, HALF, 90),
        (5, 40, 64, torch.float32, 90),
        *[pytest.param(n, 4096, 14336, HALF, 90, marks=gpu) for n in (1, 2, 9, 50, 128, 256, 2200)],
        *[
            pytest.param(n, 3072, 1024, HALF, 90, marks=gpu)
            for n in (1, 2, 5, 16, 30, 64, 100, 128, 160, 256, 3000)
        ],
        *[pytest.param(n, 1024, k, HALF, 90, marks=gpu) for n in (1, 8, 9) for k in (2048, 2880)],
        *[pytest.param(n, 2048, 1024, torch.float16, 90, marks=gpu) for n in (1, 4, 12)],
        pytest.param(1, 1024, 4096, HALF, 90, marks=gpu),
        pytest.param(4, 2048, 6144, HALF, 90, marks=gpu),
        pytest.param(4100, 2112, 2816, HALF, 90, marks=gpu),
        pytest.param(3, 2048, 4096, torch.float16, 90, marks=gpu),
    ],
)
def test_linear(num_rows, out_width, in_width, dtype, capability, fused):
    weight_rows = out_width * (2 if "gated" in fused else 1)
    arguments = {
        "x": random(num_rows, in_width, dtype=dtype),
        "weight": random(weight_rows, in_width, dtype=dtype, scale=in_width**-0.5),
        "bias": random(weight_rows, dtype=dtype) if "bias" in fused else None,
        "norm": make_norm(in_width, dtype) if "norm" in fused else None,
        "gated": "gated" in fused,
        "residual": random(num_rows, out_width, dtype=dtype) if "residual" in fused else None,
    }
    expected = REFERENCE.linear(**{name: widen(value) for name, value in arguments.items()})
    assert_rows_close(TritonOps(launcher(capability)).linear(**arguments), expected)


@pytest.mark.parametrize("num_rows", [1, 4])
def test_a_fused_norm_takes_inputs_that_float16_could_not_weigh_unscaled(num_rows):
    x = random(num_rows, 512, dtype=torch.float16, scale=8000)
    weight = random(32, 512, dtype=torch.float16, scale=0.01)
    norm = Norm(random(512, dtype=torch.float16, scale=10), 1e-5)
    expected = REFERENCE.linear(x.float(), weight.float(), norm=widen(norm), gated=True)
    assert_rows_close(TritonOps(launcher()).linear(x, weight, norm=norm, gated=True), expected)


@pytest.mark.parametrize("normed", ["", "rms", "layer by head"])
@pytest.mark.parametrize(
    ("num_query", "num_kv", "size", "rotary", "dtype"),
    [
        (9, 3, 64, 64, HALF),
        (32, 8, 128, 128, HALF),
        (2, 2, 80, 80, torch.float32),
        (4, 1, 256, 256, HALF),
        (4, 2, 80, 20, torch.float32),
        (3, 3, 96, 0, HALF),
    ],
)
def test_rope_and_store_touches_only_its_slots(num_query, num_kv, size, rotary, dtype, normed):
    slots = torch.tensor([130, 0, -1, 63, 64], dtype=torch.int32, device=DEVICE)
    qkv = random(len(slots), (num_query + 2 * num_kv) * size, dtype=dtype)
    rotation = random_rotation(len(slots), rotary) if rotary else None
    norms = [make_norm(size, dtype) if normed else None for _ in "qk"]
    if normed == "layer by head":
        norms = [
            Norm(random(n, size, dtype=dtype), 1e-2, centered=True) for n in (num_query, num_kv)
        ]
    pool = random(2, 3, num_kv, 64, size, dtype=dtype)
    expected_pool = pool.float().clone()
    expected = REFERENCE.rope_and_store(
        qkv.float(), rotation, LayerCache(*expected_pool), slots, *map(widen, norms)
    )
    got = TritonOps(launcher()).rope_and_store(qkv, rotation, LayerCache(*pool), slots, *norms)
    assert_rows_close(got, expected)
    assert_rows_close(pool.view(-1, size), expected_pool.view(-1, size))


@gpu
def test_so_it_does_in_a_large_step_with_large_heads():
    slots = torch.randperm(40 * 64, dtype=torch.int32, device=DEVICE)[:2100]
    qkv, rotation = random(len(slots), 20 * 256, dtype=HALF), random_rotation(len(slots), 64)
    norm, pool = make_norm(256, HALF), random(2, 40, 2, 64, 256, dtype=HALF)
    expected_pool = pool.float()
    expected = REFERENCE.rope_and_store(
        qkv.float(), rotation, LayerCache(*expected_pool), slots, widen(norm), widen(norm)
    )
    got = TritonOps(launcher()).rope_and_store(qkv, rotation, LayerCache(*pool), slots, norm, norm)
    assert_rows_close(got, expected)
    assert_rows_close(pool.view(-1, 256), expected_pool.view(-1, 256))


@pytest.mark.parametrize(
    ("layout", "num_heads", "size", "rotary"),
    [
        (QkvLayout(has_gates=True), 12, 256, 64),
        (QkvLayout(has_values=False), 6, 512, 512),
        (QkvLayout(has_keys=False), 4, 32, 32),
    ],
)
def test_rope_and_store_with_gates_normed_values_or_fewer_parts(layout, num_heads, size, rotary):
    slots = torch.tensor([70, -1, 0], dtype=torch.int32, device=DEVICE)
    qkv, rotation = random(3, num_heads * size, dtype=HALF), random_rotation(3, rotary)
    norms = [make_norm(size, HALF) for _ in "qkv"]
    pool = random(2, 2, 2, 64, size, dtype=HALF)
    expected_pool = widen(pool)
    expected = REFERENCE.rope_and_store(
        qkv.float(), rotation, LayerCache(*expected_pool), slots, *map(widen, norms), layout
    )
    ops = TritonOps(launcher())
    assert_rows_close(
        ops.rope_and_store(qkv, rotation, LayerCache(*pool), slots, *norms, layout), expected
    )
    assert_rows_close(pool.view(-1, size), expected_pool.view(-1, size))


@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_an_fp8_cache_rounds_to_nearest_and_saturates(stored):
    slots = torch.tensor([70, -1, 0], dtype=torch.int32, device=DEVICE)
    qkv = random(3, 4 * 64, dtype=HALF)
    qkv[0, -2:] = torch.tensor([65000, -65000])
    pools = torch.zeros(2, 2, 2, 1, 64, 64, device=DEVICE).to(stored)
    for ops, pool in zip((TritonOps(launcher()), REFERENCE), pools, strict=True):
        ops.rope_and_store(qkv, None, LayerCache(*pool), slots)
    got, expected = pools.float()
    assert torch.equal(got, expected)
    assert got[1, 1, 0, 6, -2:].tolist() == [torch.finfo(stored).max, torch.finfo(stored).min]


@pytest.mark.parametrize(
    ("num_heads", "plain", "latent", "rotary", "dtype"),
    [(16, 128, 512, 64, HALF), (40, 64, 256, 32, HALF), (3, 10, 24, 6, torch.float32)],
)
def test_absorbing_from_columns_of_one_product(num_heads, plain, latent, rotary, dtype):
    slots = torch.tensor([130, 0, -1, 63, 64], dtype=torch.int32, device=DEVICE)
    widths = [num_heads * (plain + rotary), latent + rotary]
    inputs = random(len(slots), sum(widths), dtype=dtype).split(widths, dim=1)
    cache = LayerCache(*(random(3, 1, 64, size, dtype=dtype) for size in (rotary, latent)))
    weights, expected_cache = random(num_heads, latent, plain, dtype=dtype, scale=0.1), widen(cache)
    rotation, norm, ops = (
        random_rotation(5, rotary),
        make_norm(latent, dtype),
        TritonOps(launcher()),
    )
    expected = REFERENCE.absorb_and_store(
        *map(widen, inputs), rotation, expected_cache, slots, widen(norm), weights.float()
    )
    assert_rows_close(
        ops.absorb_and_store(*inputs, rotation, cache, slots, norm, weights), expected
    )
    for got, wanted in zip(cache, expected_cache, strict=True):
        assert_rows_close(got.flatten(0, 2), wanted.flatten(0, 2))
    x = random(5, num_heads * plain, dtype=dtype)
    assert_rows_close(
        ops.linear_by_head(x, weights), REFERENCE.linear_by_head(*map(widen, (x, weights)))
    )
