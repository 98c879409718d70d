import pytest
import torch

pytest.importorskip("sapwood.kernels.cpu._native")

from sapwood.kernels.cpu.ops import CpuOps
from sapwood.kernels.interface import Experts, LoraSlots, Norm, Routing
from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.kernels.reference.rounding import dequantize, round_inputs
from sapwood.models.quantized.scheme import FP8, INT4, INT8, MXFP4, NVFP4, Scheme, round_matrix
from tests.kernels.matrices import (
    MIXTURES,
    adapt_mixture,
    make_adapters,
    make_expert_adapters,
    make_mixture,
    pack_mixture,
)

REFERENCE = ReferenceOps()
SCHEMES = {
    "int8wo": Scheme(INT8),
    "int8dq": Scheme(INT8, rounds_inputs=True),
    "int8 groups": Scheme(INT8, 64, has_zeros=True),
    "int4": Scheme(INT4, 32, has_zeros=True),
    "fp8 groups": Scheme(FP8, 96),
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
}
FORMATS = [
    (torch.float32, None),
    (torch.float16, None),
    (torch.bfloat16, None),
    (torch.bfloat16, "int8wo"),
    (torch.float32, "int8dq"),
    (torch.float32, "int8 groups"),
    (torch.bfloat16, "int4"),
    (torch.float16, "fp8 groups"),
    (torch.bfloat16, "mxfp4"),
    (torch.float32, "nvfp4"),
]


def tolerance(kernels, dtype, scheme):
    """Of a row's error to its norm. The reference has the same weights, so only activations err."""
    has_bytes = kernels.level not in ("portable", "neon")
    if scheme in ("int4", "mxfp4", "nvfp4") or (scheme == "int8dq" and has_bytes):
        return 2e-2  # rounded to 8 bits
    if scheme:
        return 1e-5 if scheme == "fp8 groups" else 1e-4  # not rounded, or to 16 bits
    return 6e-3 if dtype == torch.bfloat16 and kernels.level in ("avx512", "amx") else 1e-5


def rounded(weight, scheme):
    return weight if scheme is None else round_matrix(weight, SCHEMES[scheme])


def as_stored(weight, scheme):
    return dequantize(rounded(weight, scheme), torch.float32)


def assert_rows_close(got, expected, limit):
    assert got.shape == expected.shape
    assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).max() < limit


def make_norm(width, dtype):
    return Norm((1 + 0.3 * torch.randn(width)).to(dtype), 1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [3, 72, 577])
def test_norm(kernels, width, dtype):
    x, norm = 0.2 * torch.randn(5, width), make_norm(width, dtype)
    assert_rows_close(CpuOps(kernels).norm(x, norm), REFERENCE.norm(x, norm), 1e-6)


@pytest.mark.parametrize("width", [3, 577])
def test_a_layer_norm_with_a_bias_and_a_residual(kernels, width):
    x, residual = 3 + torch.randn(5, width), torch.randn(5, width)
    norm = make_norm(width, torch.float32)._replace(bias=torch.randn(width).half(), centered=True)
    expected, ops = REFERENCE.norm(x, norm, residual), CpuOps(kernels)
    assert_rows_close(ops.norm(x, norm, residual.clone()), expected, 1e-5)
    fused = ops.linear(x, ops.pack(torch.eye(width)), norm=norm, residual=residual)
    assert_rows_close(fused, expected, 1e-5)


@pytest.mark.parametrize("fused", ["", "norm bias", "norm gated", "bias gated residual"])
@pytest.mark.parametrize(("dtype", "scheme"), FORMATS)
@pytest.mark.parametrize(
    ("num_rows", "outputs", "inputs"),
    [(1, 37, 71), (2, 64, 1100), (17, 99, 576), (35, 48, 5), (530, 41, 33)],
)
def test_linear(kernels, num_rows, outputs, inputs, dtype, scheme, fused):
    gated = "gated" in fused
    weight = (torch.randn(outputs * (1 + gated), inputs) * inputs**-0.5).to(dtype)
    x = torch.randn(num_rows, inputs)
    bias = torch.randn(len(weight)).to(dtype) if "bias" in fused else None
    options = {
        "norm": make_norm(inputs, dtype) if "norm" in fused else None,
        "gated": gated,
        "residual": torch.randn(num_rows, outputs) if "residual" in fused else None,
    }
    wide_bias = None if bias is None else bias.float()
    expected = REFERENCE.linear(x, as_stored(weight, scheme), wide_bias, **options)
    ops = CpuOps(kernels)
    got = ops.linear(x, ops.pack(rounded(weight, scheme), gated=gated), bias, **options)
    # A gate multiplies two products, whose errors add.
    assert_rows_close(got, expected, tolerance(kernels, dtype, scheme) * (1 + gated))


@pytest.mark.parametrize(("dtype", "scheme"), FORMATS)
def test_a_rows_result_has_the_same_bits_in_any_company(kernels, dtype, scheme):
    ops, x = CpuOps(kernels), torch.randn(33, 600)
    weight, norm = (
        ops.pack(rounded(torch.randn(40, 600).to(dtype), scheme), gated=True),
        make_norm(600, dtype),
    )
    whole = ops.linear(x, weight, norm=norm, gated=True)
    for count in (*range(14), 16, 17):
        part = ops.linear(x[33 - count :], weight, norm=norm, gated=True)
        assert torch.equal(part, whole[33 - count :])


@pytest.mark.parametrize(
    ("scheme", "extremes"),
    [
        ("int8wo", (127, -128)),
        ("int8dq", (127, -128)),
        ("int8 groups", (127, -128)),
        ("int4", (15, 0)),
    ],
)
def test_the_largest_integers_neither_saturate_nor_overflow(kernels, scheme, extremes):
    ops, signs = CpuOps(kernels), torch.tensor([[1.0], [-1.0]])
    weight, steps = rounded(torch.ones(3, 4096), scheme), torch.tensor([1, *extremes])
    weight.values[:], weight.scales[:] = steps[:, None], 1
    if weight.zeros is not None:
        weight.zeros.zero_()
    got = ops.linear(signs.repeat(1, 4096), ops.pack(weight)) / 4096
    # The activations all round alike, and weights too small to saturate anything show to what.
    assert 1 <= got[0, 0].round(decimals=5) < 1.04
    torch.testing.assert_close(got, got[0, 0] * signs * steps)


@pytest.mark.parametrize(("dtype", "scheme"), FORMATS)
def test_zeros_stay_zero_and_a_fault_stays_in_its_row(kernels, dtype, scheme):
    ops, x, weight = CpuOps(kernels), torch.randn(4, 70), torch.randn(9, 70).to(dtype)
    x[0], x[1, 69], x[2, 3], weight[8] = 0, torch.nan, torch.inf, 0
    got = ops.linear(x, ops.pack(rounded(weight, scheme)))
    # Its zero point is taken off after the sum, which leaves a rounding of the least scale.
    assert not got[0].any() and got[3, 8].abs() <= (1e-10 if scheme == "int8 groups" else 0)
    assert got.isfinite().sum(1).tolist() == [9, 0, 0, 9]


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("gated", [False, True])
def test_activations_near_zero_and_far_from_it(kernels, gated, activation):
    far = torch.tensor([-1e30, -200, -80, -10, 10, 200, 1e30])
    gates, ops, x = torch.cat([far, torch.linspace(-6, 6, 97)]), CpuOps(kernels), torch.ones(1, 1)
    weight = (torch.cat([gates, torch.rand_like(gates)]) if gated else gates)[:, None]
    got = ops.linear(x, ops.pack(weight, gated=gated), gated=gated, activation=activation)
    expected = REFERENCE.linear(x.double(), weight.double(), gated=gated, activation=activation)
    torch.testing.assert_close(got, expected.float(), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(("dtype", "scheme"), FORMATS)
@pytest.mark.parametrize(
    ("num_rows", "count", "routing"),
    [
        (1, 8, Routing(2, renormalize=True)),
        (150, 3, Routing(2)),
        (9, 15, Routing(3, scale=16, num_groups=5, num_chosen_groups=2)),
        (9, 12, Routing(4, True, True, 2.5, torch.linspace(-1, -0.5, 12), 4, 2, 2)),
    ],
)
def test_experts(kernels, num_rows, count, routing, dtype, scheme):
    shapes = (count, 70), (count, 2 * 37, 70), (count, 70, 37)
    router, gate_up, down = ((torch.randn(s) * s[-1] ** -0.5).to(dtype) for s in shapes)
    stored = router.float(), as_stored(gate_up, scheme), as_stored(down, scheme)
    ops, x, norm = CpuOps(kernels), torch.randn(num_rows + 1, 70), make_norm(70, dtype)
    gate_up, down = rounded(gate_up, scheme), rounded(down, scheme)
    packed = ops.pack(router, exact=True), ops.pack(gate_up, gated=True), ops.pack(down)
    expected = REFERENCE.experts(x[1:], Experts(*stored, routing, "gelu"), norm=norm)
    x[0], experts = torch.nan, Experts(*packed, routing, "gelu")
    got = ops.experts(x, experts, norm=norm)
    assert got[0].isnan().all()
    # The errors of a gate's two products and of the third add.
    assert_rows_close(got[1:], expected, 3 * tolerance(kernels, dtype, scheme))
    assert torch.equal(ops.experts(x[-1:], experts, norm=norm), got[-1:])

    slots = torch.arange(num_rows, 0, -1, dtype=torch.int32) % 4 - 1
    adapters = make_expert_adapters(slots, [20, 0, 3], count, 70, 37, dtype=dtype, device="cpu")
    options = {"norm": norm, "adapters": adapters}
    adapted = ops.experts(x[1:], experts, **options)
    expected = REFERENCE.experts(x[1:], Experts(*stored, routing, "gelu"), **options)
    assert_rows_close(adapted, expected, 3 * tolerance(kernels, dtype, scheme))
    assert (adapted == got[1:]).all(1).tolist() == [slot in (-1, 1) for slot in slots]

    expected = x[1:] + ops.experts(x[1:], experts)
    torch.testing.assert_close(ops.experts(x[1:], experts, residual=x[1:]), expected)


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_what_sets_each_family_of_experts_apart(kernels, family, dtype):
    place, ops, x = {"dtype": dtype, "device": "cpu"}, CpuOps(kernels), torch.randn(9, 70)
    experts, options = make_mixture(family, 5, 2, 70, 37, **place), {"norm": make_norm(70, dtype)}
    if family == "gemma4":
        options["router_x"] = torch.randn(9, 70)
    slots = torch.arange(9, dtype=torch.int32) % 3 - 1
    for adapters in None, adapt_mixture(experts, slots, [3, 5], **place):
        expected = REFERENCE.experts(x, experts, adapters=adapters, **options)
        got = ops.experts(x, pack_mixture(ops, experts), adapters=adapters, **options)
        assert_rows_close(got, expected, 3e-5)


@pytest.mark.parametrize(("dtype", "scheme"), FORMATS)
def test_linear_by_head(kernels, dtype, scheme):
    ops, x, weights = (
        CpuOps(kernels),
        torch.randn(14, 3 * 70),
        torch.randn(3, 37, 70).to(dtype),
    )
    expected = REFERENCE.linear_by_head(x, as_stored(weights, scheme))
    got = ops.linear_by_head(x, ops.pack(rounded(weights, scheme)))
    assert_rows_close(got, expected, tolerance(kernels, dtype, scheme))
    adapters = make_adapters([20, 3], (37,), 70, dtype=dtype, device="cpu", members=3)
    slots = torch.arange(14, dtype=torch.int32) % 3 - 1
    torch.testing.assert_close(*(each.low_rank(x, adapters, slots) for each in (ops, REFERENCE)))


@pytest.mark.parametrize(("dtype", "scheme"), FORMATS)
def test_embeddings_are_the_stored_rows(kernels, dtype, scheme):
    ops, weight = CpuOps(kernels), torch.randn(67, 75).to(dtype)
    packed, ids = ops.pack(rounded(weight, scheme)), torch.randperm(67, dtype=torch.int32)
    error = 2**-15 if scheme == "int8 groups" else 0  # a float32 scale lends the zero point a byte
    torch.testing.assert_close(
        ops.embed(packed, ids), as_stored(weight, scheme)[ids], atol=0, rtol=error
    )
    for id in -1, 67:
        with pytest.raises(IndexError, match="token id"):
            ops.embed(packed, torch.tensor([id], dtype=torch.int32))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_number_survives_packing(kernels, dtype):
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 256)
    ops = CpuOps(kernels)
    got = ops.embed(ops.pack(numbers), torch.arange(256, dtype=torch.int32))
    torch.testing.assert_close(got, numbers.float(), atol=0, rtol=0, equal_nan=True)


def test_a_tensor_that_the_kernels_would_misread_is_refused(kernels):
    ops = CpuOps(kernels)
    weight = ops.pack(torch.randn(8, 6))
    for x in torch.randn(2, 5), torch.randn(2, 6).half(), torch.randn(6, 2).T:
        with pytest.raises(ValueError, match=r"contiguous torch.float32 tensor of shape \[2, 6\]"):
            ops.linear(x, weight)
    with pytest.raises(ValueError, match="packed with gated=False"):
        ops.linear(torch.randn(2, 6), weight, gated=True)


def test_every_fp8_number_survives_packing(kernels):
    weight, ops = round_matrix(torch.ones(8, 32), Scheme(FP8)), CpuOps(kernels)
    numbers = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num().view(8, 32)
    weight.values[:], weight.scales[:] = numbers, 1
    assert torch.equal(ops.linear(torch.eye(32), ops.pack(weight)), numbers.T)


@pytest.mark.parametrize("group_size", [0, 64, 128, 256])
@pytest.mark.parametrize("is_ordered", [False, True])
def test_int4_in_groups_of_each_size_and_in_any_order(kernels, group_size, is_ordered):
    ops, x, norm = CpuOps(kernels), torch.randn(3, 200), make_norm(200, torch.float32)
    sizes = torch.logspace(-1, 1, 200)  # so that no group's scale would do for another
    weight = round_matrix(torch.randn(20, 200) * sizes, Scheme(INT4, group_size, has_zeros=True))
    weight = weight._replace(order=torch.randperm(200) if is_ordered else None)
    packed, ids = ops.pack(weight), torch.arange(20, dtype=torch.int32)
    # The kernel rounds each 32 inputs to 8 bits, in the order of the columns.
    columns = torch.arange(200) if weight.order is None else weight.order
    inputs = round_inputs(ops.norm(x, norm)[:, columns], round_matrix(x, Scheme(INT8, 32)))
    expected = REFERENCE.linear(inputs, weight._replace(order=None))
    assert_rows_close(ops.linear(x, packed, norm=norm), expected, 1e-4)
    assert_rows_close(ops.embed(packed, ids), dequantize(weight), 2**-15)


@pytest.mark.parametrize(("dtype", "scheme"), FORMATS)
@pytest.mark.parametrize("shape", [(38, 71), (3, 10, 200)])
def test_a_matrix_is_overwritten_in_place_and_read_back(kernels, shape, dtype, scheme):
    ops, x = CpuOps(kernels), torch.randn(2, shape[-1])
    old, new = (rounded(torch.randn(shape).to(dtype), scheme) for _ in range(2))
    packed = ops.pack(old, gated=True)
    ops.overwrite(packed, new)
    for other in (
        rounded(torch.ones(38, 72).to(dtype), scheme),
        round_matrix(torch.ones(shape), Scheme(FP8)),
    ):
        with pytest.raises(ValueError, match="cannot be overwritten"):
            ops.overwrite(packed, other)
    got, error = ops.unpack(packed), 2**-15 if scheme == "int8 groups" else 0
    assert got.dtype == dtype
    torch.testing.assert_close(
        *(dequantize(w, torch.float32) for w in (got, new)), atol=0, rtol=error
    )
    first, *others = (
        ops.linear(x, w, gated=True)
        for w in (packed, ops.pack(new, gated=True), ops.pack(got, gated=True))
    )
    assert all(torch.equal(first, other) for other in others)


def test_groups_and_zero_points_that_the_kernels_would_misread_are_refused(kernels):
    ops, plain = CpuOps(kernels), torch.randn(4, 96)
    with pytest.raises(ValueError, match="group_size: 48"):
        ops.pack(round_matrix(plain, Scheme(INT4, 48, has_zeros=True)))
    weight = rounded(plain, "int4")
    with pytest.raises(ValueError, match=r"zeros: .* whole numbers"):
        ops.pack(weight._replace(zeros=weight.zeros + 0.5))


@pytest.mark.parametrize(("dtype", "scheme"), [*FORMATS[:3], (torch.bfloat16, "int4")])
@pytest.mark.parametrize(
    ("part_rows", "rank", "gated"), [((290, 9, 9), 32, False), ((37, 37), 5, True)]
)
def test_adapters(kernels, part_rows, rank, gated, dtype, scheme):
    ops, rows, inputs = CpuOps(kernels), sum(part_rows), 71
    weight, x = (torch.randn(rows, inputs) / 8).to(dtype), torch.randn(21, inputs)
    down, up = torch.randn(3, len(part_rows), rank, inputs) / 8, torch.randn(3, rows, rank) / 4
    ranks = torch.tensor([rank, 3, 0], dtype=torch.int32)
    for slot, own in enumerate(ranks):
        down[slot, :, own:], up[slot, :, own:] = 0, 0
    adapters = LoraSlots(down.to(dtype), up.to(dtype), ranks, part_rows)
    slots, bias = torch.arange(21, dtype=torch.int32) % 4 - 1, torch.randn(rows)
    residual = torch.randn(21, rows // (1 + gated))
    options = {"norm": make_norm(inputs, dtype), "gated": gated}
    packed = ops.pack(rounded(weight, scheme), gated=gated)

    got = ops.lora(x, packed, bias, adapters, slots, residual=residual.clone(), **options)
    stored = as_stored(weight, scheme)
    expected = REFERENCE.lora(x, stored, bias, adapters, slots, residual=residual, **options)
    assert_rows_close(got, expected, tolerance(kernels, dtype, scheme) * (1 + gated))
    # No token's bits depend on which adapters the others have.
    plain = ops.linear(x, packed, bias, residual=residual.clone(), **options)
    assert (got == plain).all(1).tolist() == [slot in (-1, 2) for slot in slots]
    alone = ops.lora(
        x[17:18], packed, bias, adapters, slots[17:18], residual=residual[17:18], **options
    )
    assert torch.equal(alone, got[17:18])
    with pytest.raises(IndexError, match="adapter slot"):
        ops.lora(x, packed, bias, adapters, slots + 1, **options)
