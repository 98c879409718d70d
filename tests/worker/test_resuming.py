"""Models with states or windows give from the cache what they give cold."""

import random
from collections import defaultdict

import pytest
from msgspec.structs import replace

from sapwood.protocol.request import LogprobOptions, Sampling
from sapwood.worker.drafts.speculator import Speculator
from tests.checkpoints import tiny_checkpoint
from tests.models.variants import DELTA, GRANITE4, LFM2
from tests.scheduler.audit import audit
from tests.worker.test_drafts import ROOMY, Seer, logprobs
from tests.worker.test_loop import joined, make_request, make_worker, run

WINDOWS = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "qwen3_5_text": DELTA,
    "gemma3_text": WINDOWS,
    "granitemoehybrid": GRANITE4,
    "lfm2": LFM2,
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return lambda name: tiny_checkpoint(tmp_path_factory.mktemp(name), name, **FAMILIES[name])


def conversations(cold, count):
    """Two turns of each, on one prefix, and their replies. Half of them drop the first reply."""
    rng, requests, replies = random.Random(0), [], []
    system = rng.choices(range(256), k=101)
    for index in range(count):
        prompt = system + rng.choices(range(256), k=70)
        for _ in range(2):
            sampling = Sampling(1.0, seed=len(requests))
            requests.append(
                make_request(
                    len(requests), prompt, 20, sampling=sampling, logprobs=LogprobOptions()
                )
            )
            replies += run(cold, requests[-1:])
            kept = prompt + joined(replies[-1], "token_ids") if index % 2 else prompt[:-3]
            prompt = kept + rng.choices(range(256), k=9)
    return requests, replies


def audited(worker, requests, retract_every=0):
    worker.submit(requests)
    events, num_steps = defaultdict(list), 0
    while not worker.is_idle:
        num_steps += 1
        if retract_every and num_steps % retract_every == 0:
            worker.pause(retract=True)
            worker.resume()
        for event in worker.step():
            events[event.request_id].append(event)
        audit(worker.scheduler)
    return events


@pytest.mark.parametrize(
    "family",
    [*[*FAMILIES][:2], *(pytest.param(each, marks=pytest.mark.long) for each in [*FAMILIES][2:])],
)
def test_cached_chunked_preempted_and_drafted_runs_are_as_cold_ones(folder_of, family):
    folder = folder_of(family)
    requests, cold = conversations(make_worker(folder, disable_radix_cache=True), 3)
    worker = make_worker(folder, chunked_prefill_size=90, max_total_tokens=8192)
    assert any(worker.scheduler.cache.shape[1:])
    for drafts, retract_every in ((False, 0), (False, 7), (True, 0), (True, 5)):
        assert worker.flush_cache()
        worker.speculator = Speculator([Seer(requests, cold, 0.15)], ROOMY, 7) if drafts else None
        events = audited(worker, requests[::2], retract_every)
        events |= audited(worker, requests[1::2], retract_every)
        for request, expected in zip(requests, cold, strict=True):
            found = events[request.id]
            assert joined(found, "token_ids") == joined(expected, "token_ids")
            assert logprobs(found) == pytest.approx(logprobs(expected), abs=3e-4)
        hits = [events[request.id][-1].num_cached for request in requests]
        assert min(hits[1::2]) >= 171 - 64
        assert retract_every or min(hits[2::2]) >= 101 - 64
        assert drafts == any(event.is_drafted for each in events.values() for event in each)


def test_a_recurrent_draft_model_reads_little_twice(folder_of):
    folder = folder_of("qwen3_5_text")
    request = make_request(0, range(200), 40, sampling=Sampling(1.5))
    worker = make_worker(
        folder, speculative_algorithm="STANDALONE", speculative_draft_model_path=folder
    )
    drafter, plans = worker.speculator.drafters[-1], []
    drafter.token_cost, forward = 0.02, drafter.worker.executor.forward
    drafter.worker.executor.forward = lambda plan, *rest: plans.append(plan) or forward(plan, *rest)
    worker.speculator = Speculator([drafter], ROOMY, 7)  # on any device
    (drafted,) = run(worker, [request])
    worker.speculator = None
    (plain,) = run(worker, [replace(request, id=1)])
    assert joined(drafted, "token_ids") == joined(plain, "token_ids")
    assert sum(event.is_drafted for event in drafted) > 20
    assert sum(len(plan.token_ids) for plan in plans) < 200 + 2.5 * 40
