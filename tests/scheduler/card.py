"""The scheduler in simulated time, on a device that is as fast as an H100 on an 8B model.

It differs from the pacer's model: it pads, has a kink where that has a curve, and is noisy.
"""

import heapq
import random
from array import array
from dataclasses import dataclass, field
from functools import cache
from itertools import count, pairwise
from pathlib import Path

import numpy as np
import torch

from sapwood.models.config import read_config
from sapwood.protocol.plan import CacheShape
from sapwood.protocol.request import Request, Sampling
from sapwood.protocol.settings import ModelSettings
from sapwood.scheduler.radix import RadixCache
from sapwood.scheduler.scheduler import Policy, Scheduler
from sapwood.scheduler.sequence import Sequence
from sapwood.worker.startup.pacing import pacer_for

PAGE_SIZE = 64


@cache
def _config():
    return read_config(ModelSettings(Path(__file__).parents[2] / "benchmarks/shapes/llama-3.1-8b"))


def step_s(plan):
    starts, counts = plan.starts.astype(float), plan.counts.astype(float)
    num_tokens = counts.sum()
    padded = num_tokens if num_tokens > 512 else -(-num_tokens // 64) * 64
    products_s = max(4.9e-3 + 8e-6 * num_tokens, 2e-3 + 20.5e-6 * padded)
    shared = sum((len(members) - 1) * (end - first) for members, first, end in plan.prefix_groups)
    num_keys = (starts + counts).sum() - shared * PAGE_SIZE
    return products_s + 1.1e-9 * (counts * (starts + counts / 2)).sum() + 42e-9 * num_keys


@dataclass
class Reply:
    sent_s: float
    then: object = None  # called with it, once it has ended
    times_s: list = field(default_factory=list)  # of its tokens
    num_cached: int = 0

    @property
    def first_s(self):
        return self.times_s[0] - self.sent_s

    @property
    def gaps_s(self):
        return [later - earlier for earlier, later in pairwise(self.times_s)]


class Card:
    def __init__(self, *, slowness=1.0, overlap=True, pool_tokens=450_000, seed=0, **policy):
        policy = Policy(**{"token_budget": 8192, "max_running": 256} | policy)
        pacer = pacer_for(_config(), torch.device("cuda"), policy.token_budget)
        pacer.clock = lambda: self.now_s
        cache = RadixCache(pool_tokens // PAGE_SIZE, CacheShape(PAGE_SIZE))
        self.scheduler = Scheduler(cache, policy, pacer)
        self.slowness, self.overlap = slowness, overlap
        self.now_s, self.step_sizes = 0.0, []
        self._random, self._words = random.Random(seed), np.random.default_rng(seed)
        self._ids, self._arrivals, self._replies = count(), [], {}
        self._free_at_s, self._in_flight = 0.0, None

    def words(self, length):
        return self._words.integers(10_000, size=length).tolist()

    def send(self, prompt, num_new=1, *, wait_s=0.0, sample=0, then=None, **fields):
        """It is a call of its own unless it names one."""
        index = next(self._ids)
        tokens = array("i", self.words(prompt) if isinstance(prompt, int) else prompt).tobytes()
        fields = {"call": -1 - index, "sampling": Sampling(sample_index=sample)} | fields
        reply = self._replies[index] = Reply(self.now_s + wait_s, then)
        request = Request(index, tokens, num_new, **fields)
        heapq.heappush(self._arrivals, (reply.sent_s, index, request))
        return reply

    def run(self, until=lambda: False):
        scheduler = self.scheduler
        while not until():
            if not (scheduler.running or scheduler.waiting or self._in_flight):
                if not self._arrivals:
                    return
                self.now_s = max(self.now_s, self._arrivals[0][0])
            while self._arrivals and self._arrivals[0][0] <= self.now_s:
                scheduler.add(Sequence(heapq.heappop(self._arrivals)[2]))
            self.step()

    def step(self):
        if step := self.scheduler.next_step():
            plan = step.plan(PAGE_SIZE)
            work = self.scheduler.pacer.work_to_time(plan)
            seconds = step_s(plan) * self.slowness * self._random.gauss(1, 0.02)
            self._free_at_s = max(self._free_at_s, self.now_s) + seconds
            self.step_sizes.append(len(plan.token_ids))
        self._commit()
        if step:
            sampled = [step.sequences[chunk] for chunk in step.completed_chunks()]
            self._in_flight = self._free_at_s, work, seconds, sampled
        if not self.overlap:
            self._commit()

    def _commit(self):
        if self._in_flight is None:
            return
        (self.now_s, work, seconds, sampled), self._in_flight = self._in_flight, None
        if work:
            self.scheduler.pacer.times.learn(work, seconds)
        for sequence in sampled:
            event = self.scheduler.commit(sequence, sequence.event([7]))
            reply = self._replies[event.request_id]
            reply.times_s.append(self.now_s)
            reply.num_cached = event.num_cached
            if event.finish and reply.then:
                reply.then(reply)
