import random as pyrandom
from array import array
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch

from tests.kernels import pages as paging
from tests.kernels.harness import DEVICE, HALF, ON_GPU, assert_rows_close, launcher, random, widen

from sapwood.kernels.cuda import latent, tiles  # isort: skip
from sapwood.kernels.cuda.attention import TritonAttention
from sapwood.kernels.cuda.paged import kernel as paged
from sapwood.kernels.cuda.shapes.attention import TileShape
from sapwood.kernels.interface import Heads, LatentProjections, LayerCache, StepLimits
from sapwood.kernels.reference.attention import ReferenceAttention
from sapwood.protocol.plan import Plan, PrefixGroup, offsets_of
from sapwood.scheduler import prefix_groups

gpu = pytest.mark.gpu
long_without_gpu = () if ON_GPU else pytest.mark.long
PAGE = 64
LIMITS = StepLimits(max_tokens=8192, max_chunks=64, max_table_pages=1024)


@pytest.fixture(autouse=True)
def eager_to_share(monkeypatch):
    """Small trees then have groups at every depth."""
    torch.manual_seed(0)
    monkeypatch.setattr(prefix_groups, "MIN_RUN_TOKENS", 1)
    monkeypatch.setattr(prefix_groups, "MIN_SAVED_TOKENS", 1)


def random_plan(rng, num_chunks, max_run_pages, chunk_sizes):
    """A forest of shared pages, with a chunk at the end of each branch."""
    pages, stems, tables, starts, counts = count(), [array("i")], [], [], []
    for _ in range(num_chunks):
        stem = rng.choice(stems)
        stem = stem + array("i", [next(pages) for _ in range(rng.randint(0, max_run_pages))])
        stems += [stem, stem]
        starts.append(len(stem) * PAGE + rng.choice([0, PAGE - 1, rng.randrange(2 * PAGE)]))
        counts.append(rng.choice(chunk_sizes))
        num_own = -(-(starts[-1] + counts[-1]) // PAGE) - len(stem)
        tables.append(stem + array("i", [next(pages) for _ in range(num_own)]))
    shuffled = np.array(rng.sample(range(num_pages := next(pages)), num_pages), np.int32)
    shared = {i: table[: starts[i] // PAGE] for i, table in enumerate(tables) if counts[i] <= 16}
    starts, counts = np.array([starts, counts], np.int32)
    return Plan(
        page_size=PAGE,
        token_ids=np.zeros(counts.sum(), np.int32),
        rows=np.arange(num_chunks, dtype=np.int32),
        starts=starts,
        counts=counts,
        prompt_lens=starts,
        pages=shuffled[np.concatenate(tables)],
        table_offsets=offsets_of(np.array([len(table) for table in tables], np.int32)),
        prefix_groups=prefix_groups.find_prefix_groups(shared, PAGE),
        copies=[],
    )


def make_cache(num_pages, heads, dtype):
    return paging.empty_cache(num_pages, heads, PAGE, dtype, DEVICE)


def fill(cache, plan):
    """Random where the plan's sequences have written, and NaN everywhere else."""
    lengths = np.zeros(len(cache.keys), np.int64)
    for table, end in zip(plan.table_offsets, plan.starts + plan.counts, strict=True):
        num_pages = -(-end // PAGE)
        lengths[plan.pages[table : table + num_pages]] = end - PAGE * np.arange(num_pages)
    unwritten = torch.arange(PAGE) >= torch.from_numpy(lengths)[:, None]
    for half in cache:
        half.normal_().masked_fill_(unwritten[:, None, :, None].to(DEVICE), torch.nan)
    return cache


def check(got, plan, queries, cache, window=None, soft_cap=None, sinks=None, gates=None):
    num_tokens = len(plan.token_ids)
    attend = ReferenceAttention(DEVICE, window).prepare(plan, num_tokens)
    options = {"sinks": sinks, "gates": widen(gates)}
    expected = attend(queries[:num_tokens].float(), widen(cache), 0.11, soft_cap, **options)
    size = cache.values.shape[-1]
    assert_rows_close(got[:num_tokens].reshape(-1, size), expected.view(-1, size))


@pytest.mark.parametrize("seed", range(6 if ON_GPU else 2))
@pytest.mark.parametrize(
    ("heads", "dtype", "window", "soft_cap", "capability"),
    [
        (Heads(8, 2, 128), HALF, None, None, 90),
        (Heads(3, 1, 64), HALF, None, None, 90),
        (Heads(7, 1, 64), HALF, 100, None, 90),
        (Heads(2, 2, 80), HALF, 300, 1.5, 90),
        (Heads(2, 1, 100), HALF, None, None, 90),
        (Heads(2, 1, 256), HALF, None, 2.0, 90),
        (Heads(20, 1, 16), torch.float32, 7, 0.5, 90),
        (Heads(4, 1, 128), HALF, None, None, 80),
        (Heads(4, 1, 30, latent=24), HALF, None, None, 90),
        pytest.param(Heads(2, 2, 96), HALF, None, None, 90, marks=gpu),
        pytest.param(Heads(28, 4, 128), torch.float16, 300, 1.5, 90, marks=gpu),
        pytest.param(Heads(16, 1, 576, latent=512), HALF, None, None, 90, marks=long_without_gpu),
        pytest.param(Heads(16, 1, 576, latent=512), HALF, None, None, 80, marks=gpu),
        pytest.param(Heads(16, 1, 576, latent=512), torch.float32, 99, 2.0, 90, marks=gpu),
        pytest.param(Heads(128, 1, 576, latent=512), HALF, None, None, 90, marks=gpu),
        pytest.param(Heads(40, 1, 288, latent=256), HALF, None, None, 90, marks=gpu),
        pytest.param(Heads(20, 1, 576, latent=512), HALF, 300, None, 90, marks=gpu),
        pytest.param(Heads(5, 5, 128), HALF, None, None, 90, marks=gpu),
        pytest.param(Heads(12, 1, 128), HALF, None, None, 90, marks=gpu),
    ],
)
def test_random_trees_of_decoding_and_prompts(heads, dtype, window, soft_cap, capability, seed):
    rng = pyrandom.Random(f"{heads}{seed}")
    if seed < 2:
        plan = random_plan(rng, 6, 2, [1, 1, 3] if seed else [1, 1, 9, 70])
    else:
        plan = random_plan(
            rng, rng.choice([1, 7, 40]), 40, [1, 1, 1, 4, 16, 17, 500][: seed * 2 - 3]
        )
    num_tokens = len(plan.token_ids) + seed
    cache = fill(make_cache(plan.pages.max() + 1, heads, dtype), plan)
    queries = random(num_tokens, heads.num_query, heads.size, dtype=dtype)
    attention = TritonAttention(launcher(capability), heads, dtype, DEVICE, LIMITS, window)
    attend = attention.prepare(plan, num_tokens, replayed=seed % 2 == 1)
    check(attend(queries, cache, 0.11, soft_cap), plan, queries, cache, window, soft_cap)


@pytest.mark.parametrize("seed", range(4 if ON_GPU else 1))
@pytest.mark.parametrize(
    ("heads", "window", "extras", "capability"),
    [
        (Heads(8, 1, 16), 128, "sinks", 90),
        (Heads(4, 1, 32), 200, "sinks gates spans", 90),
        (Heads(3, 1, 24), None, "gates spans", 80),
        (Heads(2, 1, 264), 150, "", 90),
        (Heads(8, 1, 64), 200, "sinks gates spans", 90),
        (Heads(2, 1, 512), None, "", 90),
        pytest.param(Heads(16, 1, 128), 700, "sinks gates spans", 90, marks=gpu),
        pytest.param(Heads(16, 4, 256), None, "gates", 90, marks=gpu),
        pytest.param(Heads(16, 2, 256), None, "gates", 90, marks=gpu),
        pytest.param(Heads(16, 8, 256), 1024, "spans", 90, marks=gpu),
        pytest.param(Heads(16, 2, 512), None, "", 90, marks=gpu),
        pytest.param(Heads(16, 2, 512), None, "", 80, marks=gpu),
        pytest.param(Heads(64, 8, 64), 128, "sinks", 90, marks=gpu),
        pytest.param(Heads(64, 8, 64), None, "sinks", 90, marks=gpu),
    ],
)
def test_window_tables_sinks_gates_and_spans(heads, window, extras, capability, seed):
    rng = pyrandom.Random(seed)
    sizes = (24, 12, [1, 1, 1, 4, 500][: 5 - seed]) if ON_GPU else (6, 2, [1, 1, 2, 40])
    plans = (random_plan(rng, *sizes) for _ in range(99))
    plan = next(x for x in plans if len(x.prefix_groups) > 1 and x.counts.max() == sizes[2][-1])
    plan = paging.with_spans(plan, 30) if "spans" in extras else plan
    cache = fill(make_cache(plan.pages.max() + 1, heads, HALF), plan)
    both = random(len(plan.token_ids) + seed, heads.num_query, 2, heads.size, dtype=HALF)
    queries, options = both[:, :, 0].contiguous(), {}
    if "sinks" in extras:
        options["sinks"] = 4 + random(heads.num_query, dtype=torch.float32)
    if "gates" in extras:
        options["gates"] = both[:, :, 1]
    own, column = (
        (paging.as_window_layers_see(plan, window), paging.COLUMN) if window else (plan, 0)
    )
    attention = TritonAttention(launcher(capability), heads, HALF, DEVICE, LIMITS, window)
    attend = attention.prepare(own, len(queries), replayed=seed % 2 == 1)
    got = attend(queries, cache, 0.11, column=column, **options)
    check(got, plan, queries, cache, window, **options)


@pytest.mark.parametrize(
    ("heads", "dtype", "window", "capability", "invariant"),
    [
        (Heads(4, 2, 64), HALF, None, 90, False),
        (Heads(4, 1, 64), HALF, 70, 90, False),
        (Heads(2, 1, 20), torch.float32, 5, 80, True),
        (Heads(4, 1, 30, latent=24), HALF, None, 90, False),
        pytest.param(Heads(12, 2, 128), HALF, None, 90, False, marks=gpu),
        pytest.param(Heads(3, 1, 256), HALF, 257, 90, False, marks=gpu),
    ],
)
def test_whole_prompts_seen_both_ways(heads, dtype, window, capability, invariant):
    attention = TritonAttention(
        launcher(capability), heads, dtype, DEVICE, LIMITS, window, invariant
    )
    for lengths, replayed in ([1500 if ON_GPU else 200, 1, 64, 5], False), ([3, 65], True):
        counts = np.array(lengths, np.int32)
        zeros, num_pages = np.zeros_like(counts), -(-counts // PAGE)
        pages = np.arange(num_pages.sum(), dtype=np.int32)[::-1].copy()
        tokens, tables = np.zeros(counts.sum(), np.int32), offsets_of(num_pages)
        plan = Plan(PAGE, tokens, zeros, zeros, counts, counts, pages, tables, [], [], causal=False)
        cache = fill(make_cache(len(pages), heads, dtype), plan)
        queries = random(len(tokens) + replayed, heads.num_query, heads.size, dtype=dtype)
        attend = attention.prepare(plan, len(queries), replayed=replayed)
        check(attend(queries, cache, 0.11), plan, queries, cache, window)


@pytest.mark.parametrize(
    ("heads", "stored", "capability"),
    [
        (Heads(4, 1, 64), torch.float8_e4m3fn, 90),
        (Heads(2, 1, 24), torch.float8_e5m2, 80),
        (Heads(4, 1, 30, latent=24), torch.float8_e4m3fn, 90),
        pytest.param(Heads(32, 8, 128), torch.float8_e4m3fn, 90, marks=gpu),
        pytest.param(Heads(32, 8, 128), torch.float8_e5m2, 90, marks=gpu),
        pytest.param(Heads(16, 1, 576, latent=512), torch.float8_e4m3fn, 90, marks=gpu),
    ],
)
def test_an_fp8_cache(heads, stored, capability):
    plan = random_plan(pyrandom.Random(0), 4, 9 if ON_GPU else 1, [1, 70])
    cache = fill(make_cache(plan.pages.max() + 1, heads, HALF), plan)
    cache = LayerCache(*(half.to(stored) for half in cache))
    queries = random(len(plan.token_ids), heads.num_query, heads.size, dtype=HALF)
    attention = TritonAttention(launcher(capability), heads, HALF, DEVICE, LIMITS, fp8_cache=True)
    check(attention.prepare(plan, len(queries))(queries, cache, 0.11), plan, queries, cache)


@pytest.mark.parametrize(
    ("heads", "window"),
    [
        (Heads(4, 1, 64), None),
        (Heads(8, 1, 64), 70),
        pytest.param(Heads(4, 2, 128), 130, marks=gpu),
    ],
)
def test_chunks_whose_starts_only_the_device_knows(heads, window):
    """Some stop short of the page that their tiles reach, and some pass into it."""
    counts, reach = np.array([4, 1, 8, 4, 40], np.int32), np.array([9, 9, 9, 9, 0], np.int32)
    starts, shifts = np.array([[58, 126, 310, 66, 3], [1, 5, 2, 9, 0]], np.int32)
    num_pages = -(-(starts + counts + reach) // PAGE)
    pages, tokens = np.arange(num_pages.sum(), dtype=np.int32), np.zeros(counts.sum(), np.int32)
    plan = Plan(PAGE, tokens, counts, starts, counts, starts, pages, offsets_of(num_pages), [], [])
    true = replace(plan, starts=starts + shifts)
    cache = fill(make_cache(len(pages), heads, HALF), true)
    queries = random(len(tokens), heads.num_query, heads.size, dtype=HALF)
    attention = TritonAttention(launcher(), heads, HALF, DEVICE, LIMITS, window)
    attend = attention.prepare(replace(plan, max_shifts=reach), len(tokens), replayed=True)
    for step in shifts // 2, shifts - shifts // 2:
        attention.shift(torch.from_numpy(step.repeat(counts)).to(DEVICE))
    check(attend(queries, cache, 0.11), true, queries, cache, window)


def test_a_window_may_move_past_all_of_a_group():
    heads, window, zeros = Heads(4, 2, 32), 8, np.zeros(3, np.int32)
    counts, shifts = np.array([[3, 1, 2], [9, 0, 7]], np.int32)
    pages, starts = np.array([0, 1, 0, 2, 0, 3], np.int32), zeros + PAGE + 1
    tables, groups = offsets_of(zeros + 2), [PrefixGroup([0, 1, 2], 0, 1)]
    plan = Plan(
        PAGE, zeros.repeat(counts), zeros, starts, counts, starts, pages, tables, groups, []
    )
    true = replace(plan, starts=starts + shifts, prefix_groups=[])
    cache = fill(make_cache(4, heads, HALF), true)
    queries = random(counts.sum(), heads.num_query, heads.size, dtype=HALF)
    attention = TritonAttention(launcher(), heads, HALF, DEVICE, LIMITS, window)
    attend = attention.prepare(replace(plan, max_shifts=shifts), len(queries), replayed=True)
    attention.shift(torch.from_numpy(shifts.repeat(counts)).to(DEVICE))
    check(attend(queries, cache, 0.11), true, queries, cache, window)


@pytest.mark.parametrize(
    ("heads", "plain_size", "value_size", "stored", "sizes"),
    [
        (Heads(3, 1, 96, latent=32), 128, 128, HALF, [1, 70]),
        *[
            pytest.param(Heads(count, 1, 576, latent=512), *rest, marks=gpu)
            for count, *rest in [
                (16, 128, 128, HALF, [1, 1, 9, 70, 500]),
                (16, 128, 128, torch.float8_e4m3fn, [70, 500]),
                (20, 192, 256, HALF, [1, 500]),
            ]
        ],
    ],
)
def test_long_chunks_expand_their_latents(
    heads, plain_size, value_size, stored, sizes, monkeypatch
):
    monkeypatch.setattr(latent, "MIN_TOKENS", 64)
    plans = (random_plan(pyrandom.Random(i), len(sizes), 30 * ON_GPU, sizes) for i in count())
    plan = next(x for x in plans if {1, 70, 500} & {*sizes} <= {*x.counts})
    num_tokens, num_heads, rank = len(plan.token_ids), heads.num_query, heads.latent
    cache = fill(make_cache(plan.pages.max() + 1, heads, HALF), plan)
    cache = LayerCache(*(half.to(stored) for half in cache))
    queries = random(num_tokens, num_heads, plain_size + 64, dtype=HALF)
    to_latents = random(num_heads, plain_size, rank, dtype=HALF, scale=rank**-0.5)
    to_values = random(num_heads, rank, value_size, dtype=HALF, scale=rank**-0.5)

    def by_head(weights, x):
        product = x.float().view(len(x), num_heads, -1).transpose(0, 1) @ weights.float()
        return product.transpose(0, 1).flatten(1).to(x.dtype)

    def run(backend, queries, cache):
        plain, rotary = queries.split(plain_size, dim=2)
        maps = [partial(by_head, each) for each in (to_latents, to_values)]
        absorbed = torch.cat([maps[0](plain).view(num_tokens, num_heads, -1), rotary], dim=2)
        attend = backend.prepare(plan, num_tokens)
        out = attend(absorbed, cache, 0.07, projections=LatentProjections(plain, *maps))
        return out.view(-1, value_size)

    expected = run(ReferenceAttention(DEVICE), widen(queries), widen(cache))
    attention = latent.TritonLatentAttention(
        launcher(), heads, HALF, DEVICE, LIMITS, fp8_cache=stored != HALF
    )
    absorbed, expanded = (run(attention, queries, cache) for _ in range(2))
    assert_rows_close(absorbed, expected)
    assert_rows_close(expanded, expected)
    is_changed = (absorbed != expanded).view(num_tokens, -1).any(1).cpu().numpy()
    assert is_changed[(plan.counts >= 64).repeat(plan.counts)].all()


def test_more_heads_on_one_latent_than_a_tile_holds():
    heads, plan = Heads(80, 1, 24, latent=16), random_plan(pyrandom.Random(1), 3, 1, [1, 2])
    cache = fill(make_cache(plan.pages.max() + 1, heads, HALF), plan)
    queries = random(len(plan.token_ids), heads.num_query, heads.size, dtype=HALF)
    attend = TritonAttention(launcher(), heads, HALF, DEVICE, LIMITS).prepare(plan, len(queries))
    check(attend(queries, cache, 0.11), plan, queries, cache)


@gpu
def test_a_large_chunk_deep_in_its_context():
    heads, ends = Heads(8, 2, 128), np.array([12_345, 700], np.int32)
    counts, num_pages = np.array([2100, 1], np.int32), -(-ends // PAGE)
    pages = np.random.default_rng(0).permutation(num_pages.sum()).astype(np.int32)
    tokens, starts = np.zeros(counts.sum(), np.int32), ends - counts
    plan = Plan(PAGE, tokens, counts, starts, counts, ends, pages, offsets_of(num_pages), [], [])
    cache = fill(make_cache(len(pages), heads, HALF), plan)
    queries = random(len(tokens), heads.num_query, heads.size, dtype=HALF)
    attend = TritonAttention(launcher(), heads, HALF, DEVICE, LIMITS).prepare(plan, len(tokens))
    check(attend(queries, cache, 0.11), plan, queries, cache)


@gpu
@pytest.mark.parametrize(("heads", "window"), [(Heads(16, 8, 128), None), (Heads(64, 8, 64), 128)])
def test_more_decoding_tiles_than_the_card_holds(heads, window):
    plan = random_plan(pyrandom.Random(0), 300, 1, [1])
    cache = fill(make_cache(plan.pages.max() + 1, heads, HALF), plan)
    queries = random(320, heads.num_query, heads.size, dtype=HALF)
    own, column = (
        (paging.as_window_layers_see(plan, window), paging.COLUMN) if window else (plan, 0)
    )
    limits = StepLimits(max_tokens=512, max_chunks=300, max_table_pages=64)
    attention = TritonAttention(launcher(), heads, HALF, DEVICE, limits, window)
    attend = attention.prepare(own, len(queries), replayed=True)
    check(attend(queries, cache, 0.11, column=column), plan, queries, cache, window)


@gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_later_keys_may_score_far_higher_and_a_sequence_of_nan_spoils_no_other(dtype):
    heads, ones = Heads(8, 2, 128), np.ones(300, np.int32)
    starts = np.random.default_rng(0).integers(1, 4 * PAGE, len(ones), np.int32)
    pages = np.arange(4 * len(ones), dtype=np.int32)
    plan = Plan(PAGE, ones, ones, starts, ones, starts, pages, offsets_of(4 * ones), [], [])
    cache = fill(make_cache(len(pages), heads, dtype), plan)
    for page in range(4):
        cache.keys[page::4] *= 3**page
    queries = random(len(ones), heads.num_query, heads.size, dtype=dtype)
    limits = StepLimits(max_tokens=512, max_chunks=300, max_table_pages=4)
    attend = TritonAttention(launcher(), heads, dtype, DEVICE, limits).prepare(plan, len(ones))
    clean = attend(queries, cache, 0.11)
    check(clean, plan, queries, cache)
    for page in range(4):
        cache.values[page::8] = torch.nan
    assert torch.equal(attend(queries, cache, 0.11)[1::2], clean[1::2])


@gpu
def test_one_long_latent_has_more_parts_than_the_merge_takes_at_once():
    heads, launch, ones = Heads(16, 1, 576, latent=512), launcher(), np.ones(1, np.int32)
    pages = np.arange(4 * launch.card.num_processors, dtype=np.int32)
    starts = ones * len(pages) * PAGE - 7
    plan = Plan(PAGE, ones, ones, starts, ones, starts, pages, ones * 0, [], [])
    cache, queries = fill(make_cache(len(pages), heads, HALF), plan), random(1, 16, 576, dtype=HALF)
    attend = TritonAttention(launch, heads, HALF, DEVICE, LIMITS).prepare(plan, 1)
    results = [attend(queries, cache, 0.11) for _ in range(200)]
    check(results[0], plan, queries, cache)
    assert all(torch.equal(results[0], each) for each in results)


@gpu
@pytest.mark.parametrize("num_tokens", [8, 256])
@pytest.mark.parametrize("heads", [Heads(8, 2, 128), Heads(16, 1, 576, latent=512)])
def test_one_graph_replays_any_tree(heads, num_tokens):
    rng = pyrandom.Random(0)
    cache = make_cache(1200, heads, HALF)
    queries = random(num_tokens, heads.num_query, heads.size, dtype=HALF)
    attention = TritonAttention(launcher(), heads, HALF, DEVICE, LIMITS)
    attend = attention.prepare(random_plan(rng, 1, 0, [1]), num_tokens, replayed=True)
    attend(queries, cache, 0.11)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend(queries, cache, 0.11)
    for _ in range(12):
        num_chunks = rng.randint(1, min(num_tokens, 32))
        plan = random_plan(rng, num_chunks, 30, [1, num_tokens // num_chunks])
        fill(cache, plan)
        attention.prepare(plan, num_tokens, replayed=True)
        out.fill_(torch.nan)
        graph.replay()
        check(out, plan, queries, cache)


def test_a_flat_step_leaves_out_the_wide_launch(monkeypatch):
    heads, launches, attend_tiles = Heads(16, 1, 16), [], paged.attend
    monkeypatch.setattr(paged, "attend", lambda *x: (launches.append(x[2]), attend_tiles(*x)))
    plan = replace(random_plan(pyrandom.Random(0), 3, 1, [1]), prefix_groups=[])
    cache = fill(make_cache(plan.pages.max() + 1, heads, torch.float32), plan)
    queries = random(8, heads.num_query, heads.size, dtype=torch.float32)
    attention = TritonAttention(launcher(), heads, torch.float32, DEVICE, LIMITS)
    for is_flat in False, True:
        attend = attention.prepare(replace(plan, is_flat=is_flat), 8, replayed=True)
        check(attend(queries, cache, 0.11), plan, queries, cache)
    assert launches == [True, False, False]  # whether each was of wide tiles


@pytest.mark.parametrize("seed", range(40))
def test_tiles_show_each_token_each_of_its_keys_once_and_fit_a_graphs_buffers(seed):
    rng = pyrandom.Random(seed)
    plan = random_plan(rng, rng.randint(1, 40), 30, [1, 1, 1, 5, 16, 200][: rng.randint(1, 6)])
    window = rng.choice([None, 70, 1000, 2500])
    plan = paging.as_window_layers_see(plan, window) if window and seed % 3 else plan
    narrow = tiles.TileKind(
        TileShape(16, 64, 4, 3, 3, 64, is_queued=seed % 5 < 2),
        rng.choice([0, 1, 4]) or 4 * (seed % 4 == 0),
        rng.choice([1, 100, 800]),
        2,
    )
    shape = TileShape(128, 64, 4, 2, 2, 256, is_relayed=seed % 2 == 1)
    wide = tiles.TileKind(shape, rng.choice([4, 32]), rng.choice([1, 5, 12, 132]), 2)
    check_tiles(plan, window, narrow, wide if seed % 4 else None)


@pytest.mark.parametrize("num_programs", range(3, 40, 4))
def test_so_they_do_where_a_group_has_more_strips_than_a_round_of_programs(num_programs):
    tables = [array("i", [*range(40), 40 + i]) for i in range(44)]
    ones, starts = np.ones(44, np.int32), np.full(44, 40 * PAGE, np.int32)
    groups = prefix_groups.find_prefix_groups({i: x[:40] for i, x in enumerate(tables)}, PAGE)
    pages, offsets = np.concatenate(tables), offsets_of(41 * ones)
    plan = Plan(PAGE, ones, ones, starts, ones, starts, pages, offsets, groups, [])
    narrow = tiles.TileKind(TileShape(16, 64, 4, 3, 3, 64), 1, 100, 2)
    shape = TileShape(128, 64, 4, 2, 2, 256, is_relayed=True)
    check_tiles(plan, None, narrow, tiles.TileKind(shape, 4, num_programs, 2))


def test_decoding_is_cut_to_fit_one_wave_unless_that_leaves_long_tiles():
    narrow = tiles.TileKind(TileShape(16, 64, 4, 2, 4, 64), 1, 528, 8)
    assert 55 < len(tile_lengths(np.arange(12, 36, dtype=np.int32), narrow)) <= narrow.num_wanted
    assert tile_lengths(np.array([1600] + [1] * 59, np.int32), narrow).max() < 35


def test_queued_tiles_are_cut_only_where_a_few_would_end_last():
    narrow = tiles.TileKind(TileShape(16, 64, 4, 3, 1, 384, is_queued=True), 1, 132, 8)
    many = np.arange(256, dtype=np.int32) % 16 + 4
    assert sorted(tile_lengths(many, narrow)) == sorted(many)
    lengths = tile_lengths(np.full(50, 500, np.int32), narrow)
    assert lengths[0] == 500 and lengths[-16:].max() <= 250


def tile_lengths(num_pages, narrow):
    """In pages, of a step in which sequences of those lengths decode."""
    ones, starts = np.ones_like(num_pages), num_pages * PAGE - 1
    pages = np.arange(num_pages.sum(), dtype=np.int32)
    plan = Plan(PAGE, ones, ones, starts, ones, starts, pages, offsets_of(num_pages), [], [])
    packed = tiles.lay_out(plan, plan.keys_seen(None), len(ones), narrow, None).packed
    records = packed[packed[tiles.TILES_AT] :].reshape(-1, tiles.TILE_INTS)
    return (records[:, tiles.END] - records[:, tiles.START]) // PAGE


def check_tiles(plan, window, narrow, wide):
    num_tokens, width, keys_seen = len(plan.token_ids), plan.table_width, plan.keys_seen(window)
    layout = tiles.lay_out(plan, keys_seen, num_tokens, narrow, wide)
    kinds = [narrow, wide] if wide else [narrow]
    packed, _, num_parts, tokens = layout
    tables = plan.table_offsets.repeat(plan.counts)
    seen = [{} for _ in range(num_tokens)]
    for list_at, size, table_at, start, end, part in packed[packed[1] :].reshape(
        -1, tiles.TILE_INTS
    ):
        for token in packed[list_at : list_at + size]:
            _, first_key, first_part, num_own, part_zero, _ = tokens[token]
            assert (part == tiles.WHOLE) == (num_own == 1)
            index = 0 if num_own == 1 else part_zero + part - first_part
            assert index not in seen[token]
            seen[token][index] = (start, end)
            entries = np.arange(max(start, first_key) // PAGE * width, end // PAGE * width)
            assert np.array_equal(packed[table_at + entries], plan.pages[tables[token] + entries])
    for first, last, record, parts in zip(*keys_seen, tokens, seen, strict=True):
        pieces = [parts.pop(part) for part in range(record[tiles.NUM_PARTS])]
        starts, ends = zip(*(piece for piece in pieces if piece[1] > first), strict=True)
        assert not parts and starts[0] <= first and starts[1:] == ends[:-1] and ends[-1] > last
    assert len(packed) <= tiles.max_packed_ints(num_tokens, len(plan.pages), kinds)
    assert num_parts <= tiles.max_parts(num_tokens, kinds)


@gpu
@pytest.mark.parametrize("window", [None, 100])
def test_flashinfer_reads_the_same_pages(window):
    pytest.importorskip("flashinfer")
    from sapwood.kernels.flashinfer import FlashInferAttention

    heads, plan = Heads(9, 3, 64), random_plan(pyrandom.Random(0), 12, 5, [1, 1, 9, 200])
    cache = fill(make_cache(plan.pages.max() + 1, heads, HALF), plan)
    queries = random(len(plan.token_ids), heads.num_query, heads.size, dtype=HALF)
    own, column = (
        (paging.as_window_layers_see(plan, window), paging.COLUMN) if window else (plan, 0)
    )
    attend = FlashInferAttention(heads, DEVICE, window).prepare(own, len(queries))
    check(attend(queries, cache, 0.11, column=column), plan, queries, cache, window)
