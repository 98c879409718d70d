"""Runs the scheduler as a worker does, with a pretend model on a pretend pool."""

import zlib
from array import array
from collections import defaultdict

from sapwood.protocol.plan import PENDING, CacheShape
from sapwood.protocol.request import Request
from sapwood.scheduler.aliases import Aliases
from sapwood.scheduler.draft import Draft
from sapwood.scheduler.pacing import Pacer
from sapwood.scheduler.radix import RadixCache
from sapwood.scheduler.scheduler import Policy, Scheduler
from sapwood.scheduler.sequence import Sequence
from sapwood.scheduler.step_time import NominalTimes
from tests.scheduler.audit import audit
from tests.scheduler.device import PretendPool, digests

VOCAB = 4


def salt_of(request):
    return f"{request.cache_salt}/{request.adapter}" if request.adapter else request.cache_salt


def next_tokens(salt, tokens, forcing):
    """The pretend model: a sample, and at times tokens that are forced after it."""
    noise = zlib.crc32(array("i", tokens).tobytes() + salt.encode())
    count = 1 + (noise >> 8) % 6 if forcing and noise % 5 == 0 else 1
    return [(noise >> (12 + 2 * i)) % VOCAB for i in range(count)]


def expected_output(request, forcing):
    prompt, output = list(array("i", request.prompt)), []
    while len(output) < request.max_new_tokens:
        for token in next_tokens(salt_of(request), prompt + output, forcing):
            output.append(token)
            if token in request.stop_token_ids and len(output) > request.min_new_tokens:
                return output, "stop"
            if len(output) == request.max_new_tokens:
                break
    return output, "length"


class Simulator:
    def __init__(
        self,
        num_pages=64,
        page_size=4,
        *,
        keeps=(),
        overlap=True,
        forcing=False,
        share=True,
        **policy,
    ):
        """`keeps` is the rest of a `CacheShape`."""
        policy = {"token_budget": 64, "max_running": 8} | policy
        self.now_s = 0.0  # a step takes 0.1 s
        self.cache = RadixCache(num_pages, CacheShape(page_size, *keeps), share=share)
        # Beside a stream, a step then has about 7 tokens.
        pacer = Pacer(NominalTimes(token_s=0.004), (4, 6, 8), lambda: self.now_s)
        self.scheduler = Scheduler(self.cache, Policy(**policy), pacer)
        self.overlap, self.forcing = overlap, forcing
        self.pool, self.last_tokens = PretendPool(num_pages, self.cache.shape), {}
        self.aliases, self.num_accepted = Aliases(), 0
        self.in_flight = []
        self.requests, self.plans, self.admitted = [], [], []
        self.outputs, self.scored, self.last_events = defaultdict(list), defaultdict(list), {}

    def add(self, prompt, max_new_tokens=1, **fields):
        request = Request(
            len(self.requests), array("i", prompt).tobytes(), max_new_tokens, **fields
        )
        self.requests.append(request)
        self.scheduler.add(Sequence(request, aliases=self.aliases))
        return request.id

    def abort(self, request_id):
        if sequence := self.scheduler.find(request_id):
            self.record(self.scheduler.end(sequence, "abort"))

    def step(self, drafter=None):
        """`drafter` gives a sequence's draft."""
        step = self.scheduler.next_step(self.draft(drafter) if drafter else {})
        contexts = self.forward(step) if step else []
        self.commit()
        for index in step.completed_chunks() if step else ():
            context = contexts[index]
            self.sample(
                step.sequences[index], context[: len(context) - len(step.drafts.get(index, ()))]
            )
        if step and step.drafts:
            self.verify(step, contexts)
        if not self.overlap:
            self.commit()
        self.now_s += 0.1
        self.audit()

    def verify(self, step, contexts):
        drafts = {
            chunk: Draft(step.sequences[chunk], token_ids)
            for chunk, token_ids in step.drafts.items()
        }
        self.commit()
        for chunk, draft in drafts.items():
            while draft.accept():
                self.sample(draft.sequence, contexts[chunk][: len(draft.sequence.tokens)])
                self.commit()
            self.num_accepted += draft.num_accepted

    def draft(self, drafter):
        self.commit()
        running = self.scheduler.running.values()
        room = self.scheduler.policy.token_budget - sum(
            len(each.tokens) - each.num_computed for each in running
        )
        share = max(0, room) // max(1, len(running))
        return {
            each: drafter(each)[: min(share, max(0, each.max_len - len(each.tokens) - 1))]
            for each in running
        }

    def sample(self, sequence, context):
        plain = [max(0, token) for token in context] if sequence.request.spans else context
        tokens = next_tokens(salt_of(sequence.request), plain, self.forcing)
        self.last_tokens[sequence.row] = tokens[0]
        self.in_flight.append((sequence, tokens if sequence.request.max_new_tokens else []))

    def drain(self, drafter=None):
        for _ in range(20_000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return
            self.step(drafter)
        raise AssertionError("the scheduler makes no progress")

    def forward(self, step):
        size = self.cache.page_size
        plan = step.plan(size, tree_attention=True)
        self.plans.append(plan)
        is_one_span = plan.last_seen is not None and len(plan.rows) == 1
        assert len(plan.token_ids) <= self.scheduler.policy.token_budget or is_one_span
        for span in step.scored:
            assert plan.positions[span.token_offset] == span.start
            self.scored[span.sequence.request.id] += range(span.start, span.end)
        contexts = []
        for index, sequence in enumerate(step.sequences):
            if sequence.request.id not in self.admitted:
                self.admitted.append(sequence.request.id)
            slot = -1 if plan.adapter_slots is None else plan.adapter_slots[index]
            assert plan.adapters.get(slot, 0) == sequence.request.adapter
            assert slot < self.scheduler.policy.adapter_slots
            first = plan.token_offsets[index]
            chunk = plan.token_ids[first : first + plan.counts[index]].tolist()
            if chunk == [PENDING]:
                chunk = [self.last_tokens[sequence.row]]
            contexts.append(sequence.tokens[: plan.starts[index]] + array("i", chunk))
        salts = [salt_of(sequence.request) for sequence in step.sequences]
        self.pool.run(plan, list(map(digests, salts, contexts)))
        return contexts

    def commit(self):
        for sequence, tokens in self.in_flight:
            if not sequence.finished:
                self.record(self.scheduler.commit(sequence, sequence.event(tokens)))
        self.in_flight = []

    def record(self, event):
        assert event.request_id not in self.last_events
        self.outputs[event.request_id] += event.token_ids
        if event.finish:
            self.last_events[event.request_id] = event

    def audit(self):
        audit(self.scheduler)
