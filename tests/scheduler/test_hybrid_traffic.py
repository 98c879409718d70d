"""Random traffic on models with windows and states. The simulator checks all that is read."""

import random
from array import array

import pytest

from sapwood.protocol.plan import CacheShape
from sapwood.protocol.request import LogprobOptions, Span
from sapwood.scheduler import prefix_groups
from sapwood.scheduler.needs import longest_request, pages_to_run_alone
from tests.scheduler.simulator import VOCAB, Simulator, expected_output

IMAGE = [0] * 7


def random_shape(rng, seed):
    window, state = (rng.choice([1, 3, 8, 21]), rng.randint(1, 3)), rng.randint(1, 6)
    keeps = [window, (0, 0, state), (*window, state)][seed % 3]
    return CacheShape(rng.choice([1, 2, 4, 4, 8, 16]), *keeps)


def images_in(prompt):
    """A prompt has one if it begins with a 1, so that prefixes agree on where."""
    has_image = prompt[0] == 1 and len(prompt) >= 3 + len(IMAGE)
    if has_image:
        prompt[3 : 3 + len(IMAGE)] = IMAGE
    return (Span(3, len(IMAGE), b"oak", {}),) * has_image


def random_traffic(seed, draw_shape=random_shape, prepare=None):
    rng = random.Random(seed)
    shape, budget = draw_shape(rng, seed), rng.choice([1, 3, 16, 16, 200])
    max_chunk = max(budget, len(IMAGE))
    num_pages = pages_to_run_alone(shape, 64, max_chunk) * rng.choice([1, 1, 2, 3, 10])
    sim = Simulator(
        num_pages,
        shape.page_size,
        keeps=shape[1:],
        overlap=rng.random() < 0.7,
        forcing=rng.random() < 0.5 and seed % 4 > 0,
        share=rng.random() < 0.9,
        token_budget=budget,
        max_running=rng.randint(1, 8),
        spare_pages_per_running=rng.choice([0, 1]),
        longest_prefix_first=rng.random() < 0.8,
        bidirectional_spans=rng.random() < 0.5,
        resume_slack=rng.choice([1, 2, 5]),
    )
    if prepare:
        prepare(sim)
    longest, histories = min(90, longest_request(shape, num_pages, max_chunk)), [[]]

    for _ in range(60):
        for _ in range(rng.choice([0, 0, 0, 1, 3])):
            stem = rng.choice(histories[-6:])
            prompt = stem[: rng.randint(len(stem) // 2, len(stem) + 5)][:50]
            prompt += rng.choices(range(VOCAB), k=rng.randint(0 if prompt else 1, 12))
            spans = images_in(prompt)
            max_new = min(rng.choice([0, 1, 5, 5, 20, 1000]), longest - len(prompt))
            request_id = sim.add(
                prompt,
                max_new,
                min_new_tokens=rng.randint(0, max_new),
                stop_token_ids=frozenset(rng.choice([[], [0]])),
                cache_salt=rng.choice(["", "", "", "tenant"]),
                logprobs=LogprobOptions(rng.randint(0, len(prompt)))
                if rng.random() < 0.1
                else None,
                priority=rng.choice([0, 0, 1, -1]) if seed % 2 else 0,
                resume_hints=tuple(
                    rng.randint(1, len(prompt)) for _ in range(rng.choice([0, 1, 12]))
                ),
                spans=spans,
                call=len(sim.requests) // 2,
                is_streamed=seed // 3 % 2 == 1,
            )
            histories.append(prompt + expected_output(sim.requests[request_id], sim.forcing)[0])
        if sim.requests and rng.random() < 0.15:
            sim.abort(rng.choice(sim.requests[-8:]).id)
        if seed % 5 == 0 and rng.random() < 0.1:  # a pause that retracts, with a step in flight
            while sim.scheduler.running:
                sim.scheduler.preempt_last()
        if seed % 7 == 0 and rng.random() < 0.1:
            sim.cache.flush()
        sim.step(rng if seed % 4 < 3 and rng.random() < 0.8 else None)
    sim.drain()
    return sim


@pytest.fixture(autouse=True)
def every_shared_run_is_a_group(monkeypatch):
    monkeypatch.setattr(prefix_groups, "MIN_RUN_TOKENS", 3)
    monkeypatch.setattr(prefix_groups, "MIN_SAVED_TOKENS", 4)


def check(sim):
    for request in sim.requests:
        output, finish = expected_output(request, sim.forcing)
        got = sim.outputs[request.id]
        if sim.last_events[request.id].finish == "abort":
            assert got == output[: len(got)]
            continue
        assert (got, sim.last_events[request.id].finish) == (output, finish)
        if request.logprobs:
            positions = range(request.logprobs.prompt_start, len(array("i", request.prompt)) - 1)
            assert sim.scored[request.id] == list(positions)
    sim.cache.flush()
    assert len(sim.cache.free_pages) == sim.cache.num_pages


def test_random_traffic_reads_only_what_it_should_and_reaches_every_case():
    sims = [random_traffic(seed) for seed in (*range(12), 24)]
    for sim in sims:
        check(sim)
    for kind in range(3):
        events = [event for sim in sims[kind::3] for event in sim.last_events.values()]
        assert any(event.num_preemptions for event in events)
        assert any(event.num_cached for event in events)
        assert any(sim.num_accepted.total() for sim in sims[kind::3])
    for way in "head", "host", "steered":
        assert any(sim.num_accepted[way] for sim in sims)
    plans = [plan for sim in sims for plan in sim.plans]
    assert any(plan.last_seen is not None for plan in plans)
    shifted = [plan for plan in plans if plan.max_shifts is not None and plan.drafts]
    assert any(plan.windows for plan in shifted) and any(plan.states for plan in shifted)
    assert any(plan.windows and plan.copies for plan in plans)
    windows = [plan.windows for plan in plans if plan.windows]
    assert any(group.first_page for each in windows for group in each.prefix_groups)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(12, 200))
def test_more_random_traffic(seed):
    check(random_traffic(seed))
