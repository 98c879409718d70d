import random

import pytest

from sapwood.protocol.request import LogprobOptions
from sapwood.scheduler.queue import QUEUE_WINDOW
from sapwood.scheduler.sequence import LOGPROBS_PER_TOKEN
from tests.scheduler.simulator import VOCAB, Simulator, expected_output


def random_traffic(seed):
    rng = random.Random(seed)
    page_size = rng.choice([1, 2, 4, 8, 32])
    sim = Simulator(
        num_pages=rng.randint(64, 128) // page_size,
        page_size=page_size,
        overlap=rng.random() < 0.7,
        forcing=rng.random() < 0.5,
        share=rng.random() < 0.9,
        token_budget=rng.choice([1, 3, 16, 200]),
        max_running=rng.randint(1, 8),
        spare_pages_per_running=rng.choice([0, 1]),
        longest_prefix_first=rng.random() < 0.8,
    )
    pool_tokens = sim.cache.num_pages * page_size
    histories = [[]]
    for _ in range(80):
        for _ in range(rng.choice([0, 0, 0, 1, 3])):
            stem = rng.choice(histories)
            prompt = stem[: rng.randint(len(stem) // 2, len(stem))][:50]
            prompt += rng.choices(range(VOCAB), k=rng.randint(0 if prompt else 1, 12))
            max_new = min(rng.choice([0, 1, 5, 30, 1000]), pool_tokens - len(prompt))
            scored = LogprobOptions(rng.randint(0, len(prompt))) if rng.random() < 0.2 else None
            request_id = sim.add(
                prompt,
                max_new,
                min_new_tokens=rng.randint(0, max_new),
                stop_token_ids=frozenset(rng.choice([[], [0]])),
                cache_salt=rng.choice(["", "", "", "tenant"]),
                logprobs=scored,
                priority=rng.choice([0, 0, 1, -1]) if seed % 2 else 0,
                tenant=rng.choice("aab"),
                call=rng.randrange(4),
                is_streamed=rng.random() < 0.2,
            )
            histories.append(prompt + expected_output(sim.requests[request_id], sim.forcing)[0])
        if sim.requests and rng.random() < 0.15:
            sim.abort(rng.choice(sim.requests[-8:]).id)
        if seed % 3 == 0 and rng.random() < 0.1:  # a pause that retracts, with a step in flight
            while sim.scheduler.running:
                sim.scheduler.preempt_last()
            sim.cache.flush()
        sim.step(rng if seed % 4 < 2 else None)
    sim.drain()
    return sim


@pytest.mark.parametrize("seed", range(60))
def test_random_traffic_in_a_tiny_pool_loses_no_page_and_changes_no_output(seed):
    sim = random_traffic(seed)
    for request in sim.requests:
        output, finish = expected_output(request, sim.forcing)
        got = sim.outputs[request.id]
        if sim.last_events[request.id].finish == "abort":
            assert got == output[: len(got)]
            continue
        assert (got, sim.last_events[request.id].finish) == (output, finish)
        if request.logprobs:
            positions = range(request.logprobs.prompt_start, len(request.prompt) // 4 - 1)
            assert sim.scored[request.id] == list(positions)
    sim.cache.flush()
    assert len(sim.cache.free_pages) == sim.cache.num_pages
    assert not sim.cache.root.children


def test_the_random_traffic_reaches_preemption_copies_and_aborts():
    sims = [random_traffic(seed) for seed in range(6)]
    events = [event for sim in sims for event in sim.last_events.values()]
    assert any(event.num_preemptions for event in events)
    assert {event.finish for event in events} == {"stop", "length", "abort"}
    assert any(plan.copies for sim in sims for plan in sim.plans)


@pytest.mark.parametrize("common", [0, 1, 3, 4, 5, 17, 18])
def test_a_match_is_exact_to_the_token(common):
    sim = Simulator()
    sim.add([1] * 18, 0)
    sim.drain()
    second = sim.add([1] * common + [2, 2])
    sim.drain()
    assert sim.last_events[second].num_cached == common


def test_a_whole_prompt_is_matched_up_to_its_last_token_and_includes_earlier_output():
    sim = Simulator()
    first = sim.add([1] * 7, 10)
    sim.drain()
    second = sim.add([1] * 7 + sim.outputs[first][:9])
    sim.drain()
    assert sim.last_events[second].num_cached == 15


def test_a_running_request_shares_its_prompt_to_the_token():
    sim = Simulator()
    sim.add([1] * 10, 40)
    sim.step()
    second = sim.add([1] * 10 + [2])
    sim.drain()
    assert sim.last_events[second].num_cached == 10


def test_salts_do_not_share():
    sim = Simulator()
    for salt in ["a", "b", "", "a"]:
        sim.add([1] * 10, cache_salt=salt)
        sim.drain()
    assert [sim.last_events[i].num_cached for i in range(4)] == [0, 0, 0, 9]


@pytest.mark.parametrize("budget", [50, 1000])
def test_requests_that_arrive_together_compute_their_prefix_once(budget):
    sim = Simulator(page_size=64, token_budget=budget)
    for index in range(4):
        sim.add([1] * 168 + [index] * 5)
    sim.drain()
    assert sum(len(plan.token_ids) for plan in sim.plans) <= 168 + 4 * 5


def test_a_short_common_start_holds_a_burst_back_for_one_step_only():
    sim = Simulator(page_size=64, token_budget=1000, max_running=32)
    rng = random.Random(0)
    for _ in range(30):
        sim.add([1] * 25 + rng.choices(range(VOCAB), k=8))
    sim.drain()
    assert [len(plan.rows) for plan in sim.plans] == [1, 29]


def test_a_long_prompt_is_chunked_beside_decoding():
    sim = Simulator(token_budget=10)
    sim.add([1], 20)
    sim.step()
    sim.add([2] * 25)
    sim.drain()
    assert [list(plan.counts) for plan in sim.plans[1:5]] == [[1, 9], [1, 9], [1, 7], [1]]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    sim = Simulator(num_pages=7)
    for prompt in [[1] * 12, [2] * 12, [1] * 12, [3] * 8, [1] * 12, [2] * 12]:
        last = sim.add(prompt, 0)
        sim.drain()
    assert [sim.last_events[i].num_cached for i in (last - 1, last)] == [11, 4]


@pytest.mark.parametrize("cache_aware", [True, False])
@pytest.mark.parametrize("num_calls", [1, 21])
def test_cached_requests_go_first(cache_aware, num_calls):
    sim = Simulator(max_running=1, longest_prefix_first=cache_aware)
    sim.add([1] * 12)
    sim.drain()
    cold = sim.add([2] * 12)
    for index in range(1, 21):
        sim.add([1] * 12, call=index % num_calls)
    sim.drain()
    assert sim.admitted.index(cold) == (21 if cache_aware else 1)


def test_tokens_after_a_stop_or_the_limit_are_dropped():
    sim = Simulator()
    stops = sim.scheduler.find(sim.add([1], 3, stop_token_ids=frozenset([0])))
    event = sim.scheduler.commit(stops, stops.event([2, 0, 3, 3]))
    assert (event.token_ids, event.finish) == ([2, 0], "stop")
    runs_out = sim.scheduler.find(sim.add([1], 2, stop_token_ids=frozenset([0])))
    event = sim.scheduler.commit(runs_out, runs_out.event([2, 3, 0]))
    assert (event.token_ids, event.finish) == ([2, 3], "length")


def test_preemptions_do_not_keep_a_cold_request_waiting():
    rng = random.Random(0)
    sim = Simulator(num_pages=24, page_size=2, spare_pages_per_running=0)
    sim.add([1] * 4)
    sim.drain()
    cold = sim.add([2] * 4)
    while cold not in sim.admitted:
        while len(sim.scheduler.waiting) < 12:
            sim.add(
                [1] * 4 + rng.choices(range(VOCAB), k=2), rng.randint(6, 20), call=len(sim.requests)
            )
        sim.step()
        assert len(sim.admitted) <= 32
    assert any(event.num_preemptions for event in sim.last_events.values())


def test_a_prompt_that_wants_many_logprobs_takes_smaller_chunks():
    sim = Simulator(token_budget=100)
    sim.add([1] * 25, logprobs=LogprobOptions(prompt_start=0, num_top=9 * LOGPROBS_PER_TOKEN))
    sim.drain()
    assert [len(plan.token_ids) for plan in sim.plans] == [10, 10, 5]


@pytest.mark.parametrize("scarce", [{"max_running": 2}, {"num_pages": 12}], ids=["rows", "pages"])
def test_a_higher_priority_passes_any_queue_and_preempts(scarce):
    sim = Simulator(**scarce)
    for index in range(2 * QUEUE_WINDOW):
        sim.add([index % VOCAB] * 12, 30, cache_salt=str(index))
    sim.step()
    urgent = sim.add([1] * 20, 2, priority=1)
    for _ in range(5):
        sim.step()
    assert list(sim.last_events) == [urgent]


def test_a_higher_priority_does_not_wait_for_a_long_prompt():
    sim = Simulator(token_budget=8)
    sim.add([1] * 200)
    sim.step()
    urgent = sim.add([2] * 10, priority=1)
    for _ in range(3):
        sim.step()
    assert list(sim.last_events) == [urgent]


def test_a_higher_priority_does_not_make_a_lower_one_starve_its_oldest():
    sim = Simulator(max_running=1, overlap=False)
    sim.add([1] * 12)
    sim.drain()
    cold = sim.add([2] * 12)
    for call in range(1, 9):
        sim.add([1] * 12, call=call)
        sim.add([3], priority=1)
        sim.step()
        sim.step()
    assert cold in sim.admitted


def test_two_priorities_do_not_thrash():
    """A request is preempted for an arrival, and not again once that has been admitted."""
    sim = Simulator(num_pages=16, spare_pages_per_running=4)
    low = sim.add([1] * 30, 10)
    sim.step()
    for index in range(3):
        sim.add([2] * 30, 10, priority=1, cache_salt=str(index))
    sim.drain()
    assert [*sim.last_events][-1] == low
    assert [event.num_preemptions for event in sim.last_events.values()] == [0, 0, 0, 1]


@pytest.mark.parametrize("keeps", [(), (6, 1)], ids=["full", "windows"])
def test_a_sequence_that_a_draft_took_ahead_trades_for_no_page_still_being_written(keeps):
    for seed in range(12):
        rng, sim = random.Random(seed), Simulator(keeps=keeps, forcing=True, num_pages=128)
        requests = [sim.requests[sim.add([seed % VOCAB] * (1 + seed), 40)] for _ in range(3)]
        sim.drain(rng)
        assert all(sim.outputs[each.id] == expected_output(each, True)[0] for each in requests)
