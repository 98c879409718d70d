"""The kernel is PTX, which only a card runs. `test_cards.py` compiles it without one."""

import itertools

import pytest
import torch

from tests.kernels.harness import ON_GPU, assert_rows_close, launcher, random, widen

from sapwood.kernels.cuda.launch import Card, Launcher  # isort: skip
from sapwood.kernels.cuda.operands import Ending
from sapwood.kernels.cuda.shapes.slabs import shape_for, slab_shape
from sapwood.kernels.cuda.slabs.backend import multiply_slabs
from sapwood.kernels.reference.ops import ReferenceOps

REFERENCE = ReferenceOps()
on_sm_90 = pytest.mark.skipif(ON_GPU and launcher(100).card.capability != 90, reason="needs sm_90")


class Recorder(Launcher):
    def in_clusters(self, kernel, num_clusters, size, *args, **options):
        self.launched = num_clusters, size, *args[-3:], options["maxnreg"]


@pytest.mark.parametrize("num_processors", [78, 114, 132])
def test_each_chosen_shape_covers_its_product_in_one_wave(num_processors):
    launch = Recorder(Card(90, num_processors, 227 * 1024))
    sizes = (2050, 4104), (2880, 4096), (4096, 14336), (19456, 2560), (57344, 8192), (1024, 8200)
    row_counts = 3, 17, 33, 65, 129, 193, 256
    for num_rows, (height, width), gated in itertools.product(row_counts, sizes, (False, True)):
        x, weight = (
            torch.empty(n, width, dtype=torch.half, device="meta") for n in (num_rows, height)
        )
        shape = slab_shape(launch.card, num_rows, height, width, gated)
        multiply_slabs(launch, x, weight, Ending(gated=gated), shape)
        num_clusters, size, num_tiles, num_blocks, tiling, registers = launch.launched
        assert num_clusters * size <= num_processors
        assert size == 1 or num_clusters == num_tiles
        assert tiling.num_row_blocks * tiling.inputs.num_rows >= num_rows
        assert num_tiles // tiling.num_row_blocks * tiling.weights.num_rows >= height
        assert size * num_blocks * 64 >= width
        assert tiling.weights.end <= launch.card.shared_bytes
        num_sums = tiling.num_strips * tiling.weights.num_rows // 2
        assert num_sums + 48 <= (tiling.registers or registers)


@pytest.mark.gpu
@on_sm_90
@pytest.mark.parametrize(
    ("num_rows", "out_width", "in_width", "sizes", "fused", "dtype"),
    [
        (3, 37, 72, (16, 16, 1), "bias", torch.bfloat16),
        (5, 200, 8, (16, 32, 2), "bias gated residual", torch.bfloat16),
        (29, 4001, 2888, (32, 64, 2), "residual", torch.float16),
        (64, 30_000, 264, (64, 112, 1), "gated", torch.bfloat16),
        (65, 1024, 1000, (64, 96, 2), "bias gated", torch.float16),
        (100, 50_257, 768, (128, 80, 1), "float32", torch.bfloat16),
        (129, 1000, 4096, (192, 96, 2), "bias gelu", torch.bfloat16),
        (160, 9000, 512, (192, 128, 1), "bias gated residual", torch.bfloat16),
        (193, 4096, 2048, (128, 128, 2), "bias float32", torch.bfloat16),
        (250, 20_000, 200, (128, 48, 1), "residual", torch.bfloat16),
        (255, 3072, 1024, (256, 128, 2), "bias residual", torch.float16),
        (256, 14_336, 640, (256, 112, 1), "bias gated", torch.bfloat16),
    ],
)
def test_ragged_sizes_with_every_ending(num_rows, out_width, in_width, sizes, fused, dtype):
    torch.manual_seed(0)
    gated = "gated" in fused
    x = random(num_rows, in_width, dtype=dtype)
    weight = random(out_width << gated, in_width, dtype=dtype, scale=in_width**-0.5)
    bias = random(len(weight), dtype=dtype) if "bias" in fused else None
    rows = random(num_rows + 1, out_width, dtype=dtype)
    residual, beyond = rows[:-1] if "residual" in fused else None, rows[-1].clone()
    activation = "silu" if gated else "gelu" if "gelu" in fused else None
    expected = REFERENCE.linear(
        *map(widen, (x, weight, bias)), gated=gated, activation=activation, residual=widen(residual)
    )
    out_dtype = torch.float32 if "float32" in fused else None
    ending = Ending(bias, gated, activation, residual, out_dtype)
    assert_rows_close(multiply_slabs(launcher(), x, weight, ending, shape_for(*sizes)), expected)
    assert torch.equal(rows[-1], beyond)


@pytest.mark.gpu
@on_sm_90
@pytest.mark.parametrize(
    ("num_rows", "out_width", "sizes", "gated"),
    [
        (250, 1000, (256, 96, 2), False),
        (100, 1024, (128, 128, 1), True),
        (9, 37, (16, 32, 1), True),
    ],
)
def test_each_sum_in_fp8_meets_the_scales_of_its_row_and_output(num_rows, out_width, sizes, gated):
    torch.manual_seed(0)
    heights = num_rows, out_width << gated
    x, weight = (random(n, 512, dtype=torch.float8_e4m3fn) for n in heights)
    scales = tuple(0.05 + 0.3 * torch.rand(n, device=x.device) for n in heights)
    wide = [widen(each) * own[:, None] for each, own in zip((x, weight), scales, strict=True)]
    ending = Ending(None, gated, "silu" if gated else None, dtype=torch.bfloat16)
    got = multiply_slabs(launcher(), x, weight, ending, shape_for(*sizes), scales)
    assert_rows_close(got, REFERENCE.linear(*wide, gated=gated))


@pytest.mark.gpu
@on_sm_90
@pytest.mark.parametrize("num_rows", [16, 128, 256])
def test_a_graph_of_overlapping_products_gives_the_bits_of_separate_ones(num_rows):
    torch.manual_seed(0)
    launch, start = launcher(), random(num_rows, 4096, dtype=torch.bfloat16)
    up, down = (random(*s, dtype=start.dtype, scale=0.004) for s in ((8192, 4096), (4096, 4096)))

    def layers(between):
        x = start.clone()
        for _ in range(6):
            inner = x
            for weight, ending in (up, Ending(None, True, "silu")), (down, Ending(residual=x)):
                shape = slab_shape(launch.card, num_rows, *weight.shape, ending.gated)
                inner = multiply_slabs(launch, inner, weight, ending, shape)
                between()
        return x

    expected = layers(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = layers(lambda: None)
    assert expected.isfinite().all() and not torch.equal(expected, start)
    for _ in range(50):
        graph.replay()
        assert torch.equal(got, expected)
