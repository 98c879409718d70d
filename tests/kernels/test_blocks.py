"""GGUF's block types on a card, against what the `gguf` package decodes them to."""

import pytest
import torch

from tests.kernels.harness import (
    DEVICE,
    HALF,
    ON_GPU,
    TOLERANCES,
    launcher,
    make_norm,
    random,
    widen,
)

from sapwood.kernels.cuda.ops import TritonOps  # isort: skip
from sapwood.kernels.blocks import BlockRows, Blocks
from sapwood.kernels.cuda.coded import backend, packing
from sapwood.kernels.cuda.shapes.coded import CodedShape
from sapwood.kernels.interface import Experts, Routing
from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.protocol.blocks import KEPT_TYPES
from tests.kernels import interpreter
from tests.kernels.blocks import TYPES, random_rows
from tests.kernels.matrices import make_adapters
from tests.kernels.test_invariant import NUM_TOKENS, assert_invariant

REFERENCE = ReferenceOps()
gpu, long = pytest.mark.gpu, pytest.mark.long
_USUAL = "Q4_K", "Q6_K", "Q8_0"
EVERY_TYPE = [each if each in _USUAL else pytest.param(each, marks=long) for each in KEPT_TYPES]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def blocks(rows_by_type, width, num_stacked=None, dtype=HALF, order=None, seed=0):
    runs = [*rows_by_type.items()] * (num_stacked or 1)
    if len(rows_by_type) == 1:
        runs = [(runs[0][0], sum(rows for _, rows in runs))]
    made = (random_rows(name, rows, width, seed + i) for i, (name, rows) in enumerate(runs))
    sections = tuple(BlockRows(type, data.to(DEVICE)) for type, data in made)
    shape = *[num_stacked] * bool(num_stacked), sum(rows_by_type.values()), width
    return Blocks(sections, shape, dtype, order)


def width_of(name):
    return 768 if TYPES[name].num_weights > 32 else 160  # which ends within a block of 128


def check(got, expected, num_products=1):
    """A row or two are rounded to 14 bits, whatever their dtype."""
    errors = (got.float() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < num_products * max(TOLERANCES[got.dtype], 2**-11)


@pytest.mark.parametrize("name", KEPT_TYPES)
def test_packing_loses_no_bit_and_hardly_grows(name):
    ops, weight = TritonOps(launcher()), blocks({name: 4}, 256)
    assert ops.pack(weight).storage.nbytes <= 1.06 * weight.sections[0].data.nbytes
    weight, ids = blocks({name: 5}, width_of(name), dtype=torch.float32), [4, 0, 3, 3]
    packed = ops.pack(weight)
    assert torch.equal(ops.unpack(packed).sections[0].data, weight.sections[0].data)
    rows = ops.embed(packed, torch.tensor(ids, dtype=torch.int32, device=DEVICE))
    torch.testing.assert_close(rows, weight.decode()[ids])


@pytest.mark.parametrize("num_stacked", [None, 3])
@pytest.mark.parametrize("rows", [{"Q4_K": 6}, {"Q5_0": 3, "Q6_K": 2}])
def test_a_matrix_is_overwritten_in_place_and_in_pieces(monkeypatch, rows, num_stacked):
    monkeypatch.setattr(packing, "_MOVED_AT_ONCE", 600)
    ops, weight = TritonOps(launcher()), blocks(rows, 256, num_stacked)
    packed = ops.pack(blocks(rows, 256, num_stacked, seed=9))
    ops.overwrite(packed, weight)
    with pytest.raises(ValueError, match="cannot be overwritten"):
        ops.overwrite(packed, blocks(rows, 512, num_stacked))
    assert torch.equal(ops.unpack(packed).decode(), weight.decode())


def check_product(ops, weight, num_rows, fused):
    (num_weight_rows, width), dtype, gated = weight.shape, weight.dtype, "gated" in fused
    x = random(num_rows, width, dtype=dtype)
    bias = random(num_weight_rows, dtype=dtype) if "bias" in fused else None
    norm = make_norm(width, dtype) if "norm" in fused else None
    outputs = num_weight_rows // (1 + gated)
    residual = random(num_rows, outputs, dtype=dtype) if "residual" in fused else None
    plain = weight.decode(torch.float32)
    expected = REFERENCE.linear(
        widen(x), plain, widen(bias), norm=widen(norm), gated=gated, residual=widen(residual)
    )
    packed = ops.pack(weight, gated=gated)
    check(ops.linear(x, packed, bias, norm=norm, gated=gated, residual=residual), expected)


@pytest.mark.parametrize("num_rows", [1, 5])
@pytest.mark.parametrize("name", EVERY_TYPE)
def test_every_type(name, num_rows):
    check_product(TritonOps(launcher()), blocks({name: 37}, width_of(name)), num_rows, "norm")


@gpu
@pytest.mark.parametrize("name", KEPT_TYPES)
def test_every_type_in_float16(name):
    """Each 16-bit type is widened by instructions of its own."""
    weight = blocks({name: 64}, width_of(name), dtype=torch.float16)
    check_product(TritonOps(launcher()), weight, 5, "")


@pytest.mark.parametrize(
    ("rows", "width", "num_rows", "fused", "capability"),
    [
        pytest.param({"Q4_K": 72}, 256, 2, "norm bias gated", 90, marks=long),
        ({"Q4_0": 14}, 96, 1, "bias gated residual", 80),
        pytest.param({"Q4_K": 40, "Q8_0": 9, "Q6_K": 24}, 256, 1, "bias residual", 90, marks=long),
        ({"Q4_K": 40, "Q6_K": 9}, 256, 4, "bias residual", 80),
        ({"Q5_K": 12, "Q2_K": 12}, 256, 1, "norm bias gated", 90),
        pytest.param({"Q5_K": 12, "Q2_K": 12}, 1024, 3, "bias gated", 90, marks=long),
        pytest.param({"Q4_0": 6}, 8448, 1, "residual", 90, marks=long),
        pytest.param({"Q4_K": 64, "Q6_K": 64}, 256, 260, "gated", 90, marks=long),
        *[
            pytest.param(rows, width, num_rows, fused, 90, marks=gpu)
            for rows, width, fused in [
                ({"Q4_K": 5120, "Q6_K": 1024}, 4096, "norm"),
                ({"Q4_K": 4096}, 4096, "norm gated"),
                ({"Q6_K": 1024}, 14336, "residual"),
            ]
            for num_rows in (1, 2, 40, 300)
        ],
    ],
)
def test_sections_and_neighbours(rows, width, num_rows, fused, capability):
    check_product(TritonOps(launcher(capability)), blocks(rows, width), num_rows, fused)


@pytest.mark.parametrize(
    ("shape", "rows", "width"),
    [
        (CodedShape(1, 1, 1), 24, 512),
        pytest.param(CodedShape(1, 1, 2), 72, 768, marks=long),
        pytest.param(CodedShape(2, 14 << 10, 1), 72, 768, marks=long),
    ],
)
def test_a_ring_is_refilled_across_chunks(monkeypatch, shape, rows, width):
    monkeypatch.setattr(backend, "coded_shape", lambda *_: shape)
    check_product(TritonOps(launcher()), blocks({"Q4_K": rows}, width), 1, "norm gated")


@pytest.mark.parametrize("num_rows", [1, 3])
def test_columns_in_another_order_and_in_float32(num_rows):
    order = torch.randperm(160, device=DEVICE).clamp(max=100)  # the rest are another rank's
    weight = blocks({"Q5_0": 9}, 160, dtype=torch.float32, order=order)._replace(shape=(9, 100))
    check_product(TritonOps(launcher()), weight, num_rows, "norm")


@long
@pytest.mark.parametrize("name", ["Q4_K", "Q5_K", "Q6_K", "IQ4_XS"])
@pytest.mark.parametrize("byte", [0x00, 0xFF])
def test_no_sum_overflows(name, byte):
    """With every code at one end of its range, and inputs that all pull one way."""
    ops, weight = TritonOps(launcher()), blocks({name: 4}, 256, dtype=torch.float32)
    codes = slice(0, 192) if name == "Q6_K" else slice(16, None)
    weight.sections[0].data[:, codes] = byte
    if name == "Q6_K":  # whose groups' scales can be the largest
        weight.sections[0].data[:, 192:208] = 0x80
    x = torch.tensor([[1.0], [-1.0]], device=DEVICE).repeat(1, 256)
    check(ops.linear(x, ops.pack(weight)), x @ weight.decode().T)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_fault_in_one_row_shows_there_alone(fault):
    ops, x = TritonOps(launcher()), torch.zeros(2, 256, dtype=HALF, device=DEVICE)
    x[0, 70] = fault
    out = ops.linear(x, ops.pack(blocks({"Q4_K": 4}, 256)))
    assert not out[0].isfinite().any() and not out[1].any()


@long
@pytest.mark.parametrize("num_tokens", [2, 7])
@pytest.mark.parametrize("up_rows", [{"Q4_K": 64}, {"Q4_K": 32, "Q5_0": 32}])
def test_experts(up_rows, num_tokens):
    order = torch.arange(64, device=DEVICE).roll(16).clamp(max=32)  # as on a rank among several
    down = blocks({"Q8_0": 256}, 64, 3, order=order)._replace(shape=(3, 256, 32))
    ops, stacks = TritonOps(launcher()), (blocks(up_rows, 256, 3), down)
    x, router = random(num_tokens, 256, dtype=HALF), random(3, 256, dtype=HALF, scale=0.2)
    biases = [random(*each.shape[:2], dtype=HALF) for each in stacks]
    plain = Experts(router, *(x.decode(torch.float32) for x in stacks), Routing(2))
    plain = plain._replace(up_bias=biases[0], down_bias=biases[1])
    packed = plain._replace(up=ops.pack(stacks[0], gated=True), down=ops.pack(stacks[1]))
    check(ops.experts(x, packed), REFERENCE.experts(widen(x), widen(plain)), 2)


@long
@pytest.mark.parametrize("num_rows", [1, 5])
def test_adapters(num_rows):
    ops, weight = TritonOps(launcher()), blocks({"Q4_K": 32, "Q6_K": 16}, 256)
    x, norm = random(num_rows, 256, dtype=HALF), make_norm(256, HALF)
    adapters = make_adapters([16, 4], (32, 16), 256, dtype=HALF, device=DEVICE)
    slots = torch.tensor([1, -1, 0, 0, 1][:num_rows], dtype=torch.int32, device=DEVICE)
    wide = adapters._replace(down=adapters.down.float(), up=adapters.up.float())
    plain = weight.decode(torch.float32)
    expected = REFERENCE.lora(widen(x), plain, None, wide, slots, norm=widen(norm))
    check(ops.lora(x, ops.pack(weight), None, adapters, slots, norm=norm), expected, 2)


@long
def test_in_deterministic_mode_a_row_has_the_same_bits_in_any_step(monkeypatch):
    if not ON_GPU:
        interpreter.add_as_matrix_units(monkeypatch)
    ops, weight = TritonOps(launcher(), invariant=True), blocks({"Q4_K": 64, "Q6_K": 32}, 1024)
    x, packed = random(NUM_TOKENS, 1024, dtype=HALF), ops.pack(weight)
    whole = assert_invariant(lambda tokens: ops.linear(x[tokens], packed))
    check(whole, x.float() @ weight.decode(torch.float32).T)
