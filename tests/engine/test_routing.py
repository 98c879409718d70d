import random
from collections import Counter

from benchmarks import routing as benchmark
from sapwood.engine.replicas.dispatch import keys_of
from sapwood.engine.replicas.routing import (
    BRANCHES_PER_COPY,
    SPARE_REQUESTS,
    ReplicaRouter,
    prefix_keys,
)
from sapwood.protocol.request import Request, Span

IDLE = dict.fromkeys("abcd", 0)
rng = random.Random(0)


def tokens(count):
    return rng.randbytes(4 * count)


def route(router, prompt, loads=IDLE):
    keys = prefix_keys(prompt)
    router.record(name := router.choose(loads, keys), keys)
    return name


def test_round_robin_takes_turns_whatever_the_load_and_whoever_leaves():
    router, loads, prompt = ReplicaRouter("round_robin", 4096), IDLE | {"a": 99}, tokens(64)
    assert "".join(route(router, prompt, loads) for _ in range(4000)) == "abcd" * 1000
    assert "".join(route(router, prompt, {"a": 0, "c": 0}) for _ in range(40)) == "ac" * 20
    for name in "bd":
        router.forget(name)
    assert set(Counter(route(router, prompt) for _ in range(40)).values()) == {10}


def test_shortest_queue_goes_by_load_alone():
    router, prompt = ReplicaRouter("shortest_queue", 4096), tokens(64)
    assert {route(router, prompt, {"a": 2, "b": 1, "c": 3}) for _ in range(9)} == {"b"}


def test_a_lone_conversation_never_moves():
    router, history, homes = ReplicaRouter("cache_aware", 1 << 20), tokens(100), set()
    for _ in range(300):
        homes.add(route(router, history := history + tokens(50)))
    assert len(homes) == 1


def test_a_prefix_draws_requests_until_its_replica_is_overloaded():
    router, prompt = ReplicaRouter("cache_aware", 4096), tokens(200)
    home = route(router, prompt)
    assert route(router, prompt, IDLE | {home: SPARE_REQUESTS}) == home
    assert route(router, prompt, IDLE | {home: 4 * SPARE_REQUESTS}) != home


def test_a_system_prompt_spreads_even_when_all_are_idle():
    router, system = ReplicaRouter("cache_aware", 1 << 20), tokens(500)
    names = [route(router, system + tokens(80)) for _ in range(200)]
    assert len(set(names[:BRANCHES_PER_COPY])) == 1
    assert set(Counter(names).values()) == {50}


def test_the_longest_match_wins_and_the_oldest_prompts_are_forgotten_from_their_end():
    router, prompt = ReplicaRouter("cache_aware", 1000), tokens(800)
    for name, length in ("a", 100), ("b", 800), ("c", 400):
        router.record(name, prefix_keys(prompt[: 4 * length]))
    chosen = [router.choose(IDLE, prefix_keys(prompt))]
    for _ in range(2):
        router.record("b", prefix_keys(tokens(350)))
        chosen.append(router.choose(IDLE, prefix_keys(prompt)))
    router.forget("c")
    assert [*chosen, router.choose(IDLE, prefix_keys(prompt))] == ["b", "b", "c", "b"]


def test_keys_differ_where_the_cache_would():
    prompt = tokens(64)
    plain = keys_of(Request(0, prompt, 1))
    assert len(plain) == 4 and plain == keys_of(Request(1, prompt, 9))
    for fields in {"cache_salt": "a"}, {"adapter": 1}:
        assert not set(plain) & set(keys_of(Request(0, prompt, 1, **fields)))
    red, blue = (keys_of(Request(0, prompt, 1, spans=(Span(20, 9, tokens(8), {}),))) for _ in "rb")
    assert [ours == theirs for ours, theirs in zip(red, blue, strict=True)] == [True] + [False] * 3


def test_real_schedulers_keep_their_hits_and_share_the_load():
    talks = benchmark.conversations(4, 24, seed=5, scale=2)
    alone = benchmark.Simulation(1, "round_robin", size=4).run(talks)
    ours, turns = (benchmark.Simulation(4, name).run(talks) for name in benchmark.METHODS[:2])
    assert ours.hit_rate > 0.9 * alone.hit_rate > turns.hit_rate
    assert ours.unevenness(4) < 0.2
