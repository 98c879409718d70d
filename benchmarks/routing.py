"""How well each --load-balance-method keeps conversations with their cache, and what it costs.

Usage: python benchmarks/routing.py [real] [simulated] [cost] [--model MODEL] [--conversations N]

real       One and then two replicas of the model, behind an `Engine`.
simulated  The real router and real schedulers at 8 and 64 replicas. Only the device is made up.
cost       The time to route one request.

Fails unless cache_aware keeps 90% of a lone replica's hit rate, with every replica's requests
within 20% of the mean, in under 0.2 ms each.
"""

import argparse
import asyncio
import heapq
import random
import sys
import time
from array import array
from collections import Counter
from dataclasses import dataclass, field

import sapwood
from sapwood.engine.replicas.dispatch import keys_of
from sapwood.engine.replicas.routing import ReplicaRouter
from sapwood.protocol.plan import CacheShape
from sapwood.protocol.request import Request
from sapwood.scheduler.radix import RadixCache
from sapwood.scheduler.scheduler import Policy, Scheduler
from sapwood.scheduler.sequence import Sequence

METHODS = ("cache_aware", "round_robin", "shortest_queue")
MIN_KEPT, MAX_UNEVEN, MAX_COST_S = 0.9, 0.2, 0.2e-3
NUM_SYSTEM_PROMPTS = 4
STARTS_PER_S = 6  # conversations, for each replica
VOCAB = range(10, 250)
# The made-up device: a step takes a fixed time, and a little more for each token.
STEP_S, TOKEN_S = 5e-3, 25e-6
PAGE_SIZE, POOL_TOKENS, MAX_RUNNING = 64, 1 << 17, 64


@dataclass
class Turn:
    question: list[int]
    num_new: int
    pause_s: float  # before it is asked


@dataclass
class Tally:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    requests: Counter[int] = field(default_factory=Counter)  # by replica

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens

    def unevenness(self, num_replicas: int) -> float:
        """How far the replica that is furthest from the mean lies from it."""
        mean = self.requests.total() / num_replicas
        return max(abs(self.requests[index] / mean - 1) for index in range(num_replicas))


def conversations(num_replicas: int, count: int, seed: int, scale: int) -> list[list[Turn]]:
    """`count` for each replica, on a few system prompts, of which the first is the commonest."""
    rng = random.Random(seed)

    def words(least: int, most: int) -> list[int]:
        return rng.choices(VOCAB, k=rng.randint(least * scale, most * scale))

    systems = [words(20, 60) for _ in range(NUM_SYSTEM_PROMPTS)]
    talks = []
    for _ in range(num_replicas * count):
        turns = [
            Turn(words(10, 60), rng.randint(4 * scale, 16 * scale), rng.expovariate(2))
            for _ in range(rng.randint(3, 10))
        ]
        (system,) = rng.choices(systems, [1 / rank for rank in range(1, len(systems) + 1)])
        start_s = rng.uniform(0, count / STARTS_PER_S)
        turns[0] = Turn(system + turns[0].question, turns[0].num_new, start_s)
        talks.append(turns)
    return talks


def run_real(model: str, talks: list[list[Turn]], num_replicas: int, method: str) -> Tally:
    tally = Tally()

    async def talk(engine: sapwood.Engine, turns: list[Turn]) -> None:
        history: list[int] = []
        for turn in turns:
            await asyncio.sleep(turn.pause_s)
            history += turn.question
            params = {"max_new_tokens": turn.num_new, "ignore_eos": True, "temperature": 0}
            reply = await engine.async_generate(input_ids=history, sampling_params=params)
            history += reply["output_ids"]
            tally.prompt_tokens += reply["meta_info"]["prompt_tokens"]
            tally.cached_tokens += reply["meta_info"]["cached_tokens"]

    async def talk_all(engine: sapwood.Engine) -> None:
        await asyncio.gather(*(talk(engine, turns) for turns in talks))

    settings = {"dp_size": num_replicas, "load_balance_method": method, "gpu_id_step": 0}
    settings["speculative_algorithm"] = "none"
    with sapwood.Engine(model, max_total_tokens=POOL_TOKENS // num_replicas, **settings) as engine:
        asyncio.run(talk_all(engine))
        tally.requests = engine._core.supervisor.dispatcher.num_routed
    return tally


class Simulation:
    """A clock that jumps from event to event: a turn is asked, or a replica ends a step."""

    def __init__(self, num_replicas: int, method: str, *, size: int = 1) -> None:
        """Each replica has the cache and the speed of `size` ordinary ones."""
        policy = Policy(2048 * size, MAX_RUNNING * size)
        caches = [
            RadixCache(size * POOL_TOKENS // PAGE_SIZE, CacheShape(PAGE_SIZE))
            for _ in range(num_replicas)
        ]
        self.schedulers = [Scheduler(cache, policy) for cache in caches]
        self.router: ReplicaRouter[int] = ReplicaRouter(method, size * POOL_TOKENS)
        self.loads = dict.fromkeys(range(num_replicas), 0)
        self.tally = Tally()
        self._token_s = TOKEN_S / size
        self._now_s = 0.0
        self._events: list = []
        self._num_events = 0
        self._later_turns: dict[int, list[Turn]] = {}  # by request id
        self._busy: set[int] = set()

    def run(self, talks: list[list[Turn]]) -> Tally:
        for turns in talks:
            self._after(turns[0].pause_s, self._ask, array("i"), turns)
        while self._events:
            self._now_s, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        return self.tally

    def _after(self, wait_s: float, action, *arguments) -> None:
        self._num_events += 1
        heapq.heappush(self._events, (self._now_s + wait_s, self._num_events, action, arguments))

    def _ask(self, history: array, turns: list[Turn]) -> None:
        prompt = history + array("i", turns[0].question)
        request = Request(self.tally.requests.total(), prompt.tobytes(), turns[0].num_new)
        index = route(self.router, self.loads, request)
        self.loads[index] += 1
        self.tally.requests[index] += 1
        self._later_turns[request.id] = turns[1:]
        self.schedulers[index].add(Sequence(request))
        if index not in self._busy:
            self._start_step(index)

    def _start_step(self, index: int) -> None:
        if step := self.schedulers[index].next_step():
            self._busy.add(index)
            self._after(STEP_S + self._token_s * len(step.token_ids), self._end_step, index, step)
        else:
            self._busy.discard(index)

    def _end_step(self, index: int, step) -> None:
        for chunk in step.completed_chunks():
            sequence = step.sequences[chunk]
            if self.schedulers[index].commit(sequence, sequence.event([VOCAB[0]])).finish:
                self.loads[index] -= 1
                self.tally.prompt_tokens += sequence.prompt_len
                self.tally.cached_tokens += sequence.num_cached
                if turns := self._later_turns.pop(sequence.request.id):
                    self._after(turns[0].pause_s, self._ask, sequence.tokens, turns)
        self._start_step(index)


def route(router: ReplicaRouter[int], loads: dict[int, int], request: Request) -> int:
    keys = keys_of(request) if router.reads_prompts else []
    index = router.choose(loads, keys)
    router.record(index, keys)
    return index


def cost_s(num_replicas: int, num_tokens: int, seed: int) -> float:
    """The mean time on a core, with full tables. Every other prompt repeats a recent one."""
    rng, router = random.Random(seed), ReplicaRouter[int]("cache_aware", POOL_TOKENS)
    num_warm, recent, total_s = num_replicas * POOL_TOKENS // num_tokens * 2, [], 0.0
    for count in range(num_warm + 2000):
        is_new = count % 2 == 0
        recent = [*recent[-7:], rng.randbytes(4 * num_tokens)] if is_new else recent
        request = Request(count, recent[-1] if is_new else rng.choice(recent), 1)
        loads = {index: rng.randint(8, 16) for index in range(num_replicas)}
        began_s = time.thread_time()
        route(router, loads, request)
        total_s += (time.thread_time() - began_s) * (count >= num_warm)
    return total_s / 2000


def report(title: str, num_replicas: int, alone: Tally, tallies: dict[str, Tally]) -> bool:
    print(f"{title}: one replica alone hits {alone.hit_rate:.1%}")
    for method, tally in tallies.items():
        print(
            f"  {method:15} hits {tally.hit_rate:.1%}, which is "
            f"{tally.hit_rate / alone.hit_rate:.0%} of that; "
            f"requests within {tally.unevenness(num_replicas):.0%} of even",
            flush=True,
        )
    ours = tallies["cache_aware"]
    return (
        ours.hit_rate >= MIN_KEPT * alone.hit_rate and ours.unevenness(num_replicas) <= MAX_UNEVEN
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=["real", "simulated", "cost"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--conversations", type=int, default=60, help="for each replica")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parser.get_default("parts")):
        parser.error(f"no such part: {unknown.pop()}")
    is_met = True
    if "real" in args.parts:
        talks = conversations(2, args.conversations, args.seed, scale=1)
        alone = run_real(args.model, talks, 1, METHODS[0])
        tallies = {method: run_real(args.model, talks, 2, method) for method in METHODS[:2]}
        is_met &= report("2 real replicas", 2, alone, tallies)
    for count in (8, 64) if "simulated" in args.parts else ():
        talks = conversations(count, args.conversations, args.seed, scale=4)
        alone = Simulation(1, METHODS[1], size=count).run(talks)
        tallies = {method: Simulation(count, method).run(talks) for method in METHODS}
        is_met &= report(f"{count} simulated replicas", count, alone, tallies)
    for count in (2, 8, 64) if "cost" in args.parts else ():
        costs_s = {size: cost_s(count, size, args.seed) for size in (512, 4096, 32768)}
        figures = (f"{1000 * each:.3f} ms for {size:,} tokens" for size, each in costs_s.items())
        print(f"Routing among {count}: {', '.join(figures)}", flush=True)
        is_met &= max(costs_s.values()) < MAX_COST_S
    print("The targets are met." if is_met else "A target is missed.")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
