"""Only the kernels know how a page is ordered, so storing and attending are tested together."""

import random
from array import array
from itertools import count

import numpy as np
import pytest
import torch

pytest.importorskip("sapwood.kernels.cpu._native")

from sapwood.kernels.cpu._native import PAGE_SIZE
from sapwood.kernels.cpu.attention import CpuAttention
from sapwood.kernels.cpu.ops import CpuOps
from sapwood.kernels.cpu.tiles import MAX_READERS, lay_out
from sapwood.kernels.interface import Heads, LayerCache, Norm, QkvLayout
from sapwood.kernels.reference.attention import ReferenceAttention
from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.kernels.reference.rounding import narrow
from sapwood.protocol.plan import Plan, offsets_of
from sapwood.scheduler import prefix_groups
from tests.kernels import pages as paging

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.fixture(autouse=True)
def eager_to_share(monkeypatch):
    monkeypatch.setattr(prefix_groups, "MIN_RUN_TOKENS", 1)
    monkeypatch.setattr(prefix_groups, "MIN_SAVED_TOKENS", 1)


def make_plan(tables, starts, counts):
    shared = {
        chunk: array("i", table[: starts[chunk] // PAGE_SIZE])
        for chunk, table in enumerate(tables)
        if counts[chunk] <= MAX_READERS // 2
    }
    starts, counts = np.array([starts, counts], np.int32)
    return Plan(
        page_size=PAGE_SIZE,
        token_ids=np.zeros(counts.sum(), np.int32),
        rows=np.arange(len(tables), dtype=np.int32),
        starts=starts,
        counts=counts,
        prompt_lens=starts,
        pages=np.concatenate(tables, dtype=np.int32),
        table_offsets=offsets_of(np.array([len(table) for table in tables], np.int32)),
        prefix_groups=prefix_groups.find_prefix_groups(shared, PAGE_SIZE),
        copies=[],
    )


def random_tree(rng, counts):
    """Each sequence continues some earlier one's whole pages."""
    pages, stems, tables, starts = count(), [[]], [], []
    for size in counts:
        stem = rng.choice(stems[-2:]) + [next(pages) for _ in range(rng.choice([0, 1, 9]))]
        stems.append(stem)
        own = rng.choice([0, PAGE_SIZE - 1, rng.randrange(2 * PAGE_SIZE)])
        starts.append(len(stem) * PAGE_SIZE + own)
        tables.append(stem + [next(pages) for _ in range(-(-(own + size) // PAGE_SIZE))])
    order = rng.sample(range(num_pages := next(pages)), num_pages)
    return make_plan([[order[page] for page in table] for table in tables], starts, counts)


def written_slots(plan):
    slots = {
        plan.pages[table + position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
        for table, end in zip(plan.table_offsets, plan.starts + plan.counts, strict=True)
        for position in range(end)
    }
    return torch.tensor(sorted(slots), dtype=torch.int32)


def empty_cache(num_pages, heads, dtype):
    return paging.empty_cache(num_pages, heads, PAGE_SIZE, dtype)


def random_rotation(num_tokens, size):
    angles = 3 * torch.randn(num_tokens, size // 2)
    return torch.cat([angles.cos(), angles.sin()], 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "window", "counts"),
    [
        (Heads(6, 2, 64), None, [1, 1, 3, 1, 16, 16, 2]),
        (Heads(3, 1, 64), None, [1, 70, 1]),
        (Heads(2, 2, 80), 300, [1, 1, 9, 40]),
        (Heads(13, 1, 6), 7, [1, 5, 1, 33]),
        (Heads(1, 1, 256), 1, [2, 1]),
        (Heads(4, 2, 38), 100, [1] * 9),
        (Heads(2, 2, 32), 400, [40, 96, 1, 90]),
    ],
)
def test_trees_of_prompts_and_outputs(kernels, heads, window, counts, dtype):
    plan = random_tree(random.Random(str(heads)), counts)
    slots, num_tokens = written_slots(plan), sum(counts)
    qkv = torch.randn(len(slots), (heads.num_query + 2 * heads.num_kv) * heads.size)
    # Quarter turns, and numbers that the cache holds exactly: both sides then see the same keys.
    qkv, turns = qkv.to(dtype).float(), torch.randint(2, (len(slots), heads.size // 2)).float()
    rotation = torch.cat([turns, 1 - turns], 1)
    ours, theirs = (empty_cache(plan.pages.max() + 1, heads, t) for t in (dtype, torch.float32))
    CpuOps(kernels).rope_and_store(qkv, rotation, ours, slots)
    ReferenceOps().rope_and_store(qkv, rotation, theirs, slots)

    queries = torch.randn(num_tokens, heads.num_query, heads.size).to(dtype).float()
    plan = paging.with_spans(plan, 20) if heads.num_kv == 1 else plan
    own, column = (
        (paging.as_window_layers_see(plan, window), paging.COLUMN) if window else (plan, 0)
    )
    attend = CpuAttention(kernels, heads, window).prepare(own, num_tokens)
    reference = ReferenceAttention(torch.device("cpu"), window).prepare(plan, num_tokens)
    gates = torch.randn(num_tokens, 2 * heads.num_query + 1, heads.size)[:, 1::2]
    extras = {"soft_cap": 2.0, "sinks": 3 + torch.randn(heads.num_query), "gates": gates}
    for options in extras, {}:
        got = attend(queries, ours, 0.3, column=column, **options)
        expected = reference(queries, theirs, 0.3, **options)
        torch.testing.assert_close(got, expected, atol=2e-5, rtol=0)

    # Rounding moves each weight by at most 2^-8 of itself, and so a result by that of its terms.
    rounding = CpuAttention(kernels, heads, window, rounds_weights=True).prepare(plan, num_tokens)
    sizes = reference(queries, theirs._replace(values=theirs.values.abs()), 0.3)
    assert ((rounding(queries, ours, 0.3) - expected).abs() <= sizes / 256 + 2e-5).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(("size", "window", "cap"), [(32, None, None), (96, 50, 9.0)])
def test_words_err_less_than_float16_queries_and_results_would(kernels, size, window, cap, dtype):
    """With a channel and a token that stand out, and a block that ends in unwritten slots."""
    if kernels.level not in ("avx2", "avx512bw") and dtype is not torch.float16:
        pytest.skip("this level has no words, or multiplies bfloat16 itself")
    heads, plan = Heads(2, 1, size), make_plan([list(range(10))], [268], [23])
    qkv, slots = torch.randn(291, 4, size), written_slots(plan)
    qkv[:, 2:, 5] *= 8
    qkv[0, 2] *= 4
    qkv = qkv.flatten(1).to(dtype).float()
    ours, theirs = (empty_cache(10, heads, t) for t in (dtype, torch.float32))
    CpuOps(kernels).rope_and_store(qkv, None, ours, slots)
    ReferenceOps().rope_and_store(qkv, None, theirs, slots)
    queries, options = torch.randn(23, 2, size), (size**-0.5, cap)
    reference = ReferenceAttention(torch.device("cpu"), window).prepare(plan, 23)
    exact, in_words = (
        CpuAttention(kernels, heads, window, rounds_weights=rounds).prepare(plan, 23)
        for rounds in (False, True)
    )
    expected, got = reference(queries, theirs, *options), in_words(queries, ours, *options)
    halves = reference(queries.half().float(), theirs, *options).half()
    assert (got - expected).norm() < (halves - expected).norm()
    has_words = kernels.level.startswith(("avx", "amx"))
    assert torch.equal(got, exact(queries, ours, *options)) != has_words
    ours.values[8, 0, 0, 0] = torch.nan if dtype.itemsize == 2 else 0
    assert in_words(queries, ours, *options).isnan().any(1).all() == (dtype.itemsize == 2)


@pytest.mark.parametrize("size", [32, 256])
@pytest.mark.parametrize("spread", ["even", "one channel", "one key"])
def test_words_hold_the_largest_products(kernels, size, spread):
    """Queries lie along their keys, and weights and values are all alike or all in one place."""
    heads, plan = Heads(3, 1, size), make_plan([list(range(9))], [250], [19])
    qkv = torch.ones(269, 5, size) * torch.tensor([1, -1, 1, 1, -3])[:, None]
    if spread == "one channel":
        qkv[:, :4, 1:] = 0
    qkv[::2, 3] *= -1 if spread == "one channel" else 1
    qkv[1::2, 4, ::2] = 3
    qkv[7, 3:] *= 4 if spread == "one key" else 1
    results = []
    for ops, attention, dtype in [
        (CpuOps(kernels), CpuAttention(kernels, heads, rounds_weights=True), torch.float16),
        (ReferenceOps(), ReferenceAttention(torch.device("cpu"), None), torch.float32),
    ]:
        cache = empty_cache(9, heads, dtype)
        queries = ops.rope_and_store(qkv.flatten(1), None, cache, written_slots(plan))
        results.append(attention.prepare(plan, 19)(queries[250:], cache, 0.5))
    torch.testing.assert_close(*results, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("wanted", [[], [0, 70, 72, 5], [3, 3]])
def test_only_some_tokens_attend(kernels, wanted, deterministic):
    heads, plan = Heads(4, 2, 32), random_tree(random.Random(1), [1, 70, 2, 1])
    cache = LayerCache(
        *(torch.randn(x.shape) for x in empty_cache(plan.pages.max() + 1, heads, torch.float32))
    )
    queries, wanted = torch.randn(74, 4, 32), torch.tensor(wanted, dtype=torch.int32)
    attend = CpuAttention(kernels, heads, 200, deterministic=deterministic).prepare(plan, 74)
    got, expected = attend.attend_only(wanted, queries, cache, 0.3), attend(queries, cache, 0.3)
    assert plan.prefix_groups
    assert set(lay_out(plan, 4, 200, wanted.numpy()).readers[:, 0]) == set(wanted.tolist())
    tolerance = 0 if deterministic else 2e-6
    torch.testing.assert_close(got[wanted], expected[wanted], atol=tolerance, rtol=0)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("window", [None, 1, 40, 300])
def test_whole_prompts_seen_both_ways(kernels, window, deterministic):
    heads, counts, pages = Heads(4, 2, 32), [700, 1, 33, 64], count()
    tables = [[next(pages) for _ in range(-(-each // PAGE_SIZE))] for each in counts]
    plan = make_plan(tables, [0] * len(counts), counts)
    plan.causal = False
    qkv, slots = torch.randn(sum(counts), 8 * heads.size), torch.from_numpy(plan.kv_slots[0])
    results = []
    for ops, attention in [
        (CpuOps(kernels), CpuAttention(kernels, heads, window, deterministic=deterministic)),
        (ReferenceOps(), ReferenceAttention(torch.device("cpu"), window)),
    ]:
        cache = empty_cache(plan.pages.max() + 1, heads, torch.float32)
        queries = ops.rope_and_store(qkv, None, cache, slots)
        results.append(attention.prepare(plan, len(qkv))(queries, cache, 0.3))
    torch.testing.assert_close(*results, atol=2e-5, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("num_heads", "latent", "rotary"), [(2, 512, 64), (13, 44, 6)])
def test_latent_attention(kernels, num_heads, latent, rotary, dtype):
    heads, plan = (
        Heads(num_heads, 1, latent + rotary, latent),
        random_tree(random.Random(3), [1, 9, 1]),
    )
    slots = torch.cat([written_slots(plan), torch.tensor([-1], dtype=torch.int32)])
    widths = [num_heads * (10 + rotary), heads.size]
    queries, latents = torch.randn(len(slots), sum(widths)).to(dtype).float().split(widths, dim=1)
    # Numbers that the cache holds exactly even when normed and turned.
    latents[:, :latent], turns = (
        torch.ones(1).copysign(latents[:, :latent]),
        torch.randint(2, (len(slots), rotary // 2)),
    )
    inputs, norm = (
        (queries, latents, torch.cat([turns, 1.0 - turns], 1)),
        Norm(torch.randn(latent).to(dtype).float(), 0.0),
    )
    ours, theirs = (empty_cache(plan.pages.max() + 1, heads, t) for t in (dtype, torch.float32))
    ops, weights = CpuOps(kernels), torch.randn(num_heads, latent, 10)
    torch.testing.assert_close(
        ops.absorb_and_store(*inputs, ours, slots, norm, ops.pack(weights)),
        ReferenceOps().absorb_and_store(*inputs, theirs, slots, norm, weights),
    )
    queries = torch.randn(11, num_heads, heads.size).to(dtype).float()
    got = CpuAttention(kernels, heads).prepare(plan, 11)(queries, ours, 0.1)
    expected = ReferenceAttention(torch.device("cpu")).prepare(plan, 11)(queries, theirs, 0.1)
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=0)


def test_a_span_that_begins_after_some_of_its_readers(kernels):
    heads, plan = Heads(2, 1, 16), make_plan([list(range(9))], [231], [46])
    assert 256 in lay_out(plan, 12).spans[:, 3]
    cache, slots = empty_cache(9, heads, torch.float32), written_slots(plan)
    qkv = torch.arange(len(slots)).float()[:, None].repeat(1, 4 * 16)
    CpuOps(kernels).rope_and_store(qkv, random_rotation(len(slots), 16), cache, slots)
    got = CpuAttention(kernels, heads).prepare(plan, 46)(torch.zeros(46, 2, 16), cache, 1.0)
    # With equal scores, each token gets the mean of the positions up to its own.
    torch.testing.assert_close(got, torch.arange(231, 277)[:, None].expand_as(got) / 2)


@pytest.mark.parametrize("normed", ["", "rms", "layer by head"])
@pytest.mark.parametrize(
    ("heads", "rotary"),
    [(Heads(9, 3, 64), 64), (Heads(2, 2, 80), 20), (Heads(3, 1, 6), 6), (Heads(2, 1, 96), 0)],
)
def test_rope_and_store_touches_only_its_slots(kernels, heads, rotary, normed):
    slots = torch.tensor([70, 0, -1, 31, 32, *range(2, 9)], dtype=torch.int32)
    qkv = torch.randn(len(slots), (heads.num_query + 2 * heads.num_kv) * heads.size)
    rotation = random_rotation(len(slots), rotary) if rotary else None
    norms = [Norm(1 + 0.3 * torch.randn(heads.size), 1e-2) if normed else None for _ in "qk"]
    if normed == "layer by head":
        norms = [Norm(torch.randn(n, heads.size), 1e-2, centered=True) for n in heads[:2]]
    ours, theirs = (empty_cache(4, heads, torch.float32) for _ in range(2))
    torch.testing.assert_close(
        CpuOps(kernels).rope_and_store(qkv, rotation, ours, slots, *norms),
        ReferenceOps().rope_and_store(qkv, rotation, theirs, slots, *norms),
    )
    for got, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(
            *(x.flatten(2).sort()[0] for x in (got, expected)), equal_nan=True
        )


@pytest.mark.parametrize(
    ("layout", "num_heads"),
    [
        (QkvLayout(has_gates=True), 12),
        (QkvLayout(has_values=False), 6),
        (QkvLayout(has_keys=False), 4),
    ],
)
def test_rope_and_store_with_gates_normed_values_or_fewer_parts(kernels, layout, num_heads):
    slots, heads = torch.tensor([40, -1, 0], dtype=torch.int32), Heads(4, 2, 40)
    qkv, rotation = torch.randn(3, num_heads * heads.size), random_rotation(3, 10)
    norms = [Norm(torch.randn(count, heads.size), 1e-2) for count in (4, 2, 2)]
    ours, theirs = (empty_cache(2, heads, torch.float32) for _ in range(2))
    torch.testing.assert_close(
        CpuOps(kernels).rope_and_store(qkv, rotation, ours, slots, *norms, layout),
        ReferenceOps().rope_and_store(qkv, rotation, theirs, slots, *norms, layout),
    )
    for got, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(
            *(x.flatten(2).sort()[0] for x in (got, expected)), equal_nan=True
        )


@pytest.mark.parametrize("dtype", DTYPES[1:3])
def test_the_cache_rounds_as_pytorch_does(kernels, dtype):
    heads = Heads(1, 1, 128)
    values = torch.randn(PAGE_SIZE, 128) * torch.logspace(-10, 6, 128)
    ties = [1 + odd * torch.finfo(dtype).eps / 2 for odd in (1, 3)]
    values[0, :8] = torch.tensor([*ties, 65519, 65520, 2**-25, 3 * 2**-25, -torch.inf, torch.nan])
    cache, slots = empty_cache(1, heads, dtype), torch.arange(PAGE_SIZE, dtype=torch.int32)
    CpuOps(kernels).rope_and_store(values.repeat(1, 3), random_rotation(32, 128), cache, slots)
    got, expected = cache.values[0, 0].sort()[0], values.to(dtype).sort()[0]
    torch.testing.assert_close(got, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES[3:])
def test_an_fp8_cache_rounds_as_pytorch_does_and_saturates(kernels, dtype):
    # Every bfloat16 number but the NaNs, which includes every tie.
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    values = values.masked_fill(values.isnan(), 0).view(-1, 128)
    cache = empty_cache(len(values) // PAGE_SIZE, Heads(1, 1, 128), dtype)
    slots = torch.arange(len(values), dtype=torch.int32)
    CpuOps(kernels).rope_and_store(values.repeat(1, 3), None, cache, slots)
    assert torch.equal(cache.values[:-1].float().view(-1, 128), narrow(values, dtype).float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(
    ("heads", "window"),
    [(Heads(3, 1, 38), None), (Heads(2, 2, 32), 300), (Heads(2, 1, 44, 36), None)],
)
def test_a_deterministic_tokens_bits_depend_on_no_other(kernels, heads, window, dtype):
    table, end = list(range(19)), 590
    cache = LayerCache(*(torch.randn(x.shape).to(dtype) for x in empty_cache(19, heads, dtype)))
    queries = torch.randn(end, heads.num_query, heads.size).bfloat16().float()

    def attend(starts, counts, **options):
        plan = make_plan([table] * len(starts), starts, counts)
        step = CpuAttention(kernels, heads, window, **options).prepare(plan, sum(counts))
        return plan.positions, step(queries[plan.positions], cache, 0.3)

    for rounds_weights in True, False:
        options = {"deterministic": True, "rounds_weights": rounds_weights}
        _, whole = attend([500], [90], **options)
        for starts, counts in ([589], [1]), ([505, 511, 560, 577], [9, 1, 3, 1]), ([531], [41]):
            positions, got = attend(starts, counts, **options)
            assert torch.equal(got, whole[positions - 500])
    positions, shared = attend([505, 511, 560, 577], [9, 1, 3, 1])
    assert not torch.equal(shared, whole[positions - 500])
    torch.testing.assert_close(shared, whole[positions - 500], atol=2e-5, rtol=0)


@pytest.mark.parametrize("num_wanted", [1, 40])
def test_a_shared_prefix_is_read_once(num_wanted):
    prefix = list(range(32))
    plan = make_plan([[*prefix, 32 + i] for i in range(16)], [32 * PAGE_SIZE + 4] * 16, [1] * 16)
    *_, begins, ends = lay_out(plan, num_wanted).spans.T
    assert (ends - begins).sum() == 32 * PAGE_SIZE + 16 * 5


def test_only_a_windows_pages_are_shared_out():
    plan = make_plan([list(range(256))], [256 * PAGE_SIZE - 1], [1])
    *_, begins, ends = lay_out(plan, 4, window=1024).spans.T
    assert begins[0] == 256 * PAGE_SIZE - 1024 and len(begins) == 4
    assert (ends - begins).sum() == 1024


def test_a_window_may_move_past_all_of_a_group(kernels):
    heads, shifts = Heads(4, 2, 32), np.array([9, 0, 7], np.int32)
    plan = make_plan([[0, 1], [0, 2], [0, 3]], PAGE_SIZE + 1 + shifts, [3, 1, 2])
    slots, queries = written_slots(plan), torch.randn(6, heads.num_query, heads.size)
    qkv = torch.randn(len(slots), (heads.num_query + 2 * heads.num_kv) * heads.size)
    rotation = random_rotation(len(slots), heads.size)
    ours, theirs = (empty_cache(4, heads, torch.float32) for _ in range(2))
    CpuOps(kernels).rope_and_store(qkv, rotation, ours, slots)
    ReferenceOps().rope_and_store(qkv, rotation, theirs, slots)
    assert plan.prefix_groups
    torch.testing.assert_close(
        CpuAttention(kernels, heads, 8).prepare(plan, 6)(queries, ours, 0.11),
        ReferenceAttention(torch.device("cpu"), 8).prepare(plan, 6)(queries, theirs, 0.11),
    )
