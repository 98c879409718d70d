"""A reply that crosses longrope's trained length is computed again, as transformers' Phi-3 does."""

import random

import pytest
import torch

from sapwood.protocol.plan import CacheShape
from sapwood.protocol.request import LogprobOptions, Sampling
from sapwood.scheduler.radix import RadixCache
from sapwood.scheduler.scheduler import Policy, Scheduler
from sapwood.worker.drafts.speculator import Speculator
from tests.checkpoints import tiny_checkpoint
from tests.models.driving import random_ids, their_model
from tests.worker.test_drafts import ROOMY, Seer
from tests.worker.test_loop import joined, make_request, make_worker, run

LIMIT, NUM_NEW = 70, 12
STEM = random_ids(LIMIT + 3)
PROMPTS = [STEM[:length] for length in (LIMIT - 5, LIMIT - 1, LIMIT, LIMIT + 1, 40)]
GREEDY = {"sampling": Sampling(temperature=0)}


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    rope = {
        "rope_type": "longrope",
        "short_factor": [1 + 0.1 * pair for pair in range(8)],
        "long_factor": [1.5 + pair for pair in range(8)],
    }
    return tiny_checkpoint(
        tmp_path_factory.mktemp("phi3"),
        "phi3",
        max_position_embeddings=4 * LIMIT,
        original_max_position_embeddings=LIMIT,
        rope_parameters=rope,
        pad_token_id=None,
        eos_token_id=None,
    )


@pytest.fixture(scope="module")
def expected(phi3):
    """Each prompt's greedy reply and its logprobs, with all computed anew for every token."""
    model, replies = their_model(phi3), []
    for prompt in PROMPTS:
        ids, logprobs = list(prompt), []
        for _ in range(NUM_NEW):
            with torch.no_grad():
                best = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).max(0)
            ids.append(int(best.indices))
            logprobs.append(float(best.values))
        replies.append((ids[len(prompt) :], logprobs))
    return replies


@pytest.mark.parametrize(
    "settings",
    [
        {"overlap": False},
        {"chunked_prefill_size": 16},
        {"max_total_tokens": 192},  # so that some are preempted
        {"lies": 0.0},
        {"lies": 0.3, "overlap": False},
    ],
)
def test_replies_across_the_trained_length(phi3, expected, settings):
    settings = dict(settings)
    lies = settings.pop("lies", None)
    worker = make_worker(phi3, **settings)
    for first in 0, 100:  # the second time, the cache holds pages of both kinds
        requests = [
            make_request(first + id, prompt, NUM_NEW, logprobs=LogprobOptions(), **GREEDY)
            for id, prompt in enumerate(PROMPTS)
        ]
        replies = run(worker, requests)
        for events, (token_ids, logprobs) in zip(replies, expected, strict=True):
            assert joined(events, "token_ids") == token_ids
            found = [entry.logprob for entry in joined(events, "logprobs")]
            assert found == pytest.approx(logprobs, abs=1e-3)
        if lies is not None and not first:
            seer = Seer(requests, replies, lies)
            seer.replies = {100 + id: reply for id, reply in seer.replies.items()}
            worker.speculator = Speculator([seer], ROOMY, 8)
    assert lies is None or any(event.is_drafted for events in replies for event in events)


@pytest.mark.parametrize("seed", range(20))
def test_forced_tokens_never_mix_the_two_rotations(sequence_of, seed):
    """Commits add several tokens, a step late as under overlap, and at times before any step."""
    rng, scheduler = random.Random(seed), Scheduler(RadixCache(60, CacheShape(4)), Policy(32, 4))
    for id in range(6):
        scheduler.add(sequence := sequence_of(make_request(id, STEM[: rng.randint(60, 72)], 20)))
        if rng.random() < 0.3:
            scheduler.commit(sequence, sequence.event([1] * 6))
    is_long, sampled = {}, []  # by slot
    while scheduler.running or scheduler.waiting:
        if step := scheduler.next_step():
            plan = step.plan(4, max_grouped_tokens=0)
            for source, target in plan.copies:
                is_long |= {4 * target + i: is_long.get(4 * source + i) for i in range(4)}
            kinds = (plan.prompt_lens > LIMIT).tolist()
            each_token = (plan.prompt_lens > LIMIT).repeat(plan.counts).tolist()
            is_long |= dict(zip(plan.kv_slots[0].tolist(), each_token, strict=True))
            for kind, table, end in zip(kinds, plan.table_offsets, step.ends, strict=True):
                slots = [4 * plan.pages[table + i // 4] + i % 4 for i in range(end)]
                assert {is_long[slot] for slot in slots} == {kind}
                assert kind or end <= LIMIT
        for sequence in sampled:
            scheduler.commit(sequence, sequence.event([1] * rng.choice([1, 1, 5])))
        sampled = [step.sequences[chunk] for chunk in step.completed_chunks()] if step else []


@pytest.fixture(scope="module")
def sequence_of(phi3):
    return make_worker(phi3).sequence_of
