import pytest
import torch

from tests.kernels.harness import DEVICE, HALF, TOLERANCES, launcher, make_norm, random, widen

from sapwood.kernels.cuda import mixture  # isort: skip
from sapwood.kernels.cuda.ops import TritonOps
from sapwood.kernels.interface import Experts, Routing
from sapwood.kernels.reference.ops import ReferenceOps, route
from tests.kernels.matrices import (
    MIXTURES,
    adapt_mixture,
    make_adapters,
    make_expert_adapters,
    make_mixture,
    pack_mixture,
)

REFERENCE = ReferenceOps()
gpu = pytest.mark.gpu
ROUTINGS = {
    "mixtral": (8, Routing(2, renormalize=True)),
    "qwen2": (6, Routing(3)),
    "deepseek2": (15, Routing(3, scale=16, num_groups=5, num_chosen_groups=2)),
    "deepseek3": (12, Routing(4, True, True, 2.5, None, 4, 2, num_group_scores=2)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make_experts(count, routing, width, inner, dtype):
    if routing.sigmoid:  # low enough that many a chosen expert's merit is negative
        routing = routing._replace(bias=random(count, dtype=torch.float32, scale=0.3) - 0.8)
    shapes = (count, width), (count, 2 * inner, width), (count, width, inner)
    return Experts(*(random(*s, dtype=dtype, scale=s[-1] ** -0.5) for s in shapes), routing)


def check(got, expected):
    """Two products in a row, with 16 bits between them, err twice as much as one."""
    errors = (got.float() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 2 * TOLERANCES[got.dtype]


def test_the_reference_routes_by_groups_and_chooses_by_bias():
    scores = torch.tensor([[0.9, 0.1, 0.6, 0.5, 0.2, 0.3]])
    routing = Routing(2, sigmoid=True, num_groups=3, num_chosen_groups=1)
    assert route(scores.logit(), routing)[0].tolist() == [[0, 1]]
    routing = routing._replace(num_group_scores=2)
    assert route(scores.logit(), routing)[0].tolist() == [[2, 3]]
    routing = routing._replace(bias=torch.tensor([0, 0, 0, 0, 1.0, 0]), renormalize=True, scale=2)
    chosen, weights = route(scores.logit(), routing)
    assert chosen.tolist() == [[4, 5]]
    torch.testing.assert_close(weights, torch.tensor([[0.8, 1.2]]))


@pytest.mark.parametrize("family", ROUTINGS)
@pytest.mark.parametrize("num_tokens", [1, 2, 7])
def test_each_way_to_route(family, num_tokens):
    experts = make_experts(*ROUTINGS[family], 24, 6, torch.float32)
    x, norm = random(num_tokens, 24, dtype=torch.float32), make_norm(24, torch.float32)
    expected = REFERENCE.experts(x, experts, norm=norm, residual=x)
    check(TritonOps(launcher()).experts(x, experts, norm=norm, residual=x), expected)


@pytest.mark.parametrize(
    ("num_tokens", "count", "num_chosen", "width", "inner", "capability"),
    [
        (1, 4, 2, 40, 12, 90),
        (5, 8, 2, 200, 72, 90),
        (20, 4, 2, 72, 20, 90),
        (40, 3, 1, 72, 40, 80),
        (70, 2, 2, 72, 136, 90),
        (33, 3, 2, 24, 8, 90),
        *[
            pytest.param(n, 128, 8, 2048, 768, 90, marks=gpu)
            for n in (1, 2, 3, 200, 500, 3000, 5000)
        ],
        *[pytest.param(n, 8, 2, 4096, 14336, 90, marks=gpu) for n in (1, 40, 600)],
        *[pytest.param(n, 60, 4, 2048, 1408, 80, marks=gpu) for n in (2, 9, 1100)],
    ],
)
def test_each_size_of_step(num_tokens, count, num_chosen, width, inner, capability):
    experts = make_experts(count, Routing(num_chosen), width, inner, HALF)
    experts, x = experts._replace(activation="gelu_tanh"), random(num_tokens, width, dtype=HALF)
    expected = REFERENCE.experts(x.float(), widen(experts))
    check(TritonOps(launcher(capability)).experts(x, experts), expected)


@pytest.mark.parametrize(
    ("family", "kind", "num_tokens", "sizes"),
    [
        *[(family, "plain", n, (3, 2, 40, 6)) for family in MIXTURES for n in (2, 5)],
        *[("gpt-oss", "int8 weights", n, (3, 2, 40, 8)) for n in (1, 3)],
        ("qwen3.5", "int8 weights", 1, (3, 2, 40, 8)),
        ("gpt-oss", "mxfp4", 2, (3, 2, 40, 8)),
        ("gpt-oss", "mxfp4", 33, (3, 2, 40, 8)),
        ("nemotron", "nvfp4", 1, (3, 2, 40, 8)),
        ("qwen3.5", "nvfp4", 2, (4, 3, 8, 8)),
        pytest.param("nemotron", "nvfp4", 1, (24, 22, 8, 16), marks=pytest.mark.long),
        pytest.param("gpt-oss", "mxfp4", 600, (2, 2, 40, 8), marks=pytest.mark.long),
        *[
            pytest.param("gpt-oss", "mxfp4", n, (8, 4, 2880, 2880), marks=gpu)
            for n in (1, 2, 7, 64, 600, 3000)
        ],
        *[
            pytest.param(family, "plain", n, sizes, marks=gpu)
            for family, sizes in [("qwen3.5", (256, 8, 2048, 512)), ("gemma4", (32, 8, 2816, 704))]
            for n in (1, 200)
        ],
    ],
)
def test_what_sets_each_family_apart(family, kind, num_tokens, sizes):
    experts = make_mixture(family, *sizes, dtype=HALF, device=DEVICE, kind=kind)
    ops, x = TritonOps(launcher()), random(num_tokens, sizes[2], dtype=HALF)
    options = {"norm": make_norm(sizes[2], HALF)}
    if family == "gemma4":
        options["router_x"] = random(num_tokens, sizes[2], dtype=HALF)
    # Beyond two tokens the router reads a rounded norm, which could change a choice.
    read = {"router_x": ops.norm(x, options["norm"])} if num_tokens > 2 else {}
    expected = REFERENCE.experts(x.float(), experts, **read | options)
    check(ops.experts(x, pack_mixture(ops, experts), **options), expected)


@gpu
@pytest.mark.parametrize(
    ("family", "kind", "dtype", "num_tokens", "sizes"),
    [
        ("qwen3.5", "plain", torch.bfloat16, 5000, (40, 4, 448, 192)),
        ("gpt-oss", "plain", torch.float16, 700, (9, 3, 192, 64)),
        ("nemotron", "plain", torch.bfloat16, 60, (32, 4, 320, 704)),
        ("gpt-oss", "mxfp4", torch.bfloat16, 250, (32, 4, 448, 320)),
        ("gpt-oss", "mxfp4", torch.bfloat16, 500, (32, 4, 1088, 896)),
        ("nemotron", "nvfp4", torch.float16, 2500, (24, 3, 320, 192)),
    ],
)
def test_warps_with_jobs_of_their_own_give_the_same_bits_however_uneven_the_lists(
    family, kind, dtype, num_tokens, sizes, monkeypatch
):
    ops = TritonOps(launcher(), invariant=True)
    experts = pack_mixture(ops, make_mixture(family, *sizes, dtype=dtype, device=DEVICE, kind=kind))
    common = random(1, sizes[2], dtype=dtype)
    inputs = [common + random(num_tokens, sizes[2], dtype=dtype, scale=s) for s in (0, 0.5, 8)]
    slots = torch.arange(num_tokens, dtype=torch.int32, device=DEVICE)
    cases = [*((x, slots) for x in inputs), (inputs[2], slots - 9), (inputs[2], -1 - slots)]
    results = [ops.experts(x, experts, slots=slots) for x, slots in cases]
    monkeypatch.setattr(mixture, "grouped_shape", lambda *_: None)
    for (x, slots), got in zip(cases, results, strict=True):
        assert torch.equal(got, ops.experts(x, experts, slots=slots))


@pytest.mark.long
@pytest.mark.parametrize(
    ("sizes", "dtype"), [((2, 1, 1160, 8), torch.float32), ((10, 9, 8, 776), HALF)]
)
def test_a_token_with_4_bit_experts_of_more_steps_than_are_loaded_ahead(sizes, dtype):
    experts = make_mixture("nemotron", *sizes, dtype=dtype, device=DEVICE, kind="nvfp4")
    ops, x = TritonOps(launcher()), random(1, sizes[2], dtype=dtype)
    expected = REFERENCE.experts(x.float(), experts, residual=x.float().clone())
    check(ops.experts(x, pack_mixture(ops, experts), residual=x), expected)


@pytest.mark.parametrize("family", MIXTURES[:3])
def test_adapters_beside_biases_and_on_a_shared_expert(family):
    place = {"dtype": HALF, "device": DEVICE}
    experts, x = make_mixture(family, 2, 2, 24, 8, **place), random(2, 24, dtype=HALF)
    adapters = adapt_mixture(experts, torch.tensor([0, -1], device=DEVICE).int(), [3], **place)
    expected = REFERENCE.experts(x.float(), experts, adapters=adapters)
    check(TritonOps(launcher()).experts(x, experts, adapters=adapters), expected)


@pytest.mark.parametrize(
    ("slots", "ranks", "has_stacks", "count", "width", "inner"),
    [
        ([1], [2, 3], False, 4, 40, 12),
        ([1], [2, 3], True, 4, 40, 12),
        ([0, -1, 2, 1, 0], [20, 0, 5], True, 3, 72, 20),
        ([0] * 30 + [1, -1] * 5, [4, 16], True, 2, 24, 8),
        *[
            pytest.param([*range(-1, 4)] * n or [3], [32, 16, 0, 8], True, 60, 2048, 768, marks=gpu)
            for n in (0, 50, 900)
        ],
    ],
)
def test_adapters_on_the_router_and_on_every_expert(slots, ranks, has_stacks, count, width, inner):
    experts, place = make_experts(count, Routing(2), width, inner, HALF), {"device": DEVICE}
    slots = torch.tensor(slots, **place).int()
    adapters = make_expert_adapters(slots, ranks, count, width, inner, dtype=HALF, **place)
    if count > 4:  # among so many, the rounding of a router's update would change some choices
        adapters = adapters._replace(router=None)
    adapters = adapters if has_stacks else adapters._replace(stacks=None)
    x = random(len(slots), width, dtype=HALF)
    expected = REFERENCE.experts(x.float(), widen(experts), adapters=adapters)
    check(TritonOps(launcher()).experts(x, experts, adapters=adapters), expected)
    assert not torch.allclose(expected, REFERENCE.experts(x.float(), widen(experts)), atol=0.01)


@pytest.mark.parametrize(
    ("num_tokens", "heads", "outputs", "inputs"),
    [
        *[(n, 3, 70, 24) for n in (1, 35)],
        *[pytest.param(n, 16, *s, marks=gpu) for n in (1, 700) for s in [(512, 128), (128, 512)]],
    ],
)
def test_adapters_on_every_head(num_tokens, heads, outputs, inputs):
    adapters = make_adapters([20, 3], (outputs,), inputs, dtype=HALF, device=DEVICE, members=heads)
    x = random(num_tokens + 1, heads * inputs, dtype=HALF)
    slots = torch.arange(num_tokens + 1, dtype=torch.int32, device=DEVICE) % 2
    slots[-1] = -1
    got = TritonOps(launcher()).low_rank(x, adapters, slots)
    check(got[:-1], REFERENCE.low_rank(x.float(), adapters, slots)[:-1])
    assert not got[-1].any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("family", ["qwen2", "deepseek3"])
@pytest.mark.parametrize("slots", [[0, 1], [0, 1, 2, -1, -1]])
def test_faults_and_padding_stay_in_their_rows(slots, family):
    experts, x = make_experts(*ROUTINGS[family], 24, 8, HALF), random(len(slots), 24, dtype=HALF)
    x[1], x[3:] = torch.nan, torch.inf
    slots = torch.tensor(slots, dtype=torch.int32, device=DEVICE)
    got = TritonOps(launcher()).experts(x, experts, slots=slots)
    check(got[:3:2], REFERENCE.experts(x[:3:2].float(), widen(experts)))
    assert got[1].isnan().all() and not got[3:].any()


@gpu
@pytest.mark.parametrize("num_tokens", [1, 64])
def test_one_graph_replays_any_routing_with_the_same_bits(num_tokens):
    experts = make_experts(256, Routing(8, True, True, 2.5, None, 8, 4, 2), 512, 256, HALF)
    ops, x = TritonOps(launcher()), random(num_tokens, 512, dtype=HALF)
    ops.experts(x, experts)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = [ops.experts(x, experts) for _ in range(3)]
    for trial in range(8):
        x.copy_(random(num_tokens if trial else 1, 512, dtype=HALF))  # first, all choose alike
        graph.replay()
        check(outs[0], REFERENCE.experts(x.float(), widen(experts)))
        assert torch.equal(outs[0], outs[1]) and torch.equal(outs[0], outs[2])
