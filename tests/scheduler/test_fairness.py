"""Who waits for whom, in simulated time."""

from collections import Counter

import pytest

from sapwood.scheduler.queue import QUEUE_WINDOW, SAMPLES_PER_TURN
from sapwood.scheduler.radix import RadixCache
from tests.scheduler.card import Card


def loop(card, prompt, num_new, **fields):
    """A client that asks again as soon as it is answered. `prompt` gives each prompt."""
    card.send(prompt(), num_new, then=lambda _: loop(card, prompt, num_new, **fields), **fields)


def num_begun_within(replies, start_s, end_s):
    return sum(start_s < each.times_s[0] < end_s for each in replies if each.times_s)


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("by_prefix", [True, False])
def test_a_short_request_gets_in_within_a_chunk(overlap, by_prefix):
    card = Card(token_budget=512, overlap=overlap, longest_prefix_first=by_prefix)
    card.send(6000)
    card.send(6000)
    card.run(lambda: len(card.step_sizes) == 2)
    short = card.send(3)
    card.run(lambda: short.times_s)
    assert len(card.step_sizes) == 3 + overlap


@pytest.mark.parametrize("is_streamed", [True, False])
def test_short_requests_do_not_starve_a_long_one(is_streamed):
    card = Card(token_budget=2048)
    long = card.send(30_000)
    card.step()
    for _ in range(100):
        loop(card, lambda: 400, 2, is_streamed=is_streamed)
    card.run(lambda: long.times_s or card.now_s > 10)
    assert long.first_s < 7  # alone, it takes 1.2, and it has a quarter of the prompts' time


def test_a_short_request_on_a_long_ones_prefix_waits_for_that_prefix_only():
    card = Card(token_budget=512)
    text = card.words(20_000)
    long = card.send(text)
    card.step()
    short = card.send(text[:3000] + card.words(10))
    card.run()
    assert sum(card.step_sizes) == 20_010
    assert short.first_s < long.first_s / 4


@pytest.mark.parametrize("num_cold", [50, pytest.param(400, marks=pytest.mark.long)])
@pytest.mark.parametrize("num_new", [1, 8])
def test_cold_requests_are_overtaken_for_a_time_that_does_not_grow_with_the_line(num_cold, num_new):
    def last_wait_s(by_prefix):
        card = Card(max_running=16, longest_prefix_first=by_prefix)
        prefix = card.words(1000)
        for _ in range(200):
            loop(card, lambda: prefix + card.words(4), num_new)
        cold = [card.send(300, num_new, wait_s=0.5) for _ in range(num_cold)]
        card.run(lambda: all(each.times_s for each in cold))
        return max(each.first_s for each in cold)

    assert last_wait_s(True) < last_wait_s(False) + 0.2


def test_in_a_crowded_pool_a_prefix_is_used_before_it_is_evicted():
    card = Card(pool_tokens=20_000, max_running=1)
    history = card.words(8000)
    card.send(history)
    card.run()
    for _ in range(10):
        card.send(3000)
    turn = card.send(history + card.words(4000), wait_s=0.1)
    card.run()
    assert turn.num_cached == 8000


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [({"tenant": "ash"}, {"tenant": "oak"}), ({"call": 1}, {"call": 2})],
    ids=["tenants", "calls"],
)
@pytest.mark.parametrize("length", [5, 3000])
def test_behind_a_thousand_requests_another_waits_for_about_one_slot(theirs, ours, length):
    card = Card(max_running=8)
    prefix = card.words(500)
    flood = [card.send(prefix + card.words(9), 20 + i % 50, **theirs) for i in range(1000)]
    one = card.send(length, wait_s=1, **ours)
    card.run(lambda: one.times_s)
    assert num_begun_within(flood, 1.02, one.times_s[0]) <= 1


def test_a_prompts_samples_go_together_but_not_without_end():
    card = Card(max_running=1)
    replies = []
    for call, num_samples in enumerate([100, 4, 4]):
        prompt = card.words(100)
        replies += [(card.send(prompt, call=call, sample=j), call) for j in range(num_samples)]
    card.run()
    order = [call for _, call in sorted(replies, key=lambda each: each[0].times_s)]
    assert order[: SAMPLES_PER_TURN + 9] == [0] * SAMPLES_PER_TURN + [1] * 4 + [2] * 4 + [0]


def test_tenants_get_equal_tokens_whatever_their_requests_are_like():
    card, sizes = Card(max_running=16), {"ash": (2000, 2), "elm": (20, 100), "oak": (200, 20)}
    replies = [
        (tenant, length, card.send(length, num_new, tenant=tenant))
        for tenant, (length, num_new) in sizes.items()
        for _ in range(400)
    ]
    card.run(lambda: card.now_s > 6)
    served = Counter()
    for tenant, length, reply in replies:
        served[tenant] += length * bool(reply.times_s) + len(reply.times_s)
    assert max(served.values()) < 1.2 * min(served.values())


def test_a_tenant_is_not_made_to_pay_for_having_been_alone():
    card = Card(max_running=4)
    card.send(50_000, tenant="ash")
    card.run()
    flood = [card.send(50, 10 + i % 9, tenant="oak") for i in range(200)]
    one = card.send(50, wait_s=0.2, tenant="ash")
    card.run(lambda: one.times_s)
    assert num_begun_within(flood, one.sent_s + 0.02, one.times_s[0]) <= 1


@pytest.mark.parametrize("num_calls", [1, 40, 10_000])
@pytest.mark.parametrize("num_tenants", [pytest.param(1, marks=pytest.mark.long), 7])
def test_planning_looks_at_a_window_of_the_queue(monkeypatch, num_calls, num_tenants):
    card, matched = Card(token_budget=512), []
    card.send(1500)
    card.step()
    for index in range(10_000):  # none is short enough to pass, so the search is as long as can be
        card.send([index] * 800, call=index % num_calls, tenant=str(index % num_tenants))
    match = RadixCache.match
    monkeypatch.setattr(RadixCache, "match", lambda *given: matched.append(1) or match(*given))
    card.run(lambda: len(card.step_sizes) == 3)
    assert QUEUE_WINDOW < len(matched) < 2 * 5 * QUEUE_WINDOW
