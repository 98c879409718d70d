import random as pyrandom
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from tests.adapters.making import adapted_model, make_adapter
from tests.checkpoints import tiny_checkpoint
from tests.kernels import pages as paging
from tests.kernels.harness import (
    DEVICE,
    HALF,
    ON_GPU,
    assert_rows_close,
    launcher,
    make_norm,
    random,
    widen,
)
from tests.kernels.test_attention import LIMITS, PAGE, fill, make_cache, random_plan
from tests.kernels.test_attention import eager_to_share as eager_to_share
from tests.kernels.test_ops import random_rotation
from tests.models import serving, variants
from tests.worker.test_head_drafts import FEW, Headed, check_drafts
from tests.worker.test_loop import joined, make_request
from tests.worker.test_loop import run as run_worker

from sapwood.kernels.cuda.attention import TritonAttention  # isort: skip
from sapwood.kernels.backend import triton_backend
from sapwood.kernels.cuda.fused.kernel import FusedAttention
from sapwood.kernels.interface import FusedAttend, Heads, Norm, Projected, QkvLayout
from sapwood.kernels.reference.attention import ReferenceAttention
from sapwood.kernels.reference.ops import ReferenceOps
from sapwood.protocol.plan import Plan, offsets_of
from sapwood.protocol.request import LogprobOptions, Sampling

gpu = pytest.mark.gpu
slow = () if ON_GPU else pytest.mark.long


def project(plan, num_tokens, heads, rotary, extras=""):
    layout = QkvLayout("gates" in extras, "reader" not in extras, "keys_only" not in extras)
    num_heads = (1 + layout.has_gates) * heads.num_query + layout.num_kv_parts * heads.num_kv
    slots = torch.full((num_tokens,), -1, dtype=torch.int32, device=DEVICE)
    slots[: len(plan.token_ids)] = torch.from_numpy(plan.kv_slots[0])
    norms = [make_norm(heads.size, HALF) if f"{x}_norm" in extras else None for x in "qkv"]
    if "by_head" in extras:
        norms[:2] = (
            Norm(random(n, heads.size, dtype=HALF), 1e-2, centered=True) for n in heads[:2]
        )
    qkv = random(num_tokens, num_heads * heads.size, dtype=HALF)
    qkv[len(plan.token_ids) :] = torch.nan
    rotation = random_rotation(num_tokens, rotary) if rotary else None
    return Projected(qkv, rotation, slots, tuple(norms), layout)


def cache_before(plan, heads, projected):
    """The places that the step writes hold NaN."""
    cache = fill(make_cache(plan.pages.max() + 1, heads, HALF), plan)
    for half in cache if projected.layout.has_keys else ():
        half[plan.kv_slots[0] // PAGE, :, plan.kv_slots[0] % PAGE] = torch.nan
    return cache


def check(run, plan, projected, cache, window=None, soft_cap=None, sinks=None):
    (qkv, rotation, slots, norms, layout), num_tokens = projected, len(plan.token_ids)
    wanted, size = widen(cache), cache.keys.shape[-1]
    queries = ReferenceOps().rope_and_store(
        qkv.float(), rotation, wanted, slots, *map(widen, norms), layout
    )[:num_tokens]
    # Keys and queries are rounded between the two operations.
    queries, wanted = queries.to(HALF).float(), wanted._make(x.to(HALF).float() for x in wanted)
    gates = None
    if layout.has_gates:
        gates = qkv.unflatten(1, (-1, size))[:num_tokens, 1 : 2 * queries.shape[1] : 2].float()
    attend = ReferenceAttention(DEVICE, window).prepare(plan, num_tokens)
    expected = attend(queries, wanted, 0.11, soft_cap, sinks=sinks, gates=gates)
    assert_rows_close(run()[:num_tokens].reshape(-1, size), expected.view(-1, size))
    for got, half in zip(cache, wanted, strict=True):
        is_written = ~half.isnan().all(-1)
        assert got[~is_written].isnan().all()
        assert_rows_close(got[is_written], half[is_written])


def few_tokens(rng, counts, max_run_pages):
    plans = (random_plan(rng, len(counts), max_run_pages, counts) for _ in range(999))
    return next(plan for plan in plans if plan.counts.tolist() == counts)


def plan_of(starts, counts, tables):
    starts, counts = np.array([starts, counts], np.int32)
    tokens, pages = np.zeros(counts.sum(), np.int32), np.concatenate(tables, dtype=np.int32)
    offsets = offsets_of(np.array([len(table) for table in tables], np.int32))
    return Plan(PAGE, tokens, counts, starts, counts, starts, pages, offsets, [], [])


@pytest.mark.parametrize(
    ("heads", "rotary", "window", "extras", "capability"),
    [
        (Heads(4, 2, 128), 128, None, "q_norm k_norm", 90),
        (Heads(3, 1, 64), 20, 100, "sinks by_head", 80),
        (Heads(2, 1, 256), 64, None, "gates q_norm k_norm v_norm keys_only cap", 90),
        (Heads(5, 1, 64), 0, 2, "reader q_norm", 90),
        pytest.param(Heads(32, 8, 128), 128, None, "", 90, marks=gpu),
        pytest.param(Heads(32, 4, 128), 128, None, "q_norm k_norm", 90, marks=gpu),
        pytest.param(Heads(64, 8, 64), 64, 128, "sinks", 90, marks=gpu),
        pytest.param(Heads(32, 2, 256), 64, None, "gates q_norm k_norm", 90, marks=gpu),
    ],
)
def test_decoding_drafts_and_shared_prefixes(heads, rotary, window, extras, capability):
    rng = pyrandom.Random(str(heads))
    attention = TritonAttention(launcher(capability), heads, HALF, DEVICE, LIMITS, window)
    sinks = 4 + random(heads.num_query, dtype=torch.float32) if "sinks" in extras else None
    cap = 1.5 if "cap" in extras else None
    steps = [([1], 1), ([1, 2], 4)] + ON_GPU * [([4], 4), ([1] * 4, 4), ([1, 1], 2)] * 6
    for index, (counts, num_tokens) in enumerate(steps):
        plan = few_tokens(rng, counts, rng.choice([0, 3, 200]) if ON_GPU else 3)
        projected = project(plan, num_tokens, heads, rotary, extras)
        cache = cache_before(plan, heads, projected)
        own, column = (
            (paging.as_window_layers_see(plan, window), paging.COLUMN) if window else (plan, 0)
        )
        attend = attention.prepare(own, num_tokens, replayed=index % 2 == 1)
        arguments, options = (projected, cache, 0.11, cap), {"column": column, "sinks": sinks}
        run = partial(attend.store_and_attend, *arguments, **options)
        check(run, plan, projected, cache, window, cap, sinks)


@pytest.mark.parametrize(
    ("starts", "counts", "tables"),
    [
        ([0, 0], [3, 1], [[0], [1]]),
        ([126, 128, 64], [2, 1, 1], [[2, 0], [2, 0, 1], [2, 3]]),
    ],
    ids=["no earlier keys", "a page that another chunk fills"],
)
def test_keys_of_the_same_step(starts, counts, tables):
    heads, plan = Heads(4, 2, 128), plan_of(starts, counts, tables)
    projected = project(plan, 4, heads, 128, "q_norm k_norm")
    cache = cache_before(plan, heads, projected)
    attend = TritonAttention(launcher(), heads, HALF, DEVICE, LIMITS).prepare(plan, 4)
    check(lambda: attend.store_and_attend(projected, cache, 0.11), plan, projected, cache)


@pytest.mark.parametrize("window", [None, 3, 66])
def test_a_draft_whose_start_only_the_device_knows(window):
    heads, plan = Heads(2, 1, 64), plan_of([125], [4], [[2, 0, 1]])
    true = replace(plan, starts=plan.starts + 3)
    projected = project(true, 4, heads, 64)
    cache = cache_before(true, heads, projected)
    attention = TritonAttention(launcher(), heads, HALF, DEVICE, LIMITS, window)
    attend = attention.prepare(replace(plan, max_shifts=plan.counts), 4, replayed=True)
    attention.shift(torch.full_like(projected.slots, 3))
    check(lambda: attend.store_and_attend(projected, cache, 0.11), true, projected, cache, window)


def test_other_steps_take_the_general_kernels():
    heads, plan = Heads(2, 1, 64), plan_of([0], [4], [[0]])
    for options, own in [
        ({"invariant": True}, plan),
        ({"fp8_cache": True}, plan),
        ({}, replace(plan, causal=False)),
        ({}, paging.with_spans(plan, 2)),
    ]:
        attention = TritonAttention(launcher(), heads, HALF, DEVICE, LIMITS, **options)
        assert not isinstance(attention.prepare(own, 4), FusedAttend)


@pytest.fixture
def sizes(monkeypatch):
    """Of the steps that were fused, in tokens."""
    found, attend = set(), FusedAttention.attend

    def counted(self, num_tiles, table_width, projected, *args, **options):
        found.add(len(projected.qkv))
        return attend(self, num_tiles, table_width, projected, *args, **options)

    monkeypatch.setattr(FusedAttention, "attend", counted)
    return found


WINDOWED = variants.WINDOWED | {"layer_types": variants.FIRST_SLIDES}
SHARING = variants.GEMMA4_SMALL | {"global_head_dim": 128}


# Gemma does not scale its scores, and in float16 the reference backend itself errs by 0.16.
@pytest.mark.parametrize(
    ("family", "fields", "tolerance"),
    [
        pytest.param("qwen3", WINDOWED, 0.05, marks=slow),
        pytest.param("qwen3_5_text", variants.DELTA, 0.05, marks=gpu),
        pytest.param("gemma4_text", SHARING, 0.25, marks=gpu),
    ],
)
def test_a_worker_whose_every_step_is_so_small(tmp_path, sizes, family, fields, tolerance):
    folder = tiny_checkpoint(tmp_path, family, **fields | {"head_dim": 64})
    errors = serving.logprob_errors(
        *(folder, folder, serving.PROMPTS if ON_GPU else [serving.PROMPT[:6]], 12 if ON_GPU else 2),
        backend=None if ON_GPU else triton_backend(launcher(), DEVICE, torch.float16),
        graphs=ON_GPU,
        device=DEVICE.type,
        dtype="float16",
        chunked_prefill_size=4,
    )
    assert errors.max() < tolerance
    assert {1, 4} <= sizes


@gpu
def test_with_a_draft_head_and_an_adapter(tmp_path, sizes):
    model = Headed(tmp_path, "llama", head_dim=64)
    adapter = make_adapter(tmp_path / "adapter", model.folder)
    worker = model.worker(dtype="float16", lora_paths=[adapter], cuda_graph_max_bs=4)
    worker.runner.adapters.load(1, adapter)
    prompt = serving.PROMPT[:50]
    asked = {"sampling": Sampling(0, logit_bias=FEW), "logprobs": LogprobOptions(raw=True)}
    replies = check_drafts(model, worker, [make_request(0, prompt, 24, **asked)])
    replies += run_worker(worker, [make_request(1, prompt, 24, adapter=1, **asked)])
    for events, path in zip(replies, [None, adapter], strict=True):
        ids = torch.tensor(prompt + joined(events, "token_ids"))
        logits = adapted_model(model.folder, path)(ids[None]).logits[0, :-1]
        expected = logits.log_softmax(1).gather(1, ids[1:, None])[-24:, 0].tolist()
        got = [entry.logprob for entry in joined(events, "logprobs")]
        assert got == pytest.approx(expected, abs=0.05)
    assert {1, 4} <= sizes
