"""Runs the scheduler against a pretend device whose KV slots remember the prefix they stand for."""

import zlib
from array import array
from collections import Counter, defaultdict

from sapwood.protocol.plan import PENDING, CacheShape
from sapwood.protocol.request import Request
from sapwood.scheduler.radix import RadixCache
from sapwood.scheduler.scheduler import Policy, Scheduler
from sapwood.scheduler.sequence import Sequence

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
        self, num_pages=64, page_size=4, *, overlap=True, forcing=False, share=True, **policy
    ):
        policy = {"token_budget": 64, "max_running": 8} | policy
        self.cache = RadixCache(num_pages, CacheShape(page_size), share=share)
        self.scheduler = Scheduler(self.cache, Policy(**policy))
        self.overlap, self.forcing = overlap, forcing
        self.kv, self.last_tokens = {}, {}
        self.in_flight = []
        self.requests, self.plans, self.admitted = [], [], []
        self.outputs, self.scored, self.last_events = defaultdict(list), defaultdict(list), {}

    def add(self, prompt, max_new_tokens=1, **fields):
        request = Request(
            len(self.requests), array("i", prompt).tobytes(), max_new_tokens, **fields
        )
        self.requests.append(request)
        self.scheduler.add(Sequence(request))
        return request.id

    def abort(self, request_id):
        if sequence := self.scheduler.find(request_id):
            self.record(self.scheduler.end(sequence, "abort"))

    def step(self):
        step = self.scheduler.next_step()
        contexts = self.forward(step) if step else []
        self.commit()
        for index in step.completed_chunks() if step else ():
            sequence = step.sequences[index]
            tokens = next_tokens(salt_of(sequence.request), contexts[index], self.forcing)
            self.last_tokens[sequence.row] = tokens[0]
            self.in_flight.append((sequence, tokens if sequence.request.max_new_tokens else []))
        if not self.overlap:
            self.commit()
        self.audit()

    def drain(self):
        for _ in range(20_000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def forward(self, step):
        size = self.cache.page_size
        plan = step.plan(size, tree_attention=True)
        self.plans.append(plan)
        assert len(plan.token_ids) <= self.scheduler.policy.token_budget
        assert len(set(plan.kv_slots[0])) == len(plan.kv_slots[0])
        for source, target in plan.copies:
            for place in range(size):
                self.kv[target * size + place] = self.kv.get(source * size + place)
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
            context = list(sequence.tokens[: plan.starts[index]])
            first = plan.token_offsets[index]
            for token in range(first, first + plan.counts[index]):
                token_id = int(plan.token_ids[token])
                context.append(self.last_tokens[sequence.row] if token_id == PENDING else token_id)
                self.kv[plan.kv_slots[0][token]] = (salt_of(sequence.request), tuple(context))
            contexts.append(context)
        for sequence, context, table in zip(
            step.sequences, contexts, plan.table_offsets, strict=True
        ):
            for position in range(len(context)):
                slot = plan.pages[table + position // size] * size + position % size
                assert self.kv[slot] == (salt_of(sequence.request), tuple(context[: position + 1]))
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
        """Every page is in exactly one place, and every count is the true one."""
        cache, holders, private = self.cache, Counter(), []
        for sequence in self.scheduler.running.values():
            held = sequence.path + ([sequence.tail] if sequence.tail else [])
            assert [node.page for node in held] == list(sequence.pages[: len(held)])
            holders.update(held)
            private += sequence.pages[len(held) :]
        assert not any(sequence.pages for sequence in self.scheduler.waiting)
        nodes = [cache.root]
        for node in nodes:
            assert node.child_keys == sorted(node.children)
            nodes += node.children.values()
        del nodes[0]
        pages = [node.page for node in nodes] + private + cache.free_pages
        assert sorted(pages) == list(range(cache.num_pages))
        assert all(node.num_holders == holders[node] for node in nodes)
        age = {node: index for index, node in enumerate(cache.evictable)}
        assert set(age) == {node for node in nodes if not node.num_holders}
        assert all(age[node] < age.get(node.parent, len(age)) for node in age)
        rows = [sequence.row for sequence in self.scheduler.running.values()]
        assert len(set(rows)) == len(rows) <= self.scheduler.policy.max_running
