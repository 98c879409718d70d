"""Deterministic mode: one request, 200 times, in ever different company."""

import random
from collections import Counter
from functools import partial

import pytest

from sapwood.protocol.settings import ModelSettings
from tests.engine.jobs import asked_in
from tests.together.lockstep import running

long = partial(pytest.param, marks=pytest.mark.long)

NUM_RUNS = 200
PROBE = {
    "sampling_params": {
        "temperature": 0.9,
        "top_p": 0.95,
        "sampling_seed": 11,
        "max_new_tokens": 10,
        "ignore_eos": True,
    },
    "return_logprob": True,
    "top_logprobs_num": 2,
}


def replies_under_traffic(folder, prompt_len=530, **settings):
    """The others are of any length, share any part of its prompt, and may outrank it.

    Attention is neither shared nor cut below a few hundred tokens, so the prompt has more.
    """
    rng = random.Random(0)
    prompt, probes, others = rng.choices(range(3, 250), k=prompt_len), [], []
    crowded = {
        "max_total_tokens": 2 * prompt_len,
        "chunked_prefill_size": 53,
        "schedule_conservativeness": 0,
        "enable_priority_scheduling": True,
        "speculative_algorithm": "ngram",
        "log_level": "error",
    }

    def other():
        stem = prompt[: rng.randrange(prompt_len)]
        return {
            "input_ids": stem + rng.choices(range(3, 250), k=rng.randint(1, 30)),
            "sampling_params": {"max_new_tokens": rng.randint(1, 12), "sampling_seed": 0},
            "priority": rng.choice([0, 0, 1]),
        }

    with running(ModelSettings(folder, **crowded | settings)) as (core, step):
        for run in range(NUM_RUNS):
            bodies = [PROBE | {"input_ids": prompt}, *(other() for _ in range(rng.randrange(3)))]
            for body in rng.sample(bodies, len(bodies)):
                job = core.prepare(
                    *asked_in(body | {"cache_salt": str(run // 10)})
                )  # a new salt is cold
                (probes if body is bodies[0] else others).append(core.submit(job))
                for _ in range(rng.randrange(4)):
                    step()
            while core.supervisor.num_unfinished > (rng.randrange(12) if run < NUM_RUNS - 1 else 0):
                step()
        replies = [generation.results()[0] for generation in probes]
    cached = {reply.cached_tokens for reply in replies}
    assert len(cached) > 5 and {0, prompt_len - 1} <= cached
    assert any(reply.num_preemptions for reply in replies)
    assert any(reply.drafted_tokens for reply in replies)
    return Counter(repr((reply.token_ids, reply.logprobs)) for reply in replies)


@pytest.mark.parametrize(
    ("traits", "settings"),
    [
        ([], {}),
        long([], {"dtype": "bfloat16"}),
        long([], {"model_impl": "transformers"}),
        long(["experts"], {}),  # and a shared one, behind a gate
        long(["sliding window"], {}),
        long(["states"], {}),
        long(["states", "experts"], {"dtype": "bfloat16"}),
        long(["latent attention"], {"dtype": "bfloat16"}),
    ],
    ids=str,
)
def test_200_runs_give_one_result(shelf, traits, settings):
    settings = {"dtype": "float32", "enable_deterministic_inference": True} | settings
    assert len(replies_under_traffic(shelf.model_of(traits).folder, **settings)) == 1


@pytest.mark.long
def test_without_the_flag_this_traffic_gives_several(shelf):
    assert len(replies_under_traffic(shelf.model_of(()).folder, dtype="float32")) > 1


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_200_runs_give_one_result_on_real_weights(smollm):
    assert len(replies_under_traffic(smollm, 300, enable_deterministic_inference=True)) == 1
