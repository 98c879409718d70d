"""GGUF's block types, against what the `gguf` package decodes them to."""

import gguf
import pytest
import torch

from sapwood.kernels.blocks import Blocks
from sapwood.kernels.interface import Experts, Routing
from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.protocol.blocks import BLOCK_TYPES, KEPT_TYPES
from tests.kernels.blocks import TYPES, random_rows


@pytest.fixture
def ops(kernels):
    from sapwood.kernels.cpu.ops import CpuOps

    return CpuOps(kernels)


def blocks(name, *shape, seed=0):
    rows = random_rows(name, shape[0] * (shape[1] if len(shape) == 3 else 1), shape[-1], seed)
    return Blocks((rows,), shape, torch.float32)


def width_of(name):
    return 512 if TYPES[name].num_weights > 32 else 160  # which ends within a line


def rounded_as_llama_cpp_does(x):
    """To Q8_0, the finer of its two ways."""
    kind = gguf.GGMLQuantizationType.Q8_0
    return torch.from_numpy(gguf.dequantize(gguf.quantize(x.numpy(), kind), kind))


def assert_near(ours, theirs):
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_the_types_are_those_that_the_package_decodes():
    plain = [gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.F16]
    theirs = {x: (x.name, *gguf.GGML_QUANT_SIZES[x]) for x in [*plain, *gguf.quants._type_traits]}
    assert {number: theirs[number] for number in BLOCK_TYPES} == BLOCK_TYPES


@pytest.mark.parametrize("name", KEPT_TYPES)
def test_packing_loses_no_bit_and_hardly_grows(ops, name):
    weight = blocks(name, 64, width_of(name))
    packed = ops.pack(weight)
    assert packed.storage.nbytes <= 1.04 * weight.sections[0].data.nbytes
    for weight in blocks(name, 37, width_of(name)), blocks(name, 3, 22, width_of(name)):
        back = ops.unpack(ops.pack(weight, gated=len(weight.shape) == 3))
        assert torch.equal(back.sections[0].data, weight.sections[0].data)
    weight, ids = blocks(name, 37, width_of(name)), torch.arange(37, dtype=torch.int32)
    torch.testing.assert_close(ops.embed(ops.pack(weight), ids), weight.decode())


@pytest.mark.parametrize("name", KEPT_TYPES)
def test_a_product_errs_no_more_than_rounding_inputs_to_q8_0(ops, name):
    """On inputs with heavy tails, as a model's have, and enough to even out the luck of
    rounding. Each row has the same bits alone."""
    weight = blocks(name, 21, width := width_of(name))
    x, packed = torch.randn(603, width) * torch.randn(603, width), ops.pack(weight)
    ours, plain = ops.linear(x, packed), weight.decode()
    allowed = ((rounded_as_llama_cpp_does(x) - x) @ plain.T).norm()
    assert (ours - x @ plain.T).norm() < 1.05 * allowed
    assert torch.equal(ops.linear(x[20:21], packed), ours[20:21])


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q5_0", "Q8_0"])
def test_a_huge_input_costs_the_others_no_more_than_in_q8_0(ops, name):
    """Scales are multiples of one that many inputs share. The rows fill more than one tile."""
    weight, x = blocks(name, 20, 512), torch.randn(63, 512)
    x[:, 70] = torch.logspace(1, 4, 63)
    errors = ops.linear(x, ops.pack(weight)) - x @ weight.decode().T
    allowed = (rounded_as_llama_cpp_does(x) - x) @ weight.decode().T
    assert (errors.norm(dim=1) / allowed.norm(dim=1)).mean() < 1.1


@pytest.mark.parametrize("name", KEPT_TYPES)
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_no_sum_overflows(ops, name, byte):
    """With every code at one end of its range, and inputs that all pull one way."""
    weight = blocks(name, 16, width := width_of(name))
    type, data = weight.sections[0]
    ends = {"Q2_K": (0, 80), "Q3_K": (0, 108), "Q6_K": (0, 208)}.get(name, (4, None))
    data.view(-1, type.num_bytes)[:, slice(*ends)] = byte
    patterns = [[1.0], [-1.0], [1, 1, 0, 0, *[0] * 12], [1, -1], [1, *[0] * 31], [1, 0]]
    x = torch.stack([torch.tensor(each).float().repeat(width // len(each)) for each in patterns])
    error = ops.linear(x, ops.pack(weight)) - x @ weight.decode().T
    assert (error.abs() <= 0.02 * (x.abs() @ weight.decode().abs().T) + 1e-6).all()


@pytest.mark.parametrize("name", ["Q4_K", "Q8_0"])
def test_a_fault_in_one_row_shows_there_alone(ops, name):
    x = torch.randn(4, 256)
    x[1, 70], x[2, 3], x[3] = torch.nan, torch.inf, 0
    out = ops.linear(x, ops.pack(blocks(name, 16, 256)))
    assert out.isfinite().all(1).tolist() == [True, False, False, True] and not out[3].any()


def test_sections_of_several_types_are_one_matrix(ops):
    counts = {"Q4_K": 40, "Q8_0": 9, "Q6_K": 24}
    sections = tuple(random_rows(name, rows, 256) for name, rows in counts.items())
    weight = Blocks(sections, (73, 256), torch.float32, torch.randperm(256))
    x, bias, update, residual = map(torch.randn, [(5, 256), (73,), (5, 73), (5, 73)])
    packed = ops.pack(weight)
    ours = ops.linear(x, packed, bias.half(), residual=residual.clone(), update=update)
    assert_near(ours - residual - update - bias.half(), x @ weight.decode().T)
    torch.testing.assert_close(ops.unpack(packed).rows([72, 0, 40]), weight.decode()[[72, 0, 40]])


def test_experts_match_the_reference(ops):
    up, down, router = blocks("Q4_K", 5, 64, 256), blocks("Q8_0", 5, 256, 32), torch.randn(5, 256)
    x = torch.randn(19, 256)
    ours, theirs = (
        each.experts(
            x,
            Experts(
                each.pack(router, exact=True),
                each.pack(up, gated=True),
                each.pack(down),
                Routing(2),
            ),
        )
        for each in (ops, ReferenceOps())
    )
    assert_near(ours, theirs)
