"""A token's bits do not depend on its step: among many, among few, or alone."""

import random as pyrandom
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.kernels.harness import DEVICE, HALF, ON_GPU, launcher, make_norm, random, widen

from sapwood.kernels.backend import reference_backend, triton_backend  # isort: skip
from sapwood.kernels.interface import DRAW, Experts, Heads, Routing, SamplerState
from sapwood.kernels.reference import invariant
from sapwood.kernels.reference.ops import ReferenceOps
from tests.kernels import interpreter, test_attention
from tests.kernels.matrices import make_adapters, make_expert_adapters, make_matrix
from tests.kernels.test_quantized import check

gpu, long = pytest.mark.gpu, pytest.mark.long
# On a card, the steps reach every family of tile.
NUM_TOKENS, WIDTH = (2100, 4096) if ON_GPU else (35, 72)
COUNTS = (1, 50, 200, 600) if ON_GPU else (1, 3)
# In 16 bits, the last rounding would hide most changes in the order of a sum.
DTYPES = {"triton": HALF, "reference": torch.float32}


@pytest.fixture(autouse=True)
def as_on_a_card(monkeypatch):
    torch.manual_seed(0)
    if not ON_GPU:
        interpreter.add_as_matrix_units(monkeypatch)


def backend_of(name, capability=90):
    if name == "reference":
        return reference_backend(DEVICE, invariant=True)
    return triton_backend(launcher(capability), DEVICE, HALF, invariant=True)


def assert_invariant(run, num_tokens=NUM_TOKENS):
    """`run` takes the indices of a step's tokens. Returns the result for all of them."""
    whole = run(torch.arange(num_tokens, device=DEVICE))
    for count in COUNTS:
        tokens = torch.randperm(num_tokens, device=DEVICE)[:count]
        assert torch.equal(run(tokens), whole[tokens]), f"a step of {count}"
    return whole


@pytest.mark.parametrize(
    ("name", "kind", "capability"),
    [
        ("triton", "plain", 90),
        *[pytest.param("triton", kind, 90, marks=long) for kind in ("fp8", "int4", "fp8 blocks")],
        pytest.param("triton", "plain", 80, marks=long),
        pytest.param("reference", "plain", 90, marks=pytest.mark.skipif(ON_GPU, reason="slow")),
    ],
)
@pytest.mark.parametrize("gated", [False, True])
def test_products_with_and_without_adapters(name, kind, capability, gated):
    ops, dtype = backend_of(name, capability=capability).ops, DTYPES[name]
    weight = make_matrix(kind, 2 * WIDTH, WIDTH, dtype=dtype, device=DEVICE)
    packed, norm = ops.pack(weight), make_norm(WIDTH, dtype) if gated else None
    x, bias = random(NUM_TOKENS, WIDTH, dtype=dtype), random(2 * WIDTH, dtype=dtype)
    residual = random(NUM_TOKENS, WIDTH if gated else 2 * WIDTH, dtype=dtype)
    adapters = make_adapters([16, 0, 20], (WIDTH, WIDTH), WIDTH, dtype=dtype, device=DEVICE)
    slots = torch.randint(-1, 3, (NUM_TOKENS,), dtype=torch.int32, device=DEVICE)
    options = {"norm": norm, "gated": gated}

    plain = assert_invariant(
        lambda t: ops.linear(x[t], packed, bias, residual=residual[t], **options)
    )
    adapted = assert_invariant(
        lambda t: ops.lora(x[t], packed, bias, adapters, slots[t], residual=residual[t], **options)
    )
    assert torch.equal((adapted == plain).all(1), (slots == -1) | (slots == 1))
    normed = x if norm is None else ops.norm(x, norm)
    expected = ReferenceOps().linear(
        normed.float(), weight, widen(bias), gated=gated, residual=widen(residual)
    )
    check(plain, expected, weight)


@pytest.mark.parametrize(
    ("name", "kind", "has_adapters"),
    [
        ("triton", "plain", False),
        *[pytest.param("triton", kind, True, marks=long) for kind in ("plain", "int8", "mxfp4")],
        ("reference", "plain", True),
    ],
)
def test_experts(name, kind, has_adapters):
    ops, dtype, width = backend_of(name).ops, DTYPES[name], min(512, WIDTH)
    shapes = (4, 2 * width, width), (4, width, width)
    stacks = (ops.pack(make_matrix(kind, *shape, dtype=dtype, device=DEVICE)) for shape in shapes)
    experts = Experts(random(4, width, dtype=dtype, scale=0.1), *stacks, Routing(2))
    num_tokens = 20 if name == "reference" or not ON_GPU else NUM_TOKENS
    x = random(num_tokens, width, dtype=dtype)
    plain = assert_invariant(lambda t: ops.experts(x[t], experts), num_tokens)
    if not has_adapters:
        return
    slots = torch.randint(-1, 3, (num_tokens,), dtype=torch.int32, device=DEVICE)
    adapters = make_expert_adapters(slots, [16, 0, 20], 4, width, width, dtype=dtype, device=DEVICE)
    adapted = assert_invariant(
        lambda t: ops.experts(x[t], experts, adapters=adapters._replace(slots=slots[t])), num_tokens
    )
    assert torch.equal((adapted == plain).all(1), (slots == -1) | (slots == 1))


@pytest.mark.parametrize("name", DTYPES)
def test_products_by_head(name):
    ops, weights = backend_of(name).ops, random(3, 40, 72, dtype=DTYPES[name], scale=0.1)
    x = random(NUM_TOKENS, 3 * 72, dtype=DTYPES[name])
    got = assert_invariant(lambda t: ops.linear_by_head(x[t], weights))
    check(got, ReferenceOps().linear_by_head(x.float(), weights.float()), weights)
    adapters = make_adapters([16, 5], (40,), 72, dtype=x.dtype, device=DEVICE, members=3)
    slots = torch.randint(-1, 2, (NUM_TOKENS,), dtype=torch.int32, device=DEVICE)
    assert_invariant(lambda t: ops.low_rank(x[t], adapters, slots[t]))


@pytest.mark.parametrize(
    ("name", "heads", "window"),
    [
        ("triton", Heads(4, 1, 32), None),
        ("triton", Heads(2, 1, 24, latent=16), 70),
        ("reference", Heads(2, 1, 24), 70),
        pytest.param("triton", Heads(32, 8, 128), None, marks=gpu),
        pytest.param("triton", Heads(16, 1, 576, latent=512), None, marks=gpu),
    ],
)
def test_attention_whatever_the_chunks_and_sharing(name, heads, window, monkeypatch):
    monkeypatch.setattr(test_attention.prefix_groups, "MIN_RUN_TOKENS", 1)
    monkeypatch.setattr(test_attention.prefix_groups, "MIN_SAVED_TOKENS", 1)
    dtype = DTYPES[name]
    attention = backend_of(name).attention(heads, test_attention.LIMITS, window)
    rng, max_run_pages = pyrandom.Random(0), 30 if ON_GPU else 1
    plans = (test_attention.random_plan(rng, 4, max_run_pages, [1, 3, 20]) for _ in range(99))
    plan = next(plan for plan in plans if plan.prefix_groups and plan.counts.max() == 20)
    cache = test_attention.fill(test_attention.make_cache(plan.pages.max() + 1, heads, dtype), plan)
    queries = random(len(plan.token_ids), heads.num_query, heads.size, dtype=dtype)
    whole = attention.prepare(plan, len(queries))(queries, cache, 0.11)
    test_attention.check(whole, plan, queries, cache, window)
    tables = plan.table_offsets.repeat(plan.counts)
    for token in range(0, len(queries), 7):
        own, one = slice(token, token + 1), np.ones(1, np.int32)
        alone = replace(
            plan,
            token_ids=one,
            starts=plan.positions[own],
            counts=one,
            table_offsets=tables[own],
            prefix_groups=[],
        )
        attend = attention.prepare(alone, 1, replayed=True)
        assert torch.equal(attend(queries[own].clone(), cache, 0.11), whole[own])


@pytest.mark.parametrize("name", DTYPES)
def test_draws_and_logprobs(name):
    count, vocab_size = (64, 50257) if ON_GPU else (4, 301)
    sample, logits = backend_of(name).sample, random(count, vocab_size, dtype=HALF, scale=3)
    seen = torch.randint(4, logits.shape, dtype=torch.int32, device=DEVICE)
    state = SamplerState(seen, torch.zeros_like(logits.float()), seen.new_zeros(count))
    draws = np.zeros(count, DRAW)
    draws["row"] = draws["key_low"] = np.arange(count)
    draws["penalized"], draws["repetition_penalty"] = draws["row"] % 2, 1.3
    draws["temperature"], draws["top_p"] = 0.7, np.where(draws["row"] % 3, 0.9, 1)

    def run(rows):
        token_ids, scores = sample(logits[rows], draws[rows.tolist()], state, True)
        return torch.cat([token_ids[:, None], invariant.log_softmax(scores)], 1)

    assert_invariant(run, count)


def test_the_highest_logprobs_keep_their_order_whatever_the_count():
    logprobs = invariant.log_softmax(torch.randint(9, (3, 301), device=DEVICE).to(HALF))
    order = logprobs.sort(descending=True, stable=True).indices
    for count in 0, 1, 5, 100:
        assert torch.equal(invariant.top_indices(logprobs, count), order[:, :count])
