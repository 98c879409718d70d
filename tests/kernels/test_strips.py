"""The product with quantised matrices on sm_90. Only its schedule runs without such a card."""

from itertools import product

import pytest
import torch

from tests.kernels.harness import DEVICE, TOLERANCES, launcher, random, widen

import triton  # isort: skip
import triton.language as tl

from sapwood.kernels.cuda.launch import Card
from sapwood.kernels.cuda.ops import TritonOps
from sapwood.kernels.cuda.shapes import strips as shapes
from sapwood.kernels.cuda.strips import schedule
from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.kernels.reference.rounding import dequantize
from tests.kernels.matrices import make_matrix

BF16, FP16 = torch.bfloat16, torch.float16
# A kind, the dtypes of the model and of 4-bit scales, rows, outputs, inputs, and what is fused.
CASES = [
    ("int4", BF16, BF16, 13, 1000, 4104, "bias gated residual"),
    ("int4", FP16, FP16, 3, 100, 72, ""),
    ("int4", BF16, BF16, 60, 520, 8192, "residual"),
    ("int4", BF16, BF16, 150, 520, 8192, "residual"),
    ("int4", BF16, BF16, 500, 3000, 8192, "residual"),
    ("int4 reordered", BF16, FP16, 30, 37, 200, "bias gated"),
    ("int8 weights", BF16, None, 300, 1030, 4168, "residual"),
    ("int8 weights", BF16, None, 528, 6144, 4096, "bias"),
    ("int8 groups", FP16, None, 50, 70, 1096, "bias"),
    ("fp8 weights", BF16, None, 100, 300, 4104, "gated"),
    ("fp8 weights", FP16, None, 9, 300, 520, "residual"),
    ("mxfp4", FP16, None, 7, 200, 1096, "bias"),
    ("nvfp4", BF16, None, 1100, 2500, 1096, "bias gated residual"),
]
TALL = shapes.strip_shapes(1000)


@triton.jit
def list_pieces(out_ptr, num_tiles, num_shared, share, NUM_STEPS: tl.constexpr):
    """For each step, how often it was taken, by whom, and who ends its tile."""
    work = num_tiles, num_shared, share
    piece = schedule.first_piece(work, NUM_STEPS)
    while piece[0] < num_tiles * NUM_STEPS:
        for step in range(piece[0], piece[1]):
            tl.atomic_add(out_ptr + 3 * step, 1)
            tl.store(out_ptr + 3 * step + 1, schedule.own_number())
            tl.store(out_ptr + 3 * step + 2, schedule.taker_of(step - step % NUM_STEPS, work))
        piece = schedule.next_piece(piece, work, NUM_STEPS)


@pytest.mark.parametrize(
    ("num_tiles", "num_shared_tiles", "num_programs"), [(7, 0, 3), (2, 2, 7), (11, 5, 3), (5, 1, 4)]
)
def test_each_step_is_taken_once_and_a_tile_is_ended_by_its_first_taker(
    num_tiles, num_shared_tiles, num_programs
):
    out, num_shared = (
        torch.zeros(num_tiles, 5, 3, dtype=torch.int32, device=DEVICE),
        5 * num_shared_tiles,
    )
    list_pieces[(num_programs,)](
        out, num_tiles, num_shared, max(2, -(-num_shared // num_programs)), 5
    )
    counts, takers, enders = out.unbind(2)
    assert (counts == 1).all()
    assert (enders == takers[:, :1])[:num_shared_tiles].all()
    assert (takers == takers[:, :1])[num_shared_tiles:].all()


@pytest.mark.parametrize("num_processors", [7, 114, 132])
def test_a_plan_has_a_program_for_every_shared_step(num_processors):
    card, chosen = Card(90, num_processors, 227 * 1024), set()
    for sizes in product(range(3, 1500, 61), (1, 33, 64, 448), (1, 3, 9, 32, 112)):
        choices = shapes.strip_shapes(sizes[0])
        shape, height, sharing = shapes.fastest(card, choices, *sizes, False)
        num_programs, num_shared, share = sharing
        assert height in shape.heights
        assert 0 < num_programs <= num_processors and num_shared <= num_programs * share
        assert num_shared % -(-sizes[2] // shape.depth) == 0
        assert shapes.fastest(card, choices, *sizes, True)[2].num_shared == 0
        chosen.add(shape)
    assert chosen >= set(TALL)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "dtype", "scales_dtype", "num_rows", "width", "in_width", "fused"), CASES
)
def test_any_matrix_gives_the_same_right_bits_each_time(
    kind, dtype, scales_dtype, num_rows, width, in_width, fused
):
    check_product(kind, dtype, scales_dtype, num_rows, width, in_width, fused)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", TALL)
@pytest.mark.parametrize("kind", ["int4", "int8 weights"])
def test_so_does_each_tall_tile(kind, shape, monkeypatch):
    """Its weights stay in L2, so a copy that does not wait overtakes a read at once."""
    fastest = shapes.fastest
    for height in shape.heights:
        only = (shapes.StripShape((height,)),)
        monkeypatch.setattr(
            shapes, "fastest", lambda card, _, *n, only=only: (shape, *fastest(card, only, *n)[1:])
        )
        for num_rows in height - 5, 530:
            check_product(kind, BF16, None, num_rows, 4104, 4096, "gated residual")


def check_product(kind, dtype, scales_dtype, num_rows, width, in_width, fused):
    torch.manual_seed(0)
    ops, gated = TritonOps(launcher()), "gated" in fused
    weight = make_matrix(
        kind, width * (1 + gated), in_width, dtype=scales_dtype or dtype, device=DEVICE
    )
    weight, x = weight._replace(dtype=dtype), random(num_rows, in_width, dtype=dtype)
    bias = random(width * (1 + gated), dtype=dtype) if "bias" in fused else None
    residual = random(num_rows, width, dtype=dtype) if "residual" in fused else None
    plain, packed = dequantize(weight, torch.float32), ops.pack(weight)
    expected = ReferenceOps().linear(
        x.float(), plain, widen(bias), gated=gated, residual=widen(residual)
    )
    first, *later = (
        ops.linear(
            x,
            packed,
            bias,
            gated=gated,
            residual=residual if residual is None else residual.clone(),
        )
        for _ in range(20)
    )
    assert ((first - expected).norm(dim=1) / expected.norm(dim=1)).max() < TOLERANCES[dtype]
    assert all(torch.equal(first, each) for each in later)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["int4", "int8 weights", "fp8 weights"])
def test_every_weight_is_rounded_only_once(kind):
    ops, weight = TritonOps(launcher()), make_matrix(kind, 128, 128, dtype=BF16, device=DEVICE)
    got = ops.linear(torch.eye(128, dtype=BF16, device=DEVICE), ops.pack(weight))
    assert torch.equal(got, dequantize(weight, torch.float32).to(BF16).T)
