"""Streams stay steady beside prompts, in simulated time."""

import numpy as np
import pytest

from sapwood.bench.workloads import build
from sapwood.scheduler.step_time import AttentionTimes, NominalTimes, StepTimes
from sapwood.worker.startup.sizing import step_sizes
from tests.scheduler.card import Card


def play(card, name, *, is_streamed=True):
    work = build(name)
    waits_s = [cue.wait_s for cue in work.cues] if work.cues else [0] * len(work.prompts)
    replies = [
        card.send(prompt, num_new, wait_s=wait_s, is_streamed=is_streamed)
        for prompt, num_new, wait_s in zip(work.prompts, work.new_tokens, waits_s, strict=True)
    ]
    card.run()
    return replies


def gaps_s(replies):
    return [gap for reply in replies for gap in reply.gaps_s]


def test_chat_has_no_long_gaps_and_is_hardly_slower():
    paced, unpaced = play(card := Card(), "chat"), play(Card(), "chat", is_streamed=False)
    assert np.percentile(gaps_s(paced), 99) < 0.032 < 0.1 < np.percentile(gaps_s(unpaced), 99)
    # On a real card, vLLM's medians are 1.19 times those of unpaced steps.
    for measure in (lambda each: each.first_s, lambda each: each.times_s[-1] - each.sent_s):
        assert np.median([*map(measure, paced)]) < 1.19 * np.median([*map(measure, unpaced)])
    full = [size for size in card.step_sizes if size > 1100]
    assert np.isin(full, step_sizes(8192)).mean() > 0.7


@pytest.mark.parametrize("overlap", [True, False])
def test_a_very_long_prompt_stalls_no_stream_and_no_short_request(overlap):
    replies = play(Card(overlap=overlap), "stall")
    alone = play(Card(overlap=overlap), "long")
    assert max(gaps_s(replies)) < 0.04
    assert max(each.first_s for each in replies[17:]) < 0.1
    assert replies[16].first_s < 1.3 * alone[0].first_s


@pytest.mark.parametrize("slowness", [0.3, 10, 300])
def test_any_device_is_learned_from_the_first_stream(slowness):
    card = Card(slowness=slowness, overlap=False)
    stream = card.send(100, 2000, is_streamed=True)
    card.run(lambda: len(stream.times_s) > 20)
    prompt = card.send(30_000)
    card.run(lambda: prompt.times_s)
    most_s = max(0.03, 3 * stream.gaps_s[10])
    assert max(stream.gaps_s) < 2 * most_s
    assert np.median(stream.gaps_s[25:]) == pytest.approx(most_s, rel=0.15)


def test_a_device_that_slows_down_is_followed():
    card = Card()
    stream = card.send(100, 2000, is_streamed=True)
    prompt = card.send(60_000, wait_s=0.1)
    card.run(lambda: card.now_s > 1)
    card.slowness, first = 1.8, len(stream.times_s)
    card.run(lambda: prompt.times_s)
    assert stream.gaps_s[first + 1] > 0.045 and max(stream.gaps_s[first + 10 :]) < 0.042
    assert np.median(stream.gaps_s[first:]) < 0.032


def test_work_that_nobody_watches_keeps_its_large_chunks():
    card = Card()
    card.send(100, 50)
    for _ in range(8):
        card.send(4096, wait_s=0.02, is_streamed=True)  # with one token, it has no gaps
    card.run()
    assert card.step_sizes.count(8192) == 4


@pytest.mark.long
def test_streams_that_arrive_together_lose_little_throughput():
    play(paced := Card(), "batch")
    play(unpaced := Card(), "batch", is_streamed=False)
    assert paced.now_s < 1.04 * unpaced.now_s


def test_a_window_bounds_what_a_late_chunk_costs():
    times = StepTimes(NominalTimes(attention=(AttentionTimes(100, pair_s=1, key_s=1),)))
    assert times.of_chunk(0, 10)[2:] == (50, 10)
    assert times.of_chunk(5000, 5010)[2:] == times.of_chunk(100, 110)[2:] == (1000, 110)
    both = times.of_chunks(np.array([0, 5000]), np.array([10, 5010]), unshared=0.5)
    assert both == (20, 2, 1050, 60)


def test_one_step_that_was_held_up_teaches_little():
    times = StepTimes(NominalTimes())
    work = times.of_chunk(0, 1000)
    for seconds in [0.02] * 50 + [20]:
        times.learn(work, seconds)
    assert times.predict_s(work) == pytest.approx(0.02, rel=0.1)
