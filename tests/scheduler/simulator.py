"""Runs the scheduler as a worker does, with a pretend model on a pretend pool."""

import zlib
from array import array
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from sapwood.protocol.plan import BY_HEAD, MAX_PENDING_TOKENS, PENDING, CacheShape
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


def foreseen(request, tokens, count, forcing):
    """What follows those tokens, but for about one in six. A drafter that is often right."""
    tokens, following = [max(0, token) for token in tokens], []
    while len(following) < count:
        following += next_tokens(salt_of(request), tokens + following, forcing)
    lies = [zlib.crc32(bytes([len(tokens) % 256, index])) % 6 == 0 for index in range(count)]
    return [token ^ is_lie for token, is_lie in zip(following, lies, strict=False)]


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
        # By row, as on a device: the tokens accepted, and the prefix whose features a head has.
        self.shifts, self.features = {}, {}
        self.aliases, self.num_accepted = Aliases(), Counter()
        self.in_flight, self.verdicts = [], {}
        self.tiers = None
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

    def step(self, rng=None):
        """With an `rng`, some sequences get drafts: from the host, or from a pretend head."""
        step = self.scheduler.next_step(self.draft(rng) if rng else {})
        if self.tiers:
            self.tiers.before_forward()
        contexts = self.forward(step) if step else []
        self.commit()
        steered = {}
        for index in step.completed_chunks() if step else ():
            sequence, context, draft = (
                step.sequences[index],
                contexts[index],
                step.drafts.get(index),
            )
            self.sample(sequence, context[: len(sequence.tokens)])
            if draft and (self.forcing or sequence.request.id % 4 == 3):
                steered[draft] = context
            elif draft:
                self.verify(draft, context)
        if steered:
            self.verify_steered(steered)
        if not self.overlap:
            self.commit()
        if self.tiers:
            self.tiers.after_commit(is_in_flight=bool(self.overlap and step and not steered))
        self.now_s += 0.1
        self.audit()

    def verify(self, draft, context):
        """As a device does."""
        sequence, first, count = draft.sequence, len(draft.sequence.tokens), 0
        for token in context[first:]:
            if token != self.last_tokens[sequence.row] or token in sequence.stop_token_ids:
                break
            count += 1
            self.sample(sequence, context[: first + count])
        self.shifts[sequence.row], self.features[sequence.row] = count, context[: first + count]
        self.verdicts[draft] = count
        self.num_accepted["head" if draft.guesses is None else "host"] += count
        draft.await_device()

    def verify_steered(self, contexts):
        self.commit()
        for draft, context in contexts.items():
            while draft.follow(context[-draft.length :].tolist()):
                self.features[draft.sequence.row] = context[: len(draft.sequence.tokens)]
                self.sample(draft.sequence, context[: len(draft.sequence.tokens)])
                self.commit()
            self.num_accepted["steered"] += draft.num_accepted

    def draft(self, rng):
        running, drafts = self.scheduler.running.values(), {}
        gaps = {each: max(1, len(each.tokens) - each.num_computed) for each in running}
        share = (self.scheduler.policy.token_budget - sum(gaps.values())) // max(1, len(running))
        for each, gap in gaps.items():
            length = min(share, each.room_to_draft, rng.randint(0, MAX_PENDING_TOKENS))
            if length > 0 and gap == 1 and rng.random() < 0.5:
                drafts[each] = Draft(each, length)
            elif length > 0:
                lead = each.num_in_flight
                guesses = foreseen(each.request, each.tokens, lead + length, self.forcing)
                drafts[each] = Draft(each, length, guesses[bool(lead) :])
        return drafts

    def sample(self, sequence, context):
        plain = [max(0, token) for token in context] if sequence.request.spans else context
        tokens = next_tokens(salt_of(sequence.request), plain, self.forcing)
        self.last_tokens[sequence.row] = tokens[0]
        self.in_flight.append((sequence, tokens if sequence.request.max_new_tokens else []))

    def drain(self, rng=None):
        for _ in range(20_000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return
            self.step(rng)
        raise AssertionError("the scheduler makes no progress")

    def forward(self, step):
        size = self.cache.page_size
        plan = step.plan(size)
        self.plans.append(plan)
        assert plan.is_flat == ((plan.counts == 1).all() and not plan.prefix_groups)
        is_one_span = plan.last_seen is not None and len(plan.rows) == 1
        assert len(plan.token_ids) <= self.scheduler.policy.token_budget or is_one_span
        for span in step.scored:
            assert plan.positions[span.token_offset] == span.start
            self.scored[span.sequence.request.id] += range(span.start, span.end)
        contexts, shifts = [], np.zeros_like(plan.starts)
        for index in np.flatnonzero(plan.max_shifts) if plan.max_shifts is not None else ():
            shifts[index] = self.shifts[plan.rows[index]]
            assert shifts[index] <= plan.max_shifts[index]
            furthest = plan.starts[index] + plan.widened.counts[index]
            assert furthest <= step.sequences[index].capacity
        for index, sequence in enumerate(step.sequences):
            if sequence.request.id not in self.admitted:
                self.admitted.append(sequence.request.id)
            slot = -1 if plan.adapter_slots is None else plan.adapter_slots[index]
            assert plan.adapters.get(slot, 0) == sequence.request.adapter
            assert slot < self.scheduler.policy.adapter_slots
            contexts.append(self.context_of(plan, index, sequence, shifts[index]))
        salts = [salt_of(sequence.request) for sequence in step.sequences]
        exact = replace(plan, starts=plan.starts + shifts)
        self.pool.run(exact, list(map(digests, salts, contexts)))
        return contexts

    def context_of(self, plan, chunk, sequence, shift):
        """Every token up to the chunk's end, of which the host may lack the latest."""
        start, first, row = plan.starts[chunk] + shift, plan.token_offsets[chunk], sequence.row
        known = sequence.tokens + array(
            "i", [x[0] for s, x in self.in_flight if s is sequence and x]
        )
        context = known[:start]
        assert chunk in plan.admitted or self.features[row] == context
        drafts = zip(*plan.drafts[:3], strict=True) if plan.drafts else ()
        length, offset = next((rest for own, *rest in drafts if own == chunk), (0, 0))
        sure = plan.token_ids[first : first + plan.counts[chunk] - length].tolist()
        context.extend([self.last_tokens[row]] if sure == [PENDING] else sure)
        self.features[row] = context[:]
        if offset == BY_HEAD:
            assert len(sure) == 1
            context.extend(foreseen(sequence.request, context, length, self.forcing))
        elif length:
            context.extend(plan.drafts.guesses[offset + shift :][:length].tolist())
        assert len(context) == start + plan.counts[chunk]
        return context

    def commit(self):
        for draft, count in self.verdicts.items():
            draft.accept(count)
        for sequence, tokens in self.in_flight:
            if not sequence.finished:
                self.record(self.scheduler.commit(sequence, sequence.event(tokens)))
        self.in_flight, self.verdicts = [], {}

    def record(self, event):
        assert event.request_id not in self.last_events
        self.outputs[event.request_id] += event.token_ids
        if event.finish:
            self.last_events[event.request_id] = event

    def audit(self):
        audit(self.scheduler)
