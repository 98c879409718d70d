"""Whatever befalls a request with a draft in flight, its reply is that of plain decoding."""

import random
from array import array
from collections import defaultdict

import numpy as np
import pytest
from msgspec.structs import replace

from sapwood.protocol.request import Array, LogprobOptions, Span, ThinkingBudget
from sapwood.worker.drafts.speculator import Speculator
from tests.scheduler.audit import audit
from tests.worker.test_drafts import Seer, logprobs
from tests.worker.test_head_drafts import FEW, FREE, Headed
from tests.worker.test_loop import joined, make_request, make_worker, random_requests, run

UNPENALIZED = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}


def varied_requests(rng):
    """The noise decides most tokens, and some of six stop tokens are likely."""
    for each in random_requests(rng, 10):
        bias = FEW | dict.fromkeys(rng.sample(range(2, 8), 2), 80.0)
        noisy = {"logit_bias": bias, "temperature": 8 * each.sampling.temperature}
        budget = ThinkingBudget(rng.randint(1, 30), b"", (b"</think>",), {}, (8, 9))
        yield replace(
            each,
            sampling=replace(each.sampling, **noisy | (UNPENALIZED if each.id % 5 else {})),
            stop_token_ids=frozenset(range(2, 8)),
            thinking_budget=budget if each.id % 4 == 1 else None,
            logprobs=LogprobOptions(),
            priority=rng.choice([0, 0, 1]),
        )


def disturbed(worker, requests, rng):
    """They arrive by degrees, and are aborted, paused and retracted."""
    unsent, events = list(requests), defaultdict(list)
    while unsent or not worker.is_idle:
        found, chance = [], rng.random()
        if unsent and rng.random() < 0.4:
            worker.submit([unsent.pop()])
        if chance < 0.04:
            found += worker.abort(list(worker.scheduler.running)[:1])
        elif chance < 0.14:
            worker.pause(retract=chance < 0.1)
            found += worker.step() if rng.random() < 0.5 else []
            worker.resume()
        for event in found + worker.step():
            events[event.request_id].append(event)
        audit(worker.scheduler)
    return [events[each.id] for each in requests]


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3_text", "llama"])
def test_replies_and_the_cache_survive(tmp_path, name):
    model = Headed(tmp_path, name)
    cold = make_worker(model.folder, disable_radix_cache=True)
    worker = model.worker(5, max_total_tokens=400, chunked_prefill_size=48, max_running_requests=4)
    (head,), num_drafted = worker.speculator.drafters, 0
    for seed in range(4):
        rng = random.Random(seed)
        requests = [replace(each, id=1000 * seed + each.id) for each in varied_requests(rng)]
        plain = run(cold, requests)
        drafter = head if seed % 2 else Seer(requests, plain, lies=0.1)
        worker.speculator = Speculator([drafter], FREE, 15)
        replies = disturbed(worker, requests, rng)
        for ours, theirs in zip(replies, plain, strict=True):
            token_ids = joined(ours, "token_ids")
            end = len(token_ids) if ours[-1].finish == "abort" else None
            assert token_ids == joined(theirs, "token_ids")[:end]
            assert logprobs(ours) == pytest.approx(logprobs(theirs)[:end], abs=3e-4)
            assert ours[-1].finish in ("abort", theirs[-1].finish)
            num_drafted += sum(event.is_drafted for event in ours)

        worker.speculator, turns = None, []
        for request, events in zip(requests, replies, strict=True):
            prompt = [*array("i", request.prompt), *joined(events, "token_ids"), 1]
            fields = {"sampling": request.sampling, "logprobs": LogprobOptions()}
            turns.append(make_request(100 + request.id, prompt, 2, **fields))
        for ours, theirs in zip(run(worker, turns), run(cold, turns), strict=True):
            assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=3e-4)
    assert num_drafted > 100


@pytest.mark.long
def test_drafts_keep_positions_that_have_three_axes(tmp_path):
    """A newcomer's image is in the very step that the others' accepted drafts move."""
    model, rng = Headed(tmp_path, "qwen3_5"), random.Random(0)
    cold, worker, requests = make_worker(model.folder), model.worker(5), []
    features = np.random.default_rng(0).normal(size=(6, cold.runner.model.config.hidden_size))
    image = Span(1, 6, b"oak", {"embeddings": Array.of(features.astype(np.float32))})
    grid = 1 + np.array([[0] * 6, [0, 0, 0, 1, 1, 1], [0, 1, 2] * 2])
    positions = np.hstack([np.zeros((3, 1)), grid, np.full((3, 1), 4)]).astype(np.int32)
    for each in varied_requests(rng):
        prompt = array("i", rng.choices(range(256), k=8)).tobytes()
        fields = {"prompt": prompt, "spans": (image,), "rope_positions": Array.of(positions)}
        requests.append(replace(each, **fields))
    plain = run(cold, requests)
    worker.speculator = Speculator([Seer(requests, plain, lies=0.2)], FREE, 3)
    replies = disturbed(worker, requests, rng)
    assert sum(event.is_drafted for events in replies for event in events) > 20
    for ours, theirs in zip(replies, plain, strict=True):
        assert logprobs(ours) == pytest.approx(logprobs(theirs)[: len(logprobs(ours))], abs=3e-4)
