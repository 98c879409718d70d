import pytest
import torch

from tests.kernels.harness import DEVICE, HALF, TOLERANCES, launcher, make_norm, random, widen

from sapwood.kernels.cuda.ops import TritonOps  # isort: skip
from sapwood.kernels.interface import Experts, Routing
from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.kernels.reference.rounding import dequantize
from tests.kernels.matrices import KINDS, make_adapters, make_matrix

REFERENCE = ReferenceOps()
gpu, long = pytest.mark.gpu, pytest.mark.long


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def matrix(kind, *shape, dtype=HALF):
    return make_matrix(kind, *shape, dtype=dtype, device=DEVICE)


def as_multiplied(weight, num_rows, ops):
    """Inputs are not rounded for a row or two, nor to a type that the card lacks."""
    if isinstance(weight, torch.Tensor):
        return weight.float()
    is_rounded = weight.rounds_inputs and num_rows > 2 and ops.pack(weight).multiplies_bytes
    return weight._replace(rounds_inputs=is_rounded)


def check(got, expected, weight, num_products=1):
    """An input that lies between two 8-bit values may go to either, and fp8 sums keep 14 bits."""
    errors = (got.float() - expected).norm(dim=1) / expected.norm(dim=1)
    is_rounded = not isinstance(weight, torch.Tensor) and weight.rounds_inputs
    assert errors.max() < num_products * (TOLERANCES[got.dtype] + is_rounded * 1e-2)


def test_the_reference_means_what_the_interface_says():
    weight = matrix("int4 reordered", 2, 40, dtype=torch.float32)
    plain = dequantize(weight)
    for column, group in (0, 0), (31, 0), (32, 1), (39, 1):
        steps = weight.values[:, column].float() - weight.zeros[:, group]
        assert torch.equal(plain[:, weight.order[column]], steps * weight.scales[:, group])
    weight, x = matrix("int8", 2, 3, dtype=torch.float32), torch.tensor([[254, 3.2, -0.9]])
    expected = torch.tensor([[254.0, 4, 0]], device=DEVICE) @ dequantize(weight).T
    torch.testing.assert_close(REFERENCE.linear(x.to(DEVICE), weight), expected)


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
def test_every_4_bit_float_is_exact_in_every_place(kind):
    ops, weight = TritonOps(launcher()), matrix(kind, 16, 128)
    numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=DEVICE)
    weight.values[:] = (torch.arange(16)[:, None] + torch.randint(16, (128,))) % 16
    weight.row_scales[:] = 4
    scales = 4 * weight.scales.repeat_interleave(weight.group_size, 1)
    expected = (torch.cat([numbers, -numbers])[weight.values.long()] * scales).to(HALF)
    assert torch.equal(dequantize(weight), expected)
    assert torch.equal(dequantize(ops.unpack(ops.pack(weight))), expected)
    inputs = torch.eye(128, dtype=HALF, device=DEVICE)
    assert torch.equal(ops.linear(inputs, ops.pack(weight)), expected.T)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("kind", KINDS)
def test_a_matrix_is_overwritten_in_place_and_read_back(kind, capability):
    ops, weight = TritonOps(launcher(capability)), matrix(kind, 2, 5, 200)
    packed = ops.pack(matrix(kind, 2, 5, 200))
    ops.overwrite(packed, weight)
    with pytest.raises(ValueError, match="cannot be overwritten"):
        ops.overwrite(packed, matrix(kind, 2, 5, 199))
    if weight.is_fp4:  # a power of two may move from a row's scales to its own
        weight = ops.unpack(ops.pack(given := weight))
        assert torch.equal(dequantize(weight, torch.float32), dequantize(given, torch.float32))
    for got, given in zip(ops.unpack(packed), weight, strict=True):
        if isinstance(given, torch.Tensor):
            assert got.dtype == given.dtype and torch.equal(got.float(), given.float())
        else:
            assert got == given


@pytest.mark.parametrize("kind", ["fp8", "int8 groups", "int4 reordered", "nvfp4"])
def test_embedding(kind):
    ops, weight = TritonOps(launcher()), matrix(kind, 9, 200)
    token_ids = torch.tensor([8, 0, 3, 3], dtype=torch.int32, device=DEVICE)
    expected = dequantize(weight, torch.float32)[token_ids]
    check(ops.embed(ops.pack(weight), token_ids), expected, expected)
    check(REFERENCE.embed(weight, token_ids), expected, expected)


@pytest.mark.parametrize(
    ("kind", "num_rows", "out_width", "in_width", "fused", "capability"),
    [
        *[(kind, 1, 37, 200, "norm gated", 90) for kind in KINDS if "weights" not in kind],
        *[(kind, 5, 40, 200, "norm bias gated", 90) for kind in KINDS],
        ("int4", 2, 7, 4300, "bias residual", 90),
        ("fp8", 2, 3, 4300, "norm residual", 80),
        ("fp8", 5, 40, 200, "residual", 80),
        pytest.param("int8", 70, 70, 1100, "bias gated residual", 80, marks=long),
        ("fp8", 70, 70, 300, "bias residual", 90),
        ("int4", 20, 70, 1100, "bias gated residual", 90),
        ("nvfp4", 20, 70, 1100, "bias gated residual", 90),
        ("mxfp4", 70, 70, 160, "bias residual", 80),
        *[
            pytest.param(k, n, 4096, 2880, "norm bias gated", 90, marks=gpu)
            for k, n in [("mxfp4", 1), ("nvfp4", 40), ("nvfp4", 2200)]
        ],
        ("int4 reordered", 260, 20, 72, "norm residual", 90),
        *[
            pytest.param(k, n, 4096, 14336, "residual", 90, marks=gpu)
            for k in ("fp8", "int4")
            for n in (1, 16, 256, 2200)
        ],
        *[
            pytest.param(k, n, 14336, 4096, "norm gated", 90, marks=gpu)
            for k in ("fp8", "int4")
            for n in (1, 2, 64, 2200)
        ],
        *[
            pytest.param(k, 200, 1024, 4096, "norm gated", 90, marks=gpu)
            for k in ("int8", "fp8 blocks", "int8 weights")
        ],
        pytest.param("fp8", 150, 4100, 4104, "norm bias gated residual", 90, marks=gpu),
        pytest.param("fp8", 301, 4097, 4136, "bias", 90, marks=gpu),
        pytest.param("fp8", 1, 4100, 4104, "norm gated", 90, marks=gpu),
        *[
            pytest.param("fp8", *sizes, fused, 90, marks=gpu)
            for sizes in ((301, 6144, 4096), (2200, 48, 200), (301, 40, 200))
            for fused in ("norm", "bias")
        ],
    ],
)
def test_linear(kind, num_rows, out_width, in_width, fused, capability):
    ops, weight_rows = TritonOps(launcher(capability)), out_width * (1 + ("gated" in fused))
    weight, x = matrix(kind, weight_rows, in_width), random(num_rows, in_width, dtype=HALF)
    x *= 1 + torch.arange(num_rows, device=DEVICE)[:, None] % 3  # so that their scales differ
    options = {
        "bias": random(weight_rows, dtype=HALF) if "bias" in fused else None,
        "norm": make_norm(in_width, HALF) if "norm" in fused else None,
        "gated": "gated" in fused,
        "residual": random(num_rows, out_width, dtype=HALF) if "residual" in fused else None,
    }
    meant = as_multiplied(weight, num_rows, ops)
    expected = REFERENCE.linear(x.float(), meant, **{k: widen(v) for k, v in options.items()})
    check(ops.linear(x, ops.pack(weight), **options), expected, meant)


@pytest.mark.parametrize("num_rows", [1, 3])
@pytest.mark.parametrize("kind", ["int8 weights", "int4", "mxfp4"])
def test_a_float32_model(kind, num_rows):
    ops, weight = TritonOps(launcher()), matrix(kind, 6, 136, dtype=torch.float32)
    x = random(num_rows, 136, dtype=torch.float32)
    check(ops.linear(x, ops.pack(weight)), REFERENCE.linear(x, weight), weight)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_rounding_keeps_a_fault_in_its_row_and_zeros_zero(kind):
    ops, x = TritonOps(launcher()), random(3, 64, dtype=HALF)
    x[0, 5], x[1] = torch.nan, 0
    got = ops.linear(x, ops.pack(matrix(kind, 16, 64)))
    assert not got[0].isfinite().any() and not got[1].any() and got[2].isfinite().all()


@pytest.mark.parametrize(
    ("kind", "num_tokens", "count", "width", "inner"),
    [
        ("int4", 1, 3, 16, 8),
        pytest.param("int8", 2, 3, 16, 8, marks=long),
        pytest.param("fp8 blocks", 5, 3, 136, 24, marks=long),
        pytest.param("int4", 20, 3, 40, 24, marks=long),
        ("int8", 5, 3, 40, 24),
        *[pytest.param(k, n, 16, 2048, 768, marks=gpu) for k in ("fp8", "int4") for n in (1, 600)],
    ],
)
def test_experts(kind, num_tokens, count, width, inner):
    ops, x = TritonOps(launcher()), random(num_tokens, width, dtype=HALF)
    router, routing = matrix("plain", count, width), Routing(2)
    stacks = matrix(kind, count, 2 * inner, width), matrix(kind, count, width, inner)
    meant = [as_multiplied(stack, num_tokens, ops) for stack in stacks]
    expected = REFERENCE.experts(x.float(), Experts(router, *meant, routing))
    got = ops.experts(x, Experts(router, *map(ops.pack, stacks), routing))
    check(got, expected, meant[0], num_products=2)


def test_by_head():
    ops, weights, x = TritonOps(launcher()), matrix("int4", 3, 10, 40), random(4, 120, dtype=HALF)
    expected = REFERENCE.linear_by_head(x.float(), weights._replace(dtype=torch.float32))
    check(ops.linear_by_head(x, ops.pack(weights)), expected, weights)


def test_an_adapter_is_a_change_of_the_matrix():
    weight, x = matrix("plain", 5, 8, dtype=torch.float32), random(2, 8, dtype=torch.float32)
    adapters = make_adapters([1, 2], (2, 3), 8, dtype=torch.float32, device=DEVICE)
    (first, second), up = adapters.down[1], adapters.up[1]
    changed = weight + torch.cat([up[:2] @ first, up[2:] @ second])
    got = REFERENCE.lora(x, weight, None, adapters, torch.tensor([1, -1], device=DEVICE))
    torch.testing.assert_close(got, torch.stack([changed @ x[0], weight @ x[1]]))


@pytest.mark.parametrize(
    ("kind", "slots", "ranks", "part_rows", "in_width", "fused"),
    [
        ("plain", [1], [2, 3], (70, 9, 9), 72, "norm bias"),
        ("plain", [-1, 0], [3, 2], (40, 40), 72, "norm gated"),
        ("plain", [2, -1, 0, 1, 2], [20, 0, 5], (70, 9, 9), 2100, "norm bias residual"),
        ("plain", [1] * 40 + [0, -1] * 20, [16, 32], (80,), 16, "gated"),
        ("plain", [-1] * 3, [16], (24,), 16, "residual"),
        ("plain", [1, 0, -1], [4, 9], (70, 30, 8, 8, 3), 16, "norm"),  # a delta layer has 4 parts
        ("int4 reordered", [0], [4], (8, 8), 72, "norm gated"),
        ("int8", [0, -1, 1], [4, 4], (8, 8), 72, "norm gated"),
        *[
            pytest.param("plain", [*range(-1, 8)] * n or [3], [16] * 8, *shape, marks=gpu)
            for n in (0, 4, 28, 70)
            for shape in [((14336, 14336), 4096, "norm gated"), ((4096,), 14336, "residual")]
        ],
    ],
)
def test_adapters(kind, slots, ranks, part_rows, in_width, fused):
    ops, weight = TritonOps(launcher()), matrix(kind, sum(part_rows), in_width)
    adapters = make_adapters(ranks, part_rows, in_width, dtype=HALF, device=DEVICE)
    x, out_width = (
        random(len(slots), in_width, dtype=HALF),
        sum(part_rows) // (1 + ("gated" in fused)),
    )
    options = {
        "bias": random(sum(part_rows), dtype=HALF) if "bias" in fused else None,
        "norm": make_norm(in_width, HALF) if "norm" in fused else None,
        "gated": "gated" in fused,
        "residual": random(len(x), out_width, dtype=HALF) if "residual" in fused else None,
    }
    shared = {"adapters": adapters, "adapter_slots": torch.tensor(slots, device=DEVICE).int()}
    meant = as_multiplied(weight, len(x), ops)
    expected = REFERENCE.lora(
        x.float(), meant, **shared, **{k: widen(v) for k, v in options.items()}
    )
    check(ops.lora(x, ops.pack(weight), **shared, **options), expected, meant, num_products=2)


@gpu
@pytest.mark.parametrize("num_tokens", [1, 48])
def test_one_graph_replays_any_adapters_and_new_weights(num_tokens):
    ops, x = TritonOps(launcher()), random(num_tokens, 512, dtype=HALF)
    packed, slots = ops.pack(matrix("int4", 512, 512)), torch.zeros(num_tokens, device=DEVICE).int()
    adapters = make_adapters([32] * 4, (256, 128, 128), 512, dtype=HALF, device=DEVICE)

    def twice(ops, x, weight):
        return ops.lora(ops.lora(x, weight, None, adapters, slots), weight, None, adapters, slots)

    twice(ops, x, packed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = twice(ops, x, packed)
    for ranks in [32, 8, 0, 16], [1, 32, 32, 20], [0, 0, 0, 32]:
        new = make_adapters(ranks, adapters.part_rows, 512, dtype=HALF, device=DEVICE)
        for into, values in zip(adapters[:3], new[:3], strict=True):
            into.copy_(values)
        ops.overwrite(packed, weight := matrix("int4", 512, 512))
        slots.random_(-1, 4)
        graph.replay()
        check(out, twice(REFERENCE, x.float(), weight), weight, num_products=2)
