"""Priorities and pauses take requests off the device while their step is still in flight."""

import random
from collections import defaultdict

import numpy as np
import pytest
from msgspec.structs import replace

from tests.checkpoints import tiny_checkpoint
from tests.worker.test_loop import joined, make_worker, random_requests, run


def numbers(events):
    entries = joined(events, "prompt_logprobs") + joined(events, "logprobs")
    states = np.frombuffer(b"".join(event.states for event in events), np.float32)
    return [*(entry.logprob for entry in entries), *states]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 9))]
)
def test_interrupted_requests_get_what_they_get_undisturbed(seed, tmp_path):
    rng, tiny = random.Random(seed), tiny_checkpoint(tmp_path)
    requests = [
        replace(request, priority=request.id // 3, wants_states=rng.random() < 0.3)
        for request in random_requests(rng, 16)
    ]
    worker = make_worker(
        tiny, max_total_tokens=384, max_running_requests=3, chunked_prefill_size=40
    )
    unsent, events = requests[::-1], defaultdict(list)
    while unsent or not worker.is_idle:
        if unsent and rng.random() < 0.2:
            worker.submit([unsent.pop()])
        if rng.random() < 0.15:
            worker.pause(retract=rng.random() < 0.8)
        if rng.random() < 0.5:  # else the step finds it paused
            worker.resume()
        for event in worker.step():
            events[event.request_id].append(event)
        worker.resume()
    assert worker.load().used_tokens == 0
    assert sum(each[-1].num_preemptions for each in events.values()) > len(requests)
    for request, alone in zip(
        requests, run(make_worker(tiny, overlap=False), requests), strict=True
    ):
        found = events[request.id]
        assert joined(found, "token_ids") == joined(alone, "token_ids")
        assert found[-1].finish == alone[-1].finish
        np.testing.assert_allclose(numbers(found), numbers(alone), atol=3e-4)
