"""Prefixes leave the pool and come back. The simulator checks every page that is then read."""

import random
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest

from sapwood.protocol.plan import CacheShape
from sapwood.protocol.request import Array, Retention, Span
from sapwood.protocol.transfers import Tier
from sapwood.scheduler.tiers import keys
from tests.scheduler.simulator import VOCAB, Simulator
from tests.scheduler.test_hybrid_traffic import check, random_shape, random_traffic
from tests.scheduler.tiers import PretendTiers

KEEPS = {"pages": (), "windows": (9, 2), "states": (0, 0, 3), "both": (9, 2, 3)}
every_kind = pytest.mark.parametrize("keeps", KEEPS.values(), ids=KEEPS)


def tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=count)


def tiered(keeps=(), num_pages=160, overlap=True, **tiers):
    sim = Simulator(num_pages, 4, keeps=keeps, overlap=overlap, resume_slack=3)
    PretendTiers(sim, random.Random(0), **tiers)
    return sim


def ask(sim, prompt, max_new_tokens=3, **fields):
    """Returns the tokens that were cached, once all copies have ended."""
    request_id = sim.add(prompt, max_new_tokens, **fields)
    sim.drain()
    for _ in range(20):
        sim.step()
    return sim.last_events[request_id].num_cached


def traffic_with_tiers(seed):
    """Twice, since the second run finds in the store what the first left."""
    rng = random.Random(seed)
    store, counts = {} if seed % 3 else None, Counter()

    def draw_shape(rng, seed):
        shape = random_shape(rng, seed // 4)
        return shape if seed % 4 else CacheShape(shape.page_size)

    def prepare(sim):
        num_host_pages = rng.choice([30, 1000, 0 if store is not None else 1000])
        chances = rng.choice([0, 0.05]), rng.choice([0, 0.5, 0.95])
        PretendTiers(sim, rng, num_host_pages, store, *chances)

    for _ in range(1 + (store is not None)):
        check(sim := random_traffic(seed, draw_shape, prepare))
        counts += sim.tiers.counts
    return counts


def test_random_traffic_reads_only_what_it_should_from_any_tier():
    counts = sum(map(traffic_with_tiers, range(4)), Counter())
    assert counts[Tier.HOST] and counts[Tier.DISK] and counts["faults"]


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4, 80))
def test_more_random_traffic(seed):
    traffic_with_tiers(seed)


@every_kind
def test_conversations_that_outgrow_the_pool_go_on_from_the_host(keeps):
    sim = tiered(keeps, 200, num_host_pages=10_000)
    prompts = [tokens(90, seed) for seed in range(12)]
    for turn in range(3):
        ids = [sim.add(prompt, 6) for prompt in prompts]
        sim.drain()
        for prompt, request_id in zip(prompts, ids, strict=True):
            assert not turn or len(prompt) - 20 - sim.last_events[request_id].num_cached <= 6 + 8
            prompt += sim.outputs[request_id] + tokens(20, request_id)
    assert sim.tiers.traffic.hit_tokens[Tier.HOST] > 1000
    check(sim)


@every_kind
def test_what_is_as_quick_to_compute_as_to_copy_goes_down_only_once_it_has_come_back(keeps):
    sim = tiered(keeps, 200, num_host_pages=10_000, page_copy_s=0.04)
    system = tokens(8, 99)
    ask(sim, system)
    prompts = [system + tokens(100, seed) for seed in range(12)]
    for turn in range(3):
        cached = []
        for prompt in prompts:
            cached.append(ask(sim, prompt))
            prompt += tokens(20, turn)
        assert bool(sim.tiers.host) == (turn > 0)
        assert min(cached) > 100 if turn == 2 else max(cached) < 20
    check(sim)


def test_what_is_to_be_kept_goes_down_however_quick_it_is_to_compute():
    sim = tiered(num_host_pages=10_000, page_copy_s=0.04)
    ask(sim, tokens(100), retention=Retention(60))
    for seed in range(1, 10):
        ask(sim, tokens(100, seed))
    assert 0 < len(sim.tiers.host) <= 100 // 4
    assert ask(sim, tokens(100)) >= 96


@every_kind
@pytest.mark.parametrize("overlap", [False, True])
def test_another_process_goes_on_from_the_end_of_a_reply(keeps, overlap):
    store, prompt = {}, tokens(50)
    ask(first := tiered(keeps, overlap=overlap, store=store), prompt, 11)
    second = tiered(keeps, store=store)
    assert ask(second, prompt + first.outputs[0] + tokens(9)) == 60
    assert second.tiers.traffic.hit_tokens == {Tier.DISK: 60}


def test_other_salts_and_images_never_match_though_their_aliases_do():
    store, prompt = {}, [1] * 41

    def cached(digest, salt="", pace=1):
        spans, positions = (Span(10, 12, digest, {}),), np.arange(3 * 41).reshape(3, 41)
        positions[0, 10:] *= pace  # as a video's frames that are further apart
        fields = {"spans": spans, "cache_salt": salt, "rope_positions": Array.of(positions)}
        return ask(tiered(store=store), prompt, **fields)

    assert [cached(b"oak"), cached(b"oak"), cached(b"elm"), cached(b"oak", "x")] == [0, 40, 8, 0]
    assert cached(b"oak", pace=2) == 8


@every_kind
def test_nothing_leaves_the_pool_without_a_finite_result(keeps):
    sim = tiered(keeps, store={})
    aborted = sim.add(tokens(200, 2), 5)
    sim.step(), sim.step()
    sim.abort(aborted)
    failed = sim.add(tokens(50, 3), 5)
    sim.step()
    sim.scheduler.end(sim.scheduler.find(failed), "error")
    sim.step(), sim.step(), sim.step()
    sim.cache.take(sim.cache.num_pages)
    sim.tiers.after_commit(is_in_flight=False)
    assert not (sim.tiers.host or sim.tiers.store or sim.tiers._outgoing)


def test_a_result_that_is_not_finite_takes_what_it_read_from_every_tier():
    store, prompt = {}, tokens(50)
    ask(tiered(store=store), prompt, 0)
    sim = tiered(store=store, delay=0)
    sequence = sim.scheduler.find(sim.add(prompt, 5))
    while sequence.row < 0:
        sim.step()
    assert sequence.num_cached == 48
    sim.tiers.traffic.spoil(sequence)
    sim.scheduler.end(sequence, "error")
    sim.step()
    assert not store


def test_a_prefix_is_computed_if_that_is_quicker_or_its_load_never_ends():
    store, prompt = {}, tokens(50)
    ask(tiered(store=store), prompt)
    slow, stuck = tiered(store=store), tiered(store=store, delay=0)
    slow.tiers.page_s = 0.05
    stuck.tiers.loaded = list
    assert (ask(slow, prompt), slow.tiers.counts) == (0, {})
    assert ask(stuck, prompt) == 0
    check(stuck)


def test_others_run_while_one_waits_and_a_burst_loads_its_prefix_once():
    store, prompt = {}, tokens(50)
    ask(tiered(store=store), prompt)
    sim = tiered(store=store, delay=0)
    burst = [sim.add(prompt + tokens(5, seed), 2) for seed in range(5)]
    other = sim.add(tokens(3, 9), 2)
    sim.drain()
    assert sim.admitted[0] == other
    assert min(sim.last_events[each].num_cached for each in burst) >= 48
    assert sim.tiers.counts[Tier.DISK] <= 13


def test_a_burst_hashes_the_prefix_that_it_shares_once():
    sim, prompt = tiered(), tokens(200)
    with patch.object(keys, "derived_key", wraps=keys.derived_key) as hashed:
        for seed in range(8):
            sim.add(prompt + tokens(8, 1 + seed), 2)
        sim.drain()
    assert 50 <= hashed.call_count < 2 * 50 + 8 * 4


def test_retention_reaches_the_tiers_and_in_memory_keeps_a_prompt_from_the_stores():
    sim = tiered(store={})
    ask(sim, tokens(50, 1), retention=Retention(in_memory=True))
    assert not sim.tiers.store
    ask(sim, tokens(50, 2), retention=Retention(300))
    assert len(sim.tiers.store) == 13 and min(sim.tiers.kept_until_s.values()) > 300
    ask(sim, tokens(50, 3))
    assert sorted(sim.tiers.kept_until_s.values())[:13] == [0] * 13
