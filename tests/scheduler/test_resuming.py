"""What the cache saves a model with windows or states, with nothing tuned."""

import random
from array import array
from collections import deque

import pytest

from sapwood.protocol.plan import CacheShape
from sapwood.protocol.request import Span
from sapwood.scheduler.needs import longest_request, pages_to_run_alone
from tests.scheduler.simulator import Simulator, expected_output

# The rest of a `CacheShape` whose pages hold 64 tokens.
GEMMA_4, GPT_OSS, QWEN_3_5 = (1024, 13, 0), (128, 1, 0), (0, 0, 25)
MOST_RECOMPUTED = 64

every_kind = pytest.mark.parametrize(
    "keeps", [GEMMA_4, QWEN_3_5, (128, 1, 3)], ids=["windows", "states", "both"]
)


class Traffic(Simulator):
    """Its pool is large, so it is audited only when idle."""

    def __init__(self, keeps, num_pages=4000, **options):
        options = {"token_budget": 8192, "max_running": 256} | options
        super().__init__(num_pages, 64, keeps=keeps, **options)
        self.rng = random.Random(0)

    def audit(self):
        if not (self.scheduler.running or self.scheduler.waiting):
            super().audit()

    def words(self, count):
        return self.rng.choices(range(10, 10_000), k=count)

    def ask(self, prompt, max_new_tokens=2, **fields):
        """How much of it was cached, and the reply. Then only resume points keep any window."""
        request_id = self.add(prompt, max_new_tokens, **fields)
        self.drain()
        if windows := self.scheduler.allocator.windows:
            for block in [each for each in windows.by_node.values() if not each.num_claims]:
                windows.hold(block).num_claims += 1
                windows.let_go(block)
                windows.unclaim([block])
        return self.last_events[request_id].num_cached, self.outputs[request_id]

    def converse(self, count, num_turns=6, pause_steps=0):
        """Conversations on one system prompt. Returns the share of prompt tokens that were hits."""
        system = self.words(3000)
        histories = [system + self.words(2000 * num_turns) for _ in range(count)]
        asked = {self.add(each[:5000], 8): (each, 5000) for each in histories}
        pausing = deque([[]] * pause_steps)
        while asked or any(pausing):
            self.step()
            pausing.append([asked.pop(each) for each in asked.keys() & self.last_events.keys()])
            for history, end in pausing.popleft():
                if end < len(history):
                    asked[self.add(history[: end + 2000], 8)] = history, end + 2000
        num_cached = sum(event.num_cached for event in self.last_events.values())
        return num_cached / sum(len(array("i", each.prompt)) for each in self.requests)


@every_kind
@pytest.mark.parametrize("keeps_reply", [True, False], ids=["whole reply", "reasoning dropped"])
def test_the_next_turn_recomputes_little_of_what_it_sent(keeps, keeps_reply):
    sim, sent = Traffic(keeps, token_budget=700), []
    for length in (1500, 5, 20, 900, 1, 40, 33, 64):
        prompt = sent + sim.words(length)
        opening = sim.words(7)  # of the reply, which the template writes otherwise afterwards
        num_cached, reply = sim.ask(prompt + opening, 4)
        assert len(sent) - num_cached <= MOST_RECOMPUTED
        sent = prompt + opening + reply if keeps_reply else prompt


@every_kind
@pytest.mark.parametrize("overlap", [True, False])
def test_a_reply_that_is_sent_back_is_not_recomputed(keeps, overlap):
    sim = Traffic(keeps, overlap=overlap)
    prompt = sim.words(1200)
    _, reply = sim.ask(prompt, 100, min_new_tokens=40, stop_token_ids=frozenset([0]))
    assert sim.ask(prompt + reply + sim.words(9))[0] >= len(prompt + reply) - 1


@every_kind
@pytest.mark.parametrize("length", [100, 1279, 1280, 2500])
def test_the_third_request_resumes_wherever_a_prefix_ends(keeps, length):
    sim = Traffic(keeps, token_budget=1280)
    prefix = sim.words(length)
    hits = [sim.ask(prefix + sim.words(1300))[0] for _ in range(3)]
    assert hits[1] < length - MOST_RECOMPUTED and length - 1 <= hits[2] <= length
    assert sim.last_events[1].num_cached == hits[1]


@every_kind
@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("num_alike", [1, 33])
def test_the_third_request_resumes_though_the_first_two_go_on_alike(keeps, together, num_alike):
    sim = Traffic(keeps)
    prefix, alike = sim.words(1500), sim.words(num_alike)
    (sim.add if together else sim.ask)(prefix + alike + sim.words(1300))
    sim.ask(prefix + alike + sim.words(1300))
    assert sim.ask(prefix + sim.words(1300))[0] >= len(prefix) - 32


@every_kind
@pytest.mark.parametrize("budget", [755, 8192])
@pytest.mark.parametrize("own", [0, 3, 300], ids=["samples", "forks", "questions"])
def test_a_burst_computes_its_prefix_once(keeps, budget, own):
    sim = Traffic(keeps, token_budget=budget)
    prefix = sim.words(1500)
    for _ in range(5):
        sim.add(prefix + sim.words(own), 2)
    sim.drain()
    hits = sorted(event.num_cached for event in sim.last_events.values())
    assert hits[0] == 0 and hits[1] >= len(prefix) - MOST_RECOMPUTED


@every_kind
@pytest.mark.parametrize("apart", [-200, 37, -13])
def test_a_burst_that_parts_at_many_places_computes_its_text_once(keeps, apart):
    """One chunk can store too few states for them all."""
    sim = Traffic(keeps)
    text = sim.words(3000)
    sim.add(text, 2)
    ends = range(100, 2950)[::apart][:70]
    lengths = {sim.add(text[:end] + sim.words(80), 2): end for end in ends}
    sim.drain()
    assert max(end - sim.last_events[i].num_cached for i, end in lengths.items()) <= 32


def test_a_crowd_of_points_on_one_page_is_not_gone_through():
    class Unlisted(dict):
        def __iter__(self):
            raise AssertionError

    sim = Traffic((0, 0, 1))
    system = sim.words(128)
    prompts = [system + sim.words(40) for _ in range(70)]
    for prompt in prompts:
        sim.add(prompt, 0)
    sim.drain()
    by_anchor = sim.scheduler.allocator.points_by_anchor
    crowded = max(by_anchor, key=lambda anchor: len(by_anchor[anchor]))
    by_anchor[crowded] = Unlisted(by_anchor[crowded].items())
    assert sim.ask(prompts[7] + sim.words(50))[0] == len(prompts[7])


def test_intervals_end_no_chunk_early():
    sim = Traffic(QWEN_3_5, token_budget=20_000)
    sim.ask(sim.words(20_000), 1)
    assert len(sim.plans) == 1


@every_kind
def test_a_hint_lets_the_second_request_hit(keeps):
    sim = Traffic(keeps)
    system = sim.words(1500)
    sim.ask(system + sim.words(1500), resume_hints=(1500,))
    assert sim.ask(system + sim.words(1500))[0] == 1500


@every_kind
def test_forks_resume_at_the_end_of_a_prefix_that_was_only_read(keeps):
    sim = Traffic(keeps)
    prefix = sim.words(1500)
    sim.ask(prefix, 0)
    assert [sim.ask(prefix + sim.words(1200))[0] for _ in range(4)] == [1500] * 4


def test_a_match_that_cannot_be_resumed_is_reported_once():
    sim, events = Traffic(QWEN_3_5), []
    prefix = sim.words(2500)
    sim.ask(prefix + sim.words(500))
    sim.record = events.append
    sim.add(prefix + sim.words(500), 2)
    sim.drain()
    assert [(each.num_cached, each.num_unresumed) for each in events] == [(2048, 452), (2048, 0)]


def test_a_second_request_resumes_at_an_interval_close_to_the_end_of_the_first():
    sim = Traffic(QWEN_3_5)
    prefix = sim.words(2200)
    assert [sim.ask(prefix + sim.words(100))[0] for _ in range(2)] == [0, 2048]


def test_with_memory_to_spare_windows_resume_at_any_token():
    sim = Traffic(GEMMA_4)
    text = sim.words(3000)
    for length in (3000, 1777, 65):
        last = sim.add(text[:length] + sim.words(50))
        sim.drain()
        assert sim.last_events[last].num_cached == length % 3000


@pytest.mark.parametrize(("keeps", "length"), [(GEMMA_4, 100), (GEMMA_4, 288), (GPT_OSS, 160)])
def test_windows_resume_for_a_second_question_on_a_text_with_no_memory_to_spare(keeps, length):
    sim = Traffic(keeps)
    text = sim.words(3000)
    assert [sim.ask(text + sim.words(length))[0] for _ in range(2)] == [0, len(text)]


def test_a_hint_at_the_end_keeps_a_draft_model_from_reading_anything_twice():
    sim = Traffic(QWEN_3_5, num_pages=150)
    tokens = sim.words(1000)
    for turn in range(20):
        num_cached, draft = sim.ask(tokens, 4, resume_hints=(len(tokens),))
        assert not turn or len(tokens) - num_cached <= 6
        tokens = tokens + draft[: turn % 5] + sim.words(1)


def test_decoding_sequences_read_their_shared_window_once():
    sim = Traffic(GEMMA_4)
    prefix = sim.words(4096)
    for length in (64, 64, 200, 2000):
        sim.add(prefix + sim.words(length), 4)
    sim.drain()
    ((members, first_page, end_page),) = sim.plans[-2].windows.prefix_groups
    assert (sorted(members), first_page, end_page) == ([0, 1, 2], 49, 64)


@pytest.mark.parametrize(
    "keeps", [GPT_OSS, QWEN_3_5, pytest.param(GEMMA_4, marks=pytest.mark.long)]
)
def test_agents_hit_nearly_all_that_they_could(keeps):
    assert Traffic(keeps, num_pages=20_000).converse(16) >= 0.794  # of 0.797


@pytest.mark.long
@pytest.mark.parametrize("keeps", [GEMMA_4, GPT_OSS, QWEN_3_5])
def test_a_crowd_that_outgrows_the_pool_still_mostly_hits(keeps):
    """The pool holds 40 of the 64, at their full length."""
    _, window_pages, state_pages = keeps
    conversation = 12_000 // 64 + (keeps[0] // 64 + 1) * window_pages + state_pages
    assert Traffic(keeps, num_pages=40 * conversation).converse(64, pause_steps=8) >= 0.64


def test_a_queue_does_not_take_the_points_of_long_prompts_that_are_running():
    sim = Traffic(QWEN_3_5, num_pages=400)
    prompt = sim.words(3200)
    first = sim.add(prompt, 20)
    for _ in range(40):
        sim.add(sim.words(30), 2)
    while first not in sim.last_events:
        sim.step()
    assert sim.ask(prompt + sim.words(5))[0] >= len(prompt) - MOST_RECOMPUTED


@pytest.mark.parametrize("turn_tokens", [32_000, pytest.param(4000, marks=pytest.mark.long)])
def test_six_times_as_many_long_conversations_fit_as_if_every_layer_kept_all(turn_tokens):
    pages_if_all_were_kept = 32_000 * 220 // 1280  # at 220 KiB a token, in pages of 1.25 MiB
    sim = Traffic(GEMMA_4, num_pages=3 * pages_if_all_were_kept)
    histories = [sim.words(32_000) for _ in range(3 * 6)]
    for history in histories:
        for end in range(turn_tokens, 32_001, turn_tokens):
            sim.add(history[:end], 2, resume_hints=(end - turn_tokens,))
            sim.drain()
    for history in histories:
        last = sim.add(history + sim.words(20), 2)
        sim.drain()
        assert sim.last_events[last].num_cached >= len(history) - MOST_RECOMPUTED


@every_kind
def test_the_longest_request_runs_and_resumes_in_a_pool_that_only_just_holds_it(keeps):
    shape = CacheShape(64, *keeps)
    num_pages = pages_to_run_alone(shape, 2560, 500)
    assert longest_request(shape, num_pages, 500) == 2560
    sim = Traffic(keeps, num_pages, token_budget=500)
    prompt = sim.words(2550)
    for _ in range(3):
        sim.add(prompt, 10)
    sim.drain()
    assert all(sim.outputs[each.id] == expected_output(each, False)[0] for each in sim.requests)
    assert sim.last_events[1].num_cached >= len(prompt) - MOST_RECOMPUTED


@every_kind
def test_a_preempted_sequence_goes_on_where_it_stopped(keeps):
    sim = Traffic(keeps)
    sim.add(sim.words(1100), 50)
    for _ in range(30):
        sim.step()
    sim.scheduler.preempt_last()
    sim.commit()
    sim.drain()
    assert sum(len(plan.token_ids) for plan in sim.plans) == 1100 + 49


def test_a_state_that_took_in_a_refused_token_is_not_kept():
    sim = Traffic(QWEN_3_5)
    prompt = sim.words(200)
    refused = sim.scheduler.find(sim.add(prompt, 50))
    for _ in range(5):
        sim.step()
    sim.forward(sim.scheduler.next_step())
    sim.scheduler.end(refused, "refused")
    assert sim.ask(refused.tokens.tolist() + sim.words(9))[0] == len(prompt) - 32


@every_kind
def test_nothing_that_a_failed_request_wrote_outlasts_the_flush(keeps):
    """Not even where another request holds the pages before it."""
    sim = Traffic(keeps)
    prefix = sim.words(1280)
    sim.add(prefix + sim.words(1500), 30)
    sim.step()
    failed = sim.scheduler.find(sim.add(prefix + sim.words(100), 30))
    for _ in range(4):
        sim.step()
    sim.scheduler.end(failed, "error")
    sim.cache.flush()
    assert sim.ask(prefix + sim.words(100))[0] == 0


@pytest.mark.parametrize("budget", [5, 12, 20])
def test_no_chunk_ends_within_a_span_that_attends_both_ways(budget):
    sim = Simulator(token_budget=budget, bidirectional_spans=True)
    sim.add([1], 6)
    spans = (
        Span(3, 9, b"oak", {}),
        Span(12, 9, b"ash", {}),
        Span(22, 6, b"elm", {"embeddings": None}),
    )
    shown = sim.add([0] * 30, spans=spans)
    sim.drain()
    seen = {}
    for plan in sim.plans:
        last_seen = plan.positions if plan.last_seen is None else plan.last_seen
        assert (last_seen < (plan.starts + plan.counts).repeat(plan.counts)).all()
        is_shown = plan.prompt_lens.repeat(plan.counts) == 30
        seen |= zip(plan.positions[is_shown].tolist(), last_seen[is_shown].tolist(), strict=True)
    assert list(seen.values()) == [0, 1, 2, *[11] * 9, *[20] * 9, *range(21, 30)]
    assert shown in sim.last_events
