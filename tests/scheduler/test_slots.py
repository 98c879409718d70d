"""More adapters than slots, on the simulated device."""

import random
from itertools import pairwise

import pytest

from sapwood.scheduler.adapter_slots import MAX_OVERTAKES
from tests.scheduler.simulator import VOCAB, Simulator, expected_output


def num_swaps(sim, slot):
    held = [plan.adapters[slot] for plan in sim.plans if slot in plan.adapters]
    return sum(before != after for before, after in pairwise(held))


@pytest.mark.parametrize("seed", range(20))
def test_random_traffic_reads_no_page_or_slot_of_another_adapter(seed):
    rng = random.Random(seed)
    sim = Simulator(
        num_pages=24,
        overlap=seed % 3 > 0,
        token_budget=rng.choice([3, 64]),
        adapter_slots=rng.randint(1, 3),
    )
    stem = rng.choices(range(VOCAB), k=20)
    for _ in range(60):
        for _ in range(rng.choice([0, 0, 1, 2])):
            prompt = stem[: rng.randint(0, 20)] + rng.choices(range(VOCAB), k=3)
            priority = rng.choice([0, 0, 1, -1]) * (seed % 2)
            sim.add(prompt, rng.choice([1, 5, 20]), adapter=rng.randrange(6), priority=priority)
        if sim.requests and rng.random() < 0.1:
            sim.abort(rng.choice(sim.requests[-8:]).id)
        sim.step()
    sim.drain()
    assert num_swaps(sim, 0) and not sim.scheduler.adapter_slots.in_use()
    for request in sim.requests:
        if sim.last_events[request.id].finish != "abort":
            assert sim.outputs[request.id] == expected_output(request, False)[0]


def test_an_adapter_in_endless_demand_gives_up_its_slot_and_the_base_model_never_waits():
    sim = Simulator(num_pages=256, adapter_slots=1, max_running=32)
    sim.add([1], 10, adapter=1)
    starved = sim.add([1], adapter=2)
    for _ in range(MAX_OVERTAKES):
        sim.add([1], 10, adapter=1)
        base = sim.add([2])
        sim.step()
        assert base in sim.admitted
    assert starved in sim.last_events


def test_a_higher_priority_takes_a_slot_at_once():
    sim = Simulator(adapter_slots=1)
    slow = sim.add([1], 100, adapter=1)
    sim.step()
    urgent = sim.add([1], adapter=2, priority=1)
    for _ in range(3):
        sim.step()
    assert urgent in sim.last_events
    sim.drain()
    assert sim.last_events[slow].num_preemptions == 1


@pytest.mark.parametrize("pinned", [set(), {1}])
def test_a_pinned_adapter_keeps_its_slot(pinned):
    sim = Simulator(adapter_slots=2)
    sim.scheduler.adapter_slots.pinned = frozenset(pinned)
    for adapter in 1, 2, 3, 4, 1:
        sim.add([1], adapter=adapter)
        sim.drain()
    assert num_swaps(sim, 0) == (0 if pinned else 2)
