"""The worker, in this process, on tiny random models."""

import math
import random
from array import array
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file, save_file

from sapwood.kernels.backend import triton_backend
from sapwood.models.decoder import EMBEDDING
from sapwood.protocol.messages import LOGPROB_FLOOR
from sapwood.protocol.request import LogprobOptions, Request, Sampling
from sapwood.protocol.settings import ModelSettings
from sapwood.worker.startup.build import start_worker
from tests.checkpoints import tiny_checkpoint
from tests.worker.oracle import Oracle


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


def make_worker(folder, *, overlap=True, backend=None, **settings):
    plain = {"dtype": "float32", "max_total_tokens": 4096, "speculative_algorithm": "none"}
    worker, _ = start_worker(ModelSettings(folder, **plain | settings), backend)
    worker.overlap = overlap
    return worker


def make_request(id, prompt, max_new_tokens, **fields):
    return Request(id, array("i", prompt).tobytes(), max_new_tokens, **fields)


def run(worker, requests):
    worker.submit(requests)
    events = defaultdict(list)
    while not worker.is_idle:
        for event in worker.step():
            events[event.request_id].append(event)
    assert worker.scheduler.load().used_tokens == 0
    return [events[request.id] for request in requests]


def joined(events, field):
    return [item for event in events for item in getattr(event, field) or ()]


def random_requests(rng, count):
    stem, requests = rng.choices(range(256), k=80), []
    for id in range(count):
        prompt = stem[: rng.choice([0, 30, 80])] + rng.choices(range(256), k=rng.randint(1, 20))
        sampling = Sampling(
            temperature=rng.choice([0, 0.7, 1.3]),
            top_k=rng.choice([0, 20]),
            top_p=rng.choice([1, 0.8]),
            min_p=rng.choice([0, 0.05]),
            frequency_penalty=rng.choice([0, 0.7]),
            presence_penalty=rng.choice([0, -1]),
            repetition_penalty=rng.choice([1, 1.5]),
            logit_bias=rng.choice([{}, {2: 5.0, 7: 3.0}]),
            seed=rng.randrange(-(2**63), 2**63),
        )
        logprobs = LogprobOptions(
            rng.randrange(len(prompt)),
            rng.choice([0, 3]),
            rng.choice([[], [2, 9]]),
            rng.random() < 0.5,
        )
        requests.append(
            make_request(
                id,
                prompt,
                rng.choice([0, 12, 60, 60]),
                sampling=sampling,
                min_new_tokens=rng.choice([0, 6]),
                stop_token_ids=frozenset(rng.choice([[], [2]])),
                logprobs=logprobs,
            )
        )
    return requests


def adjusted(logits, request, prompt, output):
    """The sampling parameters, applied one by one as the manual states them."""
    sampling, scores = request.sampling, logits.clone()
    for token in set(output):
        scores[token] -= (
            sampling.frequency_penalty * output.count(token) + sampling.presence_penalty
        )
    if len(output) < request.min_new_tokens:
        scores[list(request.stop_token_ids)] = -math.inf
    for token in set(prompt + output):
        scores[token] *= sampling.repetition_penalty ** (-1 if scores[token] > 0 else 1)
    for token, bias in sampling.logit_bias.items():
        scores[token] += bias
    return scores / (sampling.temperature or 1)


def check_entry(entry, scores, token, options):
    logprobs = scores.log_softmax(-1).clamp(min=LOGPROB_FLOOR)
    top = logprobs.topk(options.num_top)
    assert entry.top_ids == top.indices.tolist()
    expected = logprobs[[token, *entry.top_ids, *options.token_ids]].tolist()
    assert [entry.logprob, *entry.top_logprobs, *entry.asked_logprobs] == pytest.approx(
        expected, abs=2e-4
    )


def check_request(oracle, request, events):
    prompt, output = list(array("i", request.prompt)), joined(events, "token_ids")
    logits, options = oracle.logits(prompt + output), request.logprobs
    scored = range(options.prompt_start + 1, len(prompt))
    for position, entry in zip(scored, joined(events, "prompt_logprobs"), strict=True):
        check_entry(entry, logits[position - 1], prompt[position], options)
    for index, (token, entry) in enumerate(zip(output, joined(events, "logprobs"), strict=True)):
        raw = logits[len(prompt) + index - 1]
        scores = adjusted(raw, request, prompt, output[:index])
        check_entry(entry, raw if options.raw else scores, token, options)
        max_rank = (request.sampling.top_k or 256) if request.sampling.temperature else 1
        assert (scores > scores[token]).sum() < max_rank


def test_each_request_of_a_mixed_crowded_batch_gets_what_it_gets_alone(tiny):
    requests = random_requests(random.Random(0), 24)
    lone = make_worker(tiny, overlap=False, disable_radix_cache=True, max_running_requests=1)
    crowded = make_worker(
        tiny, max_total_tokens=192, chunked_prefill_size=19, schedule_conservativeness=0
    )
    oracle, results = Oracle(tiny), run(crowded, requests)
    for request, alone, together in zip(requests, run(lone, requests), results, strict=True):
        assert joined(together, "token_ids") == joined(alone, "token_ids")
        check_request(oracle, request, together)
    assert any(events[-1].num_preemptions for events in results)
    assert {events[-1].finish for events in results} == {"stop", "length"}


@pytest.mark.parametrize(
    ("family", "config"),
    [("qwen2", {}), ("qwen3", {}), ("mistral", {"sliding_window": 40})],
)
def test_the_triton_backend_runs_each_family(family, config, tmp_path):
    from tests.kernels.harness import DEVICE, launcher

    folder = tiny_checkpoint(tmp_path, family, num_hidden_layers=1, **config)
    backend = triton_backend(launcher(), DEVICE, torch.float32)
    prompt = random.Random(0).choices(range(256), k=70)
    options = {"sampling": Sampling(0, repetition_penalty=1.3), "logprobs": LogprobOptions(66, 2)}
    requests = [make_request(id, [*prompt, id], 2 + id, **options) for id in range(2)]
    results = run(make_worker(folder, backend=backend, chunked_prefill_size=72), requests)
    for request, events in zip(requests, results, strict=True):
        check_request(Oracle(folder), request, events)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_step_may_add_several_tokens(tiny, overlap):
    """Tokens that follow a sample are computed together, and count towards the penalties."""
    worker = make_worker(tiny, overlap=overlap)
    commit = worker.scheduler.commit
    worker.scheduler.commit = lambda each, event: commit(each, each.event([*event.token_ids, 5, 6]))
    request = make_request(0, [9, 8, 7], 11, sampling=Sampling(0, frequency_penalty=-2))
    (events,) = run(worker, [request])
    oracle, expected = Oracle(tiny), []
    while len(expected) < 11:
        scores = adjusted(oracle.logits([9, 8, 7, *expected])[-1], request, [9, 8, 7], expected)
        expected += [int(scores.argmax()), 5, 6]
    assert joined(events, "token_ids") == expected[:11]


def test_a_length_dependent_rope_shares_no_kv_across_lengths(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    folder = tiny_checkpoint(tmp_path, rope_parameters=rope, max_position_embeddings=32)
    worker, prompt = make_worker(folder), random.Random(0).choices(range(256), k=100)
    for id, length in enumerate([30, 100, 60, 20]):
        request = make_request(id, prompt[:length], 1, logprobs=LogprobOptions(raw=True))
        ((event,),) = run(worker, [request])
        logits = Oracle(folder).logits(prompt[:length])[-1]
        check_entry(event.logprobs[0], logits, event.token_ids[0], request.logprobs)
        assert event.num_cached == (19 if length == 20 else 0)


def test_logits_that_are_not_finite_end_that_request_only(tiny, tmp_path):
    weights = load_file(tiny_checkpoint(tmp_path) / "model.safetensors")
    weights[EMBEDDING] = weights[EMBEDDING].index_fill(0, torch.tensor(200), math.nan)
    save_file({name: x.clone() for name, x in weights.items()}, tmp_path / "model.safetensors")
    worker = make_worker(tmp_path)
    greedy = Sampling(0, logit_bias={200: -100})
    sampled, scored, healthy = run(
        worker,
        [
            make_request(0, [200, 1], 5),
            make_request(1, [3, 200, 1], 0, logprobs=LogprobOptions(0)),
            make_request(2, [4, 5], 5, sampling=greedy),
        ],
    )
    assert sampled[-1].finish == scored[-1].finish == "error"
    assert "not finite" in sampled[-1].error
    expected = run(make_worker(tiny), [make_request(2, [4, 5], 5, sampling=greedy)])[0]
    assert joined(healthy, "token_ids") == joined(expected, "token_ids")
    for max_new_tokens in 1, 0:
        ((failed,),) = run(worker, [make_request(3, [*range(30), 200, 1], max_new_tokens)])
        ((sharer,),) = run(worker, [make_request(4, [*range(30), 5, 6], 1)])
        assert (failed.finish, sharer.finish) == ("error", "length")


def test_a_failed_step_leaves_nothing_wrong_in_the_cache(tiny, monkeypatch):
    worker, prompt = make_worker(tiny), list(range(150))
    with monkeypatch.context() as patch:
        patch.setattr(worker.runner, "forward", lambda *_: 1 / 0)
        ((event,),) = run(worker, [make_request(0, prompt, 5)])
    assert event.finish == "error"
    request = make_request(1, prompt, 3, logprobs=LogprobOptions(149))
    (events,) = run(worker, [request])
    assert events[0].num_cached == 0
    check_request(Oracle(tiny), request, events)


def test_an_abort_frees_pages_at_once_and_drops_the_token_in_flight(tiny):
    worker = make_worker(tiny, max_running_requests=1)
    worker.submit([make_request(id, [1, 2, 3], 1000) for id in range(2)])
    worker.step()
    assert not worker.flush_cache()
    assert [event.finish for event in worker.abort([0, 1, 99])] == ["abort", "abort"]
    assert worker.scheduler.load().used_tokens == 0
    assert worker.step() == [] and worker.is_idle and worker.flush_cache()
